"""Chooses the faster of PyTorch's two CPU matmul libraries, MKL and oneDNN.

PyTorch sends fp32 matmuls to MKL, which does not use AVX-512 on AMD processors. There oneDNN is twice as fast. The
choice depends on the processor model and not on a timing, so that runs are bitwise reproducible.
"""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

# The fewest multiplications for which oneDNN's speed outweighs its overhead.
_LEAST_WORK = 1 << 21


@contextmanager
def through_onednn() -> Iterator[None]:
    """Send fp32 matmuls to oneDNN. The only switch for that is to allow bf16, but without AMX oneDNN stays in fp32.

    The switch is process-wide, so it may affect other threads' matmuls. They also stay in fp32.
    """
    switch = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, switch.fp32_precision = switch.fp32_precision, "bf16"
    try:
        yield
    finally:
        switch.fp32_precision = before


@functools.cache
def onednn_is_faster() -> bool:
    """Whether this is an AMD processor with AVX-512, on which a test matmul shows that oneDNN does not use bf16."""
    processor = torch.cpu.get_capabilities()
    if "AMD" not in processor["cpu_name"] or not processor.get("avx512_f") or processor.get("amx_bf16"):
        return False
    numbers, identity = 1 + torch.arange(256 * 256).view(256, 256) * 2.0**-20, torch.eye(256)
    with through_onednn():
        return torch.equal(numbers @ identity, numbers)


def takes_onednn(matrix: Tensor, rows: int) -> bool:
    """Whether oneDNN is the faster library for the product of `rows` rows with `matrix`, and for its gradients."""
    applies = matrix.is_cpu and matrix.dtype == torch.float32 and rows * matrix.numel() >= _LEAST_WORK
    return applies and onednn_is_faster()


def fastest(matrix: Tensor, rows: int) -> AbstractContextManager[None]:
    return through_onednn() if takes_onednn(matrix, rows) else nullcontext()
