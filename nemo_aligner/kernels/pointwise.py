"""RMSNorm, rotary embedding and SwiGLU, with backward passes that save little and allocate few temporaries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_aligner.kernels.checked import fused


def _normed(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = lengths.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * scale).mul_(weight).to(x.dtype), scale


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, scale = _normed(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        scaled_grad = grad * scale
        products = scaled_grad * x
        weight_grad = products.flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        along = (products @ weight.float())[..., None].mul_(scale.square())
        return scaled_grad.mul_(weight).addcmul_(x, along, value=-1 / x.shape[-1]).to(x.dtype), weight_grad, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cuda and x.dtype == weight.dtype:  # on CUDA, PyTorch's forward and backward are one kernel each
        return F.rms_norm(x, weight.shape, weight, eps)
    return _RMSNorm.apply(x, weight, eps) if torch.is_grad_enabled() else _normed(x, weight, eps)[0]


@fused
def _rotation(x: Tensor, cos: Tensor, sin: Tensor, heads: int, sign: int) -> Tensor:
    turned, half = x.clone(memory_format=torch.contiguous_format), cos.shape[-1]
    first, second = slice(half), slice(half, 2 * half)
    turned[:, :heads, first].mul_(cos).addcmul_(x[:, :heads, second], sin, value=-sign)
    turned[:, :heads, second].mul_(cos).addcmul_(x[:, :heads, first], sin, value=sign)
    return turned


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        ctx.angles = cos, sin, heads
        return _rotation(x, cos, sin, heads, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin, heads = ctx.angles
        return _rotation(grad, cos, sin, heads, -1), None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Apply RoPE to the first `heads` heads of `[rows, heads, head_dim]`. `cos` and `sin` are `[rows, 1, pairs]`."""
    return _Rotate.apply(x, cos, sin, heads) if x.requires_grad else _rotation(x, cos, sin, heads, 1)


@fused
def _gate(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    return F.silu(gate).mul_(up)


@fused
def _gate_gradient(x: Tensor, grad: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    if torch.compiler.is_compiling():  # the compiler fuses the cat, and cannot write to half of each row
        return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate) * grad], 1)
    gate_grad, up_grad = (both := torch.empty_like(x)).chunk(2, dim=1)
    torch.ops.aten.silu_backward(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)
    torch.ops.aten.silu(gate, out=up_grad).mul_(grad)
    return both


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _gate(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _gate_gradient(ctx.saved_tensors[0], grad)


def swiglu(x: Tensor) -> Tensor:
    """`x` is `[rows, 2 x features]`, with the gate first."""
    return _SwiGLU.apply(x) if x.requires_grad and torch.is_grad_enabled() else _gate(x)
