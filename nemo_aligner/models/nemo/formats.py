"""Readers for the three NeMo and Megatron weight formats: `torch_dist`, `zarr`, and one state dict per rank."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from nemo_aligner.errors import InputError
from nemo_aligner.models.families.base import require
from nemo_aligner.models.nemo.archive import Members, Region, damaged
from nemo_aligner.models.nemo.chunks import Chunk, Chunked
from nemo_aligner.models.nemo.torch_file import SavedTensor, load_pickle, load_saved, reading
from nemo_aligner.parallel.pieces import Shape

Tensors = dict[str, Chunked]
"""Whole tensors, under the names that `megatron_tensors` uses."""

_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)?optimizer\b.*|(rng_state|rerun_state).*|.*(_extra_state.*|\.inv_freq)")

# Pattern -> today's name, for NeMo's layers from before megatron-core, and for layers without Transformer Engine.
_RENAMED = {
    r"^((model|module|language_model)\.)+": "",
    r"^encoder\.": "decoder.",
    r"^word_embeddings\.": "output_layer.",
    r"\.query_key_value\.": ".linear_qkv.",
    r"\.dense\.": ".linear_proj.",
    r"\.dense_h_to_4h\.": ".linear_fc1.",
    r"\.dense_4h_to_h\.": ".linear_fc2.",
    r"\.input_layernorm\.": ".self_attention.linear_qkv.layer_norm_",
    r"\.(post_attention|pre_mlp)_layernorm\.": ".mlp.linear_fc1.layer_norm_",
    r"\.experts\.experts\.": ".experts.local_experts.",
}
_STACKED = re.compile(r"\.(layers|local_experts)\.(?!\d)")
_LAYER = re.compile(r"(?<=\.layers\.)\d+")

_STATE_DICT = re.compile(r"(?:(?:mp|tp)_rank_(\d+)(?:_pp_rank_(\d+))?/)?model_weights\.ckpt")
_SPLIT_ROWS = re.compile(r"(word_embeddings|output_layer|linear_qkv|linear_fc1)\.(weight|bias)$")
_SPLIT_COLUMNS = re.compile(r"(linear_proj|linear_fc2|rm_head)\.weight$")

_ZARR_TYPES = {"<f4": torch.float32, "<f2": torch.float16, "<f8": torch.float64}
_ZARR_TYPES |= dict.fromkeys(("bfloat16", "<V2", "|V2"), torch.bfloat16)


def plain_name(name: str) -> str:
    """The canonical name of a tensor, whichever version of NeMo or Megatron saved it."""
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def read_distributed(members: Members, label: str) -> Tensors:
    """Read the tensors of a folder that Megatron's `dist_checkpointing` wrote."""
    with reading(label):
        backend = json.loads(_member(members, "metadata.json", label).read())["sharded_backend"]
        readers = {"torch_dist": torch_dist_tensors, "zarr": _zarr}
        require(f"{label}: sharded_backend", backend, readers)
        if "common.pt" in members:  # it has no weights, but refuse the checkpoint if it is malicious
            load_saved(members["common.pt"])
        tensors: Tensors = {}
        for name, tensor in readers[backend](members, label):
            if 0 in tensor.shape or not tensor.is_whole:
                raise damaged(label, f"a part of {name} is missing")
            tensors.update(_unstacked(plain_name(name), tensor))
        for name in [name.removesuffix("_w") for name in tensors if name.endswith("_w")]:  # gate and up saved apart
            tensors[name] = Chunked.join([tensors.pop(f"{name}_w"), tensors.pop(f"{name}_v")])
        return tensors


def _member(members: Members, name: str, label: str) -> Region:
    if name not in members:
        raise damaged(label, f"it has no {name}")
    return members[name]


def _unstacked(name: str, tensor: Chunked) -> Iterator[tuple[str, Chunked]]:
    if not (match := _STACKED.search(name)):
        yield name, tensor
        return
    for index, item in enumerate(tensor.unstack()):
        yield from _unstacked(f"{name[: match.end()]}{index}.{name[match.end() :]}", item)


def torch_dist_tensors(members: Members, label: str) -> Iterator[tuple[str, Chunked]]:
    metadata = load_pickle(_member(members, ".metadata", label))
    places = {(index.fqn, getattr(index, "offset", None)): place for index, place in metadata.storage_data.items()}
    for name, entry in metadata.state_dict_metadata.items():
        if _NOT_WEIGHTS.fullmatch(name) or not hasattr(entry, "chunks"):
            continue
        dtype, chunks = entry.properties.state[0], []
        for box in entry.chunks:
            place = places[name, box.offsets]
            if getattr(place, "transform_descriptors", None):
                raise InputError(f"{label}: {name} is compressed, which is not supported")
            region = _member(members, place.relative_path, label).cut(place.offset, place.length)
            if region.size < math.prod(box.sizes) * dtype.itemsize:
                raise damaged(region.label, f"a part of {name} is too short")
            chunks.append(Chunk(box.offsets, box.sizes, _SavedChunk(region, box.sizes).map))
        yield name, Chunked(entry.size, dtype, chunks)


