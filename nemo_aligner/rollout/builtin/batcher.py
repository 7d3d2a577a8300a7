"""The built-in back end: all live sequences decode in one batch, over a paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_aligner.batch.chunks import chunks_within
from nemo_aligner.batch.device import to_device
from nemo_aligner.batch.plan import Limits, plan
from nemo_aligner.batch.sample import Ints, Sample, common_prefix, ints
from nemo_aligner.batch.tree import Segments, pack
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.kernels.attention import TreeAttention
from nemo_aligner.kernels.explicit_attention import Variant
from nemo_aligner.kernels.paged import PagedAttention
from nemo_aligner.kernels.recurrence import StepRecurrence, TreeRecurrence
from nemo_aligner.models.decoder.base import Stage
from nemo_aligner.rollout.builtin.cache import KVCache, Pages, PageTable
from nemo_aligner.rollout.builtin.graphs import Graphs, can_capture
from nemo_aligner.rollout.builtin.kept import KeptSequences
from nemo_aligner.rollout.builtin.scheduling import ContinuousBatching
from nemo_aligner.rollout.decoding import Decoding, StopRule

# Prompts that share fewer tokens than this with a cached sequence are prefilled whole, together, as a tree.
_WORTH_REUSING = 16


@dataclass
class _Prompt:
    pages: Pages
    final_state: Tensor = field(init=False)
    recurrent: list[Tensor] = field(init=False)


class Batcher(ContinuousBatching[Pages]):
    def __init__(self, model: Stage, layout: LayoutSettings, slots: int, stop: StopRule) -> None:
        super().__init__(model, slots, stop)
        shares = layout.share_prefixes and model.spec.shares_prefixes
        self.limits = Limits(layout.token_budget(self.mesh.device), share=shares)
        self.graphs = Graphs(model, self._step) if can_capture(model) else None
        self.cache = KVCache(self.mesh.device)
        self.table = PageTable(self.cache, self.mesh.device)
        self._free_cache()

    def _free_cache(self) -> None:
        self.cache.clear()
        self.recurrent: list[Tensor] = []
        """A hybrid model's states: one tensor for each convolution and scan, with a row for each live sequence."""
        self.prompts: dict[bytes, _Prompt] = {}
        self.kept = KeptSequences(self.slots)
        self._is_fresh = True

    @property
    def awaits_more(self) -> bool:
        return bool(self.kept.pages)

    def add(self, work: Sequence[Decoding]) -> None:
        """A request that continues a kept sequence goes first, so that it starts before that one is pushed out."""
        continuing = [
            each for each in work if each.request.keep_cache and self.kept.is_continued_by(each.request.prompt)
        ]
        self.waiting.extendleft(reversed(continuing))
        super().add([each for each in work if each not in continuing])

    def _keep(self, rows: list[int], on_device: Tensor) -> None:
        for each, pages in self.live.items():
            if each.stopped and self._may_reuse(each):
                self.kept.add(ints(each.prompt + each.tokens[:-1]), pages)  # the last token may have no keys yet
        self.recurrent = [state[on_device] for state in self.recurrent] if rows else []
        self.table.keep(rows, on_device)
        super()._keep(rows, on_device)

    def _decode(self) -> Tensor:
        if self.graphs and self._is_fresh:
            self.graphs.follow_weights()
        self._is_fresh = False
        return (self.graphs or self._step)(self.table.advance(self.last_tokens))

    def _step(self, inputs: Tensor) -> Tensor:
        tokens, positions = inputs[:, :2].T.contiguous()
        attention, recurrence = PagedAttention(inputs[:, 2:], positions), StepRecurrence(self.recurrent)

        def attend(
            layer: int,
            q: Tensor,
            k: Tensor,
            v: Tensor,
            dropout: float = 0.0,
            window: int | None = None,
            variant: Variant | None = None,
        ) -> Tensor:
            return attention(q, k, v, self.cache.pool(layer, k), window, variant)

        hidden = self._forward(tokens, positions, attend, recurrence=recurrence)
        self.recurrent = recurrence.states
        return hidden

    def _admit(self, admitted: Sequence[Decoding]) -> list[Tensor]:
        new, partly_known = [], []
        for each in admitted:
            if (ids := each.request.prompt).tobytes() not in self.prompts:
                known, pages = self._longest_known(ids) if self._may_reuse(each) else (0, [])
                self.prompts[ids.tobytes()] = _Prompt(self.cache.fork(pages, known, len(ids)))
                if known:
                    partly_known.append((ids, known))
                else:
                    new.append(Sample(tokens=ids, sources=ints([len(ids) - 1])))
        self.cache.commit()
        sizes = {index: len(ids) - known for index, (ids, known) in enumerate(partly_known)}
        for indices in chunks_within(self.limits.tokens, sizes):
            self._prefill_rest([partly_known[index] for index in indices])
        for indices in plan(new, self.limits)[0]:
            self._prefill([new[index] for index in indices])
        prompts = [self.prompts[each.request.prompt.tobytes()] for each in admitted]
        lengths = [each.length for each in admitted]
        forks = [self.cache.fork(prompt.pages, length, length) for prompt, length in zip(prompts, lengths, strict=True)]
        self.cache.commit()
        self.live |= zip(admitted, forks, strict=True)
        self.table.add(forks, lengths)
        joining = [self.recurrent] * bool(self.recurrent) + [prompt.recurrent for prompt in prompts]
        self.recurrent = [torch.cat(states) for states in zip(*joining, strict=True)]
        upcoming = [each.request.prompt.tobytes() for each in islice(self.waiting, 1)]
        self.prompts = {key: prompt for key, prompt in self.prompts.items() if key in upcoming}
        return [prompt.final_state for prompt in prompts]

    def _may_reuse(self, each: Decoding) -> bool:
        """A hybrid's state cannot be rewound to a prefix, so such a model computes each turn's whole prompt."""
        return each.request.keep_cache and self.model.spec.why_rows_stay_together is None

    def _longest_known(self, ids: Ints) -> tuple[int, Pages]:
        """How many of a prompt's tokens have keys in the cache already, and the pages that hold them."""
        sequences = chain(self.kept.items(), ((each.request.prompt, pages) for each, pages in self.live.items()))
        found = ((common_prefix(ids[:-1], other), pages) for other, pages in sequences)
        known, pages = max(found, key=lambda each: each[0], default=(0, []))
        return (known, pages) if known >= _WORTH_REUSING else (0, [])

    def _prefill(self, samples: list[Sample]) -> None:
        batch = pack(samples, self.limits.share, self.mesh.device)
        prompts = [self.prompts[sample.tokens.tobytes()] for sample in samples]
        cells, rows = self._cells([(each.tokens, 0) for each in samples]), torch.cat(batch.paths)
        attention, recurrence = TreeAttention(batch.segments), TreeRecurrence(batch.segments, batch.sources)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, *options: Any, **named: Any) -> Tensor:
            self.cache.pool(layer, k).store(*cells, k.index_select(0, rows), v.index_select(0, rows))
            return attention(layer, q, k, v, *options, **named)

        hidden = self._forward(batch.tokens, batch.positions, attend, batch.sources, recurrence=recurrence)
        for row, prompt in enumerate(prompts):
            prompt.final_state = hidden[row : row + 1]
            prompt.recurrent = [state[row : row + 1] for state in recurrence.states]

    def _prefill_rest(self, prompts: list[tuple[Ints, int]]) -> None:
        """Compute each prompt's tokens after the number that are known. They attend to the keys in the cache."""
        rests = [np.stack([ids, np.arange(len(ids))])[:, known:] for ids, known in prompts]
        tokens, positions = to_device(torch.from_numpy(np.concatenate(rests, axis=1)), self.mesh.device)
        queries, cells = [rest.shape[1] for rest in rests], self._cells(prompts)
        paths = self._cells([(ids, 0) for ids, _ in prompts])
        attention = TreeAttention(Segments(queries, [len(ids) for ids, _ in prompts], None))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, *options: Any, **named: Any) -> Tensor:
            (pool := self.cache.pool(layer, k)).store(*cells, k, v)
            return attention(layer, q, *pool.read(*paths, q.dtype), *options, **named)

        hidden = self._forward(tokens, positions, attend, to_device(torch.tensor(queries).cumsum(0) - 1, tokens.device))
        for row, (ids, _) in enumerate(prompts):
            prompt = self.prompts[ids.tobytes()]
            prompt.final_state, prompt.recurrent = hidden[row : row + 1], []

    def _cells(self, prompts: Sequence[tuple[Ints, int]]) -> tuple[Tensor, Tensor]:
        """The pages and slots of each prompt's tokens from an index on."""
        return self.cache.cells([(self.prompts[ids.tobytes()].pages, range(start, len(ids))) for ids, start in prompts])
