"""Log-probs and entropies of target tokens, from a vocabulary-parallel head, without the full logits.

The vocabulary is walked in tiles with a running log-sum-exp. A fixed number of logits is kept for the backward
pass, which recomputes the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_aligner.kernels.linear import add_outer_product
from nemo_aligner.parallel.group import Group

TILE_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 26}
KEPT_LOGITS = 1 << 25


@dataclass(frozen=True)
class VocabularyShard:
    weight: Tensor
    start: int
    """The token id of the weight's first row."""
    group: Group
    sink: Tensor | None = None
    """The fp32 buffer that takes the weight's gradient."""


def _tiles(shard: VocabularyShard, targets: int, buffers: int) -> Iterator[tuple[slice, Tensor]]:
    """Each tile's rows of the weight, with fp32 buffers of its logits' shape.

    All tiles use the same memory. Allocated anew, they fragment the heap until it is as large as the full logits.
    """
    vocabulary = len(shard.weight)
    width = min(max(TILE_LOGITS[shard.weight.device.type] // targets // 64, 1) * 64, vocabulary)
    scratch = torch.empty(buffers, targets * width, device=shard.weight.device)
    for start in range(0, vocabulary, width):
        columns = min(width, vocabulary - start)
        yield slice(start, start + columns), scratch[:, : targets * columns].unflatten(1, (targets, columns))


def _logits(hidden: Tensor, weight: Tensor, temperature: float, out: Tensor) -> Tensor:
    logits = torch.mm(hidden, weight.T, out=out) if hidden.dtype == out.dtype else out.copy_(hidden @ weight.T)
    return logits if temperature == 1 else logits.div_(temperature)


def _locate(tokens: Tensor, first: int, width: int) -> tuple[Tensor, Tensor]:
    """Each token's column in a tile, and whether it is in the tile at all."""
    columns = tokens - first
    return columns.clamp(0, width - 1), (columns >= 0) & (columns < width)


def _combine(stats: Tensor) -> Tensor:
    """Merge `[parts, 3, targets]` rows of: peak, sum of exp(z - peak), and that sum weighted by z - peak."""
    peaks, sums, moments = stats.unbind(1)
    peak = peaks.amax(0)
    scale = (peaks - peak).exp()
    moment = ((moments + (peaks - peak) * sums) * scale).sum(0)
    return torch.stack([peak, (sums * scale).sum(0), moment])


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, shard: VocabularyShard, tokens: Tensor, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        stats, kept, picked = [], [], torch.zeros_like(tokens, dtype=torch.float32)
        room = KEPT_LOGITS if ctx.needs_input_grad[0] else 0
        for tile, (logits, shifted, weights) in _tiles(shard, len(hidden), buffers=3):
            room -= logits.numel()
            if room >= 0:
                kept.append(logits := torch.empty_like(logits))
            _logits(hidden, shard.weight[tile], temperature, out=logits)
            columns, inside = _locate(tokens, shard.start + tile.start, logits.shape[1])
            picked += logits.gather(1, columns) * inside
            peak = logits.amax(1)
            torch.sub(logits, peak[:, None], out=shifted)
            weights = torch.exp(shifted, out=weights) if with_entropy else shifted.exp_()
            moment = shifted.mul_(weights).sum(1) if with_entropy else torch.zeros_like(peak)
            stats.append(torch.stack([peak, weights.sum(1), moment]))
        peak, total, moment = _combine(shard.group.gather(_combine(torch.stack(stats))[None]))
        log_total = total.log()
        entropy = log_total - moment / total
        ctx.save_for_backward(hidden, tokens, peak, log_total, entropy)
        ctx.shard, ctx.temperature, ctx.kept = shard, temperature, kept
        ctx.set_materialize_grads(False)
        return shard.group.sum_(picked) - peak[:, None] - log_total[:, None], entropy

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, tokens, peak, log_total, entropy = ctx.saved_tensors
        shard, temperature = ctx.shard, ctx.temperature
        pulls = (peak.new_zeros(tokens.shape) if logprob_grad is None else logprob_grad) / temperature
        pull = pulls.sum(1, keepdim=True)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        for tile, (logits, spare) in _tiles(shard, len(hidden), buffers=2):
            weight = shard.weight[tile]
            logits = ctx.kept.pop(0) if ctx.kept else _logits(hidden, weight, temperature, out=logits)
            logprobs = logits.sub_(peak[:, None]).sub_(log_total[:, None])
            # d logprob / d z = onehot - p, and d entropy / d z = -p (log p + entropy).
            push = -pull
            if entropy_grad is not None:
                push = torch.add(logprobs, entropy[:, None], out=spare)
                push.mul_(-entropy_grad[:, None] / temperature).sub_(pull)
            grad = logprobs.exp_().mul_(push)
            columns, inside = _locate(tokens, shard.start + tile.start, len(weight))
            grad = grad.scatter_add_(1, columns, pulls * inside).to(hidden.dtype)
            add_outer_product(hidden_grad, grad.T, weight)
            if shard.sink is not None:
                add_outer_product(shard.sink[tile], grad, hidden)
        return hidden_grad.to(hidden.dtype), None, None, None, None


def target_logprobs(
    hidden: Tensor, shard: VocabularyShard, tokens: Tensor, temperature: float = 1.0, with_entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`tokens` is `[targets]`, or `[targets, k]` for several at each.

    The gradient of `hidden` is this shard's part; the edge of the tensor-parallel region sums the parts.
    """
    logprobs, entropy = _Head.apply(hidden, shard, tokens.view(len(tokens), -1), temperature, with_entropy)
    return logprobs.view_as(tokens), entropy if with_entropy else None


@torch.no_grad()
def likeliest_tokens(hidden: Tensor, shard: VocabularyShard, count: int, below: int) -> Tensor:
    """Each row's `count` likeliest ids under `below`, in descending order."""

    def best(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        logits, columns = logits.topk(count)
        return logits, ids.gather(1, columns)

    top = torch.full((len(hidden), count), -torch.inf, device=hidden.device)
    ids = torch.zeros_like(top, dtype=torch.int64)
    for tile, (logits,) in _tiles(shard, len(hidden), buffers=1):
        first = shard.start + tile.start
        logits = _logits(hidden, shard.weight[tile], 1.0, out=logits)[:, : max(below - first, 0)]
        in_tile, columns = logits.topk(min(count, logits.shape[1]), sorted=False)
        top, ids = best(torch.cat([top, in_tile], 1), torch.cat([ids, columns + first], 1))
    return best(shard.group.gather(top.T).T, shard.group.gather(ids.T).T)[1]
