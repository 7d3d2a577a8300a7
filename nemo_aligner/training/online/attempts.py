"""The record of one sampled response, and helpers for groups of them."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nemo_aligner.batch.sample import Sample
from nemo_aligner.losses.policy_gradient import RolloutSample
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.rewards.base import Response, Score
from nemo_aligner.rewards.logbook import Cell
from nemo_aligner.rollout.episodes.player import Episode, Prompt
from nemo_aligner.rollout.trajectory import EpisodeCounts, Trajectory

_SAVED = ("masked", "reward", "reward_parts", "logged_metrics", "extras")


def response_of(episode: Episode) -> Response:
    """An episode as rewards see it."""
    prompt, played = episode.prompt, episode.trajectory
    answer, begun = (played.messages, "") if played.messages else (played.text, prompt.context.begun)
    return Response(
        prompt.record,
        answer,
        played.sample.answer,
        begun,
        bool(played.messages),
        episode.environment,
        episode.environment_reward,
    )


@dataclass(eq=False)
class Attempt:
    """One sampled response to a prompt. Its reward, advantage and log-probs are filled in after sampling."""

    trajectory: Trajectory
    response: Response
    masked: bool
    """Whether the response gives no gradient, because it was cut off and `mask_unfinished` is on."""
    reward: Score = None
    reward_parts: dict[str, Score] = field(default_factory=dict)
    logged_metrics: dict[str, float] = field(default_factory=dict)
    extras: dict[str, Cell] = field(default_factory=dict)
    advantage: float = 1.0
    """The advantage of the whole response. Set by the methods that compare responses within a group."""
    old_logprobs: Tensor | None = None
    """The trainer's log-probs before the step's updates, if a pass has computed them."""
    reference_logprobs: Tensor | None = None

    def to_json(self) -> dict[str, Any]:
        """The trajectory and any rewards, for a checkpoint."""
        return {"trajectory": self.trajectory.to_json(), **{name: getattr(self, name) for name in _SAVED}}

    @classmethod
    def from_json(cls, saved: dict[str, Any], prompt: Prompt) -> "Attempt":
        trajectory = Trajectory.from_json(saved["trajectory"])
        return cls(trajectory, response_of(Episode(prompt, trajectory)), **{name: saved[name] for name in _SAVED})

    @property
    def sample(self) -> Sample:
        return self.trajectory.sample

    @property
    def is_trained_on(self) -> bool:
        return self.reward is not None and not self.masked

    @property
    def policy_logprobs(self) -> Tensor:
        """The old log-probs, or else the sampler's."""
        return self.trajectory.logprobs if self.old_logprobs is None else self.old_logprobs

    def log_ratio(self) -> Tensor:
        assert self.reference_logprobs is not None
        return self.policy_logprobs - self.reference_logprobs

    def to_train(self) -> RolloutSample:
        return self.sample.extended(
            RolloutSample,
            advantage=self.advantage,
            sampler_logprobs=self.trajectory.logprobs,
            old_logprobs=self.old_logprobs,
            reference_logprobs=self.reference_logprobs,
        )

    def outcome(self) -> "Outcome":
        done, gap = self.trajectory, None
        if self.old_logprobs is not None:
            gap = (done.logprobs - self.old_logprobs).abs().max().item()
        return Outcome(
            prompt_length=len(done.sample.prompt),
            length=len(done.sample.answer),
            checksum=zlib.crc32(done.generated.tobytes()),
            finished=done.finished,
            masked=self.masked,
            is_trained_on=self.is_trained_on,
            reward=self.reward,
            reward_parts=self.reward_parts,
            logged_metrics=self.logged_metrics,
            advantage=self.advantage,
            logprob_gap=gap,
            version=done.version,
            episode=done.counts,
        )


class Outcome(NamedTuple):
    """An attempt without its tokens. It is all that other ranks learn of it, for the rollout's statistics."""

    prompt_length: int
    length: int
    checksum: int
    """Equal responses have equal checksums."""
    finished: bool
    masked: bool
    is_trained_on: bool
    reward: Score
    reward_parts: dict[str, Score]
    logged_metrics: dict[str, float]
    advantage: float
    logprob_gap: float | None
    """The largest difference between the sampler's log-probs and the old ones, if those were computed."""
    version: int
    episode: EpisodeCounts | None


ResponseGroup = list[Attempt]
"""The responses to one prompt."""
Rollout = Divided[ResponseGroup]
"""A group for each prompt. A group stays on one rank of the replica that sampled it."""
Outcomes = Sequence[Sequence[Outcome]]
"""A whole rollout's outcomes, by group."""


def assign(group: ResponseGroup, advantages: Sequence[float]) -> None:
    for attempt, advantage in zip(group, advantages, strict=True):
        attempt.advantage = advantage


def outcomes_of(groups: Rollout) -> Outcomes:
    return groups.map(lambda group: [each.outcome() for each in group]).gathered()


def is_flat(group: Sequence[Attempt] | Sequence[Outcome]) -> bool:
    return len({attempt.reward for attempt in group} - {None}) < 2


def known_mean(scores: Iterable[Score]) -> float:
    known = [score for score in scores if score is not None]
    return fmean(known) if known else math.nan


class Spread(NamedTuple):
    """The mean and standard deviation of a per-token value, over all of a rollout's tokens."""

    mean: float
    std: float

    @classmethod
    def of(cls, responses: Divided[Tensor]) -> "Spread":
        moments = responses.map(lambda x: (len(x), x.double().mean().item(), x.double().var(correction=0).item()))
        lengths, means, variances = np.array(moments.gathered()).T
        mean = np.average(means, weights=lengths)
        return cls(float(mean), math.sqrt(np.average(variances + (means - mean) ** 2, weights=lengths)))

    def whiten(self, values: Tensor) -> Tensor:
        return ((values.double() - self.mean) / math.sqrt(self.std**2 + 1e-8)).float()
