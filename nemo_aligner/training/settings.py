"""The settings that every run has. An algorithm subclasses them to add its own."""

from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    create_model,
    field_validator,
    model_validator,
)

from nemo_aligner.config.load import load_settings
from nemo_aligner.config.settings import CommandSettings, Settings
from nemo_aligner.console import log
from nemo_aligner.data.settings import ChatTokens, DataSettings
from nemo_aligner.engine.learning_rate import SUPERVISED, DefaultRates
from nemo_aligner.engine.settings import EngineSettings, ImplementationSettings
from nemo_aligner.errors import InputError
from nemo_aligner.models.source import ModelSource
from nemo_aligner.runs.settings import ExperimentSettings


def _count_or_fraction(value: int | float) -> int | float:
    if value < 0 or (isinstance(value, float) and value > 1):
        raise ValueError("must be a whole number from 0 up, or a fraction between 0.0 and 1.0")
    return value


CountOrFraction = Annotated[int | float, AfterValidator(_count_or_fraction)]
Limit = Annotated[int, Field(ge=-1)] | None


class LoopSettings(Settings):
    """The keys under `trainer.<section>`: the run's length, and when it validates and saves."""

    max_steps: Limit = None
    """Maximum number of steps. -1 is no limit. Unset: `trainer.max_steps`."""
    max_epochs: Limit = None
    """Maximum number of epochs. Unset: `trainer.max_epochs`."""
    val_check_interval: CountOrFraction = 100
    """How often to validate: a number of steps, or a fraction of an epoch. 0 turns validation off."""
    save_interval: CountOrFraction | None = None
    """How often to save a checkpoint: a number of steps, or a fraction of an epoch. Unset: `val_check_interval`. 0
    saves only when the run is stopped early, as by the time limit or a signal.
    """
    limit_train_batches: CountOrFraction = 1.0
    """How much of each epoch to train on: a number of batches, or a fraction of them."""
    limit_val_batches: CountOrFraction = 1.0
    """How much of a validation set to use: a number of batches, or a fraction. The same rows are used each time."""
    gradient_clip_val: float | None = 1.0
    """Clip the global gradient norm to this value. 0 or null turns clipping off."""
    max_skipped_updates: PositiveInt = 3
    """Stop the run after this many updates in a row are skipped for a non-finite loss or gradient."""


