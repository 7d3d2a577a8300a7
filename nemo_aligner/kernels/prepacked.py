"""Copies of weights in oneDNN's blocked layout, for decoding on a CPU.

Every matmul first repacks its weight. With the few rows of a decoding step, that takes as long as the matmul itself.
"""

import torch
from torch import Tensor

from nemo_aligner.kernels.linear import product

SMALLEST = 1 << 16
"""The smallest weight, in elements, that is worth packing."""
MOST_BYTES = 2 << 30
_TYPICAL_ROWS = 32


def is_packable(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


class Prepacked:
    """A cache of weights, each packed on first use, up to `MOST_BYTES` in all. Discard it when the weights change."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Tensor, range | None], Tensor | None] = {}
        self._room = MOST_BYTES

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, outputs: range | None = None) -> Tensor:
        """A linear layer or, with `outputs`, only those of its output features, such as one expert's."""
        key, own = (weight, outputs), slice(outputs.start, outputs.stop) if outputs else slice(None)
        if key not in self._copies:
            self._copies[key] = self._pack(weight[own])
        bias = None if bias is None else bias[own]
        if (copy := self._copies[key]) is None:
            return product(x, weight[own] if outputs else weight, bias)
        return torch.ops.mkldnn._linear_pointwise(x, copy, bias, "none", [], "")

    def _pack(self, weight: Tensor) -> Tensor | None:
        if weight.numel() < SMALLEST or weight.nbytes > self._room or not is_packable(weight.device, weight.dtype):
            return None
        self._room -= weight.nbytes
        return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
