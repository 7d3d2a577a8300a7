"""A checkpoint's `state.json`, which holds everything except its tensors."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from nemo_aligner.config.settings import leaves
from nemo_aligner.data.order import Position
from nemo_aligner.engine.base import Counters
from nemo_aligner.errors import InputError
from nemo_aligner.losses.base import Metrics
from nemo_aligner.redaction import without_secrets
from nemo_aligner.runs.logs import Example

FORMAT_VERSION = 1
ENCODING_VERSION = 2
"""The version of how rows are turned into tokens. `training/old_encoding.py` says how version 1 differed."""
START_ADAPTER = "start adapter"
"""The key in `model_fingerprints` of the adapter that the run started from."""

# Release 0.1.0 did not store its defaults. These keys' defaults have changed since, so its runs keep their values.
_CHANGED_DEFAULTS = (
    *("model.optim.lr", "critic.optim.lr", "exp_manager.export_dtype"),
    *("model.peft.peft_scheme", "model.peft.lora_tuning.target_modules", "critic.peft.peft_scheme"),
    *("model.peft.lora_tuning.column_init_method", "critic.peft.lora_tuning.column_init_method"),
)
_NOT_IN_FIRST_RELEASE = {"model.peft.lora_tuning.train_new_tokens": False}


@dataclass
class RunState:
    """A run's progress, settings and identity. It has no random state, since every seed is derived from these."""

    algorithm: str
    data_fingerprint: str
    settings: dict[str, Any]
    """The settings of the latest step, without secrets."""
    step: int = 0
    position: Position = field(default_factory=Position)
    consumed_samples: int = 0
    metrics: Metrics = field(default_factory=dict)
    counters: dict[str, Counters] = field(default_factory=dict)
    model_fingerprints: dict[str, str] = field(default_factory=dict)
    """Weight hashes by role, for the start model and for the models that a resumed run rereads from their files."""
    adapters: dict[str, str] = field(default_factory=dict)
    """A description of each model's LoRA adapters, by role."""
    data_origins: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each split, a description of each file."""
    setup: dict[str, str] = field(default_factory=dict)
    """The model's architecture, and hashes of its config, tokenizer and chat template. Checked on resuming."""
    unlogged: list[Example] | None = None
    """The examples of a step that is not yet validated and logged, as after a signal. Otherwise None."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The keys that the run's first command left unset, with their default values at that time."""
    earlier_settings: dict[int, dict[str, Any]] = field(default_factory=dict)
    """For each step at which a resumed run changed keys, the values that those keys had up to that step."""
    precision: str | None = None
    """The name of the dtype that the latest step computed in."""
    export_notes: dict[str, Any] = field(default_factory=dict)
    """`ExportNotes`, with which a checkpoint can be used as a model."""
    scores: dict[str, list[float]] = field(default_factory=dict)
    """The value at each validation of the metric that early stopping monitors, under that metric's name."""
    ended_by: str | None = None
    """What ended the run at this step: `early_stopping`, or a callback's method, such as `Stop.on_step`."""
    best_step: int | None = None
    """In an export's state, the step whose weights `save_best_model` chose."""
    encoding_version: int = 1
    format_version: int = FORMAT_VERSION

    @property
    def step_of_weights(self) -> int:
        return self.step if self.best_step is None else self.best_step


_STATE = TypeAdapter(RunState)


class DamagedState(InputError):
    """`state.json` is missing or corrupt. One from a later version raises a plain `InputError` instead."""


def dump_state(state: RunState) -> bytes:
    return json.dumps(asdict(state), indent=2).encode()


def read_state(checkpoint: Path) -> RunState:
    try:
        saved = json.loads((checkpoint / "state.json").read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{checkpoint} has format version {saved['format_version']}; upgrade nemo_aligner to read it"
            )
        return _STATE.validate_python(saved if "defaults" in saved else _from_first_release(saved))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise DamagedState(f"cannot read state.json ({reason})") from None


def _from_first_release(saved: Mapping[str, Any]) -> dict[str, Any]:
    settings = without_secrets(saved["settings"])
    defaults = {key: value for key, value in leaves(settings) if key in _CHANGED_DEFAULTS}
    if defaults.get("model.peft.peft_scheme") == "lora":
        defaults |= _NOT_IN_FIRST_RELEASE
        if settings["model"]["peft"].get("restore_from_path"):
            defaults["model.peft.allow_other_base"] = True
    is_bf16 = str(settings["trainer"].get("precision")).startswith("bf16")
    return {**saved, "settings": settings, "defaults": defaults, "precision": "bfloat16" if is_bf16 else None}
