"""The reward interface that algorithms use, and the reward settings."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from nemo_aligner.batch.sample import Ints
from nemo_aligner.config.settings import Settings, Timeout
from nemo_aligner.console import log
from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.data.records import Answer, Messages, Record
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.errors import InputError
from nemo_aligner.losses.reward import merge
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rewards.logbook import Logbook

Score = float | None
"""A reward's score. None means that the reward does not apply to the response."""
PendingScores = Callable[[], list[Score]]
ENVIRONMENTS = "environments"
"""The argument in which a reward function gets the episodes' environment objects."""


class ClassifierSettings(Settings):
    label: str | None = None
    """The Transformers classifier label whose logit is the reward. Unset: its only logit, or logit 1 minus logit 0."""
    batch_size: PositiveInt = 16
    """Texts per forward pass, when the reward is a Transformers classifier."""


class MergeSettings(Settings):
    attribute_weights: list[float] | None = None
    """Weights that combine a reward model's attributes into one score. Unset: the weights saved with the model."""


class Standardization(Settings):
    enable: bool = False
    """Standardise each reward r to (r - mean) / std. A critic that starts from the reward model is scaled likewise."""
    mean: float | None = None
    """The mean to subtract from rewards. Reward-model training logs it as `val/rewards_all_mean`."""
    std: PositiveFloat | None = None
    """The standard deviation to divide rewards by. Reward-model training logs it as `val/rewards_all_std`."""

    @model_validator(mode="after")
    def _complete(self) -> "Standardization":
        if self.enable and (self.mean is None or self.std is None):
            raise ValueError("set both mean and std; the reward model's run logs them as val/rewards_all_{mean,std}")
        return self

    def mean_and_std(self) -> tuple[float, float]:
        return (self.mean or 0.0, self.std or 1.0) if self.enable else (0.0, 1.0)


class JudgeSettings(Settings):
    url: str | None = None
    """The base address of an OpenAI-style API, such as `http://host:8000/v1`. It is sent the prompts and responses."""
    model: str | None = None
    """The judge's name at that address."""
    rubric: str | None = None
    """What makes a response good, in your own words."""
    best_score: PositiveFloat = 10.0
    """The judge grades from 0 to this. The reward is the grade divided by it."""
    fields: list[str] = []  # noqa: RUF012
    """Fields of the row that the judge also sees, such as a reference answer."""
    request: dict[str, Any] = {"temperature": 0}  # noqa: RUF012
    """More fields of each request, such as `max_tokens`. A null one is left out."""
    concurrency: PositiveInt = 16
    """The most requests in flight at once, in the whole job."""
    retry_seconds: NonNegativeFloat = 120.0
    """How long a request is repeated after a rate limit, a server error or a lost connection."""


class RewardSettings(ClassifierSettings):
    source: str | list[str] | None = None
    """`--reward`: a reward model or Transformers classifier (folder or hub name), `file.py:function`,
    `http://host:port`, `math` or `judge`; or a list of these.
    """
    weights: list[float] | None = None
    """The weight of each reward in `source`. Unset: 1 each. A reward with weight 0 is only logged."""
    timeout: Timeout = 300.0
    """Seconds that a reward function may take for a rollout, or the judge for a reply. After that, the run stops."""
    retries: NonNegativeInt = 3
    """How many times to retry a reward function that raises. The wait starts at 1 s and doubles, up to 30 s."""
    attribute_weights: list[float] | None = None
    """Weights that combine a reward model's attributes into one score. Unset: the weights saved with the model."""
    standardization: Standardization = Standardization()
    judge: JudgeSettings = JudgeSettings()


@dataclass(frozen=True)
class Response:
    record: Record
    text: Answer | None
    """The response to score. If None, the record's own text is scored."""
    token_ids: Sequence[int] | Ints = ()
    begun: str = ""
    """The reasoning tag that a sampled response's chat template had opened, such as `<think>`."""
    is_episode: bool = False
    environment: Any = None
    """The object that the episode was played in. It cannot leave its rank."""
    environment_reward: Score = None

    @property
    def whole_text(self) -> Answer | None:
        """The answer with the reasoning tag that its prompt opened, as a reward model reads it."""
        return self.begun + self.text if isinstance(self.text, str) else self.text

    def readable_by(self, encoder: Encoder) -> "Response":
        """This response or, if a reward model's template cannot write the episode, the same as plain messages.

        A model can write what no template allows, such as a malformed call, and that must not stop a run.
        """
        if not (self.is_episode and isinstance(self.text, list)):
            return self
        try:
            encoder.scored(self.record, self.text)
        except InputError:
            return replace(self, record=replace(self.record, tools=None), text=_as_plain_dialogue(self.text))
        return self


