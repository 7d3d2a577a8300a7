"""The Megatron-Core engine: its `GPTModel`, pipeline schedules, distributed optimiser and expert parallelism."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer.moe import moe_utils
from torch import Tensor, nn

from nemo_aligner.batch.outputs import Needs, S
from nemo_aligner.engine.base import Engine, Samples, Training
from nemo_aligner.engine.megatron import cpu
from nemo_aligner.engine.megatron.borrowing import borrow, without_memory
from nemo_aligner.engine.megatron.config import transformer_config
from nemo_aligner.engine.megatron.groups import process_groups
from nemo_aligner.engine.megatron.limits import chunk_layers
from nemo_aligner.engine.megatron.model import ModelChunk, ParameterPlace
from nemo_aligner.engine.megatron.optimizer import MegatronOptimizer
from nemo_aligner.engine.packed import PackedEngine
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.engine.work import Work
from nemo_aligner.losses.base import Loss, Metrics
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.group import Group
from nemo_aligner.parallel.mesh import World
from nemo_aligner.parallel.pieces import Piece


class MegatronEngine(PackedEngine):
    """Runs a model with megatron-core, as one `ModelChunk` per pipeline stage or several if interleaved."""

    routers_share_tokens = True
    optimizer: MegatronOptimizer | None = None

    def __init__(
        self,
        source: ModelSource,
        layout: LayoutSettings,
        world: World,
        dtype: torch.dtype,
        training: Training | None,
        peers: Iterable[Engine] = (),
    ) -> None:
        super().__init__(source, layout, world, dtype, training)
        spec, mesh, on_gpu = source.tuned_spec("the Megatron engine"), self.mesh, world.device.type == "cuda"
        _prepare_library(on_gpu)
        self.experts = world.mesh(layout.expert_model_parallel_size if spec.experts else 1, mesh.pp.size)
        self.groups = process_groups(mesh, self.experts)
        self.config = transformer_config(spec, layout, training.settings if training else None, dtype, mesh.device)
        # In fp32, Transformer Engine would multiply in TF32.
        fused = on_gpu and HAVE_TE and self.config.bf16 and layout.transformer_engine is not False
        offered = self._offered_by(peers)
        # Transformer Engine's linear layers contain the norm before them, so an adapter could not get their input.
        fused = fused and not (spec.adapters or offered)
        own = chunk_layers(spec, layout)[mesh.pp.rank :: mesh.pp.size]
        dropout = training.settings.peft.dropout if training else 0.0
        with self._seeded(0), without_memory() if offered else nullcontext():
            self.chunks = [
                ModelChunk(
                    spec, self.config, mesh, self.groups, layers, index if len(own) > 1 else None, fused, dropout
                )
                for index, layers in enumerate(own)
            ]
        self.places = {key: place for chunk in self.chunks for key, place in chunk.places(self.experts).items()}
        self._borrowed = borrow(self.places, offered) if offered else set()
        self._next_pass_is_last = False
        for parameter, place in self.places.items():
            parameter.requires_grad_(bool(training) and spec.is_trained(place.parts[0].name))
        if not on_gpu:
            cpu.pass_for_cuda(self.places)
        if training:
            self.optimizer = MegatronOptimizer(self.chunks, self.places, training.settings.optim)
        source.load([*self._own_frozen_pieces(), *(self.optimizer.masters() if self.optimizer else ())])
        self.restored()

    def _offered_by(self, peers: Iterable[Engine]) -> dict[nn.Parameter, ParameterPlace]:
        """The frozen weights of the LoRA models with the same files, which this engine can share."""
        if self.training and not self.source.spec.adapters:
            return {}
        return {
            parameter: place
            for peer in peers
            if isinstance(peer, MegatronEngine) and peer.source.files is self.source.files
            for parameter, place in peer.places.items()
            if not peer.source.spec.is_trained(place.parts[0].name)
        }

    def _weights(self) -> Iterator[Piece]:
        return self._pieces(self.places)

    def _own_frozen_pieces(self) -> Iterator[Piece]:
        return self._pieces(each for each in self.places if not (each.requires_grad or each in self._borrowed))

    def _pieces(self, parameters: Iterable[nn.Parameter]) -> Iterator[Piece]:
        for parameter in parameters:
            place = self.places[parameter]
            yield from replace(place, is_copy=place.is_copy or not place.replicas.is_first).pieces(parameter)

    def state(self) -> list[Piece]:
        return super().state() if self.optimizer else list(self._own_frozen_pieces())

    def update(self, samples: Samples[S], loss: Loss[S]) -> Metrics:
        """Here the pass is known to be the update's last, so gradients can be reduced during it."""
        self._next_pass_is_last = True
        try:
            return super().update(samples, loss)
        finally:
            self._next_pass_is_last = False

    @property
    def _min_micro_batches(self) -> int:
        return super()._min_micro_batches + (self.layout.chunks > 1)

    def _execute(self, work: Work) -> None:
        """Run Megatron's pipeline schedule, adding fillers where it needs them.

        Expert parallelism needs the same number on every rank, overlapped reduction needs at least one, and
        interleaving needs a multiple of the stages. The ranks of a team have the same micro-batches, so they also agree
        on the fillers, which each runs by itself.
        """
        count = work.most if self.experts.tp.size > 1 else len(work.batches)
        if work.train and self._next_pass_is_last and self.optimizer and self.optimizer.overlaps:
            count = max(count, 1)
        if len(self.chunks) > 1:
            count += -count % self.mesh.pp.size
        if not count:
            return

        def forward_step(indices: Iterator[int], chunk: ModelChunk) -> tuple[Tensor, Callable[[Tensor], object]]:
            index = next(indices)
            if index >= len(work.batches):
                return _run_filler(chunk, work), lambda loss: (loss, 0, None)
            batch = work.batches[index]
            result = chunk.run(batch, self.mesh.cp, work.balance.hook(batch) if work.balance else None)
            if chunk.post_process and work.needs is not None:
                result = work.consume(index, chunk.head(result, batch, work.needs))
            elif chunk.post_process:
                result = 0 * result.sum()
            return result, lambda loss: (loss, 0, None)

        for chunk in self.chunks:
            chunk.train(work.train)
        with self._training_pass() if work.train else nullcontext():
            get_forward_backward_func(self.mesh.pp.size, self.config.virtual_pipeline_model_parallel_size)(
                forward_step_func=forward_step,
                data_iterator=[iter(range(count)) for _ in self.chunks],
                model=self.chunks,
                num_microbatches=count,
                seq_length=1,  # stages tell each other their shapes
                micro_batch_size=1,
                forward_only=not work.train,
                p2p_communicator=P2PCommunicator(self.groups.pp, self.config),
                pg_collection=self.groups,
            )

    @contextmanager
    def _training_pass(self) -> Iterator[None]:
        assert self.optimizer, "this engine is frozen"
        with self._seeded(self._dropout_seed(self.mesh.pp.rank)), self.optimizer.accumulating(self._next_pass_is_last):
            yield

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Seed Megatron's random streams for the block, and restore the process's own random state afterwards."""
        device, ranks = self.mesh.device, {"tp_rank": self.mesh.tp.rank, "ep_rank": self.experts.tp.rank}
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            tensor_parallel.model_parallel_cuda_manual_seed(seed, **ranks, etp_rank=0)
            yield


def _run_filler(chunk: ModelChunk, work: Work) -> Tensor:
    """Use each parameter as often as a real micro-batch does, since overlapped reduction counts their gradients."""
    result = chunk.run(work.filler, Group(), (lambda *_: None) if work.balance else None)
    return 0 * chunk.head(result, work.filler, Needs()).values.sum() if chunk.post_process else result


def _prepare_library(on_gpu: bool) -> None:
    if not on_gpu:
        cpu.patch()
    # Megatron's advice is for the authors of a training script. We load and sum the copies of a tied embedding.
    logging.getLogger("megatron.core").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "ModelChunk shares its word embeddings", FutureWarning)
    if parallel_state._GLOBAL_MEMORY_BUFFER is None:  # scratch space for sequence parallelism
        parallel_state._set_global_memory_buffer()
    vars(moe_utils).setdefault("te_general_gemm", None)  # routers read it, but only Transformer Engine defines it
