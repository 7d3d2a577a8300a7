"""The built-in back end: continuous batching on one copy of the model.

The tensor and pipeline ranks of that copy run this in step, and agree because they are told the same tokens.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from nemo_aligner.batch.plan import Limits, plan
from nemo_aligner.batch.sample import Sample, ints
from nemo_aligner.batch.tree import pack
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.kernels.attention import TreeAttention
from nemo_aligner.models.decoder import Decoder
from nemo_aligner.models.forward_pass import Attend, Pass
from nemo_aligner.models.heads import LanguageHead
from nemo_aligner.parallel.pieces import fill
from nemo_aligner.parallel.pipeline import run_forward
from nemo_aligner.parallel.region import TensorRegion
from nemo_aligner.rollout.backend import Backend
from nemo_aligner.rollout.base import Sampling
from nemo_aligner.rollout.cache import KVCache
from nemo_aligner.rollout.choose import choose, penalise_repeats
from nemo_aligner.rollout.decoding import Decoding, StopRule


@dataclass(frozen=True)
class _Prefill:
    keys_and_values: dict[int, Tensor]
    final_state: Tensor | None


class Batcher(Backend):
    def __init__(self, model: Decoder, layout: LayoutSettings, slots: int, stop: StopRule) -> None:
        self.model, self.mesh, self.slots, self.stop = model, model.mesh, slots, stop
        self.limits = Limits(layout.token_budget(self.mesh.device), share=layout.share_prefixes)
        self.waiting: deque[Decoding] = deque()
        self.live: list[Decoding] = []
        self.longest = 0
        self._free_memory()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.live)

    def add(self, work: Sequence[Decoding]) -> None:
        self.waiting.extend(work)
        self.longest = max([self.longest, *(each.length + each.request.stopping.max_new_tokens for each in work)])

    @torch.no_grad()
    def step(self) -> None:
        while self.waiting and self.waiting[0].cancelled:
            self.waiting.popleft()
        states = [self._decode()] if self.live else []
        # A prefill reads all the weights, so wait until it fills more than a stray slot.
        if self.waiting and self.slots - len(self.live) >= min(max(self.slots // 8, 1), len(self.waiting)):
            states += self._admit()
        if self.live:
            self._extend([state for state in states if state is not None])
            self._retire()
        if not self.busy:
            self._free_memory()

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        fill(self.model.pieces(), weights)

    def _free_memory(self) -> None:
        self.cache, self.longest = KVCache(self.model), 0
        self.prefills: dict[bytes, _Prefill] = {}

    def _forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor | None:
        run = Pass(tokens, positions, attend, TensorRegion(self.mesh.tp, len(tokens)))
        results = run_forward(
            self.mesh.pp, 1, lambda _, x: self.model(run, x), lambda _: self.model.stage_buffer(run.region)
        )
        return results[0] if results else None

    def _decode(self) -> Tensor | None:
        longest = max(each.length for each in self.live)
        self.cache.reserve(len(self.live), longest, self.longest)
        newest = [[each.tokens[-1] for each in self.live], [each.length - 1 for each in self.live]]
        tokens, positions = torch.tensor(newest, device=self.mesh.device)
        return self._forward(tokens, positions, self.cache.attention(positions, longest))

    def _admit(self) -> list[Tensor | None]:
        admitted = [self.waiting.popleft() for _ in range(min(self.slots - len(self.live), len(self.waiting)))]
        prompts = {each.request.prompt.tobytes(): each.request.prompt for each in admitted}
        new = [
            Sample(tokens=ids, sources=ints([len(ids) - 1])) for key, ids in prompts.items() if key not in self.prefills
        ]
        for indices in plan(new, self.limits)[0]:
            self._prefill([new[index] for index in indices])
        self.cache.reserve(len(self.live) + len(admitted), max(each.length for each in admitted), self.longest)
        states = []
        for each in admitted:
            prefill = self.prefills[each.request.prompt.tobytes()]
            self.cache.install(len(self.live), prefill.keys_and_values)
            self.live.append(each)
            states.append(prefill.final_state)
        upcoming = [each.request.prompt.tobytes() for each in islice(self.waiting, 1)]
        self.prefills = {key: prefill for key, prefill in self.prefills.items() if key in upcoming}
        return states

    def _prefill(self, samples: list[Sample]) -> None:
        batch = pack(samples, self.limits.share, self.mesh.device)
        attention = TreeAttention(batch.segments)
        stored: list[dict[int, Tensor]] = [{} for _ in samples]

        def attend(
            layer: int, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, window: int | None = None
        ) -> Tensor:
            both = torch.stack([k, v]).transpose(1, 2)
            for own, path in zip(stored, batch.paths, strict=True):
                own[layer] = both[:, :, path]
            return attention(layer, q, k, v, window=window)

        hidden = self._forward(batch.tokens, batch.positions, attend)
        for sample, own, path in zip(samples, stored, batch.paths, strict=True):
            self.prefills[sample.tokens.tobytes()] = _Prefill(own, None if hidden is None else hidden[path[-1:]])

    def _extend(self, states: list[Tensor]) -> None:
        """Add a token to every live sequence."""
        chosen = torch.empty(2, len(self.live), dtype=torch.float64, device=self.mesh.device)
        if self.mesh.pp.is_last:
            assert isinstance(self.model.head, LanguageHead)
            logits, alike = self.model.head.logits(torch.cat(states)), defaultdict(list)
            for row, each in enumerate(self.live):
                alike[each.request.sampling].append(row)
            for params, rows in alike.items():
                own = slice(None) if len(alike) == 1 else rows
                chosen[:, own] = _sample(logits[own], params, [self.live[row] for row in rows])
        self.mesh.replica.broadcast_(chosen, self.mesh.replica.size - 1)
        for each, token, logprob in zip(self.live, *chosen.tolist(), strict=True):
            self.stop.extend(each, int(token), logprob)

    def _retire(self) -> None:
        for slot in reversed(range(len(self.live))):
            if self.live[slot].done:
                last = self.live.pop()
                if slot < len(self.live):
                    self.cache.move(len(self.live), slot, last.length - 1)
                    self.live[slot] = last


def _sample(logits: Tensor, params: Sampling, work: Sequence[Decoding]) -> Tensor:
    """The next tokens above their log-probs, in fp64."""
    logprobs = logits.div_(params.temperature).log_softmax(1)
    if params.repetition_penalty != 1:
        logits = penalise_repeats(logits, [each.prompt + each.tokens for each in work], params.repetition_penalty)
    for row, each in enumerate(work):
        if len(each.tokens) + 1 < (stopping := each.request.stopping).min_new_tokens:
            logits[row, [id_ for id_ in stopping.stop_ids if id_ < logits.shape[1]]] = -torch.inf
    tokens = choose(logits, params, [each.generator for each in work])
    return torch.stack([tokens.double(), logprobs.gather(1, tokens[:, None]).squeeze(1).double()])