class LaunchSettings(Settings):
    """The `trainer` keys that every command with a model has: the number of ranks and the precision."""

    devices: PositiveInt | None = None
    """`--devices`: number of ranks to start on this node. Unset: the launcher's number, else 1."""
    num_nodes: PositiveInt | None = None
    """Number of nodes in the job. Unset: the launcher's number, else 1."""
    precision: Literal["32", "32-true", "bf16", "bf16-mixed"] | None = None
    """Compute precision. bf16 keeps fp32 master weights and gradients. Unset: bf16 on a GPU that has it, else 32."""

    @field_validator("precision", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return None if value is None else str(value)


class TrainerSettings(LaunchSettings):
    max_steps: Limit = -1
    """Maximum number of steps. -1 is no limit. The run ends at this or `max_epochs`, whichever comes first."""
    max_epochs: Limit = None
    """Maximum number of epochs. Unset or -1: no limit if `max_steps` is set, else 1."""
    gpu_memory_gib: PositiveFloat | None = None
    """Memory per GPU, in GiB, that `--dry-run` plans for. Unset: that of this machine's GPU, or else its RAM."""


def default_settings(settings: CommandSettings) -> Any:
    """The default settings of the command that `settings` belongs to."""
    return _defaults(type(settings))


@cache
def _defaults(schema: type[CommandSettings]) -> Any:
    return load_settings(schema, [])


def default_chat_tokens(settings: CommandSettings) -> ChatTokens:
    return default_settings(settings).model.data.chat_prompt_tokens


def report_length_cap(settings: Any, source: ModelSource) -> None:
    """Log that `model.encoder_seq_length` is lowered, if it exceeds the model's own limit."""
    asked, most = settings.model.encoder_seq_length, source.info.max_positions
    if asked > most:
        say = log.info if asked == default_settings(settings).model.encoder_seq_length else log.warning
        say("model.encoder_seq_length=%d is lowered to %d, the most that %s takes", asked, most, source.files.name)


class StartModel(Settings):
    restore_from_path: str | None = None
    """`--model`: a Hugging Face model or adapter, a run's folder or checkpoint, or a NeMo or Megatron model."""

    def required(self) -> str:
        if not self.restore_from_path:
            raise InputError("no model was given; pass --model with a folder or a hub name")
        return self.restore_from_path


class ModelSettings(EngineSettings, ImplementationSettings):
    """The keys under `model` that every training command has."""

    encoder_seq_length: Annotated[int, Field(ge=2)] = 4096
    """Maximum number of tokens in a sequence. It is lowered to the model's own limit if that is smaller."""
    seed: NonNegativeInt = 1234
    """Random seed for the data order, sampling, dropout and the initialisation of new heads."""
    quantization: Literal["nf4"] | None = None
    """QLoRA: hold the frozen linear layers in 4 bits. It needs LoRA, and the `qlora` extra."""
    data: DataSettings = DataSettings()

    @model_validator(mode="after")
    def _can_quantize(self) -> "ModelSettings":
        if self.quantization and self.peft.peft_scheme != "lora":
            raise ValueError("quantization freezes the model's weights, so it needs model.peft.peft_scheme=lora")
        if self.quantization and not find_spec("bitsandbytes"):
            raise ValueError("quantization needs bitsandbytes. In the project's folder, run: pip install '.[qlora]'")
        return self


class RunSettings(CommandSettings):
    """The settings of a training command.

    A subclass sets `section` and the classes of its own keys, which are then nested under that section's name.
    """

    section: ClassVar[str]
    """The algorithm's name in keys, as in `trainer.grpo` and `model.grpo`."""
    method_keys: ClassVar[type[Settings] | None] = None
    """The keys under `model.<section>`."""
    loop_keys: ClassVar[type[LoopSettings]] = LoopSettings
    """The keys under `trainer.<section>`."""
    data_keys: ClassVar[type[DataSettings]] = DataSettings
    """The keys under `model.data`."""
    rates: ClassVar[DefaultRates] = SUPERVISED
    """The defaults for an unset `model.optim.lr`."""
    limit_keys: ClassVar[str] = "trainer.max_steps or trainer.max_epochs"
    """The keys to raise for a longer run, as messages name them."""

    pretrained_checkpoint: StartModel = StartModel()
    trainer: TrainerSettings = TrainerSettings()
    model: ModelSettings = ModelSettings()
    exp_manager: ExperimentSettings = ExperimentSettings()

    def __init_subclass__(cls, **options: Any) -> None:
        """Nest the subclass's keys under its section. This runs before pydantic collects the subclass's fields."""
        super().__init_subclass__(**options)
        if hasattr(cls, "section") and vars(cls).keys() & {"section", "method_keys", "loop_keys", "data_keys"}:
            cls._extend("trainer", TrainerSettings, {cls.section: cls.loop_keys})
            if cls.method_keys:
                cls._extend("model", ModelSettings, {cls.section: cls.method_keys, "data": cls.data_keys})

    @classmethod
    def _extend(cls, field: str, base: type[Settings], sections: Mapping[str, type[Settings]]) -> None:
        for name, kind in sections.items():
            if required := [key for key, each in kind.model_fields.items() if each.is_required()]:
                raise InputError(f"the key {field}.{name}.{required[0]} has no default; give it one in {kind.__name__}")
        fields: dict[str, Any] = {name: (kind, kind()) for name, kind in sections.items()}
        # The class has no source, and pydantic would search for its docstrings for a tenth of a second or more.
        plain = {"use_attribute_docstrings": False}
        extended = create_model(base.__name__, __base__=base, __module__=cls.__module__, __cls_kwargs__=plain, **fields)
        extended.__qualname__ = f"{cls.__qualname__}.{base.__name__}"  # so that it can be pickled for other ranks
        setattr(cls, base.__name__, extended)
        cls.__annotations__ = {**cls.__annotations__, field: extended}
        setattr(cls, field, extended())

    @classmethod
    def base_values(cls) -> dict[str, Any]:
        return {"model.optim.lr": None, "model.optim.sched.name": "CosineAnnealing"}

    @property
    def loop(self) -> Any:
        """The settings under `trainer.<section>`: an instance of `loop_keys`."""
        return getattr(self.trainer, self.section)

    @property
    def method(self) -> Any:
        """The settings under `model.<section>`: an instance of `method_keys`."""
        return getattr(self.model, self.section)

    def limits(self) -> tuple[int | None, int | None]:
        """The run's step limit and epoch limit. None is no limit, and at least one is set."""
        steps = self.trainer.max_steps if self.loop.max_steps is None else self.loop.max_steps
        epochs = self.trainer.max_epochs if self.loop.max_epochs is None else self.loop.max_epochs
        steps, epochs = (None if limit == -1 else limit for limit in (steps, epochs))
        if steps is None:
            return None, 1 if epochs is None else epochs
        return steps, None if self.model.data.sample else epochs
