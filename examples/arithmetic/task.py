"""Two-digit sums: the rows, the reward, and the same reward as a metric for SFT."""

import random
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any


def rows() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """For training and for validation. No sum is in both, in either order."""
    rng = random.Random(0)
    pairs = [rng.sample([a, b], 2) for a in range(10, 100) for b in range(a, 100) if (a, b) != (12, 35)]
    rng.shuffle(pairs)
    made = [{"prompt": f"12 + 35 = 47\n{a} + {b} =", "completion": f" {a + b}\n", "total": a + b} for a, b in pairs]
    return made[200:], made[:200]


def correct(completions: Sequence[str], total: Sequence[int], **columns: Any) -> list[float]:
    """1 if the line holds the sum and nothing else."""
    return [float(text.strip() == str(wanted)) for text, wanted in zip(completions, total, strict=True)]


class Accuracy:
    def reset(self) -> None:
        self.scores: list[float] = []

    def update(self, batch: Mapping[str, Any], output: Mapping[str, Any]) -> None:
        self.scores += correct(output["predictions"], [row["total"] for row in batch["metadata"]])

    def compute(self) -> float:
        return fmean(self.scores)
