"""The per-pass inputs and options that the layers receive."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_aligner.kernels.explicit_attention import Variant
from nemo_aligner.kernels.linear import Postponed, catch_up
from nemo_aligner.kernels.prepacked import Prepacked
from nemo_aligner.kernels.recurrence import Recurrence
from nemo_aligner.parallel.region import TensorRegion
from nemo_aligner.seeds import derive_seed


class Attend(Protocol):
    """The core attention operation: over a packed prefix tree in training, and over a KV cache in generation."""

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float = 0.0,
        window: int | None = None,
        variant: Variant | None = None,
    ) -> Tensor: ...


RouterHook = Callable[[Tensor, Tensor], None]
"""A callback that receives each router's probabilities `[rows, experts]` and the experts that it chose."""


@dataclass(frozen=True)
class Dropout:
    hidden: float = 0.0
    attention: float = 0.0
    ffn: float = 0.0
    adapter: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Pass:
    """The inputs and options of one forward pass, other than the activations."""

    tokens: Tensor
    positions: Tensor
    attend: Attend
    region: TensorRegion
    dropout: Dropout = Dropout()
    recompute: str | None = None
    """Activation checkpointing: `full` recomputes each layer in the backward pass, and `selective` only its MLP."""
    on_routing: RouterHook | None = None
    wanted: Tensor | None = None
    """The rows whose final hidden states are needed. None means all."""
    prepacked: Prepacked | None = None
    postponed: Postponed | None = None
    recurrence: Recurrence | None = None
    """What a hybrid model's convolutions and scans run through."""
    own_cache: Any = None
    """Transformers' cache of the earlier tokens, for a model that decodes one sequence at a time."""

    @property
    def last_layer_rows(self) -> Tensor | None:
        """The rows that the last layer must compute after attention: `wanted`, or None if it needs them all."""
        needs_all = self.region.sequence_parallel or self.on_routing
        return None if self.wanted is None or needs_all or len(self.wanted) >= len(self.tokens) else self.wanted

    def in_region(self, layers: Callable[[Tensor, "Pass"], Tensor], x: Tensor) -> Tensor:
        """Enter the tensor-parallel region, and run `layers` on `x`.

        In the backward pass, their weights' gradients are computed while the ranks sum the gradient of `x`.
        """
        if self.region.group.size == 1 or self.postponed is not None or not x.requires_grad:
            return layers(self.region.enter(x), self)
        postponed: Postponed = []
        return layers(self.region.enter(x, partial(catch_up, postponed)), replace(self, postponed=postponed))

    @contextmanager
    def seeded(self, rate: float, site: str, sharded: bool) -> Iterator[None]:
        """Seed dropout so that its mask is the same on recomputation and on all ranks that hold the same activation."""
        if not rate:
            yield
            return
        with torch.random.fork_rng([self.tokens.device] if self.tokens.is_cuda else []):
            torch.manual_seed(derive_seed(self.dropout.seed, site, self.region.group.rank if sharded else 0))
            yield

    def drop(self, x: Tensor, rate: float, site: str, sharded: bool) -> Tensor:
        with self.seeded(rate, site, sharded):
            return F.dropout(x, rate) if rate else x

    def drop_hidden(self, x: Tensor, site: str) -> Tensor:
        return self.drop(x, self.dropout.hidden, site, self.region.sequence_parallel)
