"""Sampling tokens from logits: temperature, repetition penalty, top-k and top-p."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_aligner.batch.device import to_device
from nemo_aligner.rollout.base import Sampling
from nemo_aligner.rollout.builtin.noise import first_states, gumbel_noise
from nemo_aligner.rollout.decoding import Decoding

_BLOCK = 256
# Top-p first searches this many of the likeliest tokens, then 16 times as many, and so on.
_NUCLEUS_GUESS = 256


def keep_likeliest(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    nucleus, vocabulary = 0 < top_p < 1, logits.shape[1]
    if not top_k and not nucleus:
        return logits
    if top_k or not logits.is_cpu:  # on a GPU, asking whether a guess was enough would make the host wait
        ranked = logits.topk(min(top_k or vocabulary, vocabulary)).values
        least = _nucleus_edge(ranked, ranked.logsumexp(1, keepdim=True), top_p)[0] if nucleus else ranked[:, -1]
    else:
        totals, least = logits.logsumexp(1, keepdim=True), logits.new_empty(len(logits))
        rows, count = torch.arange(len(logits), device=logits.device), _NUCLEUS_GUESS
        while len(rows):
            least[rows], is_whole = _nucleus_edge(logits[rows].topk(min(count, vocabulary)).values, totals[rows], top_p)
            rows, count = rows[~is_whole & (count < vocabulary)], count * 16
    return logits.masked_fill(logits < least[:, None], -torch.inf)


def _nucleus_edge(ranked: Tensor, totals: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The smallest logit in each row's top-p nucleus, and whether the nucleus ends within `ranked`."""
    probabilities = (ranked - totals).exp()
    sums = probabilities.cumsum(1)
    return ranked.masked_fill(sums - probabilities >= top_p, torch.inf).amin(1), sums[:, -1] >= top_p


def draw(logits: Tensor, streams: Tensor) -> tuple[Tensor, Tensor]:
    """Sample a token for each row, with its own random stream, and also return the row's log-sum-exp.

    Gumbel-max picks a block of the vocabulary, then a token within it. This is exact, and no more sensitive to rounding
    than a single Gumbel-max. It needs only a few hundred random numbers per row, not one per token.
    """
    missing = -logits.shape[1] % _BLOCK
    blocks = (F.pad(logits, (0, missing), value=-torch.inf) if missing else logits).unflatten(1, (-1, _BLOCK))
    count, masses = blocks.shape[1], blocks.logsumexp(2)
    block_noise, token_noise = gumbel_noise(streams, count + _BLOCK).split([count, _BLOCK], dim=1)
    block = (masses + block_noise).argmax(1)
    within = blocks[torch.arange(len(block), device=block.device), block]
    return block * _BLOCK + (within + token_noise).argmax(1), masses.logsumexp(1)


class _SampledAlike:
    """Live sequences with the same sampling settings and stop tokens. Its tensors have a row for each, in order."""

    def __init__(self, params: Sampling, stop_ids: Sequence[int], vocabulary: int, device: torch.device) -> None:
        self._params, self._device = params, device
        stop_ids = [id_ for id_ in stop_ids if id_ < vocabulary]
        self._stop_ids = to_device(torch.tensor(stop_ids, dtype=torch.int64), device)
        self._members: list[Decoding] = []
        self._streams = torch.zeros(0, 4, dtype=torch.int64, device=device)
        self._too_early = np.zeros(0, np.int64)
        """For how many more tokens each sequence may not stop."""
        self._seen = torch.zeros(0, vocabulary * (params.repetition_penalty != 1), dtype=torch.bool, device=device)
        """For a repetition penalty, which tokens are in each sequence."""

    def follow(self, members: list[Decoding]) -> None:
        """Drop the rows of sequences that have left, and add rows for new ones, which come last."""
        present = set(members)
        staying = [row for row, each in enumerate(self._members) if each in present]
        if len(staying) < len(self._members):
            rows = to_device(torch.tensor(staying, dtype=torch.int64), self._device)
            self._streams, self._seen, self._too_early = self._streams[rows], self._seen[rows], self._too_early[staying]
        if new := [each.request for each in members[len(staying) :]]:
            self._streams = torch.cat([self._streams, to_device(first_states(x.seed for x in new), self._device)])
            self._too_early = np.concatenate([self._too_early, [x.stopping.min_new_tokens - 1 for x in new]])
            seen = np.zeros((len(new), self._seen.shape[1]), bool)
            for row, request in zip(seen, new, strict=True) if seen.size else ():
                row[request.prompt] = True
            self._seen = torch.cat([self._seen, to_device(torch.from_numpy(seen), self._device)])
        self._members = members

    def next_tokens(self, logits: Tensor) -> Tensor:
        params, penalty = self._params, self._params.repetition_penalty
        tempered = logits = logits if params.temperature == 1 else logits.div_(params.temperature)
        if penalty != 1:
            logits = torch.where(self._seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        if len(early := np.flatnonzero(self._too_early > 0)):
            places = to_device(torch.from_numpy(early), self._device)[:, None], self._stop_ids
            logits = logits.index_put(places, logits.new_full((), -torch.inf))
            self._too_early -= 1
        if params.use_greedy:
            tokens, totals = logits.argmax(1), None
        else:
            logits = keep_likeliest(logits, params.top_k, params.top_p)
            tokens, totals = draw(logits, self._streams)
        if totals is None or logits is not tempered:
            totals = tempered.logsumexp(1)
        if penalty != 1:
            self._seen.scatter_(1, tokens[:, None], True)
        return torch.stack([tokens.double(), tempered.gather(1, tokens[:, None]).squeeze(1).double() - totals])


class TokenChooser:
    """Chooses the live sequences' next tokens. It never needs their earlier tokens from the host."""

    def __init__(self) -> None:
        self._live: list[Decoding] = []
        self._groups: dict[tuple[Sampling, tuple[int, ...]], _SampledAlike] = {}
        self._rows: list[Tensor] = []

    def __call__(self, logits: Tensor, live: list[Decoding]) -> Tensor:
        """Returns fp64 `[2, sequences]`: the token ids, then their log-probs. New sequences come last in `live`."""
        if live != self._live:
            self._regroup(live, logits.shape[1], logits.device)
        if len(groups := list(self._groups.values())) == 1:
            return groups[0].next_tokens(logits)
        chosen = logits.new_empty(2, len(live), dtype=torch.float64)
        for group, rows in zip(groups, self._rows, strict=True):
            chosen[:, rows] = group.next_tokens(logits[rows])
        return chosen

    def _regroup(self, live: list[Decoding], vocabulary: int, device: torch.device) -> None:
        alike = defaultdict(list)
        for row, each in enumerate(live):
            alike[each.request.sampling, each.request.stopping.stop_ids].append(row)
        self._groups = {key: self._groups.get(key) or _SampledAlike(*key, vocabulary, device) for key in alike}
        for key, rows in alike.items():
            self._groups[key].follow([live[row] for row in rows])
        self._live, self._rows = live, [to_device(torch.tensor(rows), device) for rows in alike.values()]
