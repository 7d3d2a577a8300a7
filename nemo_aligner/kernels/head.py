"""Log-probs and entropies of target tokens, from a vocabulary-parallel head, without the full logits.

The vocabulary is processed in tiles with a running log-sum-exp. Up to `KEPT_LOGITS` logits are saved for the backward
pass, which recomputes the rest.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_aligner.kernels.checked import fused
from nemo_aligner.kernels.linear import add_outer_product, logits_dtype, product_into
from nemo_aligner.parallel.group import Group

TILE_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 25}
KEPT_LOGITS = 1 << 26


@dataclass(frozen=True)
class RowDeltas:
    """Trained vectors that are added to some tokens' rows of a frozen weight."""

    ids: Sequence[int]
    """The token ids, in ascending order."""
    device_ids: Tensor
    weight: Tensor
    sink: Tensor | None


@dataclass(frozen=True)
class LogitAdjustment:
    """What some models do to the head's product z: `softcap * tanh(scale * (z + bias) / softcap)`."""

    bias: Tensor | None = None
    bias_sink: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def apply(self, logits: Tensor, tile: slice) -> Tensor:
        """Adjust the logits of `tile` in place."""
        if self.bias is not None:
            logits.add_(self.bias[tile])
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def backward(self, grad: Tensor, adjusted: Tensor, tile: slice) -> Tensor:
        """Turn the gradient of the `adjusted` logits into that of z, in place, and accumulate the bias's."""
        if self.softcap:
            grad.mul_(1 - (adjusted / self.softcap).square())
        if self.scale != 1:
            grad.mul_(self.scale)
        if self.bias_sink is not None:
            self.bias_sink[tile] += grad.sum(0, dtype=torch.float32)
        return grad


@dataclass(frozen=True)
class VocabularyShard:
    weight: Tensor
    start: int
    """The token id of the weight's first row."""
    group: Group
    sink: Tensor | None = None
    """The fp32 buffer in which the weight's gradient accumulates."""
    deltas: RowDeltas | None = None
    adjustment: LogitAdjustment = LogitAdjustment()

    def deltas_in(self, tile: slice) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """The deltas that fall in `tile`, as (indices in the tile, values, gradient buffer). None if there are none."""
        if (deltas := self.deltas) is None:
            return None
        own = slice(*(bisect_left(deltas.ids, self.start + row) for row in (tile.start, tile.stop)))
        if own.start == own.stop:
            return None
        sink = None if deltas.sink is None else deltas.sink[own]
        return deltas.device_ids[own] - (self.start + tile.start), deltas.weight[own], sink

    def finish(self, logits: Tensor, hidden: Tensor, tile: slice) -> Tensor:
        """Turn the weight's product for `tile` into logits, in place: add the deltas', and apply the adjustment."""
        if found := self.deltas_in(tile):
            columns, deltas, _ = found
            logits.index_add_(1, columns, (hidden @ deltas.T).to(logits.dtype))
        return self.adjustment.apply(logits, tile)


