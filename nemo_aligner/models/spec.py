"""A decoder's architecture, in our terms and independent of any layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from nemo_aligner.parallel.pieces import Shape


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    ffn_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm: Literal["rms", "layer"]
    norm_eps: float
    activation: str
    gated: bool
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    rope: Mapping[str, Any] | None
    """Transformers' `rope_parameters`. Without them, positions are learned."""
    scalars: int = 0
    """Outputs of a reward or value head. With none, the model has a language head."""

    def shapes(self) -> dict[str, Shape]:
        """Every whole tensor under its own name, which is also its name in checkpoints. Matrices are `[out, in]`."""
        hidden, queries, keys = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, Shape] = {}

        def add(name: str, shape: Shape, bias: bool = False) -> None:
            shapes[f"{name}.weight"] = shape
            if bias:
                shapes[f"{name}.bias"] = shape[:1]

        add("embed", (self.vocab_size, hidden))
        if self.rope is None:
            add("positions", (self.max_positions, hidden))
        for layer in range(self.layers):
            for name in ("attention_norm", "mlp_norm"):
                add(f"layers.{layer}.{name}", (hidden,), self.norm == "layer")
            for name, rows in (("q", queries), ("k", keys), ("v", keys)):
                add(f"layers.{layer}.{name}", (rows, hidden), self.attention_bias)
            add(f"layers.{layer}.out", (hidden, queries), self.attention_bias)
            for name in ("gate", "up") if self.gated else ("up",):
                add(f"layers.{layer}.{name}", (self.ffn_size, hidden), self.mlp_bias)
            add(f"layers.{layer}.down", (hidden, self.ffn_size), self.mlp_bias)
        add("norm", (hidden,), self.norm == "layer")
        if self.scalars:
            add("score", (self.scalars, hidden))
        elif not self.tied:
            add("head", (self.vocab_size, hidden))
        return shapes
