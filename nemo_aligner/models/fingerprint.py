"""Fingerprints that identify a pretrained model by its weights, regardless of its path or file format."""

import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nemo_aligner.errors import InputError
from nemo_aligner.models.files import ModelFiles, open_weights
from nemo_aligner.models.hub import HubFolder
from nemo_aligner.models.source import ModelSource
from nemo_aligner.models.spec import is_scalar_head
from nemo_aligner.parallel.group import Group
from nemo_aligner.parallel.pieces import Part, Shape

_WHOLE = "whole:"
_VALUES_AT_ONCE = 1 << 24
_known: WeakKeyDictionary[ModelFiles, dict[str, int]] = WeakKeyDictionary()


def fingerprint(files: ModelFiles, ranks: Group | None = None) -> str:
    """A hash of all weights, which are read only once. With `ranks`, it is a collective that splits the reading."""
    return _WHOLE + hashlib.sha256(repr(sorted(_checksums(files, ranks).items())).encode()).hexdigest()


def _checksums(files: ModelFiles, ranks: Group | None = None) -> dict[str, int]:
    if files not in _known:
        source, ranks = ModelSource.open(files), ranks or Group()
        read, own = source.part_reader(), {}
        for name, shape in list(source.spec.shapes().items())[ranks.rank :: ranks.size]:
            with suppress(InputError):  # a missing tensor is reported on loading, if the model needs it
                own[name] = _checksum(read, name, shape)
        _known[files] = dict(pair for each in ranks.gather_objects(own) for pair in each.items())
    return _known[files]


def unchanged_reader(source: ModelSource) -> Callable[[str], Tensor | None]:
    """A function that reads a stored tensor by our name, or returns None if it has changed since fingerprinting."""
    # The checksums may be under another implementation's names.
    checksums, stored = set(_known.get(source.files, {}).values()), _as_stored(source)
    shapes = stored.spec.shapes()
    try:
        read = stored.part_reader()
    except (InputError, OSError):
        return lambda name: None

    def checked(name: str) -> Tensor | None:
        with suppress(InputError, OSError):
            tensor = read(Part.of(name, shapes[name])).to(torch.float32, copy=True)
            if _checksum(lambda part: tensor[part.slices], name, shapes[name]) in checksums:
                return tensor
        return None

    return checked


def _as_stored(source: ModelSource) -> ModelSource:
    spec = source.stored_spec
    return ModelSource(source.files, source.family, spec, spec, stored_reader=source.stored_reader)


def has_fingerprint(source: ModelSource, saved: str) -> bool:
    """Whether the fingerprint `saved`, in the current or the 0.1.0 format, matches the model's files."""
    if saved.startswith(_WHOLE):
        return saved == fingerprint(source.files)
    stored = _as_stored(source)  # reward-model runs hashed without the language head
    return any(saved == sampled_fingerprint(each) for each in (stored.with_new_head(1, 0), stored))


def sampled_fingerprint(source: ModelSource) -> str:
    """The fingerprint of release 0.1.0: a hash of the last few values of each backbone and language-head tensor."""
    digest, read, stored = hashlib.sha256(), source.part_reader(), ModelSource.open(source.files).spec.shapes()
    used = source.spec.shapes()
    for name, shape in stored.items():
        if name in used and not is_scalar_head(name):
            size = tuple(map(min, shape, (2, 256)[-len(shape) :]))
            corner = Part(name, shape, tuple(whole - each for whole, each in zip(shape, size, strict=True)), size)
            digest.update(read(corner).float().numpy().tobytes())
    return digest.hexdigest()


def adapter_fingerprint(name: str) -> str:
    """A hash of a PEFT adapter's weights and scales."""
    folder, digest = HubFolder(name, "adapter"), hashlib.sha256()
    config = folder.read_json("adapter_config.json")
    digest.update(repr([config.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]).encode())
    for path in folder.weight_files(("adapter_model.safetensors", "adapter_model.bin")) if config else ():
        for key, tensor in sorted(open_weights(path).items()):
            digest.update(key.encode() + tensor.float().numpy().tobytes())
    return digest.hexdigest()


def _checksum(read: Callable[[Part], Tensor], name: str, shape: Shape) -> int:
    checksum, rows = 0, max(_VALUES_AT_ONCE // shape[-1], 1)
    for first in range(0, shape[0], rows):
        block = read(Part.of(name, shape, range(first, min(first + rows, shape[0]))))
        checksum = zlib.crc32(block.float().contiguous().numpy().data, checksum)
    return checksum
