"""Stand-ins for the work of a GPU: an engine and a sampler without weights, which return random numbers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from nemo_aligner.batch.outputs import Outputs
from nemo_aligner.engine.base import Engine
from nemo_aligner.engine.packed import PackedEngine
from nemo_aligner.engine.work import Work
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.pieces import Piece
from nemo_aligner.rollout.backend import Backend
from nemo_aligner.rollout.base import Completion, Conversations, Request, Sampler
from nemo_aligner.rollout.decoding import Decoding, StopRule


class PlayedEngine(PackedEngine):
    """Plans and packs micro-batches, and applies the loss, as a real engine does."""

    runs_prefix_passes = True

    def _execute(self, work: Work) -> None:
        for index, batch in enumerate(work.batches if self.mesh.pp.is_last and work.needs else ()):
            targets, scalars = len(batch.sources), self.source.info.scalars
            values = torch.rand(targets, scalars) if scalars else torch.full([targets], -1.0)
            work.consume(index, Outputs(batch.samples, values, None if scalars else -values))

    def _weights(self) -> Iterator[Piece]:
        return iter(())

    def step(self) -> dict[str, float]:
        return {}


class PlayedBackend(Backend):
    """Gives each request as many tokens as it allows, in one step."""

    def __init__(self, engine: PlayedEngine, tokenizer: Any) -> None:
        self.mesh, self.stop, self._ids = engine.mesh, StopRule(tokenizer), len(tokenizer)
        self._waiting: list[Decoding] = []

    def add(self, work: Sequence[Decoding]) -> None:
        self._waiting += work

    def step(self) -> None:
        for each in self._waiting:
            count = each.request.stopping.max_new_tokens
            each.tokens = np.random.default_rng(each.request.seed).integers(100, self._ids, count).tolist()
            each.logprobs, each.stopped = torch.full([count], -1.0).tolist(), True
        self._waiting = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def load(self, weights: Iterable[Any]) -> None:
        pass


class PlayedSampler(Sampler):
    def __init__(self, policy: Engine, backend: Backend) -> None:
        super().__init__(policy)
        self._backend = backend

    def generate(self, requests: Divided[Request]) -> Divided[Completion]:
        return self._backend.complete(requests, 0)

    def converse(self, conversations: Conversations[Any]) -> Callable[[], Any]:
        result = self._backend.converse(conversations, 0)
        return lambda: result

    def _load(self) -> None:
        pass
