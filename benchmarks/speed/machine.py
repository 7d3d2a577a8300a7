"""This machine, and the most arithmetic that it does in a second."""

import time
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec

import torch

ON_GPU = torch.cuda.is_available()


def describe() -> str:
    device = f"{torch.get_num_threads()} threads of {torch.cpu.get_capabilities()['cpu_name']}"
    device = torch.cuda.get_device_name() if ON_GPU else f"{device} ({torch.backends.cpu.get_cpu_capability()})"
    installed = filter(find_spec, ("torch", "transformers", "trl"))
    return ", ".join([device, *(f"{name} {version(name)}" for name in installed)])


def has_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return ON_GPU or any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def matmul_rate(bf16: bool) -> float:
    """FLOP/s over a second of large products, in the faster of the libraries that PyTorch has."""
    rows, size, device = (8192, 8192, "cuda") if ON_GPU else (1024, 1536, "cpu")
    x, weight = (
        torch.randn(n, size, device=device).to(torch.bfloat16 if bf16 else torch.float32) for n in (rows, size)
    )
    products: list[Callable[[], torch.Tensor]] = [lambda: x @ weight.T, lambda: x @ weight]
    if not ON_GPU and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(x, weight.T, None, "none", [], ""))

    def rate(product: Callable[[], torch.Tensor]) -> float:
        product()[0, 0].item()
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < 1:
            [product() for _ in range(4)][-1][0, 0].item()
            count += 4
        return count * 2 * rows * size**2 / (time.perf_counter() - started)

    return max(map(rate, products))
