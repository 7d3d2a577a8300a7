"""What the loop asks of an algorithm, and what it gives one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from nemo_aligner.batch.sample import Sample
from nemo_aligner.data.dataset import Dataset, Item, LengthRule, Rows, Splits
from nemo_aligner.data.encoder import Encoder
from nemo_aligner.engine.base import Engine, Training
from nemo_aligner.engine.create import compute_dtype, create_engine
from nemo_aligner.engine.schedule import Schedule
from nemo_aligner.engine.settings import EngineSettings
from nemo_aligner.losses.base import Loss, Metrics
from nemo_aligner.models.hub import ModelFiles
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.mesh import World
from nemo_aligner.training.settings import RunSettings

C = TypeVar("C", bound=RunSettings)


@dataclass(frozen=True)
class Given:
    """What a Python caller passed as objects, which settings cannot hold."""

    rows: Mapping[str, Rows] = field(default_factory=dict)
    reward: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Step(Generic[Item]):
    number: int
    """From 1."""
    items: Sequence[Item]
    upcoming: Iterator[Sequence[Item]]
    """The batches after this one. Looking at them does not use them up."""


@dataclass(frozen=True)
class Example:
    """Generated text, for the logs."""

    prompt: str
    response: str
    reward: float


@dataclass(frozen=True)
class Report:
    metrics: Metrics
    """Without a prefix, a name goes under `train/` or `val/`."""
    tokens: int = 0
    examples: Sequence[Example] = ()


class Algorithm(ABC, Generic[C, Item]):
    """Every rank runs the same algorithm on the same whole batch; engines divide the work.

    The constructor reads the settings and the data, and refuses mistakes. No weights load before `start`.
    """

    schema: ClassVar[type[RunSettings]]
    source: ModelSource
    datasets: dict[str, Dataset[Item]]
    """`train`, and any validation sets."""

    def __init__(self, settings: C, world: World, given: Given) -> None:
        self.settings, self.world, self.given = settings, world, given
        self.dtype = compute_dtype(settings.trainer.precision, world.device)
        self.splits = Splits(settings.model.data, given.rows)
        files = ModelFiles(str(settings.pretrained_checkpoint.restore_from_path))
        self.source = self.open_model(files)
        settings.model.check(self.source.spec, world.group.size)
        self.encoder = Encoder(files.tokenizer(), settings.model.data, files.stop_ids())
        limits = (settings.model.encoder_seq_length, settings.model.data.max_seq_length, self.source.spec.max_positions)
        self.sequence_length = min(limit for limit in limits if limit)
        self.engines: dict[str, Engine] = {}
        """Everything that a checkpoint must hold. `model` is the one exported."""

    def open_model(self, files: ModelFiles) -> ModelSource:
        return ModelSource.language_model(files)

    @property
    def batch_size(self) -> int:
        """Items in a step."""
        return self.settings.model.global_batch_size

    @abstractmethod
    def start(self, batch_sizes: Sequence[int]) -> None:
        """Create the engines, for a run whose steps have these numbers of items."""

    @abstractmethod
    def step(self, step: Step[Item]) -> Report: ...

    @abstractmethod
    def validate(self, items: Sequence[Item]) -> Report: ...

    def prepare_export(self) -> dict[str, Any]:
        """Called before the tokenizer is saved. Returns additions to the exported config.json."""
        return {}

    def length_rule(self, reserved: int = 0) -> LengthRule:
        return LengthRule(self.settings.model.data, self.sequence_length - reserved, self.source.spec.vocab_size)

    def add_engine(self, name: str, source: ModelSource, settings: EngineSettings, updates: int | None) -> Engine:
        """An engine that will be updated `updates` times or, with None, a frozen one."""
        training = None
        if updates is not None:
            schedule = Schedule(settings.optim, updates)
            training = Training(settings, schedule, self.settings.loop.gradient_clip_val, self.settings.model.seed)
        self.engines[name] = create_engine(source, settings, self.world, self.dtype, training)
        return self.engines[name]


class OfflineAlgorithm(Algorithm[C, Sequence[Sample]]):
    """Data plus a loss: an item is a row's samples, and a step is one update."""

    loss: Loss[Any]

    def start(self, batch_sizes: Sequence[int]) -> None:
        self.model = self.add_engine("model", self.source, self.settings.model, updates=len(batch_sizes))

    def step(self, step: Step[Sequence[Sample]]) -> Report:
        samples = [sample for item in step.items for sample in item]
        return Report(self.model.update(samples, self.loss), tokens=sum(len(sample.tokens) for sample in samples))

    def validate(self, items: Sequence[Sequence[Sample]]) -> Report:
        return Report(self.model.evaluate([sample for item in items for sample in item], self.loss))
