"""The `peft` settings, and the rule that turns LoRA on when `peft_scheme` is unset."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_serializer, model_validator

from nemo_aligner.config.settings import Rate, Settings

_ATTENTION, _MLP = ("q", "k", "v", "out"), ("gate", "up", "down")
TARGETS = {
    "attention_qkv": _ATTENTION[:3],
    "attention_dense": ("out",),
    "mlp_fc1": _MLP[:2],
    "mlp_fc2": ("down",),
    "attention": _ATTENTION,
    "mlp": _MLP,
    "all": _ATTENTION + _MLP,
    "all-linear": _ATTENTION + _MLP,
    "o_proj": ("out",),
    **{f"{part}_proj": (part,) for part in ("q", "k", "v", *_MLP)},
    "router": ("router",),
}
"""A name in `target_modules` -> the projections that it stands for."""

InitMethod = Literal["kaiming", "xavier", "normal", "zero"]

_UNSET = "unset"
_INHERITED = {"target_modules", "adapter_dim", "alpha", "column_init_method", "row_init_method", "train_new_tokens"}


class LoraSettings(Settings):
    target_modules: Annotated[list[str], Field(min_length=1)] = ["all"]  # noqa: RUF012
    """The projections that get adapters: `all`, `attention`, `mlp`, `attention_qkv`, `attention_dense`, `mlp_fc1`,
    `mlp_fc2`, `router`, or single projections under Llama's names, such as `q_proj`.
    """
    adapter_dim: PositiveInt = 32
    """The LoRA rank."""
    alpha: PositiveFloat | None = None
    """LoRA's alpha: an adapter's output is scaled by alpha / rank. Unset: equal to the rank."""
    adapter_dropout: Rate = 0.0
    """The dropout rate on each adapter's input."""
    layer_selection: list[PositiveInt] | None = None
    """The layers that get adapters, counted from 1. Unset: all."""
    column_init_method: InitMethod = "kaiming"
    """How LoRA's A matrix is initialised. `kaiming` is PEFT's way, and the default learning rates assume it. `xavier`
    gives values, and so early updates, about 2.4 times as large. `normal` has a standard deviation of 0.2.
    """
    row_init_method: InitMethod = "zero"
    """How LoRA's B matrix is initialised. With `zero`, training starts from the base model's outputs."""
    train_new_tokens: bool = True
    """Also train the embedding and head rows of added tokens, and of template tokens that the base has not learnt."""

    @field_validator("target_modules", mode="before")
    @classmethod
    def _known_targets(cls, value: Any) -> Any:
        targets = [value] if isinstance(value, str) else value
        for target in targets if isinstance(targets, list) else ():
            if str(target) not in TARGETS:
                raise ValueError(f"'{target}' is not a target; use {', '.join(TARGETS)}")
        return targets

    @model_validator(mode="after")
    def _can_learn(self) -> "LoraSettings":
        if self.column_init_method == self.row_init_method == "zero":
            raise ValueError("with both factors at zero, neither gets a gradient; set column_init_method=kaiming")
        return self


class PeftSettings(Settings):
    peft_scheme: Literal["none", "lora"] = "none"
    """`lora` freezes the model, and trains adapters and any reward or value head. Unset: `lora` if
    `restore_from_path` or a key of `lora_tuning` is set, else `none`."""
    restore_from_path: str | None = None
    """A PEFT adapter to start from: a folder or hub name. Its own targets, ranks and scales apply."""
    allow_other_base: bool = False
    """Load the `restore_from_path` adapter even if it was trained on different weights from those of `--model`."""
    lora_tuning: LoraSettings = LoraSettings()

    @model_serializer(mode="wrap")
    def _mark_unset(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """Mark defaults as unset. Overrides are merged into this dump, and an explicit `adapter_dim=32` must show."""
        marks = {"peft_scheme": _UNSET, "lora_tuning": dict.fromkeys(LoraSettings.model_fields, _UNSET)}
        return dump(self) if self.model_fields_set else dump(self) | marks

    @model_validator(mode="before")
    @classmethod
    def _choose_scheme(cls, keys: Any) -> Any:
        return keys and completed(keys, PeftSettings())

    @model_validator(mode="after")
    def _adapter_is_used(self) -> "PeftSettings":
        if self.restore_from_path and self.peft_scheme != "lora":
            raise ValueError("restore_from_path names an adapter, but peft_scheme is none; set peft_scheme=lora")
        return self

    @property
    def trains_new_tokens(self) -> bool:
        return self.peft_scheme == "lora" and self.lora_tuning.train_new_tokens

    @property
    def dropout(self) -> float:
        return self.lora_tuning.adapter_dropout if self.peft_scheme == "lora" else 0.0


def completed(keys: Any, defaults: PeftSettings) -> Any:
    """A `peft` section before validation, with its scheme and the `_INHERITED` keys filled in where unset."""
    keys = _without_unset(keys)
    if not (isinstance(keys, dict) and isinstance(tuning := keys.get("lora_tuning", {}), dict)):
        return keys  # validation will report the error
    asks_for_lora = keys.get("restore_from_path") or any(value is not None for value in tuning.values())
    scheme = keys.get("peft_scheme", "lora" if asks_for_lora else defaults.peft_scheme)
    inherited = defaults.lora_tuning.model_dump(include=_INHERITED)
    return keys | {"peft_scheme": "none" if scheme is None else scheme, "lora_tuning": inherited | tuning}


def _without_unset(keys: Any) -> Any:
    if not isinstance(keys, dict):
        return keys
    return {name: _without_unset(value) for name, value in keys.items() if value != _UNSET}
