"""Tree attention on a CPU, a block of queries at a time.

PyTorch's CPU kernel computes all the scores of up to 512 keys before it masks them. Short blocks, each with the keys up
to its own end, skip most of the masked half. The backward pass gathers a path's keys again, so no copy of them is kept.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_aligner.batch.tree import Segments

BLOCK = 96


class _Block(NamedTuple):
    rows: slice
    keys: slice
    """The keys that the block attends to, as positions along its segment's path."""
    mask: Tensor


class Blocks:
    """A micro-batch's segments, cut into blocks."""

    def __init__(self, segments: Segments, window: int | None, dtype: torch.dtype) -> None:
        longest = max(segments.keys)
        ages = torch.arange(longest - BLOCK, longest)[:, None] - torch.arange(longest)
        # Every block's mask is a corner of this one.
        mask = torch.zeros(ages.shape, dtype=dtype).masked_fill_((ages < 0) | (ages >= (window or longest)), -torch.inf)
        self.segments: list[tuple[slice | Tensor, list[_Block]]] = []
        row = key = 0
        first_key = segments.first_key
        for queries, keys in zip(segments.queries, segments.keys, strict=True):
            count, blocks = -(-queries // BLOCK), []
            for index in range(count):
                start, stop = queries * index // count, queries * (index + 1) // count
                seen = keys - queries + stop
                first = max(seen - (stop - start) - window + 1, 0) if window else 0
                blocks.append(
                    _Block(slice(row + start, row + stop), slice(first, seen), mask[start - stop :, first - seen :])
                )
            path: slice | Tensor = slice(first_key + row, first_key + row + queries)
            if keys > queries:
                path = slice(key, key + keys) if segments.key_rows is None else segments.key_rows[key : key + keys]
            self.segments.append((path, blocks))
            row, key = row + queries, key + keys

    def with_keys(self, k: Tensor, v: Tensor) -> Iterator[tuple[slice | Tensor, list[_Block], Tensor, Tensor]]:
        for path, blocks in self.segments:
            keys, values = (x[path] if isinstance(path, slice) else x.index_select(0, path) for x in (k, v))
            yield path, blocks, keys, values


def _by_head(*tensors: Tensor) -> Iterator[Tensor]:
    return (x.transpose(0, 1)[None] for x in tensors)


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tree: Blocks) -> Tensor:
        parts = [
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *_by_head(q[rows], keys[seen], values[seen]), attn_mask=mask
            )
            for _, blocks, keys, values in tree.with_keys(k, v)
            for rows, seen, mask in blocks
        ]
        output, logsumexp = (torch.cat([x[0].transpose(0, 1) for x in each]) for each in zip(*parts, strict=True))
        ctx.save_for_backward(q, k, v, output, logsumexp)
        ctx.tree = tree
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, output, logsumexp = ctx.saved_tensors
        q_grad, kv_grad = q.new_empty(q.shape), torch.zeros(len(k), 2, *k.shape[1:])
        for path, blocks, keys, values in ctx.tree.with_keys(k, v):
            on_path = kv_grad[path] if isinstance(path, slice) else torch.zeros(len(path), *kv_grad.shape[1:])
            for rows, seen, mask in blocks:
                inputs = _by_head(grad[rows], q[rows], keys[seen], values[seen], output[rows], logsumexp[rows])
                grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *inputs, 0.0, False, attn_mask=mask
                )
                dq, dk, dv = (x[0].transpose(0, 1) for x in grads)
                q_grad[rows] = dq
                on_path[seen, 0].add_(dk)
                on_path[seen, 1].add_(dv)
            if not isinstance(path, slice):
                kv_grad.index_add_(0, path, on_path)
        return q_grad, kv_grad[:, 0].to(k.dtype), kv_grad[:, 1].to(v.dtype), None


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, tree: Blocks) -> Tensor:
    return _BlockAttention.apply(q, k, v, tree)
