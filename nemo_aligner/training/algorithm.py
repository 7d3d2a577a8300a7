"""`Algorithm`, the base class of every training method, and the records that it exchanges with the loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from operator import or_
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from nemo_aligner.batch.sample import Sample
from nemo_aligner.data.dataset import Conversion, Dataset
from nemo_aligner.data.encode.answers import Answers
from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.data.encode.formats import ChatFormat
from nemo_aligner.data.encode.lengths import LengthRule
from nemo_aligner.data.heartbeat import Pulse
from nemo_aligner.data.order import Position
from nemo_aligner.data.preparer import Preparer
from nemo_aligner.data.records import Record
from nemo_aligner.data.row_counts import Item
from nemo_aligner.data.splits import Records, Rows, split_records
from nemo_aligner.engine.base import Engine, Training
from nemo_aligner.engine.checks import check_training
from nemo_aligner.engine.create import compute_dtype, create_engine
from nemo_aligner.engine.learning_rate import DefaultRates, with_learning_rate
from nemo_aligner.engine.schedule import Schedule
from nemo_aligner.errors import InputError
from nemo_aligner.losses.base import Metrics
from nemo_aligner.models.added_tokens import add_tokens
from nemo_aligner.models.chat_template import tokenizer_with_template
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.models.info import ModelInfo
from nemo_aligner.models.lora.adapters import adapt, without_idle_adapters
from nemo_aligner.models.lora.unlearnt_tokens import unlearnt_tokens
from nemo_aligner.models.opening import open_files
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rollout.base import Sampler
from nemo_aligner.rollout.episodes.toolbox import GivenTools
from nemo_aligner.rollout.responder import Responder
from nemo_aligner.rollout.settings import GenerationSettings
from nemo_aligner.runs.logs import Example
from nemo_aligner.seeds import numbered_seeds
from nemo_aligner.training.roles import Role, StepOutline, check_roles
from nemo_aligner.training.settings import RunSettings, default_chat_tokens
from nemo_aligner.training.stopwatch import Stopwatch

C = TypeVar("C", bound=RunSettings)
T = TypeVar("T")


@dataclass(frozen=True)
class Given:
    """Python objects from the caller, such as in-memory rows and functions, which the settings cannot hold."""

    rows: Mapping[str, Rows] = field(default_factory=dict)
    rewards: Sequence[str | Callable[..., Any]] = ()
    """All the reward sources, if any of them is a Python function. Otherwise they are in `reward.source`."""
    expert: Rows | None = None
    loss: Callable[..., Any] | None = None
    expert_loss: Callable[..., Any] | None = None
    tools: GivenTools = GivenTools()
    hooks: Collection[str] = ()
    """The methods that the caller's callbacks have, such as `on_step`."""
    base_name: str | None = None
    """The start model's own name, if its folder was made from loaded objects and only links to those weights."""
    inspector: Callable[["Algorithm[Any, Any]", str, Record, Any], None] | None = None
    """A callback that the `inspect` command sets, to see each usable row's split, record and item. When it is set,
    nothing will be trained, so the algorithm need not require a reward or expert data.
    """
    defaulted_keys: Collection[str] = ()
    """The config keys that the caller left at their defaults."""


@dataclass(frozen=True)
class Step(Generic[Item]):
    """The input to one training step: its batch, and where it is in the run."""

    number: int
    """The step's number, counted from 1."""
    items: Sequence[Item]
    upcoming: Callable[[], Iterator[Sequence[Item]]]
    """Gives the batches after this one. Reading them does not advance the run's position in the data."""
    position: Position
    """The position in the data where this step's items begin."""


@dataclass(frozen=True)
class Report:
    """The result of a step or a validation: metrics, the number of tokens processed, and example responses to log."""

    metrics: Metrics
    """A name without a prefix is logged under `train/` or `val/`."""
    tokens: int = 0
    examples: Sequence[Example] = ()
    earlier_seconds: float = 0.0
    """Seconds spent on this step's behalf in `look_ahead`. They are added to the step's time."""


