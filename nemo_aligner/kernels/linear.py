"""Linear and embedding layers that accumulate their weight's gradient directly in an fp32 buffer, the `sink`.

Autograd would allocate a weight-sized tensor per micro-batch and then add it, in the weight's own precision.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_aligner.kernels.checked import agrees, takes_fast_paths
from nemo_aligner.kernels.products import fastest

Postponed = list[Callable[[], None]]
"""Deferred weight-gradient computations. They can wait because the rest of the backward pass does not need them."""


def catch_up(postponed: Postponed) -> None:
    while postponed:
        postponed.pop()()


class Recompute(NamedTuple):
    """Lets the backward pass recompute a layer's input as `function(source)`, since `source` is saved anyway."""

    function: Callable[[Tensor], Tensor]
    source: Tensor


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    with fastest(weight, len(x)):
        return F.linear(x, weight, bias)


def add_outer_product(sink: Tensor, grad: Tensor, x: Tensor) -> None:
    if sink.dtype == x.dtype:
        with fastest(sink, len(x)):
            sink.addmm_(grad.T, x)
    elif takes_fast_paths(x) and accumulates_in_fp32(x.device):
        _accumulate(sink, grad, x)
    else:
        sink.add_(grad.T @ x)


def _accumulate(sink: Tensor, grad: Tensor, x: Tensor) -> Tensor:
    return torch.addmm(sink, grad.T, x, out_dtype=torch.float32, out=sink)


@functools.cache
def accumulates_in_fp32(device: torch.device) -> bool:
    """Whether one kernel can add a product of bf16 matrices to an fp32 one."""
    sink, grad, x = torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0)).to(device)
    grad, x = grad.bfloat16(), x.bfloat16()
    return agrees("the fused weight gradient", lambda: _accumulate(sink.clone(), grad, x), lambda: sink + grad.T @ x)


def logits_dtype(weight: Tensor) -> torch.dtype:
    """fp32 wherever a bf16 product can give it. Rounding logits to bf16 moves a log-prob by up to a tenth."""
    return torch.float32 if takes_fast_paths(weight) and _multiplies_to_fp32(weight.device) else weight.dtype


def product_into(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Write `x @ weight.T` to `out`, which has the weight's dtype or its `logits_dtype`."""
    if out.dtype != weight.dtype:
        return torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    with fastest(weight, len(x)):
        return torch.mm(x, weight.T, out=out)


@functools.cache
def _multiplies_to_fp32(device: torch.device) -> bool:
    x, weight = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    out = torch.empty(16, 16, device=device)
    return agrees("the product with fp32 logits", lambda: product_into(out, x, weight), lambda: (x @ weight.T).float())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        sink: Tensor | None,
        origin: Recompute | None,
        postponed: Postponed | None,
    ) -> Tensor:
        ctx.save_for_backward(None if sink is None else origin.source if origin else x, weight)
        ctx.sink, ctx.remake, ctx.postponed = sink, origin and origin.function, postponed
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kept, weight), sink, remake = ctx.saved_tensors, ctx.sink, ctx.remake

        @torch.no_grad()
        def add_to_sink() -> None:
            add_outer_product(sink, grad, remake(kept) if remake else kept)

        if sink is not None:
            add_to_sink() if ctx.postponed is None else ctx.postponed.append(add_to_sink)
        x_grad = product(grad, weight.T) if ctx.needs_input_grad[0] else None
        return x_grad, None, grad.sum(0) if ctx.needs_input_grad[2] else None, None, None, None


class _AddLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, columns: slice, x: Tensor, weight: Tensor, sink: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.mark_dirty(y)
        ctx.columns, ctx.sink = columns, sink
        with fastest(weight, len(x)):
            y[:, columns].addmm_(x, weight.T)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), own = ctx.saved_tensors, grad[:, ctx.columns]
        if ctx.sink is not None:
            add_outer_product(ctx.sink, own, x)
        return grad, None, product(own, weight.T), None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, sink: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.sink = sink
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.sink.index_add_(0, ctx.saved_tensors[0], grad.to(ctx.sink.dtype))
        return None, None, None


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sink: Tensor | None,
    origin: Recompute | None = None,
    postponed: Postponed | None = None,
) -> Tensor:
    """A linear layer whose weight gradient accumulates in `sink`. Without a `sink`, the weight is frozen."""
    if not torch.is_grad_enabled():
        return product(x, weight, bias)
    return _Linear.apply(x, weight, bias, sink, origin, postponed)


def add_linear_(y: Tensor, columns: slice, x: Tensor, weight: Tensor, sink: Tensor | None) -> Tensor:
    """Add a linear layer's output to some `columns` of `y`, in place. Neither pass copies `y` or its gradient."""
    return _AddLinear.apply(y, columns, x, weight, sink)


def embedding(ids: Tensor, weight: Tensor, sink: Tensor | None) -> Tensor:
    return F.embedding(ids, weight) if sink is None else _Embedding.apply(ids, weight, sink)
