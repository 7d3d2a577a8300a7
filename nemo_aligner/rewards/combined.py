"""Combines a run's rewards into a weighted sum, and overlaps their scoring with other work."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch

from nemo_aligner.data.records import Record
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.errors import AlignerError, InputError
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import World
from nemo_aligner.parallel.teams import Teams
from nemo_aligner.rewards.base import (
    ENVIRONMENTS,
    CalledReward,
    EnvironmentReward,
    PlayedIn,
    Response,
    Reward,
    Score,
    TokenReward,
    TrainerState,
)
from nemo_aligner.rewards.logbook import Cell, Logbook

LARGEST_REWARD = 1e12
"""Losses and gradient norms sum the squares of rewards in float32, whose largest number is about 3e38."""


def check_range(name: str, scores: Sequence[Score], responses: Sequence[Response]) -> None:
    """Raise if a score is NaN or beyond `LARGEST_REWARD` in size. `name` identifies its source in the message."""
    for score, response in zip(scores, responses, strict=True):
        if score is not None and not abs(score) <= LARGEST_REWARD:
            raise AlignerError(
                f"{name} returned {score:g} for {response.record.row.where}. A reward must be a number between "
                f"{-LARGEST_REWARD:g} and {LARGEST_REWARD:g}: scale it down, or return None where it does not apply"
            )


@dataclass(frozen=True)
class Verdict:
    total: Score
    """The weighted sum of the rewards that apply, or None if none does."""
    parts: dict[str, Score]
    metrics: dict[str, float]
    """The metrics that reward functions logged in the call that scored this response, through `log_metric`."""
    extras: dict[str, Cell]
    """The values that reward functions logged for this response, through `log_extra`."""


class _Part(NamedTuple):
    """One reward's part of a `Verdict`."""

    score: Score
    metrics: dict[str, float]
    extras: dict[str, Cell]


def _parts(scores: Sequence[Score], book: Logbook | None = None) -> list[_Part]:
    metrics, columns = (book.means(), book.columns) if book else ({}, {})
    return [
        _Part(score, metrics, {name: x[index] for name, x in columns.items()}) for index, score in enumerate(scores)
    ]


class Rewards:
    def __init__(
        self, rewards: Sequence[Reward], weights: Sequence[float] | None = None, played_in: PlayedIn | None = None
    ) -> None:
        """An environment's own reward comes last, with weight 1."""
        self.weights = [1.0] * len(rewards) if weights is None else list(weights)
        self._has_environment = bool(played_in)
        if len(self.weights) != len(rewards):
            raise InputError(
                f"reward.weights has {len(self.weights)} entries for {len(rewards)} reward(s); give one each"
            )
        if played_in and played_in.reward_name:
            rewards, self.weights = [*rewards, EnvironmentReward(played_in.reward_name)], [*self.weights, 1.0]
        self.members = rewards
        if not any(self.weights):
            raise InputError("reward.weights are all 0, so nothing is learned; raise one")
        names = [reward.name.strip("<>") for reward in rewards]
        self.names = [name if Counter(names)[name] == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]

    def check(self, records: Sequence[Record]) -> None:
        """Refuse rows that a reward could not score."""
        self.check_fields([name for record in records for name in record.row.fields])
        for record in records:
            self.check_row(record)

    def check_row(self, record: Record) -> None:
        for reward in self.members:
            reward.check_row(record)

    def check_fields(self, names: Sequence[str]) -> None:
        for reward in self.members:
            reward.check_fields([*names, ENVIRONMENTS] if self._has_environment else names)

    def start(self, world: World, layout: LayoutSettings, dtype: torch.dtype) -> None:
        self._world = world
        for reward in self.members:
            reward.start(world, layout, dtype)

    def advance(self, state: TrainerState) -> None:
        for reward in self.members:
            reward.trainer_state = state

    def score(self, responses: Sequence[Response]) -> list[Verdict]:
        """Collective. Score a list that every rank has. Only the first rank calls reward functions."""
        return self.score_each(Divided.of(responses, self._world.group)).gathered()

    def score_each(
        self, responses: Divided[Response], teams: Teams | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Divided[Verdict]:
        """Collective. The first rank of each team calls the functions, while all run the models and `meanwhile`.

        With an environment, the ranks that played the episodes call them instead.
        """
        named = dict(zip(self.names, self.members, strict=True))
        called = {name: each for name, each in named.items() if isinstance(each, CalledReward)}
        models = {name: each for name, each in named.items() if isinstance(each, TokenReward)}
        placed = cache(partial(self._placed, responses, teams))
        given = {name: placed(each.whole_batch) for name, each in called.items()}

        def on_every_rank() -> dict[str, Divided[Score]]:
            if self._world.device.type == "cuda":
                torch.cuda.set_device(self._world.device)  # the current device is per thread
            if meanwhile:
                meanwhile()
            return {name: each.scores(responses) for name, each in models.items()}

        pending = {name: each.submit(given[name].own) for name, each in called.items() if given[name].own}
        found, failure = {}, None
        with ThreadPoolExecutor(1) as beside:
            rest = beside.submit(on_every_rank).result if pending else on_every_rank
            try:
                found = {name: _parts(scores(), called[name].logbook) for name, scores in pending.items()}
            except AlignerError as error:
                failure = error
            columns = {name: _parts(scores.own) for name, scores in rest().items()}
        try:
            responses.ranks.raise_any(failure)
            columns |= {name: given[name].holding(found.get(name, ())).moved(responses.owners).own for name in called}
            return responses.holding(responses.ranks.each_does(lambda: self._verdicts(responses.own, columns)))
        except AlignerError as error:
            error.is_from_reward = True
            raise

    def _placed(self, responses: Divided[Response], teams: Teams | None, whole_batch: bool) -> Divided[Response]:
        if whole_batch:
            return responses.map(lambda each: replace(each, environment=None)).moved(0)
        if self._has_environment:
            return responses
        return teams.on_first_ranks(responses) if teams else responses.moved(0)

    def _verdicts(self, responses: Sequence[Response], columns: dict[str, list[_Part]]) -> list[Verdict]:
        for name in self.names:
            check_range(f"the reward '{name}'", [part.score for part in columns[name]], responses)
        verdicts = [
            Verdict(
                self._total([part.score for part in parts]),
                {name: part.score for name, part in zip(self.names, parts, strict=True)},
                {name: value for part in parts for name, value in part.metrics.items()},
                {name: value for part in parts for name, value in part.extras.items()},
            )
            for parts in zip(*(columns[name] for name in self.names), strict=True)
        ]
        terms = " + ".join(f"{weight:g} * '{name}'" for weight, name in zip(self.weights, self.names, strict=True))
        check_range(f"the weighted sum {terms} (reward.weights)", [each.total for each in verdicts], responses)
        return verdicts

    def _total(self, scores: Sequence[Score]) -> Score:
        terms = [
            weight * score for weight, score in zip(self.weights, scores, strict=True) if weight and score is not None
        ]
        return sum(terms) if terms else None
