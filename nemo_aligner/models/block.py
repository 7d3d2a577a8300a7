"""One transformer layer, and what a forward pass tells it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_aligner.models.layers import ACTIVATIONS, ColumnLinear, Norm, RowLinear, WeightFactory
from nemo_aligner.models.rope import Rotation
from nemo_aligner.parallel.region import TensorRegion
from nemo_aligner.seeds import derive_seed


class Attend(Protocol):
    """Attention proper: over a packed tree in training, over a cache in generation."""

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor: ...


@dataclass(frozen=True)
class Dropout:
    hidden: float = 0.0
    attention: float = 0.0
    ffn: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Pass:
    """Everything about one forward pass but the activations."""

    tokens: Tensor
    positions: Tensor
    attend: Attend
    region: TensorRegion
    dropout: Dropout = Dropout()
    recompute: str | None = None
    """What the backward pass computes again rather than keeps: `full` for each layer, `selective` for its MLP."""

    @contextmanager
    def seeded(self, rate: float, site: str, sharded: bool) -> Iterator[None]:
        """Fix a dropout mask: the same on recomputation, and on every rank that holds the same activation."""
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


class Block(nn.Module):
    def __init__(self, make: WeightFactory, layer: int) -> None:
        super().__init__()
        spec, name = make.spec, f"layers.{layer}"
        self.layer, self.head_dim, self.gated = layer, spec.head_dim, spec.gated
        self.activation = ACTIVATIONS[spec.activation]

        # Ranks take whole key-value groups, so head counts need not divide by their number.
        groups, per_group = make.mesh.tp.share(spec.kv_heads), spec.heads // spec.kv_heads
        self.heads = [len(groups) * per_group, len(groups), len(groups)]
        keys = range(groups.start * spec.head_dim, groups.stop * spec.head_dim)
        queries = range(keys.start * per_group, keys.stop * per_group)
        self.attention_norm = Norm(make, f"{name}.attention_norm")
        self.qkv = ColumnLinear(make, {f"{name}.q": queries, f"{name}.k": keys, f"{name}.v": keys})
        self.out = RowLinear(make, f"{name}.out", queries)

        features = make.mesh.tp.share(spec.ffn_size)
        self.mlp_norm = Norm(make, f"{name}.mlp_norm")
        self.up = ColumnLinear(make, {f"{name}.{part}": features for part in ("gate", "up")[not spec.gated :]})
        self.down = RowLinear(make, f"{name}.down", features)

    def forward(self, x: Tensor, run: Pass, rotate: Rotation | None) -> Tensor:
        x = x + self._attention(x, run, rotate)
        if run.recompute == "selective":
            return x + checkpoint(self._mlp, x, run, use_reentrant=False, preserve_rng_state=False)
        return x + self._mlp(x, run)

    def _attention(self, x: Tensor, run: Pass, rotate: Rotation | None) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x), run.region).unflatten(1, (-1, self.head_dim)).split(self.heads, 1)
        if rotate:
            q, k = rotate(q), rotate(k)
        with run.seeded(run.dropout.attention, f"{self.layer}.scores", sharded=True):
            mixed = run.attend(self.layer, q, k, v, run.dropout.attention)
        return run.drop_hidden(self.out(mixed.flatten(1), run.region), f"{self.layer}.attention")

    def _mlp(self, x: Tensor, run: Pass) -> Tensor:
        features = self.up(self.mlp_norm(x), run.region)
        if self.gated:
            gate, up = features.chunk(2, dim=1)
            features = self.activation(gate) * up
        else:
            features = self.activation(features)
        features = run.drop(features, run.dropout.ffn, f"{self.layer}.features", sharded=True)
        return run.drop_hidden(self.down(features, run.region), f"{self.layer}.mlp")
