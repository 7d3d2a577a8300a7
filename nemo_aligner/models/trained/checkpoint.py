"""A training run's checkpoint as a model, whichever layout saved it."""

import glob
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from nemo_aligner.config.settings import leaves, validate
from nemo_aligner.console import log
from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.data.encode.tokens import vocabulary_hash
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.disk import checksums
from nemo_aligner.errors import InputError
from nemo_aligner.models.added_tokens import add_tokens
from nemo_aligner.models.chat_template import tokenizer_with_template
from nemo_aligner.models.lora.adapters import describe_adapters, with_adapters
from nemo_aligner.models.lora.settings import PeftSettings
from nemo_aligner.models.lora.unlearnt_tokens import unlearnt_tokens
from nemo_aligner.models.nemo.archive import open_members
from nemo_aligner.models.nemo.chunks import Chunked
from nemo_aligner.models.nemo.formats import torch_dist_tensors
from nemo_aligner.models.nemo.torch_file import reading
from nemo_aligner.models.source import ModelSource
from nemo_aligner.models.spec import Implementation
from nemo_aligner.models.trained.files import OpenBase, TrainedFiles
from nemo_aligner.models.trained.notes import NOTES_KEY, ExportNotes
from nemo_aligner.models.trained.older import checkpoint_notes, possible_formats

STATE = "state.json"
_FORMAT_VERSION = 1
_ROLE = "model."


def located(name: str, run: Path, keys: Mapping[str, Any]) -> str:
    """Resolve a path that is relative to where a run was started, which is inferred from its saved `--out`."""
    typed = keys.get("exp_manager.explicit_log_dir")
    parts = Path(typed or f"{keys.get('exp_manager.exp_dir') or 'runs'}/{run.name}").parts
    if parts and run.parts[-len(parts) :] != parts:
        return name
    there = Path(*run.parts[: len(run.parts) - len(parts)])
    is_there = (there / name).exists() or any(glob.iglob(name, root_dir=there, recursive=True))
    return str(there / name) if there != Path.cwd() and is_there else name


@dataclass(frozen=True)
class _Saved:
    """A tensor of which only the slices that are asked for are read."""

    tensor: Chunked

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        values = torch.empty([each.stop - each.start for each in slices], dtype=self.tensor.dtype)
        self.tensor.read_into(values, tuple(each.start for each in slices))
        return values


class RunCheckpointFiles(TrainedFiles):
    """The model that the run trains. A critic or a saved reference in the checkpoint is left out."""

    def __init__(self, name: str, open_base: OpenBase) -> None:
        self.name, self.folder = name, Path(name).expanduser().resolve()
        self.location, run = str(self.folder), self.folder.parent.parent
        with reading(name):
            self._state = state = json.loads((self.folder / STATE).read_bytes())
            if state["format_version"] > _FORMAT_VERSION:
                raise InputError(
                    f"{name} has format version {state['format_version']}; upgrade nemo_aligner to read it"
                )
            if "model" not in state["counters"]:
                raise InputError(f"{name} holds only a critic, which is no model to use; name the policy's checkpoint")
            self._tensors = {
                key.removeprefix(_ROLE): tensor
                for key, tensor in torch_dist_tensors(open_members(self.folder), name)
                if key.startswith(_ROLE)
            }
            keys, model, record = dict(leaves(state["settings"])), state["settings"]["model"], {}
            with suppress(OSError, ValueError):
                record = json.loads((run / "run.json").read_bytes())
            self._setup = state.get("setup", {})
            self._implementation: Implementation = self._setup.get("implementation", "native").strip("'")
            start, adapter, template = (
                keys.get(key) and located(keys[key], run, keys)
                for key in (
                    "pretrained_checkpoint.restore_from_path",
                    "model.peft.restore_from_path",
                    "model.data.chat_template",
                )
            )
            self._peft = validate(PeftSettings, model["peft"] | {"restore_from_path": record.get("adapter") or adapter})
            data = {key: value for key, value in model["data"].items() if key in DataSettings.model_fields}
            self._data = validate(DataSettings, data | {"chat_template": template})
        # Without LoRA, the base gives only the config and the tokenizer, and so the run's export can stand in for it.
        stand_ins = [] if self._peft.peft_scheme == "lora" else [str(run / "model")]
        self.base = open_base([each for each in (record.get("model"), start, *stand_ins) if each])
        self._take_head({key: tensor.shape for key, tensor in self._tensors.items()})
        self.notes = ExportNotes.read(state.get(NOTES_KEY) or {}, name)
        if not state.get(NOTES_KEY):
            self.notes = checkpoint_notes(state, self._encoder, self._scalars, run / "model")
        self._describe()

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._start("auto", None)[1], self._data, self.base.stop_ids())

    def _start(self, implementation: Implementation, longest: int | None) -> tuple[ModelSource, Any]:
        if implementation not in ("auto", self._implementation):
            raise InputError(
                f"{self.name} names its tensors for implementation={self._implementation}. Set that, or run "
                f"`nemo-aligner convert {self.name} FOLDER` first"
            )
        start, tokenizer = super()._start(self._implementation, longest)
        if self._setup.get("vocabulary") not in (None, vocabulary_hash(tokenizer)):
            raise self.other_base("has another vocabulary than the run had")
        return start, tokenizer

    def _with_tokens(self, base: ModelSource) -> tuple[ModelSource, Any]:
        adapter, noted = self._peft.restore_from_path, self.notes.chat_template
        tokenizer = tokenizer_with_template(self.base, None if noted else self._data.chat_template, adapter)
        tokenizer.chat_template = noted or tokenizer.chat_template
        return add_tokens(base, tokenizer, self._data, adapter), tokenizer

    def _with_trained_weights(self, start: ModelSource) -> ModelSource:
        if damage := self._damage:
            raise InputError(f"the checkpoint {self.name} is damaged: {damage}")
        if changed := [key for key, value in start.info.architecture.items() if self._setup.get(key, value) != value]:
            log.warning("%s of %s is not what the run of %s had", changed[0], self.base.name, self.name)
        if self._peft.peft_scheme == "lora":
            self._check_base(start, self._state["model_fingerprints"].get("model"))
            start = self._with_adapters(start)
        for name, shape in start.info.trained_shapes.items():
            if name not in self._tensors or self._tensors[name].shape != shape or not self._tensors[name].is_whole:
                raise self.other_base(f"does not fit it: the checkpoint has no {name} of shape {list(shape)}")
        return replace(start, added={x: cast(Tensor, _Saved(self._tensors[x])) for x in start.info.trained_shapes})

    @cached_property
    def _damage(self) -> str | None:
        return checksums.find_damage(self.folder)

    def _with_adapters(self, start: ModelSource) -> ModelSource:
        def token_choices() -> Iterator[Any]:
            yield self.notes.trained_tokens
            # Without notes, only a hash says which rows were trained.
            yield from (unlearnt_tokens(start, self._encoder, each) for each in possible_formats(self._encoder))

        saved, peft = self._state["adapters"].get("model"), self._peft.model_copy(update={"allow_other_base": True})
        for tokens in token_choices():
            if describe_adapters(adapted := with_adapters(start, peft, 0, unlearnt=tokens)) == saved:
                return adapted
        raise InputError(
            f"{self.name} has {saved}, but its saved settings now give other adapters. To export it, see 'Stopping and "
            "resuming' in docs/start/runs.md"
        )
