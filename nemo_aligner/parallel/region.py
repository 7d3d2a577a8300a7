"""Collectives that autograd can go through: at the edges of a tensor-parallel region, and between context ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_aligner.parallel.group import Group, Meanwhile

Map = Callable[[Tensor], Tensor]


class _Edge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Map, backward: Map) -> Tensor:
        ctx.backward_map = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_map(grad), None, None


def gather_for_all(group: Group, rows: Tensor) -> Tensor:
    """Join the ranks' equal shares of rows, for work that differs between ranks. Their gradients are summed."""
    return rows if group.size == 1 else _Edge.apply(rows, group.gather, group.sum_scatter)


def gather_alike(group: Group, rows: Tensor) -> Tensor:
    """Join the ranks' equal shares of rows, for work that every rank repeats. Each keeps its own rows' gradient."""
    return _Edge.apply(rows, group.gather, lambda grad: grad.chunk(group.size)[group.rank])


@dataclass(frozen=True)
class TensorRegion:
    """A tensor-parallel region, inside which a rank has every token and a shard of the features.

    Outside it, each rank holds a copy of the whole activation or, with `sequence_parallel`, an equal slice of the
    tokens. Up to `group.size - 1` padding rows make the slices equal; they never enter the region and get no gradient.
    """

    group: Group
    tokens: int
    sequence_parallel: bool = False

    @property
    def rows(self) -> int:
        """Rows that this rank holds outside the region."""
        return -(-self.tokens // self.group.size) if self.sequence_parallel else self.tokens

    def enter(self, x: Tensor, meanwhile: Meanwhile = None) -> Tensor:
        """In the backward pass, the ranks sum the gradient of `x`, and call `meanwhile` as they do."""

        def backward(grad: Tensor) -> Tensor:  # autograd may hand the same gradient to other nodes
            return self._sum(grad if self.sequence_parallel else grad.clone(), meanwhile)

        return x if self.group.size == 1 else _Edge.apply(x, self._collect, backward)

    def leave(self, partial: Tensor) -> Tensor:
        """Sum the ranks' partial results. It may overwrite `partial`."""
        return partial if self.group.size == 1 else _Edge.apply(partial, self._sum, self._collect)

    def gather_features(self, shard: Tensor) -> Tensor:
        """Leave the region by joining the ranks' equal shards of the features."""
        own = slice(self.group.rank * shard.shape[1], (self.group.rank + 1) * shard.shape[1])
        return _Edge.apply(
            shard, lambda x: self.group.gather(x.T.contiguous()).T.contiguous(), lambda grad: grad[:, own]
        )

    def _collect(self, x: Tensor) -> Tensor:
        return self.group.gather(x)[: self.tokens] if self.sequence_parallel else x.view_as(x)

    def _sum(self, x: Tensor, meanwhile: Meanwhile = None) -> Tensor:
        if not self.sequence_parallel:
            return self.group.sum_(x.detach().contiguous(), meanwhile)
        padding = self.rows * self.group.size - self.tokens
        return self.group.sum_scatter(F.pad(x, (0, 0, 0, padding)) if padding else x, meanwhile=meanwhile)
