"""Matrix products, in the faster of the two libraries that PyTorch has for a CPU.

PyTorch gives fp32 products to MKL, which leaves AVX-512 unused on AMD's processors. There oneDNN is twice as fast.
The choice follows from the processor and not from a timing, so that a run gives the same bits every time.
"""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

SMALLEST = 1 << 16
"""The elements of a weight below which oneDNN's own overhead is the greater cost."""


@contextmanager
def _through_onednn() -> Iterator[None]:
    """Allowing bf16 is the one switch that sends fp32 to oneDNN, which stays in fp32 on a processor without AMX.

    The switch is the whole process's, so another thread's products may follow it. They too stay in fp32.
    """
    switch = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, switch.fp32_precision = switch.fp32_precision, "bf16"
    try:
        yield
    finally:
        switch.fp32_precision = before


@functools.cache
def onednn_is_faster() -> bool:
    """And exact: bf16 would round away the last bits of these numbers."""
    processor = torch.cpu.get_capabilities()
    if "AMD" not in processor["cpu_name"] or not processor.get("avx512_f") or processor.get("amx_bf16"):
        return False
    numbers, identity = 1 + torch.arange(256 * 256).view(256, 256) * 2.0**-20, torch.eye(256)
    with _through_onednn():
        return torch.equal(numbers @ identity, numbers)


def fastest(weight: Tensor) -> AbstractContextManager[None]:
    """Put the products with `weight`, and those that give its gradient, inside this."""
    applies = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= SMALLEST
    return _through_onednn() if applies and onednn_is_faster() else nullcontext()
