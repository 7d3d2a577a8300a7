"""Reads the run that produced a model, to find its base and the settings to evaluate it with."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from nemo_aligner.config.overrides import Override, literal
from nemo_aligner.config.settings import leaves
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.errors import InputError
from nemo_aligner.models.fingerprint import adapter_fingerprint, has_fingerprint
from nemo_aligner.models.opening import open_files
from nemo_aligner.models.source import ModelSource
from nemo_aligner.models.trained.checkpoint import STATE, located
from nemo_aligner.models.trained.files import TrainedFiles
from nemo_aligner.runs.record import RunRecord, read_record, read_saved_settings
from nemo_aligner.runs.state import START_ADAPTER, read_state

MODEL_KEY = "pretrained_checkpoint.restore_from_path"
_ADAPTER_KEY = "model.peft.restore_from_path"
_DATA_KEYS = DataSettings.model_fields.keys() - {"chat_template"}  # the template was exported with the model
_KEPT = ("model.encoder_seq_length", "model.seed", *(f"model.data.{name}" for name in _DATA_KEYS))


@dataclass(frozen=True)
class FinishedRun:
    """A run, up to its export or to one of its checkpoints."""

    folder: Path
    model: str
    keys: dict[str, Any]
    """The settings in the run's config.yaml, by dotted key."""
    record: RunRecord

    @classmethod
    def of(cls, model: str) -> "FinishedRun | None":
        """The run that `model` names, or None. It may be its folder, `model/`, `adapter/` or a checkpoint."""
        path = Path(model).expanduser().absolute()
        if (path / STATE).exists() and not (path / "config.json").exists():
            open_files(model)  # it says what is wrong with a bad checkpoint
            state, folder = read_state(path), path.resolve().parent.parent
            record = replace(read_record(folder) or RunRecord(""), exported=state)
            return cls(folder, model, dict(leaves(state.settings)), record)
        folder = path.parent if path.name in ("model", "adapter") and not (path / "config.yaml").exists() else path
        record = read_record(folder) or RunRecord("")
        tree = read_saved_settings(folder) or (record.exported and record.exported.settings)
        if not tree or (folder / "config.json").exists():
            return None
        exported = os.path.normpath(Path(model, "" if folder == path else "..", "model"))
        exported = exported if (folder / "model").is_dir() else model
        return cls(folder, exported, dict(leaves(tree)), record)

    def start_model(self) -> str:
        """The current location of the model that the run started from."""

        def is_it(name: str) -> bool:
            files, saved = open_files(name), self._fingerprint("model")
            return not saved or has_fingerprint(ModelSource.open(files), saved)

        advice = "--base" + (", with eval.base_adapter" if self.keys.get(_ADAPTER_KEY) else "")
        return self._find(self.keys[MODEL_KEY], self.record.model, is_it, advice)

    def start_adapter(self) -> str | None:
        """The current location of the adapter that the run started from, or None."""
        if self.keys.get("model.peft.peft_scheme") != "lora" or not (typed := self.keys.get(_ADAPTER_KEY)):
            return None

        def is_it(name: str) -> bool:
            return self._fingerprint(START_ADAPTER) in (None, adapter_fingerprint(name))

        return self._find(typed, self.record.adapter, is_it, "eval.base_adapter")

    def _fingerprint(self, role: str) -> str | None:
        return self.record.exported.model_fingerprints.get(role) if self.record.exported else None

    def _find(self, typed: str, last_seen: str | None, is_it: Callable[[str], bool], key: str) -> str:
        problems = []
        for name in filter(None, (self._located(typed), last_seen)):
            try:
                if is_it(name):
                    return name
                problems.append(f"{name} no longer has the weights that it had")
            except InputError as error:
                problems.append(str(error))
        raise InputError(f"{problems[0]}. The run started from it; give its place now as {key}")

    @property
    def is_online(self) -> bool:
        return "reward.source" in self.keys or bool(self.keys.get("model.knowledge_distillation.on_policy"))

    @property
    def played_episodes(self) -> bool:
        """Its metrics say so, since tools that were given in Python are in no key."""
        return bool(self.record.exported and "rollout/turns" in self.record.exported.metrics)

    def defaults(self) -> list[Override]:
        """The run's data and sampling settings, as overrides. Not its reward or tools: a file must not pick code."""
        chosen = {}
        for key, value in self.keys.items():
            parts = key.split(".")
            if key.startswith("model.data.data_prefix."):
                chosen[key] = list(map(self._located, value))
            elif ".".join(parts[:3]) in _KEPT:
                chosen[key] = value
            elif key == "model.regression.loss_mask_val":
                chosen["eval.missing_label"] = value
            elif parts[0] == "model" and parts[2:3] in (["sampling_params"], ["length_params"], ["max_turns"]):
                chosen[".".join(["model", "inference", *parts[2:]])] = value
        return [literal(key, value) for key, value in chosen.items()]

    def _located(self, name: str) -> str:
        return located(name, self.folder, self.keys)


class Start(NamedTuple):
    """The model to compare with, as `LanguageModel` takes it."""

    name: str
    adapter: str | None = None
    quantization: Literal["nf4"] | None = None
    """After QLoRA, the trained model has the quantised base's weights. Their rounding is no effect of training."""


def start_of(model: str, adapter: str | None = None) -> Start | None:
    """What a run, its export, an adapter or a checkpoint started from. None for any other model.

    `adapter` replaces the one that it started with.
    """
    if run := FinishedRun.of(model):
        return Start(run.start_model(), adapter or run.start_adapter(), run.keys.get("model.quantization"))
    if isinstance(files := open_files(model), TrainedFiles):
        return Start(files.base.location, adapter, "nf4" if files.notes.quantized_from else None)
    return None


def defaults_without_a_run(model: str) -> list[Override]:
    """For an adapter on its own: the tokens that it added, which its base needs too if the two are to compare."""
    if not isinstance(files := open_files(model), TrainedFiles):
        return []
    known, added = len(files.base.tokenizer()), sorted(files.tokenizer().added_tokens_decoder.items())
    return [literal("model.data.added_tokens", [token.content for id_, token in added if id_ >= known])]