@dataclass
class _SavedChunk:
    """One chunk, stored as a `torch.save` file inside a `.distcp` file. It is unpickled on first use."""

    region: Region
    size: Shape

    @cached_property
    def _saved(self) -> SavedTensor:
        if not isinstance(saved := load_saved(self.region), SavedTensor):
            raise damaged(self.region.label, "it holds something else where a tensor should be")
        return saved

    def map(self) -> Tensor:
        with reading(self.region.label):
            return self._saved.map().view(self.size)


def _zarr(members: Members, label: str) -> Iterator[tuple[str, Chunked]]:
    for name in (each.removesuffix("/.zarray") for each in members if each.endswith("/.zarray")):
        if _NOT_WEIGHTS.fullmatch(name):
            continue
        array = json.loads(members[f"{name}/.zarray"].read())
        for option, supported in (
            ("dtype", _ZARR_TYPES),
            ("compressor", [None]),
            ("filters", [None]),
            ("order", ["C"]),
        ):
            require(f"{label}: {name}: {option}", array.get(option) or None, supported)
        shape, step, dtype = tuple(array["shape"]), tuple(array["chunks"]), _ZARR_TYPES[array["dtype"]]
        counts, chunks = [-(-length // each) for length, each in zip(shape, step, strict=True)], []
        if math.prod(counts) > len(members):
            raise damaged(label, f"a part of {name} is missing")
        for place in product(*map(range, counts)):
            region = _member(members, f"{name}/{array.get('dimension_separator', '.').join(map(str, place))}", label)
            offset = tuple(index * each for index, each in zip(place, step, strict=True))
            size = tuple(min(each, length - start) for each, length, start in zip(step, shape, offset, strict=True))
            strides = tuple(math.prod(step[axis + 1 :]) for axis in range(len(step)))  # the last chunks are padded
            saved = SavedTensor(region.cut(0, math.prod(step) * dtype.itemsize), dtype, 0, size, strides)
            chunks.append(Chunk(offset, size, saved.map))
        yield name, Chunked(shape, dtype, chunks)


def read_state_dicts(members: Members, label: str, gated: bool) -> Tensors:
    """Read the tensors of `model_weights.ckpt`, or of one such file per tensor-parallel and pipeline rank."""
    matches = filter(None, map(_STATE_DICT.fullmatch, members))
    files = {(int(match[2] or 0), int(match[1] or 0)): members[match[0]] for match in matches}
    if not files:
        raise InputError(f"{label} has no weights: expected model_weights/ or model_weights.ckpt")
    stages, ranks = (len(set(axis)) for axis in zip(*files, strict=True))
    if files.keys() != set(product(range(stages), range(ranks))):
        raise damaged(label, "a rank's model_weights.ckpt is missing")
    tensors: Tensors = {}
    layers = 0
    with reading(label):
        for stage in range(stages):
            shards = [_state_dict(files[stage, rank]) for rank in range(ranks)]
            own = sorted({int(match[0]) for name in shards[0] if (match := _LAYER.search(name))})
            for name in shards[0]:
                whole = _from_shards(name, [shard[name] for shard in shards], gated)
                if match := _LAYER.search(name):  # each stage counts its layers from 0
                    name = _LAYER.sub(str(layers + own.index(int(match[0]))), name)
                tensors[name] = whole
            layers += len(own)
    return tensors


def _state_dict(region: Region) -> dict[str, SavedTensor]:
    loaded = load_saved(region)
    state = {
        name: value for name, value in loaded.get("state_dict", loaded).items() if not _NOT_WEIGHTS.fullmatch(name)
    }
    for name, value in state.items():
        if not isinstance(value, SavedTensor):
            raise InputError(f"{region.label} is not a flat state dict: its entry {name} is not a tensor")
    return {plain_name(name): value for name, value in state.items()}


def _from_shards(name: str, shards: list[SavedTensor], gated: bool) -> Chunked:
    if len({shard.shape for shard in shards}) > 1:
        raise ValueError(f"the ranks' parts of {name} differ in shape")
    if _SPLIT_COLUMNS.search(name):
        return Chunked.join(map(_rows, shards), dim=1)
    if not _SPLIT_ROWS.search(name):
        return _rows(shards[0])
    halves = 2 if gated and "linear_fc1" in name else 1  # a rank holds its gate rows, then its up rows
    return Chunked.join(_rows(shard, half, halves) for half in range(halves) for shard in shards)


def _rows(saved: SavedTensor, share: int = 0, shares: int = 1) -> Chunked:
    size = (saved.shape[0] // shares, *saved.shape[1:])
    return Chunked(size, saved.dtype, [Chunk((0,) * len(size), size, lambda: saved.map().chunk(shares)[share])])
