"""A micro-batch: the prefix tree of some samples, laid out as one flat run of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nemo_aligner.batch.device import to_device
from nemo_aligner.batch.sample import Sample, common_prefix, ints


@dataclass(frozen=True)
class Segments:
    """Who attends to whom.

    Segment i is the next `queries[i]` rows. They end a path of `keys[i]` rows from a root of the tree, and attend
    to that path causally.
    """

    queries: list[int]
    keys: list[int]
    key_rows: Tensor | None
    """All paths, end to end. None when nothing is shared, and each path is its own segment."""


@dataclass(frozen=True)
class MicroBatch:
    samples: Sequence[Sample]
    tokens: Tensor
    positions: Tensor
    segments: Segments
    paths: tuple[Tensor, ...]
    """The rows of each sample's inputs."""
    sources: Tensor
    """The row of each target, sample after sample."""
    targets: Tensor
    """The token that follows each source, or -1 at the end of a sample."""


def pack(samples: Sequence[Sample], share: bool, device: torch.device, whole: bool = False) -> MicroBatch:
    """Lay the samples out so that, with `share`, a prefix common to several appears once.

    With `whole`, the tokens after a sample's last source are laid out too.
    """
    laid_out = [sample.tokens if whole else sample.inputs for sample in samples]
    tokens, positions, key_rows, queries = [], [], [], []
    paths = [np.arange(0)] * len(samples)
    previous, path, rows = ints([]), np.arange(0), 0
    # In sorted order, the longest prefix that a sample shares with any earlier one is shared with its neighbour.
    for index in sorted(range(len(samples)), key=lambda i: laid_out[i].tobytes()):
        inputs = laid_out[index]
        shared = common_prefix(previous, inputs) if share else 0
        fresh = len(inputs) - shared
        paths[index] = path = np.concatenate([path[:shared], np.arange(rows, rows + fresh)])
        previous, rows = inputs, rows + fresh
        if fresh:
            tokens.append(inputs[shared:])
            positions.append(np.arange(shared, len(inputs)))
            key_rows.append(path)
            queries.append(fresh)

    def tensor(parts: Sequence[np.ndarray]) -> Tensor:
        return to_device(torch.from_numpy(np.concatenate(parts).astype(np.int64)), device)

    keys = [len(path) for path in key_rows]
    return MicroBatch(
        samples=samples,
        tokens=tensor(tokens),
        positions=tensor(positions),
        segments=Segments(queries, keys, None if keys == queries else tensor(key_rows)),
        paths=tensor(paths).split([len(path) for path in paths]),
        sources=tensor([path[sample.sources] for path, sample in zip(paths, samples, strict=True)]),
        targets=tensor([np.append(sample.tokens, -1)[sample.sources + 1] for sample in samples]),
    )