def length_limit(settings: RunSettings, model: ModelInfo) -> int:
    limits = (settings.model.encoder_seq_length, settings.model.data.max_seq_length, model.max_positions)
    return min(limit for limit in limits if limit)


class Algorithm(ABC, Generic[C, Item]):
    """The base class of a training method: it prepares the data, creates the models and carries out each step.

    Every rank runs the same algorithm on the same whole batch; the engines divide the work. The constructor reads and
    validates the settings and the data. No weights are loaded before `start`.
    """

    schema: ClassVar[type[RunSettings]]
    source: ModelSource
    datasets: dict[str, Dataset[Item]]
    """The `train` set and any validation sets, by split name."""
    policy: Engine
    reference: Engine | None = None
    takes_reward_models: ClassVar[bool] = False
    """Whether the start model may have a scalar head in place of a language head."""
    takes_loss: ClassVar[bool] = False
    """Whether a function given to the trainer as `loss` can replace the method's own."""
    chance_loss = math.inf
    """The loss of uniform guessing, if that is defined. A run whose loss rises far above it has diverged."""

    def __init__(self, settings: C, world: World, given: Given) -> None:
        self.settings, self.world, self.given = settings, world, given
        self.dtype = compute_dtype(settings.trainer.precision, world.device)
        pulse, watch = Pulse(world.gather_unless_signalled), given.inspector and partial(given.inspector, self)
        self._preparer = Preparer(settings.model.data, pulse, watch)
        self.records = split_records(settings.model.data, given.rows)
        if "train" not in self.records:
            raise InputError("no training data was given; pass --train FILE")
        files = open_files(settings.pretrained_checkpoint.required())
        files.location = given.base_name or files.location
        self.source = self.open_policy(files, settings)
        check_training(settings.model, self.source, world.group.size)
        self.settings = self.with_learning_rates(settings, given, self.source.info)
        self.encoder = self.open_encoder(files)
        self.sequence_length = length_limit(settings, self.source.info)
        self._roles: dict[str, Role] = {}
        self._start_models: list[tuple[Role, ModelSource]] = []
        self.models: dict[str, Engine] = {}
        """The engines that `start` creates, by role."""
        self.checkpointed: dict[str, Engine] = {}
        """Those of `models` that checkpoints save. `model` is the one that is exported."""
        self.rereads: dict[str, ModelSource] = {}
        """LoRA bases, references and teachers, which a resumed run reads from their files and checks by fingerprint."""
        self.should_stop: Callable[[], bool] = lambda: False
        """Whether the run must stop. Collective, and set by the loop. Long work in `look_ahead` should poll it."""
        self.cleanup = ExitStack()
        """Resources to close when the run ends, whether or not it succeeds."""
        self.stopwatch = Stopwatch()

    @classmethod
    def variant(cls, settings: C) -> "type[Algorithm[Any, Any]]":
        """The class that carries out these settings. Override it if a key chooses another form of the method."""
        return cls

    def open_encoder(self, files: ModelFiles) -> Encoder:
        """Build the encoder, and grow the embeddings of `source` by a row for each added token."""
        model = self.settings.model
        tokenizer = tokenizer_with_template(files, model.data.chat_template, model.peft.restore_from_path)
        self.source = add_tokens(self.source, tokenizer, model.data, model.peft.restore_from_path)
        return Encoder(tokenizer, model.data, files.stop_ids(), default_chat_tokens(self.settings))

    def prepare_data(
        self,
        convert: Callable[[Record], T],
        kind: type[T],
        *,
        depends_on: Mapping[str, Any] | None = None,
        records: Mapping[str, Records] | None = None,
        **options: Any,
    ) -> dict[str, Dataset[T]]:
        """Convert each split's records into a dataset of items of type `kind`, using the cache. Collective.

        The cache key covers the rows, `model.data`, the tokenizer, the length limit and this package's code. Pass
        anything else that `convert` reads in `depends_on`, as JSON values. An algorithm from outside the package is
        cached only if it passes `depends_on`, which should include a version of its own code. `options` are further
        fields of `Conversion`.
        """
        key = {
            "algorithm": (type(self).__module__, type(self).__qualname__, convert.__name__),
            "encoder": self.encoder.fingerprint,
            "limits": (self.sequence_length, self.source.info.vocab_size),
            "depends on": depends_on,
        }
        is_keyed = depends_on is not None or type(self).__module__.startswith("nemo_aligner.")
        options = {"chat_format": self.encoder.formats.of, **options}
        conversion = Conversion(convert, kind, key if is_keyed else None, **options)
        splits = self.records if records is None else records
        return {split: self._preparer.prepare(split, each, conversion) for split, each in splits.items()}

    @cached_property
    def answers(self) -> Answers:
        return Answers(self.encoder, self.length_rule())

    @classmethod
    def open_policy(cls, files: ModelFiles, settings: C) -> ModelSource:
        keys, open_ = settings.model, ModelSource.open if cls.takes_reward_models else ModelSource.language_model
        return open_(files, keys.implementation, keys.encoder_seq_length).with_quantization(keys.quantization)

    @classmethod
    def planned_policy(cls, settings: C) -> ModelSource:
        """The dry run's stand-in for `source`. It loads the tokenizer only if `added_tokens` changes its size."""
        source, data = (
            cls.open_policy(open_files(settings.pretrained_checkpoint.required()), settings),
            settings.model.data,
        )
        return add_tokens(source, source.files.tokenizer(), data) if data.added_tokens else source

    @classmethod
    def needs_reference(cls, settings: C) -> bool:
        """Whether the run holds a frozen copy of the start model."""
        return False

    @classmethod
    def roles(cls, settings: C, given: Given, policy: ModelSource, tokenizer: Any) -> list[Role]:
        """Declare the run's models, the policy first. `start` creates them, and the dry run estimates their memory.

        `tokenizer` is the policy's, or None in a dry run, which may have nothing but configs.
        """
        reference = [Role("reference", policy, "reference")] if cls.needs_reference(settings) else []
        return [Role("model", policy, "trained"), *reference]

    @classmethod
    def step_outline(cls, settings: C, given: Given) -> StepOutline:
        return StepOutline(settings.model.global_batch_size)

    def declare_roles(self) -> dict[str, Role]:
        """This run's roles by name, with their layouts checked. Call it only once `source` has its final head."""
        if not self._roles:
            roles = self.roles(self.settings, self.given, self.source, self.encoder.tokenizer)
            check_roles(roles[1:], dict(self.settings), self.world.group.size)  # the constructor checked the policy's
            self._roles = {role.name: role for role in roles}
        return self._roles

    @classmethod
    def default_rates(cls, settings: C, given: Given) -> dict[str, DefaultRates]:
        """The defaults for an unset `optim.lr`, by the settings section of each trained model."""
        return {"model": settings.rates}

    @classmethod
    def with_learning_rates(cls, settings: C, given: Given, policy: ModelInfo) -> C:
        """Return the settings with each unset learning rate filled in for a policy of this size."""
        sections = cls.default_rates(settings, given).items()
        return settings.model_copy(
            update={x: with_learning_rate(getattr(settings, x), rates, policy) for x, rates in sections}
        )

    @property
    def batch_size(self) -> int:
        """The number of items in a step."""
        return self.settings.model.global_batch_size

    def samples_of(self, item: Any) -> Sequence[Sample]:
        """The token sequences in one row's item, for `inspect`. In a pair, the chosen one comes first."""
        return item

    def planned_updates(self, role: str, batch_sizes: Sequence[int]) -> int:
        """The number of updates that a trained model gets in the whole run: the length of its schedule."""
        return len(batch_sizes)

    def start(self, batch_sizes: Sequence[int]) -> None:
        """Create an engine for each declared role. `batch_sizes` holds the number of items in each step of the run."""
        for role, source in self.start_models():
            self._create(role, source, batch_sizes)
        self.policy, self.reference = self.models["model"], self.models.get("reference")

    def start_models(self) -> list[tuple[Role, ModelSource]]:
        """Each role that needs an engine, and its model with adapters. A bad adapter fails here, before loading."""
        if not self._start_models:
            for role in self.declare_roles().values():
                if role.kind != "reward":
                    policy = self._start_models[0][1] if self._start_models else self.source
                    self._start_models.append((role, self._start_model(role, policy)))
        return self._start_models

    def _start_model(self, role: Role, policy: ModelSource) -> ModelSource:
        """A role's model at step 0, with its adapters. `policy` is the policy's, with its own."""
        seed = self.settings.model.seed
        match role.kind:
            case "trained":
                peft = getattr(self.settings, role.section).peft
                has_rows = role.name == "model" and peft.trains_new_tokens
                unlearnt = unlearnt_tokens(role.source, self.encoder, self.chat_format) if has_rows else ()
                return adapt(role.source, peft, seed, role.section, unlearnt)
            case "reference":
                return without_idle_adapters(policy)
            case "snapshot":
                return policy
        return role.source

    def _create(self, role: Role, source: ModelSource, batch_sizes: Sequence[int]) -> None:
        keys, training = getattr(self.settings, role.section), None
        if role.trained:
            schedule = Schedule(keys.optim, self.planned_updates(role.name, batch_sizes))
            training = Training(keys, schedule, self.settings.loop.gradient_clip_val, self.settings.model.seed)
        peers = self.checkpointed.values() if role.may_share_base else ()
        self.models[role.name] = create_engine(source, keys, self.world, self.dtype, training, peers)
        if is_saved := replace(role, source=source).is_saved:
            self.checkpointed[role.name] = self.models[role.name]
        if source.info.has_adapters or not is_saved:
            self.rereads[role.name] = source

    def look_ahead(self, batches: Iterable[Sequence[Item]], saved: Mapping[str, Tensor]) -> None:
        """A hook that runs after `start` and before a checkpoint is loaded, so the engines hold the start weights.

        `batches` are the remaining training batches and then the validation sets. `saved` is what `saved_tensors`
        returned for the checkpoint being resumed, and is empty for a new run.
        """

    def before_save(self, run_folder: Path, step: int, kept: Sequence[int]) -> None:
        """Save state that another process holds, such as a remote critic. `kept` lists the checkpointed steps."""

    def saved_tensors(self) -> dict[str, Tensor]:
        """Algorithm state to put in a checkpoint besides the engines. Only the first rank's is written."""
        return {}

    @abstractmethod
    def step(self, step: Step[Item]) -> Report: ...

    @abstractmethod
    def validate(self, items: Sequence[Item]) -> Report: ...

    def all_datasets(self) -> Mapping[str, Dataset[Any]]:
        """Every dataset that the run reads: `datasets`, plus any extra ones such as CHORD's expert data."""
        return self.datasets

    @property
    def chat_format(self) -> ChatFormat:
        """The chat template and stop tokens that the run's data is encoded with, and that the export will use."""
        return reduce(or_, (dataset.chat_format for dataset in self.all_datasets().values()))

    def prepare_export(self, tokenizer: Any, stop_ids: Sequence[int]) -> dict[str, Any]:
        """Return extra entries for the exported config.json. May also modify the tokenizer before it is saved."""
        return {}

    def timed(self, phase: str) -> AbstractContextManager[None]:
        """Time a `with` block. Within a step, its seconds are logged as `train/time_<phase>`."""
        return self.stopwatch.timed(phase)

    def length_rule(self, reserved: int = 0) -> LengthRule:
        return LengthRule(self.settings.model.data, self.sequence_length - reserved, self.source.info.vocab_size)

    def seeds(self, *occasion: int | str) -> Iterator[int]:
        """Yield one sampling seed per response, derived from the run's seed, `occasion` and the response's index."""
        return numbered_seeds(self.settings.model.seed, *occasion)

    def responder_for(self, engine: Engine, settings: GenerationSettings, sampler: Sampler | None = None) -> Responder:
        return Responder(engine, self.world, self.settings.model, settings, self.encoder, self.sequence_length, sampler)
