"""Access to a model's config, tokenizer and weights in any supported format. Never runs code from the files."""

import copy
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nemo_aligner.errors import InputError
from nemo_aligner.models.hub import MODEL_WEIGHTS, HubFolder
from nemo_aligner.models.nemo.archive import within
from nemo_aligner.models.nemo.checkpoint import Checkpoint, is_checkpoint
from nemo_aligner.models.nemo.description import config_from, describe
from nemo_aligner.models.nemo.tokenizer import EMBEDDED, small_files_in
from nemo_aligner.models.nemo.weights import MegatronWeights
from nemo_aligner.models.portable import portable_config
from nemo_aligner.models.small_files import CONFIG, GENERATION_CONFIG, SMALL_FILE, Files, get_json, read_files, set_json


class IsAnAdapter(InputError):
    """The folder holds a PEFT adapter, and no whole model."""


class ModelFiles(HubFolder):
    """A Hugging Face model's files. For a `.nemo` archive or Megatron checkpoint, this creates `CheckpointFiles`.

    For a name that a user gave, call `open_files`, which also takes adapters, checkpoints and runs.
    """

    megatron_weights: MegatronWeights | None = None
    """The reader of a NeMo or Megatron checkpoint's weights. If it is set, Transformers cannot load `folder`."""
    small_files: Files
    """The config and tokenizer files as they were on opening, so that an export does not depend on the folder."""
    tensor_names: frozenset[str] = frozenset()
    """The tensor names in the Hugging Face weight files. Empty until `weight_files` is called."""

    def __new__(cls, name: str, *_: Any) -> "ModelFiles":
        return super().__new__(CheckpointFiles if is_checkpoint(name) else cls)

    def __getnewargs__(self) -> tuple[str]:
        return (self.location,)

    def __init__(self, name: str) -> None:
        super().__init__(name, "model")
        self.tokenizer_location, self.small_files = self.location, read_files(self.folder)
        self.raw_config = self.read_json("config.json")
        if (self.folder / "adapter_config.json").exists() and not self._is_whole():
            raise IsAnAdapter(f"{name} is an adapter, and not a whole model")
        if not self.raw_config:
            raise InputError(f"{name} has no config.json, so it is not a Hugging Face model{self._hint()}")

    def _is_whole(self) -> bool:
        try:
            return bool(self.raw_config and HubFolder.weight_files(self))
        except InputError:
            return False

    def _hint(self) -> str:
        if archive := min(self.folder.glob("*.nemo"), default=None):
            return f". Did you mean {archive}?"
        return f". Did you mean {self.folder / 'model'}?" if (self.folder / "model" / "config.json").exists() else ""

    def _read(self, file: str) -> bytes | None:
        return self.small_files.get(file) if SMALL_FILE.fullmatch(file) else super()._read(file)

    def weight_files(self, names: Sequence[str] = MODEL_WEIGHTS) -> list[Path]:
        self.check_loadable()
        paths = super().weight_files(names)
        self.tensor_names = self.tensor_names or frozenset(name for path in paths for name in open_weights(path))
        return paths

    def check_loadable(self) -> None:
        """Raise unless Transformers can load these files."""

    def stop_ids(self) -> list[int]:
        """The end tokens that Transformers' `generate` stops at."""
        in_config = self.raw_config.get("eos_token_id", (self.raw_config.get("text_config") or {}).get("eos_token_id"))
        ids = self.read_json("generation_config.json").get("eos_token_id", in_config)
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


class CheckpointFiles(ModelFiles):
    """Presents a NeMo or Megatron checkpoint as a Hugging Face model, without converting it on disk."""

    def __init__(self, name: str) -> None:
        checkpoint = Checkpoint(name)
        self._described = described = describe(checkpoint)
        self.name, self.folder, self.location = name, checkpoint.path, checkpoint.location
        self.raw_config, self.tokenizer_location = described.config, described.tokenizer_location
        self.megatron_weights = MegatronWeights(checkpoint.tensors, described.spec, name, described.gain_shift)
        self.small_files = _files_with(checkpoint)
        if get_json(self.small_files, CONFIG) != described.config:
            set_json(self.small_files, CONFIG, portable_config(described.config, described.spec))
        if get_json(self.small_files, GENERATION_CONFIG) != described.generation:
            self.small_files.pop(GENERATION_CONFIG, None)
            set_json(self.small_files, GENERATION_CONFIG, described.generation)

    def config(self) -> Any:
        return config_from(self.raw_config)

    def tokenizer(self) -> Any:
        return copy.deepcopy(self._described.tokenizer)

    def check_loadable(self) -> None:
        raise InputError(f"Transformers cannot load {self.name}; run `nemo-aligner convert {self.name} FOLDER` first")


def _files_with(checkpoint: Checkpoint) -> Files:
    """A checkpoint's Hugging Face files: from the model named after `@`, beside its weights, or embedded in it."""
    if checkpoint.companion:
        return read_files(HubFolder(checkpoint.companion, "model").folder)
    if checkpoint.config is None and (checkpoint.path / CONFIG).is_file():
        return read_files(checkpoint.path)
    return small_files_in(within(checkpoint.members, EMBEDDED))


def open_weights(path: Path) -> dict[str, Any]:
    """Load a weight file memory-mapped, so that only the bytes that are used are read."""
    try:
        if path.suffix == ".bin":
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than plain tensors, so it is not loaded") from None
    except (SafetensorError, RuntimeError) as error:
        raise InputError(f"{path} is damaged or incomplete ({error}); download or save it again") from None
