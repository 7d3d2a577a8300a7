"""Which samples of a global batch go into which micro-batch, on which data-parallel rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nemo_aligner.batch.sample import Sample, common_prefix

# Attention copies a shared prefix's keys once per segment. This bounds the copies, in token budgets.
KEY_BUDGETS = 8


class Costs(NamedTuple):
    """In units of one row's way through the layers' matrices."""

    target: float = 0.0
    """The head's work for one target."""
    key: float = 0.0
    """One row's attention to one key."""


@dataclass(frozen=True)
class Limits:
    tokens: int
    units: int | None = None
    """Most samples, or pairs, in a micro-batch."""
    share: bool = True
    min_micro_batches: int = 1
    """A pipeline needs several to keep its stages busy. It gets up to twice as many, while they stay large enough."""
    costs: Costs = Costs()


@dataclass(frozen=True)
class _Unit:
    members: list[int]
    keys: int
    alone: int
    """Rows that it takes at the start of a micro-batch."""
    following: int
    """Rows that it adds, at most, after the unit before it."""
    cost: float
    """Of those rows."""


def plan(samples: Sequence[Sample], limits: Limits, ranks: int = 1) -> list[list[list[int]]]:
    """Indices into `samples`, by rank and micro-batch. A rank may get none, and a unit over the budget runs alone.

    Units stay sorted by their tokens, so those with a common prefix are neighbours.
    """
    grouped: dict[tuple[str, int], list[int]] = {}
    for index, sample in enumerate(samples):
        grouped.setdefault(("sample", index) if sample.pair is None else ("pair", sample.pair), []).append(index)
    planner = _Planner(samples, limits)
    units = planner.in_a_row(sorted(grouped.values(), key=lambda members: samples[members[0]].inputs.tobytes()))
    return [planner.micro_batches(share) for share in planner.divide(units, ranks)]


@dataclass(frozen=True)
class _Planner:
    samples: Sequence[Sample]
    limits: Limits

    def in_a_row(self, groups: Sequence[list[int]]) -> list[_Unit]:
        units: list[_Unit] = []
        for members in groups:
            keys = sum(len(self.samples[member].inputs) for member in members)
            following, cost = self._adds(members, units[-1].members if units else [])
            units.append(_Unit(members, keys, self._adds(members, [])[0], following, cost))
        return units

    def _adds(self, members: list[int], placed: list[int]) -> tuple[int, float]:
        rows, cost, costs = 0, 0.0, self.limits.costs
        for done, member in enumerate(members):
            inputs, others = self.samples[member].inputs, placed + members[:done] if self.limits.share else []
            fresh = len(inputs) - max((common_prefix(inputs, self.samples[each].inputs) for each in others), default=0)
            rows += fresh
            cost += fresh * (1 + costs.key * (len(inputs) - fresh / 2)) + costs.target * len(
                self.samples[member].sources
            )
        return rows, cost

    def divide(self, units: list[_Unit], count: int) -> list[list[_Unit]]:
        """Cutting the row keeps groups together, and dealing out the costliest first evens out unrelated units.

        Of the two, the one whose costliest part is the cheaper.
        """
        if count == 1:
            return [units]
        total, before, cut = _cost(units), 0.0, []
        for unit in units:
            cut.append(min(int((before + unit.cost / 2) * count / total), count - 1))
            before += unit.cost
        loads, dealt = [0.0] * count, [0] * len(units)
        for index in sorted(range(len(units)), key=lambda index: -units[index].cost):
            dealt[index] = loads.index(min(loads))
            loads[dealt[index]] += units[index].cost

        def parts(places: list[int]) -> list[list[_Unit]]:
            groups: list[list[list[int]]] = [[] for _ in range(count)]
            for unit, place in zip(units, places, strict=True):
                groups[place].append(unit.members)
            return list(map(self.in_a_row, groups))

        return min(parts(cut), parts(dealt), key=lambda option: max(map(_cost, option)))

    def micro_batches(self, units: list[_Unit]) -> list[list[int]]:
        least, budget = self.limits.min_micro_batches, self.limits.tokens
        if least == 1:
            return self._fill(units)
        rows = sum(unit.following for unit in units)
        count = max(least, min(2 * least, 4 * rows // budget), math.ceil(rows / budget))
        parts = sorted(self.divide(units, count), key=_cost)
        # Stages idle during the first and the last micro-batch, and whenever sizes jump.
        return [batch for part in parts[::2] + parts[1::2][::-1] for batch in self._fill(part)]

    def _fill(self, units: list[_Unit]) -> list[list[int]]:
        limits, total = self.limits, sum(unit.following for unit in units)
        planned = math.ceil(total / limits.tokens)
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


def _cost(units: Sequence[_Unit]) -> float:
    return sum(unit.cost for unit in units)
