"""From logits to tokens."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_aligner.rollout.base import Sampling

_BLOCK = 256


def penalise_repeats(logits: Tensor, histories: Sequence[Sequence[int]], penalty: float) -> Tensor:
    longest = max(map(len, histories))
    seen = torch.tensor([[*ids, *[ids[0]] * (longest - len(ids))] for ids in histories], device=logits.device)
    values = logits.gather(1, seen)
    return logits.scatter(1, seen, torch.where(values > 0, values / penalty, values * penalty))


def keep_likeliest(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    nucleus = 0 < top_p < 1
    if not top_k and not nucleus:
        return logits
    ranked = logits.topk(min(top_k or logits.shape[1], logits.shape[1])).values
    if nucleus:
        probabilities = ranked.softmax(1)
        ranked = ranked.masked_fill(probabilities.cumsum(1) - probabilities >= top_p, torch.inf)
    return logits.masked_fill(logits < ranked.amin(1, keepdim=True), -torch.inf)


def draw(logits: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Gumbel-max in two rounds: a block of the vocabulary, then a token in it.

    This is exact, and rounding flips it as rarely as it does one round. It takes a few hundred random numbers per
    row and not one per token, so they can come from the host and be the same on every device.
    """
    blocks = F.pad(logits, (0, -logits.shape[1] % _BLOCK), value=-torch.inf).unflatten(1, (-1, _BLOCK))
    count = blocks.shape[1]
    noise = np.stack([generator.gumbel(size=count + _BLOCK) for generator in generators])
    block_noise, token_noise = torch.from_numpy(noise).to(logits).split([count, _BLOCK], dim=1)
    block = (blocks.logsumexp(2) + block_noise).argmax(1)
    within = blocks[torch.arange(len(block), device=block.device), block]
    return block * _BLOCK + (within + token_noise).argmax(1)


def choose(logits: Tensor, params: Sampling, generators: Sequence[np.random.Generator]) -> Tensor:
    """`logits` are already tempered and penalised."""
    if params.use_greedy:
        return logits.argmax(1)
    return draw(keep_likeliest(logits, params.top_k, params.top_p), generators)
