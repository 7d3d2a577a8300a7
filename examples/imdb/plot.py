"""Draw a PPO run's reward and KL from its metrics.jsonl. Needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "Reward": {"rollout/rewards": ("training rollouts", "-"), "val/rewards": ("held-out prompts", "o")},
    "KL from the SFT model, nats per response": {"train/sequence_kl": ("training rollouts", "-")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("metrics", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    lines = [json.loads(line) for line in options.metrics.read_text().splitlines()]
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for name, (label, style) in curves.items():
            points = [(line["step"], line[name]) for line in lines if name in line]
            axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(title=title, xlabel="PPO step")
        axes.legend(loc="lower right")
    figure.savefig(options.image)


if __name__ == "__main__":
    main()
