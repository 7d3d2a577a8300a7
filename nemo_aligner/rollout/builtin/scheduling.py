"""Continuous batching on one replica of the model: which sequences decode, and how each gets its next token.

The replica's tensor- and pipeline-parallel ranks run in lockstep. They agree because each new token is broadcast.

On a GPU, the host runs one step ahead. A step's tokens go to the next step without leaving the device, and the host
reads them while that step runs. So a sequence that stops takes part in one more step, whose token is dropped.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from nemo_aligner.batch.device import to_device, to_host_later
from nemo_aligner.kernels.prepacked import Prepacked
from nemo_aligner.models.decoder.base import Stage
from nemo_aligner.models.decoder.forward_pass import Attend, Pass
from nemo_aligner.models.decoder.heads import LanguageHead
from nemo_aligner.parallel.pieces import fill
from nemo_aligner.parallel.pipeline import run_forward
from nemo_aligner.parallel.region import TensorRegion
from nemo_aligner.rollout.backend import Backend
from nemo_aligner.rollout.builtin.choose import TokenChooser
from nemo_aligner.rollout.decoding import Decoding, StopRule

C = TypeVar("C")


class _Chosen(NamedTuple):
    """A step's tokens and log-probs, on their way to the host."""

    sequences: list[Decoding]
    wait: Callable[[], Tensor]


class ContinuousBatching(Backend, Generic[C]):
    """Decodes up to `slots` sequences at once, and prefills waiting prompts as slots become free.

    A subclass runs the model, and keeps each live sequence's past in a cache of type `C`.
    """

    def __init__(self, model: Stage, slots: int, stop: StopRule) -> None:
        self.model, self.mesh, self.slots, self.stop = model, model.mesh, slots, stop
        self.waiting: deque[Decoding] = deque()
        self.live: dict[Decoding, C] = {}
        self.prepacked = Prepacked()
        self.runs_ahead = self.mesh.device.type == "cuda"
        self.last_tokens = torch.zeros(0, dtype=torch.int64, device=self.mesh.device)
        """The last token of each live sequence."""
        self._choose = TokenChooser()
        self._unread: _Chosen | None = None

    @abstractmethod
    def _admit(self, admitted: Sequence[Decoding]) -> list[Tensor]:
        """Prefill these sequences and add them to `live`. Returns their final hidden states."""

    @abstractmethod
    def _decode(self) -> Tensor:
        """Run the last token of every live sequence. Returns their final hidden states."""

    def _keep(self, rows: list[int], on_device: Tensor) -> None:
        """Drop all live sequences but those at these indices, which are given as a list and as a tensor."""
        live = list(self.live.items())
        self.live, self.last_tokens = dict(live[row] for row in rows), self.last_tokens[on_device]

    def _free_cache(self) -> None:
        """Called when nothing is left to decode."""

    @property
    def awaits_more(self) -> bool:
        """Whether the cache holds finished sequences that later requests may continue."""
        return False

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.live or self._unread)

    def add(self, work: Sequence[Decoding]) -> None:
        self.waiting.extend(work)

    @torch.no_grad()
    def step(self) -> None:
        while self.waiting and self.waiting[0].cancelled:
            self.waiting.popleft()
        states = [self._decode()] if self.live else []
        # A prefill reads all the weights, so wait until enough slots are free to make it worthwhile.
        free = self.slots - len(self.live)
        if self.waiting and free >= min(max(self.slots // 8, 1), len(self.waiting)):
            states += self._admit([self.waiting.popleft() for _ in range(min(free, len(self.waiting)))])
        chosen = self._extend(states) if self.live else None
        if self.runs_ahead:
            chosen, self._unread = self._unread, chosen
        if chosen:
            self._read(chosen)
        self._drop_finished()
        if not (self.busy or self.awaits_more):
            self._free_cache()

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.release()
        fill(self.model.pieces(), weights)

    def release(self) -> None:
        """Free the KV cache and prepacked weights. It must be called before the weights change."""
        self.prepacked = Prepacked()
        self._free_cache()

    def _forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None, **more: Any
    ) -> Tensor:
        """Run the model. A prefill passes the rows it needs as `wanted`. Only the last stage returns hidden states."""
        region, prepacked = TensorRegion(self.mesh.tp, len(tokens)), self.prepacked if wanted is None else None
        run = Pass(tokens, positions, attend, region, wanted=wanted, prepacked=prepacked, **more)
        results = run_forward(
            self.mesh.pp, [run], lambda _, x: self.model(run, x), lambda _: self.model.stage_buffer(region)
        )
        return results[0] if results else torch.empty(0)

    def _extend(self, states: list[Tensor]) -> _Chosen:
        """Choose the next token of every live sequence."""
        live = list(self.live)
        if self.mesh.pp.is_last:
            assert isinstance(self.model.head, LanguageHead)
            chosen = self._choose(self.model.head.logits(torch.cat(states), self.prepacked), live)
        else:
            chosen = torch.empty(2, len(live), dtype=torch.float64, device=self.mesh.device)
        self.last_tokens = self.mesh.replica.broadcast_(chosen, self.mesh.replica.size - 1)[0].long()
        return _Chosen(live, to_host_later(chosen))

    def _read(self, chosen: _Chosen) -> None:
        for each, token, logprob in zip(chosen.sequences, *chosen.wait().tolist(), strict=True):
            if not each.stopped:
                self.stop.extend(each, int(token), logprob)

    def _drop_finished(self) -> None:
        unread = int(self._unread is not None)
        staying = [
            row
            for row, each in enumerate(self.live)
            if not (each.stopped or each.cancelled) and len(each.tokens) + unread < each.request.stopping.max_new_tokens
        ]
        if len(staying) < len(self.live):
            self._keep(staying, to_device(torch.tensor(staying, dtype=torch.int64), self.mesh.device))
