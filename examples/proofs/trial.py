"""One seed's folder, in which finished work is kept so that the script can resume."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from examples.proofs.reviews import Reviews
from nemo_aligner import Trainer, generate

START = "distilbert/distilgpt2"
NO_END = {"model.data.add_eos": False}
"""For answers that are only part of a text, and so get no end-of-sequence token."""

T = TypeVar("T")
Row = dict[str, Any]
Metrics = dict[str, tuple[list[float], list[float]]]
"""Each metric's value on every held-out item, before training and after. The first metric is the recipe's main one."""


@dataclass(frozen=True)
class Trial:
    seed: int
    folder: Path
    reviews: Reviews

    def once(self, name: str, compute: Callable[[], T]) -> T:
        """`compute()`, or its saved value."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(compute()))
            partial.replace(path)
        return json.loads(path.read_text())

    def result(self, name: str, recipe: "Callable[[Trial], Metrics]") -> Metrics:
        return self.once(f"{name}.result", lambda: recipe(self))

    def train(self, name: str, trainer: type[Trainer], model: str, rows: Any, keys: Row, **arguments: Any) -> str:
        """Return the trained model's folder. The runs are short, so one that was interrupted starts again."""
        out = self.folder / name

        def fit() -> int:
            shutil.rmtree(out, ignore_errors=True)
            overrides = {"model.seed": self.seed, "exp_manager.create_checkpoint_callback": False} | keys
            result = trainer(model, rows, out=out, overrides=overrides, **arguments).fit()
            if result.stopped:
                sys.exit(f"Stopped by {result.stopped}. Repeat the command to resume.")
            return result.step

        self.once(f"{name}.steps", fit)
        return str(out / "model")

    def sample(self, model: str, prompts: Sequence[Any], tokens: int, **inference: Any) -> list[Row]:
        """One response to each prompt, at temperature 1. Every model gets the same random numbers."""
        keys = {"length_params": {"max_length": tokens}, "rollout_micro_batch_size": 128, **inference}
        return generate(model, prompts, overrides={"model.seed": 1000 + self.seed, "model.inference": keys})

    def command(self, name: str, words: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> list[Row]:
        """The lines that `nemo-aligner WORDS` writes for these rows."""

        def run() -> list[Row]:
            source = self.folder / f"{name}.input.jsonl"
            source.write_text("".join(json.dumps(row) + "\n" for row in rows))
            command = [sys.executable, "-m", "nemo_aligner", *words, "--input", source]
            return list(map(json.loads, subprocess.check_output(command).splitlines()))

        return self.once(name, run)
