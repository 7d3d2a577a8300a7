"""Draw compare.py's runs. Usage: plot.py OUT_FOLDER PICTURE.png. Needs matplotlib."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

RUNS = {
    "SFT": ["sft"],
    "GRPO": ["grpo"],
    "SFT, then GRPO": ["sft-first-half", "sft-grpo"],
    "CHORD-μ": ["chord-mu"],
    "CHORD-φ": ["chord-phi"],
}

if __name__ == "__main__":
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (label, stages), marker in zip(RUNS.items(), "osD^v", strict=True):
        points: dict[int, float] = {}
        for stage in stages:
            lines = map(json.loads, Path(sys.argv[1], stage, "metrics.jsonl").read_text().splitlines())
            done = max(points, default=0)
            points |= {done + line["step"]: line["val/rewards"] for line in lines if "val/rewards" in line}
        axes.plot(list(points), list(points.values()), marker=marker, label=label)
    axes.set(xlabel="Updates, of 64 sequences each", ylabel="Share right, of 200 held-out sums", xticks=list(points))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(sys.argv[2], dpi=110)
