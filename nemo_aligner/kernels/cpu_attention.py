"""Tree attention on a CPU, a block of queries at a time.

PyTorch's CPU kernel computes all the scores of up to 512 keys before it masks them. Short blocks, each with the keys up
to its own end, skip most of the masked half. The backward pass gathers a path's keys again, so no copy of them is kept.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_aligner.batch.tree import Segments
from nemo_aligner.kernels.products import takes_onednn, through_onednn

BLOCK = 96
# A block's scores are held whole only up to this many, so that they stay in the processor's cache.
_MOST_SCORES = 1 << 20
# With narrower heads the softmax takes most of the time. oneDNN also keeps some code in memory for each shape it meets.
_LEAST_HEAD_DIM = 64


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


class _Flash:
    """One block, by PyTorch's fused kernel. Tensors are `[tokens, heads, head_dim]`."""

    @staticmethod
    def _by_head(*tensors: Tensor) -> Iterator[Tensor]:
        return (x.transpose(0, 1)[None] for x in tensors)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, self._logsumexp = kernel(*self._by_head(q, k, v), attn_mask=mask)
        return output[0].transpose(0, 1)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, mask: Tensor) -> list[Tensor]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        grads = kernel(*self._by_head(grad, q, k, v, output), self._logsumexp, 0.0, False, attn_mask=mask)
        return [x[0].transpose(0, 1) for x in grads]


class _Products:
    """One block, by batched products. They are twice as fast where oneDNN beats MKL, which the fused kernel calls."""

    @staticmethod
    def _grouped(x: Tensor, k: Tensor) -> Tensor:
        """`[kv_heads, group x tokens, head_dim]`: the query heads of a group, one after another."""
        return x.transpose(0, 1).reshape(k.shape[1], -1, x.shape[2])

    def _probabilities(self, q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
        scores = torch.bmm(q, k.permute(1, 2, 0)).unflatten(1, (-1, len(mask)))
        return torch.add(mask, scores, alpha=q.shape[2] ** -0.5, out=scores).softmax(3).flatten(1, 2)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        with through_onednn():
            output = torch.bmm(self._probabilities(self._grouped(q, k), k, mask), v.transpose(0, 1))
        return output.view(q.shape[1], len(q), -1).transpose(0, 1)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, mask: Tensor) -> list[Tensor]:
        scale, queries, output_grad = q.shape[2] ** -0.5, self._grouped(q, k), self._grouped(grad, k)
        with through_onednn():
            weights = self._probabilities(queries, k, mask)
            scores = torch._softmax_backward_data(
                torch.bmm(output_grad * scale, v.permute(1, 2, 0)), weights, 2, q.dtype
            )
            q_grad = torch.bmm(scores, k.transpose(0, 1)).view(q.shape[1], len(q), -1)
            return [
                x.transpose(0, 1) for x in (q_grad, torch.bmm(scores.mT, queries), torch.bmm(weights.mT, output_grad))
            ]


def _kernel_for(q: Tensor, keys: int) -> _Flash | _Products:
    pays = q.shape[2] >= _LEAST_HEAD_DIM and len(q) * q.shape[1] * keys <= _MOST_SCORES
    return _Products() if pays and takes_onednn(q, keys) else _Flash()


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tree: Blocks) -> Tensor:
        output, ctx.tree, ctx.kernels = q.new_empty(q.shape), tree, []
        for _, blocks, keys, values in tree.with_keys(k, v):
            for rows, seen, mask in blocks:
                ctx.kernels.append(kernel := _kernel_for(q[rows], mask.shape[1]))
                output[rows] = kernel.forward(q[rows], keys[seen], values[seen], mask)
        ctx.save_for_backward(q, k, v, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (q, k, v, output), kernels = ctx.saved_tensors, iter(ctx.kernels)
        q_grad, kv_grad = q.new_empty(q.shape), torch.zeros(len(k), 2, *k.shape[1:])
        for path, blocks, keys, values in ctx.tree.with_keys(k, v):
            on_path = kv_grad[path] if isinstance(path, slice) else torch.zeros(len(path), *kv_grad.shape[1:])
            for rows, seen, mask in blocks:
                inputs = grad[rows], q[rows], keys[seen], values[seen], output[rows], mask
                q_grad[rows], k_grad, v_grad = next(kernels).backward(*inputs)
                on_path[seen, 0].add_(k_grad)
                on_path[seen, 1].add_(v_grad)
            if not isinstance(path, slice):
                kv_grad.index_add_(0, path, on_path)
        return q_grad, kv_grad[:, 0].to(k.dtype), kv_grad[:, 1].to(v.dtype), None


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, tree: Blocks) -> Tensor:
    return _BlockAttention.apply(q, k, v, tree)