def _as_plain_dialogue(messages: Messages) -> Messages:
    """Calls become JSON in the assistant's text, and their results a user's message."""

    def words(message: dict[str, Any]) -> str:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        return "\n".join(filter(None, [message["content"], *calls]))

    turns = groupby(messages, lambda each: "assistant" if each["role"] == "assistant" else "user")
    return [{"role": role, "content": "\n".join(map(words, same))} for role, same in turns]


def short_name(files: ModelFiles) -> str:
    """A model's short name, for metrics. A run's `model/` folder takes the run's name."""
    path = Path(files.location)
    return path.parent.name if path.name == "model" else path.name


@dataclass(frozen=True)
class TrainerState:
    """The subset of TRL's `TrainerState` that reward schedules need: optimiser updates so far, and in total."""

    global_step: int = 0
    max_steps: int = 0


class Reward:
    """The base class of rewards. The constructor validates, and `start` loads anything heavy."""

    name: str
    """The reward's name in messages and metrics."""
    row_check: tuple[bool, ...] | None = None
    """The options that affect the outcome of `check_row`. They are part of the data cache's key."""
    trainer_state = TrainerState()
    world: World

    def check_fields(self, names: Sequence[str]) -> None:
        """Before training, raise if the data lacks a field that the reward needs. `names` are all the rows' fields."""

    def check_row(self, record: Record) -> None:
        """Raise if responses to this row could not be scored. Every row is checked before training."""

    def start(self, world: World, layout: LayoutSettings, dtype: torch.dtype) -> None:
        self.world = world


class CalledReward(Reward, ABC):
    """A reward that one rank of each replica calls, with the replica's responses. It uses no collectives."""

    whole_batch = False
    """If true, only the job's first rank calls it, with all responses."""
    logbook: Logbook | None = None
    """What the reward logged about the most recently submitted responses."""

    @abstractmethod
    def submit(self, responses: Sequence[Response]) -> PendingScores:
        """Start scoring, and return a function that gives the scores, so that other work can overlap."""


class TokenReward(Reward, ABC):
    """A model that scores token ids, on all ranks together. It can be served."""

    encoder: Encoder
    attribute_weights: list[float]
    vocab_size: int
    max_length: int
    title = "the reward model"
    """What a warning calls it."""
    _first_cut: str | None = None

    @abstractmethod
    def encode(self, response: Response) -> Ints:
        """The token ids that the model scores, truncated to the last `max_length`."""

    @abstractmethod
    def rate_each(self, rows: Divided[Ints]) -> Divided[list[float]]:
        """Collective. Each row's unmerged scores, one per attribute."""

    def rate(self, rows: Sequence[Ints]) -> Tensor:
        """Collective. The unmerged scores, `[rows, attributes]`, on every rank."""
        return torch.tensor(self.rate_each(Divided.of(rows, self.world.group)).gathered())

    def attributes(self, responses: Sequence[Response]) -> Tensor:
        return self.rate([self.encode(response) for response in responses])

    def scores(self, responses: Divided[Response]) -> Divided[Score]:
        """Collective. Each rank tokenises its own responses."""
        rows = responses.ranks.each_does(
            lambda: responses.map(lambda each: self.encode(each.readable_by(self.encoder)))
        )
        for where in filter(None, responses.ranks.gather_objects(self._first_cut)):
            self.warn_of_cut(where)  # only the first rank is heard
        return self.rate_each(rows).map(lambda each: merge(torch.tensor([each]), self.attribute_weights).item())

    def warn_of_cut(self, where: str) -> None:
        """Say, once, that a text was too long."""
        if not self._first_cut:
            log.warning("%s reads the last %d tokens of longer texts: %s", self.title, self.max_length, where)
            self._first_cut = where


class PlayedIn(Protocol):
    """What rewards need to know of an environment."""

    reward_name: str | None


class EnvironmentReward(CalledReward):
    """Reads the reward that the environment gave when the episode ended."""

    def __init__(self, name: str) -> None:
        self.name = name

    def submit(self, responses: Sequence[Response]) -> PendingScores:
        return lambda: [each.environment_reward for each in responses]
