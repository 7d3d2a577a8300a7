"""Decoding for a model that cannot use our paged cache. Each sequence runs alone, on Transformers' own attention."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
import transformers
from torch import Tensor

from nemo_aligner.batch.tree import Segments
from nemo_aligner.kernels.attention import TreeAttention
from nemo_aligner.kernels.recurrence import TreeRecurrence
from nemo_aligner.models.decoder.base import Stage
from nemo_aligner.rollout.builtin.scheduling import ContinuousBatching
from nemo_aligner.rollout.decoding import Decoding, StopRule

if TYPE_CHECKING:
    from nemo_aligner.models.transformers.spec import TransformersSpec


class SeparateBatcher(ContinuousBatching[Any]):
    """With `keeps_cache`, each sequence has one of Transformers' caches. Without, every step computes all of it."""

    def __init__(self, model: Stage, slots: int, stop: StopRule, keeps_cache: bool) -> None:
        super().__init__(model, slots, stop)
        self._spec = cast("TransformersSpec", model.spec)
        self._keeps_cache = keeps_cache
        self.runs_ahead = False  # it takes each sequence's tokens from the host

    def _admit(self, admitted: Sequence[Decoding]) -> list[Tensor]:
        return [self._prefill(each) for each in admitted]

    def _decode(self) -> Tensor:
        def next_state(each: Decoding) -> Tensor:
            # When LongRoPE changes its frequencies, the cached keys are out of date.
            is_cached = self._keeps_cache and each.length - 1 != self._spec.long_from
            return self._run(each, each.tokens[-1:]) if is_cached else self._prefill(each)

        return torch.cat([next_state(each) for each in self.live])

    def _prefill(self, each: Decoding) -> Tensor:
        config = self._spec.config.get_text_config()
        self.live[each] = transformers.DynamicCache(config=config) if self._keeps_cache else None
        return self._run(each, each.prompt + each.tokens)

    def _run(self, each: Decoding, tokens: list[int]) -> Tensor:
        """Run the last `tokens` of a sequence, and return its final hidden state."""
        device, segments = self.mesh.device, Segments([len(tokens)], [len(tokens)], None)
        positions = torch.arange(each.length - len(tokens), each.length, device=device)
        last = torch.tensor([len(tokens) - 1], device=device) if len(tokens) > 1 else None
        caches = {"own_cache": self.live[each], "recurrence": TreeRecurrence(segments)}
        return self._forward(torch.tensor(tokens, device=device), positions, TreeAttention(segments), last, **caches)
