"""Which samples of a global batch go into which micro-batch, on which data-parallel rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nemo_aligner.batch.sample import Sample, common_prefix

# Attention copies a shared prefix's keys once per segment. This bounds the copies, in token budgets.
KEY_BUDGETS = 8


@dataclass(frozen=True)
class Limits:
    tokens: int
    units: int | None = None
    """Most samples, or pairs, in a micro-batch."""
    share: bool = True
    min_micro_batches: int = 1
    """A pipeline needs several to keep its stages busy."""


@dataclass(frozen=True)
class _Unit:
    members: list[int]
    keys: int
    alone: int
    """Rows that it takes at the start of a micro-batch."""
    following: int
    """Rows that it adds, at most, after the unit that sorts before it."""


def plan(samples: Sequence[Sample], limits: Limits, ranks: int = 1) -> list[list[list[int]]]:
    """Indices into `samples`, by rank and micro-batch. A rank may get none, and a unit over the budget runs alone.

    Units are sorted by their tokens and then cut into runs, so those with a common prefix stay together.
    """
    units = _sorted_units(samples, limits.share)
    total = sum(unit.following for unit in units)
    shares: list[list[_Unit]] = [[] for _ in range(ranks)]
    before = 0
    for unit in units:
        shares[min(int((before + unit.following / 2) * ranks / total), ranks - 1)].append(unit)
        before += unit.following
    return [_fill(share, limits) for share in shares]


def _sorted_units(samples: Sequence[Sample], share: bool) -> list[_Unit]:
    grouped: dict[tuple[str, int], list[int]] = {}
    for index, sample in enumerate(samples):
        grouped.setdefault(("sample", index) if sample.pair is None else ("pair", sample.pair), []).append(index)

    def rows(members: list[int], placed: list[int]) -> int:
        count = 0
        for done, member in enumerate(members):
            inputs, others = samples[member].inputs, placed + members[:done] if share else []
            count += len(inputs) - max((common_prefix(inputs, samples[other].inputs) for other in others), default=0)
        return count

    units: list[_Unit] = []
    for members in sorted(grouped.values(), key=lambda members: samples[members[0]].inputs.tobytes()):
        keys = sum(len(samples[member].inputs) for member in members)
        units.append(_Unit(members, keys, rows(members, []), rows(members, units[-1].members if units else [])))
    return units


def _fill(units: list[_Unit], limits: Limits) -> list[list[int]]:
    total = sum(unit.following for unit in units[1:]) + sum(unit.alone for unit in units[:1])
    planned = max(math.ceil(total / limits.tokens), limits.min_micro_batches)
    batches: list[list[int]] = []
    rows = keys = count = 0
    for unit in units:
        # A cut computes the shared prefix again, so none is made for a unit that adds nothing, or beyond the plan.
        has_its_share = rows >= total / planned and unit.following > 0 and len(batches) < planned
        full = has_its_share or count == limits.units
        fits = rows + unit.following <= limits.tokens and keys + unit.keys <= KEY_BUDGETS * limits.tokens
        if batches and fits and not full:
            batches[-1].extend(unit.members)
            rows, keys, count = rows + unit.following, keys + unit.keys, count + 1
        else:
            batches.append(list(unit.members))
            rows, keys, count = unit.alone, unit.keys, 1
    return batches