def _tiles(shard: VocabularyShard, targets: int) -> Iterator[tuple[slice, Tensor, Tensor | None, Tensor | None]]:
    """Yield each tile's slice of the vocabulary, a buffer for its logits and, on a CPU, two fp32 scratch buffers.

    All tiles reuse the same memory. Fresh allocations would fragment the heap until it is as large as the full logits.
    """
    weight, vocabulary = shard.weight, len(shard.weight)
    width = min(max(TILE_LOGITS[weight.device.type] // targets // 64, 1) * 64, vocabulary)
    buffers = [
        weight.new_empty(targets * width, dtype=logits_dtype(weight)),
        *(torch.empty(2, targets * width) if weight.is_cpu else ()),
    ]
    for start in range(0, vocabulary, width):
        columns = min(width, vocabulary - start)
        logits, *scratch = (each[: targets * columns].view(targets, columns) for each in buffers)
        first, second = scratch or (None, None)
        yield slice(start, start + columns), logits, first, second


def _logits(hidden: Tensor, shard: VocabularyShard, tile: slice, out: Tensor) -> Tensor:
    return shard.finish(product_into(out, hidden, shard.weight[tile]), hidden, tile)


def _locate(tokens: Tensor, first: int, width: int) -> tuple[Tensor, Tensor]:
    """Each token's column in a tile, and whether it is in the tile at all."""
    columns = tokens - first
    return columns.clamp(0, width - 1), (columns >= 0) & (columns < width)


def _combine(stats: Tensor) -> Tensor:
    """Merge partial softmax statistics `[parts, 3, targets]`: peak, sum(exp(s)), sum(s * exp(s)); s = z - peak."""
    peaks, sums, moments = stats.unbind(1)
    peak = peaks.amax(0)
    scale = (peaks - peak).exp()
    moment = ((moments + (peaks - peak) * sums) * scale).sum(0)
    return torch.stack([peak, (sums * scale).sum(0), moment])


@fused
def _statistics(
    logits: Tensor, scale: float, with_entropy: bool, first: Tensor | None, second: Tensor | None
) -> Tensor:
    """One tile's softmax statistics, as `_combine` takes them, for z = `logits * scale`."""
    peak = logits.amax(1).float() * scale
    shifted = torch.add(-peak[:, None], logits, alpha=scale, out=first)
    if not with_entropy:
        return torch.stack([peak, shifted.exp_().sum(1), torch.zeros_like(peak)])
    weights = torch.exp(shifted, out=second)
    return torch.stack([peak, weights.sum(1), shifted.mul_(weights).sum(1)])


@fused
def _gradient(
    logits: Tensor,
    scale: float,
    peak: Tensor,
    intercept: Tensor,
    slope: Tensor | None,
    columns: Tensor,
    target_grad: Tensor,
    dtype: torch.dtype,
    first: Tensor | None,
    second: Tensor | None,
) -> Tensor:
    """The gradient of a tile's logits z.

    With s = z - peak, it is exp(s) * (intercept + slope * s), plus `target_grad` at `columns`.
    """
    shifted = torch.add(-peak, logits, alpha=scale, out=first)
    factor = intercept if slope is None else torch.addcmul(intercept, shifted, slope, out=second)
    return shifted.exp_().mul_(factor).scatter_add_(1, columns, target_grad).to(dtype)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, shard: VocabularyShard, tokens: Tensor, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        stats, kept, picked = [], [], torch.zeros_like(tokens, dtype=torch.float32)
        room, scale = KEPT_LOGITS if ctx.needs_input_grad[0] else 0, 1 / temperature
        for tile, logits, first, second in _tiles(shard, len(hidden)):
            room -= logits.numel()
            if room >= 0:
                kept.append(logits := torch.empty_like(logits))
            _logits(hidden, shard, tile, logits)
            columns, inside = _locate(tokens, shard.start + tile.start, logits.shape[1])
            picked += logits.gather(1, columns) * inside
            stats.append(_statistics(logits, scale, with_entropy, first, second))
        peak, total, moment = _combine(shard.group.gather(_combine(torch.stack(stats))[None]))[..., None]
        mean = moment / total  # the expected value of z - peak
        ctx.save_for_backward(hidden, tokens, peak, total, mean)
        ctx.shard, ctx.scale, ctx.kept = shard, scale, kept
        ctx.set_materialize_grads(False)
        return shard.group.sum_(picked) * scale - peak - total.log(), (total.log() - mean).squeeze(1)

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, tokens, peak, total, mean = ctx.saved_tensors
        shard, scale = ctx.shard, ctx.scale
        # d logprob / d z = onehot - p, and d entropy / d z = -p (z - peak - mean), where p = exp(z - peak) / total.
        target_grad = (peak.new_zeros(tokens.shape) if logprob_grad is None else logprob_grad) * scale
        intercept, slope = -target_grad.sum(1, keepdim=True) / total, None
        if entropy_grad is not None:
            slope = -entropy_grad[:, None] * scale / total
            intercept = intercept - slope * mean
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        for tile, logits, first, second in _tiles(shard, len(hidden)):
            weight = shard.weight[tile]
            logits = ctx.kept.pop(0) if ctx.kept else _logits(hidden, shard, tile, logits)
            columns, inside = _locate(tokens, shard.start + tile.start, len(weight))
            grad = _gradient(
                logits, scale, peak, intercept, slope, columns, target_grad * inside, weight.dtype, first, second
            )
            grad = shard.adjustment.backward(grad, logits, tile)
            add_outer_product(hidden_grad, grad.T, weight)
            if shard.sink is not None:
                add_outer_product(shard.sink[tile], grad, hidden)
            if found := shard.deltas_in(tile):
                columns, deltas, sink = found
                add_outer_product(hidden_grad, grad[:, columns].T, deltas)
                if sink is not None:
                    add_outer_product(sink, grad[:, columns], hidden)
        return hidden_grad.to(hidden.dtype), None, None, None, None


def target_logprobs(
    hidden: Tensor, shard: VocabularyShard, tokens: Tensor, temperature: float = 1.0, with_entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The log-probs of `tokens` (`[targets]` or `[targets, k]`) and, if asked for, the entropy at each target.

    The gradient of `hidden` covers only this vocabulary shard. The tensor-parallel region sums it over the shards.
    """
    logprobs, entropy = _Head.apply(hidden, shard, tokens.view(len(tokens), -1), temperature, with_entropy)
    return logprobs.view_as(tokens), entropy if with_entropy else None


@torch.no_grad()
def likeliest_tokens(hidden: Tensor, shard: VocabularyShard, count: int, below: int) -> Tensor:
    """The top `count` token ids for each row, most likely first, considering only ids less than `below`."""

    def best(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        logits, columns = logits.topk(count)
        return logits, ids.gather(1, columns)

    top = torch.full((len(hidden), count), -torch.inf, device=hidden.device)
    ids = torch.zeros_like(top, dtype=torch.int64)
    for tile, logits, *_ in _tiles(shard, len(hidden)):
        first = shard.start + tile.start
        logits = _logits(hidden, shard, tile, logits)[:, : max(below - first, 0)]
        in_tile, columns = logits.topk(min(count, logits.shape[1]), sorted=False)
        top, ids = best(torch.cat([top, in_tile.float()], 1), torch.cat([ids, columns + first], 1))
    return best(shard.group.gather(top.T).T, shard.group.gather(ids.T).T)[1]
