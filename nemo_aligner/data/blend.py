"""Weighted blends of files: `[0.3, a.jsonl, 0.7, b.jsonl]`."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nemo_aligner.seeds import permutation


class Share(NamedTuple):
    """A run of a data set's rows, and its weight."""

    rows: int
    weight: float


def _number(entry: object) -> float | None:
    try:
        return float(str(entry))
    except ValueError:
        return None


def weights_and_files(entries: Sequence[object]) -> tuple[list[float], list[str]]:
    """A plain list of files has no weights. Raises ValueError for a list that is neither."""
    if len(entries) < 2 or all(_number(entry) is None for entry in entries):
        return [], list(map(str, entries))
    weights = [_number(entry) or 0.0 for entry in entries[::2]]
    if len(entries) % 2 or not all(0 < weight < math.inf for weight in weights):
        raise ValueError("a blend has a positive weight before each file, as in [0.3,a.jsonl,0.7,b.jsonl]")
    return weights, list(map(str, entries[1::2]))


def blended_epoch(shares: Sequence[Share], epoch: int, seed: int | None, size: int) -> list[int]:
    """The rows of an epoch, where each has `size` of them.

    The files take turns in proportion to their weights, so every batch has the blend. Each goes through its own rows
    at its own pace, across epochs, and repeats none until it has used them all.
    """
    total = sum(share.weight for share in shares)
    times, draws, skipped = [], [], 0
    for file, share in enumerate(shares):
        rate = share.weight / total  # its n-th draw is due at (n + 0.5) / rate, within len(shares) of its place
        first = max(math.floor(rate * (epoch * size - len(shares))) - 1, 0)
        own = range(first, math.ceil(rate * ((epoch + 1) * size + len(shares))) + 1)
        times.append((np.array(own) + 0.5) / rate)
        draws += [(file, *divmod(draw, share.rows)) for draw in own]
        skipped += first

    @cache
    def order(file: int, lap: int) -> Sequence[int]:
        rows = shares[file].rows
        return range(rows) if seed is None else permutation(rows, seed, "blend", file, lap)

    starts = list(accumulate((share.rows for share in shares), initial=0))
    due = np.argsort(np.concatenate(times), kind="stable")[epoch * size - skipped :][:size]
    return [starts[file] + order(file, lap)[place] for file, lap, place in (draws[index] for index in due)]
