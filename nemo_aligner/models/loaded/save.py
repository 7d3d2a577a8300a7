"""Saves a loaded model and tokenizer as an ordinary model folder, in a cache where folders are named by their content.

Weights that are still those of the files they were loaded from are linked to, and not kept twice.
"""

import copy
import hashlib
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers

from nemo_aligner.console import log
from nemo_aligner.disk.atomic import drafting, explaining_failure, publish
from nemo_aligner.errors import InputError
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.models.fingerprint import fingerprint
from nemo_aligner.models.hub import HubFolder
from nemo_aligner.models.opening import open_files
from nemo_aligner.models.small_files import CONFIG, GENERATION_CONFIG, Files, read_files, write_files
from nemo_aligner.models.source import ModelSource
from nemo_aligner.models.trained.files import TrainedFiles

_CONFIGS = (CONFIG, GENERATION_CONFIG)


class SavedModel(NamedTuple):
    folder: Path
    base_name: str | None = None
    """The hub name or folder whose weights `folder` links to."""
    adapter: Path | None = None
    """A `PeftModel`'s adapter. `folder` then holds its base."""


def is_peft(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def is_loaded(model: object) -> bool:
    return isinstance(model, torch.nn.Module) and (is_peft(model) or isinstance(model, transformers.PreTrainedModel))


def check_model(model: Any, argument: str) -> None:
    """Refuse a model that is not loaded from Transformers, or that a folder cannot stand for."""
    if not is_loaded(model):
        problem = f"must be a folder, a hub name or a Transformers model, not {type(model).__name__}"
    elif getattr(model, "is_quantized", False):
        problem = "is quantised; pass its name instead, with model.quantization=nf4 for QLoRA"
    elif any(each.is_meta for each in model.parameters()):
        problem = "has weights that are offloaded or on the meta device; load it without device_map, or pass its name"
    elif getattr(model, "_hf_peft_config_loaded", False):
        problem = "has an adapter from add_adapter or from_pretrained; load its base, and wrap that in a PeftModel"
    elif is_peft(model) and argument != "model":
        problem = f"is a PeftModel; pass {argument}.merge_and_unload()"
    elif is_peft(model) and (len(model.active_adapters) != 1 or model.active_peft_config.peft_type != "LORA"):
        problem = "must have exactly one active adapter, of type LoRA; or pass model.merge_and_unload()"
    elif is_peft(model) and model.get_model_status().merged_adapters:
        problem = "has its adapter merged in; call model.unmerge_adapter() first"
    else:
        return
    raise InputError(f"{argument} {problem}")


def own_tokenizer(model: Any) -> Any:
    """The tokenizer in the place that the model was loaded from, or None."""
    with suppress(InputError):
        return HubFolder(model.name_or_path, "model").tokenizer() if model.name_or_path else None
    return None


def weights_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    def described(tensor: torch.Tensor) -> object:
        content = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        return tensor.shape, tensor.dtype, zlib.crc32(content.numpy().data)

    return _digest([(name, described(tensor)) for name, tensor in tensors.items()])


def save_model(model: Any, tokenizer: Any, with_weights: bool = True) -> SavedModel:
    """Save a loaded model, or pair a named one with `tokenizer`. Without weights, the folder serves a dry run."""
    if isinstance(model, str):
        return _with_tokenizer(open_files(model), tokenizer, with_weights)
    base = _own_copy(model)
    savable = [tokenizer, base.config, *([base.generation_config] if base.can_generate() else [])]
    small, (name, stored) = _small_files(*savable), _origin(base.name_or_path)
    _check_size(tokenizer, base.get_input_embeddings().weight.shape[0])

    def write(folder: Path) -> None:
        write_files(folder, small)
        if with_weights:
            base.save_pretrained(folder)
            if not (stored and _link_if_equal(folder, small, stored)):
                log.info("saving a copy of the loaded %s in %s", type(base).__name__, folder.parents[1])

    content = small, with_weights and (weights_digest(base.state_dict()), name, _stamps(stored))
    folder = _cached(content, name or base.config.model_type, write)
    is_linked = any(path.is_symlink() for path in folder.iterdir())
    return SavedModel(folder, name if is_linked else None, _save_adapter(model) if is_peft(model) else None)


def _with_tokenizer(files: ModelFiles, tokenizer: Any, with_weights: bool) -> SavedModel:
    if isinstance(files, TrainedFiles):
        raise InputError(
            f"{files.name} is an adapter or a checkpoint, so it cannot take another tokenizer; first make a model of "
            "it with `nemo-aligner convert`"
        )
    files.check_loadable()
    _check_size(tokenizer, files.config().get_text_config().vocab_size)
    small = {name: data for name, data in files.small_files.items() if name in _CONFIGS} | _small_files(tokenizer)
    stored = _weight_paths(files) if with_weights else []

    def write(folder: Path) -> None:
        write_files(folder, small)
        _link(folder, stored)

    return SavedModel(_cached((small, _stamps(stored)), files.location, write), files.location)


def _own_copy(model: Any) -> Any:
    """The model without adapters. It shares the caller's tensors, but nothing that saving changes."""
    if is_peft(model):
        model = copy.deepcopy(model, {id(each): each for each in chain(model.parameters(), model.buffers())}).unload()
    own = copy.copy(model)
    own.config = copy.deepcopy(model.config)
    own.config.architectures, own.config.dtype = [type(model).__name__], model.dtype
    own.should_save_on_this_rank = lambda _: True  # under a launcher, each node needs the folder in its own cache
    return own


def _save_adapter(model: Any) -> Path:
    import peft

    name, config = model.active_adapter, model.active_peft_config.to_dict()

    def write(folder: Path) -> None:
        with TemporaryDirectory(dir=folder.parent) as scratch:
            model.save_pretrained(scratch, selected_adapters=[name], save_embedding_layers=False)
            shutil.copytree(Path(scratch, "" if name == "default" else name), folder, dirs_exist_ok=True)

    tensors = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    keys = {key: sorted(value) if isinstance(value, set) else value for key, value in config.items()}
    return _cached((weights_digest(tensors), keys), "PeftModel", write)


def _check_size(tokenizer: Any, rows: int) -> None:
    if len(tokenizer) > rows:
        raise InputError(
            f"the tokenizer has {len(tokenizer)} tokens, but the model has embeddings for {rows}. Call "
            "model.resize_token_embeddings(len(tokenizer)), or name the new tokens in model.data.added_tokens instead"
        )


def _small_files(*savable: Any) -> Files:
    with TemporaryDirectory() as scratch:
        for each in savable:
            try:
                each.save_pretrained(scratch)
            except (ValueError, TypeError) as error:
                raise InputError(f"Transformers cannot save the {type(each).__name__}: {error}") from None
        return dict(sorted(read_files(Path(scratch)).items()))


def _origin(name: str) -> tuple[str, list[Path]]:
    """Where a model was loaded from, and its weight files if they are still on this machine. Downloads nothing."""
    folder = name
    if os.path.isdir(name):
        name = str(Path(name).resolve())
    with suppress(InputError, ValueError):
        if not os.path.isdir(folder):
            config = huggingface_hub.try_to_load_from_cache(name, CONFIG)
            folder = os.path.dirname(config) if isinstance(config, str) else ""
        return name, _weight_paths(ModelFiles(folder)) if folder else []
    return name, []


def _weight_paths(files: ModelFiles) -> list[Path]:
    weights = files.weight_files()
    return [*weights, *(files.folder.glob(f"*{weights[0].suffix}.index.json") if len(weights) > 1 else ())]


def _stamps(paths: list[Path]) -> list[tuple[str, int, int]]:
    return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def _link(folder: Path, paths: list[Path]) -> None:
    for path in paths:
        (folder / path.name).symlink_to(path.resolve())


def _link_if_equal(folder: Path, small: Files, stored: list[Path]) -> bool:
    """Replace the weights in `folder` by links to the `stored` ones, if those are the same."""
    with TemporaryDirectory(dir=folder.parent) as scratch, suppress(InputError):
        write_files(Path(scratch), small)
        _link(Path(scratch), stored)
        saved, linked, origin = (ModelFiles(str(each)) for each in (folder, scratch, stored[0].parent))
        is_same_shape = ModelSource.open(saved).spec.shapes() == ModelSource.open(origin).spec.shapes()
        if is_same_shape and fingerprint(saved) == fingerprint(linked) and _untrained(saved) <= _untrained(linked):
            for path in _weight_paths(saved):
                path.unlink()
            _link(folder, stored)
            return True
    return False


def _untrained(files: ModelFiles) -> set[str]:
    """Digests of the tensors that a run only copies and a fingerprint leaves out, such as a vision tower's."""
    source = ModelSource.open(files)
    source.part_reader()
    return {weights_digest({name: tensor.float()}) for name, tensor in source.family.unloaded_tensors(source.spec)}


def _cached(content: object, origin: str, write: Callable[[Path], None]) -> Path:
    """The folder for this content, named after `origin`. If several ranks ask at once, one writes and the rest wait."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "nemo_aligner" / "models"
    path = Path(origin)
    name = (path.parent.name if path.name == "model" else path.name) or "model"
    target = cache / _digest((content, name))
    with explaining_failure(target):
        cache.mkdir(parents=True, exist_ok=True)
        with drafting(target, if_busy=lambda: None) as draft:
            if not (target / name).exists():
                (draft / name).mkdir(parents=True)
                write(draft / name)
                publish(draft, target)
    return target / name


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
