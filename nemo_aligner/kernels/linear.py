"""Linear and embedding layers that add their weight's gradient straight into an fp32 buffer.

Autograd would allocate a weight-sized tensor per micro-batch and then add it, in the weight's own precision.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def add_outer_product(sink: Tensor, grad: Tensor, x: Tensor) -> None:
    if sink.dtype == x.dtype:
        sink.addmm_(grad.T, x)
    else:
        sink.add_(grad.T @ x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sink: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sink = sink
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        add_outer_product(ctx.sink, grad, x)
        return grad @ weight, None, grad.sum(0) if ctx.needs_input_grad[2] else None, None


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


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, sink: Tensor | None) -> Tensor:
    if sink is None or not torch.is_grad_enabled():
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias, sink)


def embedding(ids: Tensor, weight: Tensor, sink: Tensor | None) -> Tensor:
    return F.embedding(ids, weight) if sink is None else _Embedding.apply(ids, weight, sink)
