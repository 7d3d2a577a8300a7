"""Writing a model as a folder that plain Transformers loads."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from nemo_aligner.models.source import ModelSource
from nemo_aligner.models.spec import BIAS_KEY

SHARD_BYTES = 5 * 10**9


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors writes for the owner alone; follow the umask


def write_weights(
    folder: Path, source: ModelSource, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype | None
) -> None:
    """Write a stream of whole tensors, holding one file's worth at a time. Without `dtype`, each keeps its own."""
    files: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        save_tensors(shard, folder / f"{len(files)}.part")
        files.append(list(shard))
        shard.clear()

    for name, tensor in _in_stored_form(source, weights):
        tensor = tensor.to("cpu", dtype).contiguous()
        if shard and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        shard[name] = tensor
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()

    weight_map = {}
    for index, names in enumerate(files):
        file = f"model-{index + 1:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        (folder / f"{index}.part").rename(folder / file)
        weight_map.update(dict.fromkeys(names, file))
    if len(files) > 1:
        _write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map}
        )


def _in_stored_form(source: ModelSource, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    waiting: dict[str, dict[int, Tensor]] = {}
    for name, tensor in weights:
        stored = source.family.locate(name)
        slots = waiting.setdefault(stored.name, {})
        slots[stored.slot] = tensor
        if len(slots) == stored.slots:
            joined = torch.cat([slots.pop(slot) for slot in range(stored.slots)]) if stored.slots > 1 else slots.pop(0)
            yield stored.name, joined.T if stored.transposed else joined


def write_config(
    folder: Path, source: ModelSource, dtype: torch.dtype, stop_ids: list[int], extra: Mapping[str, Any]
) -> None:
    config = source.files.config()
    config.dtype = dtype
    if source.spec.scalars:
        config.architectures = [source.family.classifier_class]
        if source.head_seed is not None:
            config.id2label = {index: f"LABEL_{index}" for index in range(source.spec.scalars)}
            config.label2id = {label: index for index, label in config.id2label.items()}
        if hasattr(config, BIAS_KEY):
            setattr(config, BIAS_KEY, source.spec.scalar_bias)
    else:
        config.architectures = [source.family.language_class]
        generation = source.files.read_json("generation_config.json")
        generation.pop("_from_model_config", None)
        _write_json(folder / "generation_config.json", {**generation, "eos_token_id": stop_ids or None})
    config.update(dict(extra))
    config.save_pretrained(folder)


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
