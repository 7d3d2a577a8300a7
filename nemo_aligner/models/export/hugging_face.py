"""Writing a model as a folder that plain Transformers loads."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from nemo_aligner.batch.chunks import chunks_within
from nemo_aligner.disk.atomic import sync_to_disk
from nemo_aligner.models.families.base import Tensors
from nemo_aligner.models.small_files import CONFIG, GENERATION_CONFIG, Files, set_json, write_files
from nemo_aligner.models.source import ModelSource
from nemo_aligner.models.spec import BIAS_KEY

SHARD_BYTES = 5 * 10**9


class WeightFile(NamedTuple):
    """A safetensors file that does not have its final name yet."""

    name: str
    tensors: list[str]
    size: int


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes the file owner-only; follow the umask


def in_precision(source: ModelSource, weights: Tensors, dtype: torch.dtype | None) -> Tensors:
    """Cast the weights to `dtype`, if given. Those that always compute in fp32, such as a reward head, stay so."""
    return ((name, tensor.to(source.spec.dtype_of(name, dtype))) for name, tensor in weights) if dtype else weights


def as_stored(source: ModelSource, weights: Tensors, dtype: torch.dtype | None, with_unloaded: bool = True) -> Tensors:
    """Turn a stream of our tensors into those of the source's files, followed by those that were never loaded."""
    stored = source.family.in_stored_form(source.spec, in_precision(source, weights, dtype), source.files.tensor_names)
    return chain(stored, source.family.unloaded_tensors(source.spec) if with_unloaded else ())


def write_weights(folder: Path, source: ModelSource, weights: Tensors, dtype: torch.dtype | None) -> None:
    """Write a stream of all the model's tensors from one process."""
    name_files(folder, write_shard(folder, 0, source, weights, dtype))


def plan_shards(source: ModelSource, dtype: torch.dtype) -> list[list[str]]:
    """Divide the tensors, without adapters, into shards that can be written independently.

    A layer stays in one shard, since a stored tensor may join several of its tensors.
    """
    shapes, by_layer = source.spec.without_lora().shapes(), defaultdict(list)
    for name in shapes:
        by_layer[name.split(".")[1] if name.startswith("layers.") else None].append(name)
    sizes = {
        layer: sum(math.prod(shapes[name]) * source.spec.dtype_of(name, dtype).itemsize for name in names)
        for layer, names in by_layer.items()
    }
    return [[name for layer in layers for name in by_layer[layer]] for layers in chunks_within(SHARD_BYTES, sizes)]


def write_shard(
    folder: Path, number: int, source: ModelSource, weights: Tensors, dtype: torch.dtype | None
) -> list[WeightFile]:
    """Write a stream of whole tensors as one file, or as several if it is too large. Only one is in memory at a time.

    Shard 0 also gets the source's tensors that were never loaded.
    """
    files: list[WeightFile] = []
    held: dict[str, Tensor] = {}
    size = 0

    def flush() -> None:
        files.append(WeightFile(f"{number}-{len(files)}.part", list(held), size))
        save_tensors(held, folder / files[-1].name)
        sync_to_disk(folder / files[-1].name)  # the rank that publishes the folder may be on another node
        held.clear()

    for name, tensor in as_stored(source, weights, dtype, with_unloaded=number == 0):
        if held and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        held[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    if held:
        flush()
    return files


def name_files(folder: Path, files: Sequence[WeightFile]) -> None:
    """Give a model's files the names that Transformers looks for, with an index if there are several."""
    weight_map = {}
    for number, file in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        (folder / file.name).rename(folder / name)
        weight_map.update(dict.fromkeys(file.tensors, name))
    if len(files) > 1:
        listing = {"metadata": {"total_size": sum(file.size for file in files)}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2) + "\n")


def write_config(
    folder: Path, source: ModelSource, dtype: torch.dtype, stop_ids: Sequence[int], extra: Mapping[str, Any]
) -> None:
    write_files(folder, config_files(source, dtype, stop_ids, extra))


def config_files(source: ModelSource, dtype: torch.dtype, stop_ids: Sequence[int], extra: Mapping[str, Any]) -> Files:
    """The source's config.json and generation_config.json, updated to match the model. `extra` adds keys."""
    spec, config = source.spec, source.files.read_json(CONFIG)
    for key in ("custom_pipelines", "auto_map", "quantization_config"):  # code is not copied, and weights are plain
        config.pop(key, None)
    config["architectures"] = [source.family.classifier_class if spec.scalars else source.family.language_class]
    text = config.get("text_config") or config  # a multimodal model has its text model's keys apart
    text["vocab_size"] = spec.vocab_size
    text |= {key: value for key, value in extra.items() if key == "pad_token_id"}
    if text is not config and text.keys() & {"dtype", "torch_dtype"}:
        text |= with_dtype(text, dtype)
    if spec.scalars:
        _describe_head(config, source)
    wanted = (CONFIG,) if spec.scalars else (CONFIG, GENERATION_CONFIG)
    files = {name: data for name, data in source.files.small_files.items() if name in wanted}
    set_json(files, CONFIG, {**with_dtype(config, dtype), **extra})
    if not spec.scalars:
        _set_stop_ids(files, source, stop_ids)
    return files


def with_dtype(config: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Set the dtype under whichever key `config` uses. No key means float32; every version reads `torch_dtype`."""
    keys = [key for key in ("dtype", "torch_dtype") if key in config]
    if not keys and dtype != torch.float32:
        keys = ["torch_dtype"]
    return {**config, **dict.fromkeys(keys, str(dtype).removeprefix("torch."))}


def _describe_head(config: dict[str, Any], source: ModelSource) -> None:
    if source.head_seed is not None:
        for key in ("num_labels", "problem_type"):  # these describe the replaced head
            config.pop(key, None)
        config["id2label"] = {str(index): f"LABEL_{index}" for index in range(source.spec.scalars)}
        config["label2id"] = {label: int(index) for index, label in config["id2label"].items()}
    if BIAS_KEY in config:
        config[BIAS_KEY] = source.spec.scalar_bias


def _set_stop_ids(files: Files, source: ModelSource, stop_ids: Sequence[int]) -> None:
    if GENERATION_CONFIG in files:
        generation = source.files.read_json(GENERATION_CONFIG)
    else:  # without the file, Transformers reads these settings from config.json, so carry them over
        known = transformers.GenerationConfig().to_dict()
        generation = {
            key: value for key, value in source.files.raw_config.items() if key in known and value is not None
        }
    saved = generation.get("eos_token_id")
    if set(stop_ids) != ({saved} if isinstance(saved, int) else set(saved or ())):
        generation.pop("_from_model_config", None)  # with it, Transformers 4 may prefer config.json's values
        set_json(files, GENERATION_CONFIG, generation | {"eos_token_id": list(stop_ids) or None})
