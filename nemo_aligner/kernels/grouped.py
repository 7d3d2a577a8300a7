"""A linear layer with one matrix for each group of rows, as the experts of a mixture need.

In bf16 on Hopper and Blackwell GPUs, one kernel multiplies all groups, and the host never learns their sizes. Elsewhere
PyTorch's grouped product is a loop over every group, so we use our own loop, which skips the empty ones.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_aligner.kernels.checked import agrees, takes_fast_paths
from nemo_aligner.kernels.linear import Postponed, Recompute, add_outer_product
from nemo_aligner.kernels.prepacked import Prepacked
from nemo_aligner.kernels.products import fastest

# What PyTorch's kernel needs: the major compute capability, the bytes that each row is aligned to, and few groups.
_CAPABILITIES, _ALIGNMENT, _MOST_GROUPS = (9, 10), 16, 1023


@dataclass(frozen=True)
class RowGroups:
    """Consecutive groups that cover a matrix's rows. Any of them may be empty."""

    ends: Tensor
    """The row after each group's last, in int32."""

    @classmethod
    def by_sorting(cls, choices: Tensor, count: int) -> tuple["RowGroups", Tensor]:
        """Group items by their `choices` among `count` groups. Also returns the index of the item in each row."""
        ascending, order = choices.sort(stable=True)
        numbers = torch.arange(count, device=choices.device)
        return cls(torch.searchsorted(ascending, numbers, right=True, out_int32=True)), order

    def __len__(self) -> int:
        return len(self.ends)

    def split(self, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
        """Each group that has rows: its number, and its rows of each tensor. The first call waits for the device."""
        sizes = list(self._sizes.values())
        return zip(self._sizes, *(each.split_with_sizes(sizes) for each in tensors), strict=True)

    def select(self, numbers: range) -> tuple["RowGroups", slice]:
        """Some consecutive groups, and the rows that they cover. It waits for the device."""
        starts = [0, *self.ends.tolist()]
        rows = slice(starts[numbers.start], starts[numbers.stop])
        return RowGroups(self.ends[numbers.start : numbers.stop] - rows.start), rows

    def of_rows(self, rows: int) -> Tensor:
        """The number of each row's group."""
        return torch.searchsorted(self.ends, torch.arange(rows, dtype=torch.int32, device=self.ends.device), right=True)

    @functools.cached_property
    def _sizes(self) -> dict[int, int]:
        spans = pairwise([0, *self.ends.tolist()])
        return {group: end - start for group, (start, end) in enumerate(spans) if end > start}


def grouped_linear(
    x: Tensor,
    groups: RowGroups,
    weight: Tensor,
    bias: Tensor | None,
    sink: Tensor | None,
    origin: Recompute | None = None,
    postponed: Postponed | None = None,
    prepacked: Prepacked | None = None,
) -> Tensor:
    """Like `linear`, but `weight`, `bias` and `sink` hold each group's own, one after another along dimension 0."""
    if torch.is_grad_enabled():
        return _GroupedLinear.apply(x, groups, weight, bias, sink, origin, postponed)
    if prepacked and x.is_cpu and len(x):
        size = len(weight) // len(groups)
        outputs = [prepacked.linear(rows, weight, bias, range(n * size, (n + 1) * size)) for n, rows in groups.split(x)]
        return torch.cat(outputs)
    return _product(x, groups, weight, bias)


def takes_one_kernel(weight: Tensor, groups: int) -> bool:
    """Whether `grouped_linear` runs this weight on the grouped kernel, and so never waits for the device."""
    if not takes_fast_paths(weight) or groups > _MOST_GROUPS:
        return False
    sides = (len(weight) // groups * weight.itemsize, weight.shape[1] * weight.itemsize)
    return not any(each % _ALIGNMENT for each in (*sides, weight.data_ptr())) and has_grouped_kernel(weight.device)


@functools.cache
def has_grouped_kernel(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] in _CAPABILITIES and _kernel_is_right(device)


def _kernel_is_right(device: torch.device) -> bool:
    """Compare the three products of a training step with the loop, on groups that are empty and of odd sizes."""
    generator = torch.Generator().manual_seed(0)
    shapes = (40, 32), (40, 16), (5, 16, 32)
    x, grad, stack = (torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes)
    groups = RowGroups(torch.tensor([0, 1, 1, 40, 40], dtype=torch.int32, device=device))

    def fast() -> list[Tensor]:
        torch.full_like(stack, torch.nan)  # the next result reuses this memory, which exposes a group left unwritten
        pairs = (grad.T, x), (x, stack.mT), (grad, stack)
        return [F.grouped_mm(*pair, offs=groups.ends) for pair in pairs]

    def portable() -> list[Tensor]:
        outer = torch.zeros_like(stack)
        for group, grads, rows in groups.split(grad, x):
            outer[group] = grads.T @ rows
        return [outer, _loop(x, groups, stack, None), _loop(grad, groups, stack.mT, None)]

    return agrees("the grouped product", fast, portable)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        groups: RowGroups,
        weight: Tensor,
        bias: Tensor | None,
        sink: Tensor | None,
        origin: Recompute | None,
        postponed: Postponed | None,
    ) -> Tensor:
        ctx.save_for_backward(None if sink is None else origin.source if origin else x, weight)
        ctx.groups, ctx.sink, ctx.remake, ctx.postponed = groups, sink, origin and origin.function, postponed
        return _product(x, groups, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kept, weight), groups, sink, remake = ctx.saved_tensors, ctx.groups, ctx.sink, ctx.remake

        @torch.no_grad()
        def add_to_sink() -> None:
            x = remake(kept) if remake else kept
            if len(x) and takes_one_kernel(weight, len(groups)):
                _stacked(sink, groups).add_(F.grouped_mm(_aligned(grad).T, _aligned(x), offs=groups.ends))
                return
            sinks = _stacked(sink, groups)
            for group, grads, rows in groups.split(grad, x):
                add_outer_product(sinks[group], grads, rows)

        if sink is not None:
            add_to_sink() if ctx.postponed is None else ctx.postponed.append(add_to_sink)
        x_grad = _product(grad, groups, weight, transposed=True) if ctx.needs_input_grad[0] else None
        bias_grad = _group_sums(grad, groups).flatten() if ctx.needs_input_grad[3] else None
        return x_grad, None, None, bias_grad, None, None, None


def _product(
    x: Tensor, groups: RowGroups, weight: Tensor, bias: Tensor | None = None, transposed: bool = False
) -> Tensor:
    stack = _stacked(weight, groups).mT if transposed else _stacked(weight, groups)
    biases = None if bias is None else _stacked(bias, groups)
    if not (len(x) and takes_one_kernel(weight, len(groups))):
        return _loop(x, groups, stack, biases)
    y = F.grouped_mm(_aligned(x), stack.mT, offs=groups.ends)
    return y if biases is None else y.add_(biases.index_select(0, groups.of_rows(len(x))))


def _loop(x: Tensor, groups: RowGroups, stack: Tensor, biases: Tensor | None) -> Tensor:
    y, factors = x.new_empty(len(x), stack.shape[1]), stack.mT
    with fastest(stack[0], len(x) // len(stack)):
        for group, rows, out in groups.split(x, y):
            if biases is None:
                torch.mm(rows, factors[group], out=out)
            else:
                torch.addmm(biases[group], rows, factors[group], out=out)
    return y


def _group_sums(x: Tensor, groups: RowGroups) -> Tensor:
    sums = x.new_zeros(len(groups), x.shape[1], dtype=torch.float32)
    return sums.index_add_(0, groups.of_rows(len(x)), x.float())


def _stacked(tensor: Tensor, groups: RowGroups) -> Tensor:
    return tensor.detach().unflatten(0, (len(groups), -1))


def _aligned(x: Tensor) -> Tensor:
    """`x`, copied only if it is a view whose rows the kernel cannot read."""
    is_aligned = x.stride(1) == 1 and x.stride(0) >= x.shape[1]
    is_aligned &= not (x.data_ptr() % _ALIGNMENT or x.stride(0) * x.itemsize % _ALIGNMENT)
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)
