"""Wraps Megatron's gradient buffers and distributed optimiser, and exposes their state as `Piece`s."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor, nn

from nemo_aligner.engine.megatron.model import ModelChunk, ParameterPlace
from nemo_aligner.engine.settings import OptimizerSettings
from nemo_aligner.engine.torch.optimizer import as_moment, moment_names
from nemo_aligner.models.decoder.weights import Weight
from nemo_aligner.parallel.pieces import Piece


@dataclass(frozen=True)
class _Shard:
    """The slice of a flattened parameter that this rank optimises."""

    place: ParameterPlace
    start: int
    master: Tensor
    state: dict[str, Tensor]
    """The underlying optimiser's state for this slice."""

    def pieces(self, like_master: Tensor) -> Iterator[Piece]:
        return self.place.pieces(like_master, self.start)


class MegatronOptimizer:
    """Megatron's distributed optimiser. An update may have any number of passes, and syncs its gradients once."""

    @torch.no_grad()
    def __init__(
        self, chunks: Sequence[ModelChunk], places: Mapping[nn.Parameter, ParameterPlace], settings: OptimizerSettings
    ):
        self.settings, self.mesh, config = settings, chunks[0].mesh, chunks[0].config
        self.groups = copy.copy(chunks[0].pg_collection)
        self.groups.embd = self.mesh.ends.handle
        # Adapters' gradients are too small to gain from overlap. Every rank decides alike.
        self.overlaps = self.mesh.dp.size > 1 and not chunks[0].spec.adapters
        self._is_reducing = False
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, overlap_grad_reduce=self.overlaps
        )
        with torch.enable_grad():
            self.chunks = [DistributedDataParallel(config, buffers, each, pg_collection=self.groups) for each in chunks]
        for parameter in places:
            if isinstance(parameter, Weight) and parameter.requires_grad:
                parameter.sink = vars(parameter)["main_grad"]
        adam = OptimizerConfig(
            lr=settings.lr,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=True,
        )
        self.whole = get_megatron_optimizer(adam, self.chunks, use_gloo_process_groups=False, pg_collection=self.groups)
        self.parts = [part for part in self.whole.chained_optimizers if not part.is_stub_optimizer]  # dense, experts
        self.shards = [shard for part in self.parts for shard in self._adopt(part, places)]

    def _adopt(self, part: Any, places: Mapping[nn.Parameter, ParameterPlace]) -> Iterator[_Shard]:
        if self.settings.name == "sgd":  # Megatron only builds Adam, for the sake of its own checkpoints
            part.optimizer = torch.optim.SGD(part.optimizer.param_groups)
        elif isinstance(part.optimizer, torch.optim.AdamW):
            for group in part.optimizer.param_groups:
                group["fused"] = True
        parameters = chain(*part.model_fp32_groups, *part.model_float16_groups)
        masters = chain(*part.shard_fp32_groups, *part.shard_fp32_from_float16_groups)
        for parameter, master in zip(parameters, masters, strict=True):
            state = part.optimizer.state[master]
            state |= {name: torch.zeros_like(master) for name in moment_names(self.settings)}
            start = part._get_model_param_range_map(parameter)["param"].start
            yield _Shard(places[parameter], start, master, state)

    @contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        """A context for a training pass. In an update's last, each bucket is reduced as soon as it is complete.

        Every rank must then run at least one micro-batch, which gives a gradient to all its parameters.
        """
        assert not self._is_reducing, "no pass can follow an update's last"
        config, holds = self.chunks[0].config, [chunk.no_sync for chunk in self.chunks]
        self._is_reducing = is_last and self.overlaps
        with ExitStack() as stack:
            if self._is_reducing:  # the schedule holds the reduction back until each chunk's last micro-batch
                config.no_sync_func = holds if len(holds) > 1 else holds[0]
                stack.callback(setattr, config, "no_sync_func", None)
            else:
                for hold in holds:
                    stack.enter_context(hold())
            yield

    def reduce(self) -> float:
        """Sum the gradients and return their norm, in fp64: Megatron's fp32 sum is off in the fourth digit on a CPU."""
        for chunk in self.chunks:
            chunk.module.sum_token_gradients()
            if self.overlaps and not self._is_reducing:
                chunk.start_grad_sync()
        self._is_reducing = False
        finalize_model_grads(self.chunks, pg_collection=self.groups)
        self.whole.prepare_grads()
        squares = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        for shard in self.shards:
            assert shard.master.grad is not None
            for piece in () if shard.place.is_copy else shard.pieces(shard.master.grad):
                squares += torch.linalg.vector_norm(piece.data, dim=-1).double().square().sum()
        return self.mesh.world.sum_(squares).sqrt().item()

    @torch.no_grad()
    def apply(self, lr: float, grad_scale: float, earlier_updates: int) -> None:
        # PyTorch's AdamW counts its steps by tensor, and the fused ones of Transformer Engine and Apex by group.
        for shard in self.shards:
            assert shard.master.grad is not None
            shard.state["step"] = shard.master.new_full((), earlier_updates)
            if grad_scale != 1:
                shard.master.grad.mul_(grad_scale)
        for group in chain(*(part.optimizer.param_groups for part in self.parts)):
            group.update(lr=lr, weight_decay=self.settings.weight_decay * group["wd_mult"], step=earlier_updates)
        self.whole.step_with_ready_grads()

    def zero_grads(self) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()

    @torch.no_grad()
    def publish(self) -> None:
        for part in self.parts:
            part._copy_main_params_to_model_params()
        for chunk in self.chunks:
            chunk.start_param_sync(force_sync=True)

    def masters(self) -> Iterator[Piece]:
        for shard in self.shards:
            yield from shard.pieces(shard.master)

    def moment_pieces(self) -> Iterator[Piece]:
        for shard in self.shards:
            for name in moment_names(self.settings):
                yield from as_moment(shard.pieces(shard.state[name]), name)

    def moment_tensors(self) -> Iterator[Tensor]:
        return (shard.state[name] for shard in self.shards for name in moment_names(self.settings))
