"""Generation on the training job's own ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from nemo_aligner.engine.base import Engine
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.engine.weights import WeightCopy
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rollout.backend import Backend
from nemo_aligner.rollout.base import Completion, Conversations, Request, Sampler
from nemo_aligner.rollout.builtin.batcher_choice import batcher_for
from nemo_aligner.rollout.decoding import StopRule

T = TypeVar("T")


def pretrained_batcher(
    source: ModelSource, world: World, layout: LayoutSettings, dtype: torch.dtype, slots: int, stop: StopRule
) -> Backend:
    """The built-in back end, with the source's own weights."""
    mesh = world.mesh(layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size)
    model = source.stage(mesh, dtype)
    source.load(model.pieces(), model)
    return batcher_for(model, layout, slots, stop)


class LocalSampler(Sampler):
    """Generates on the training ranks, with the policy's own weights where possible, and otherwise with a copy.

    It needs a copy if `layout` splits the model in another way than the policy's does. For example, a pipelined policy
    can generate on a copy without pipeline stages, which uses more memory but keeps every rank busy.
    """

    def __init__(self, policy: Engine, world: World, layout: LayoutSettings, slots: int, stop: StopRule) -> None:
        super().__init__(policy)
        sizes = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
        model = policy.shared_decoder()
        self._copy: WeightCopy | None = None
        if model is None or (model.mesh.tp.size, model.mesh.pp.size) != sizes:
            model = policy.source.stage(world.mesh(*sizes), policy.dtype)
            if model.spec.adapters:  # the copy brings only what is trained
                policy.source.load(model.pieces(), model)
            self._copy = WeightCopy(policy, world, model.pieces())
        self.backend = batcher_for(model, layout, slots, stop)
        self.hosts, self.copies_weights = self.backend.hosts, self._copy is not None

    def generate(self, requests: Divided[Request]) -> Divided[Completion]:
        with self._ready():
            return self.backend.complete(requests, self.loaded_version)

    def converse(self, conversations: Conversations[T]) -> Callable[[], T]:
        with self._ready():
            result = self.backend.converse(conversations, self.loaded_version)
        return lambda: result

    @contextmanager
    def _ready(self) -> Iterator[None]:
        try:
            with self.backend.model.unsharded():
                yield
        finally:
            self.backend.release()

    def _load(self) -> None:
        if self._copy:
            self.backend.release()
            self._copy.run()
