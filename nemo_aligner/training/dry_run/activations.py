"""The bytes that a pass allocates. Each term is a tensor that `models/` or `kernels/` keeps or makes."""

import math
from dataclasses import dataclass

import torch

from nemo_aligner.kernels.head import KEPT_LOGITS, TILE_LOGITS
from nemo_aligner.models.spec import ModelSpec
from nemo_aligner.training.dry_run.shards import share

FP32 = 4


@dataclass(frozen=True)
class MicroBatchMemory:
    """On the tensor-parallel rank with the largest shard."""

    spec: ModelSpec
    device: torch.device
    dtype: torch.dtype
    tokens: int
    tp: int = 1
    keys: int = 0
    """Rows of keys, once each segment has a copy of its prefix's."""
    sequence_parallel: bool = False

    @property
    def residual(self) -> int:
        """A layer's input."""
        rows = math.ceil(self.tokens / self.tp) if self.sequence_parallel else self.tokens
        return rows * self.spec.hidden_size * self.dtype.itemsize

    def layer(self, layer: int) -> int:
        """What it keeps for the backward pass."""
        return self.attention(layer) + self.mlp(layer)

    def attention(self, layer: int) -> int:
        spec = self.spec
        keys = len(share(spec.kv_heads, self.tp)) * spec.head_dim
        queries = keys * (spec.heads // spec.kv_heads)
        # Without copies, the values are a view that keeps the whole q, k, v product, beside its rotated parts.
        viewed = self.tokens * (queries + 2 * keys + (queries + keys) * (spec.rope is not None))
        copied = self.tokens * queries + 2 * keys * self.keys
        normed = self._norm(self._rows(queries + keys)) if spec.qk_norm else 0
        # The portable path's segments keep their own outputs, beside the joined one that the projection keeps.
        is_flash = self.device.type == "cuda" and self.dtype == torch.bfloat16
        outputs = 1 + (not is_flash and self._keeps_input(layer, "out"))
        inputs = self._norm(self.residual) + self._rows(spec.hidden_size) * self._keeps_input(layer, "q", "k", "v")
        return inputs + max(viewed, copied) * self.dtype.itemsize + normed + outputs * self._rows(queries)

    def mlp(self, layer: int) -> int:
        spec, hidden = self.spec, self._rows(self.spec.hidden_size)
        experts = spec.experts if spec.has_experts(layer) else None
        prefix = "experts.0." if experts else ""
        up, down = self._keeps_input(layer, f"{prefix}gate", f"{prefix}up"), self._keeps_input(layer, f"{prefix}down")
        # Gated: the gate and up product, and the activated gate. Otherwise the activation's input.
        features = ((3 if spec.gated else 1) + down) * self._features(layer)
        if not experts:
            return self._norm(self.residual) + hidden * up + features
        routed = experts.per_token * hidden * (up + 1)  # the experts' inputs and outputs
        router = hidden * self._keeps_input(layer, "router") + self.tokens * experts.count * FP32
        return self._norm(self.residual) + router + routed + features

    def backward(self, layer: int) -> int:
        """The gradients in flight at the widest point: those of the MLP's features, and in bf16 of its matrix."""
        matrices = 1 + self.spec.gated
        size = self.spec.experts.ffn_size if self.spec.experts and self.spec.has_experts(layer) else self.spec.ffn_size
        matrix = matrices * len(share(size, self.tp)) * self.spec.hidden_size * self.dtype.itemsize
        makes_matrix = self.dtype != torch.float32 and not self.spec.adapters
        return matrices * self._features(layer) + 2 * self.residual + matrix * makes_matrix

    def forward(self, layer: int) -> int:
        """Without gradients, only the running layer's tensors exist."""
        return 2 * self.residual + self._rows(self.spec.hidden_size) + (2 + 2 * self.spec.gated) * self._features(layer)

    def head(self, training: bool) -> int:
        """With every token a target."""
        spec = self.spec
        states = 2 * self._rows(spec.hidden_size) + self._norm(self.residual) * training
        if spec.scalars:
            return states
        logits = self.tokens * len(share(spec.vocab_size, self.tp))
        tile = min(TILE_LOGITS[self.device.type], logits)
        scratch = 3 * tile * FP32 + (tile * self.dtype.itemsize if self.dtype != torch.float32 else 0)
        return states + scratch + (min(KEPT_LOGITS, logits) + self.tokens * spec.hidden_size) * FP32 * training

    def _rows(self, width: int) -> int:
        return self.tokens * width * self.dtype.itemsize

    def _features(self, layer: int) -> int:
        experts = self.spec.experts if self.spec.has_experts(layer) else None
        size, copies = (experts.ffn_size, experts.per_token) if experts else (self.spec.ffn_size, 1)
        return self._rows(copies * len(share(size, self.tp)))

    def _norm(self, input_bytes: int) -> int:
        """A fused norm keeps its input. The CPU's RMS norm keeps that in fp32 and, for its gain, the scaled input."""
        if self.spec.norm != "rms" or self.device.type == "cuda":
            return input_bytes
        return input_bytes // self.dtype.itemsize * FP32 * (1 if self.spec.adapters else 2)

    def _keeps_input(self, layer: int, *projections: str) -> bool:
        """A frozen matrix without an adapter needs no input to pass its gradient on."""
        return not self.spec.adapters or any(f"layers.{layer}.{name}" in self.spec.adapters for name in projections)
