"""The PyTorch engine: a model's stages, with our pipeline schedule and sharded optimiser."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from nemo_aligner.batch.outputs import Needs
from nemo_aligner.engine.base import Engine, Training
from nemo_aligner.engine.packed import PackedEngine
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.engine.torch.optimizer import ShardedOptimizer
from nemo_aligner.engine.torch.turns import Task, turns
from nemo_aligner.engine.work import Work
from nemo_aligner.kernels.linear import Postponed, catch_up
from nemo_aligner.kernels.recurrence import TreeRecurrence
from nemo_aligner.kernels.split_attention import PrefixKeys, SplitAttention
from nemo_aligner.models.decoder.base import Stage
from nemo_aligner.models.decoder.forward_pass import Dropout, Pass
from nemo_aligner.models.decoder.weights import Weight
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.group import Group
from nemo_aligner.parallel.mesh import World
from nemo_aligner.parallel.pieces import Piece
from nemo_aligner.parallel.pipeline import run_forward, run_one_forward_one_backward
from nemo_aligner.parallel.region import TensorRegion


class TorchEngine(PackedEngine):
    """The default engine, in plain PyTorch: data, context, tensor and pipeline parallelism, and sharded weights."""

    runs_prefix_passes = True

    def __init__(
        self,
        source: ModelSource,
        layout: LayoutSettings,
        world: World,
        dtype: torch.dtype,
        training: Training | None = None,
        peers: Iterable[Engine] = (),
    ) -> None:
        super().__init__(source, layout, world, dtype, training)
        self.model = source.stage(self.mesh, dtype, self._lender(peers))
        self.model.shard(trains=training is not None)
        if training:
            self.optimizer = ShardedOptimizer(self.model, training.settings.optim, layout.sequence_parallel)
        frozen = self.model.pieces(
            weight for weight in self.model.weights() if weight.sink is None and not weight.quantized
        )
        source.load([*frozen, *(self.optimizer.masters() if self.optimizer else ())], self.model)
        self.restored()

    def _lender(self, peers: Iterable[Engine]) -> Stage | None:
        """Find a LoRA model with the same files and mesh, whose frozen weights this engine can share."""
        if self.training and not self.source.spec.adapters:
            return None
        same = (each.shared_decoder() for each in peers if each.source.files is self.source.files)
        return next((model for model in same if model and model.spec.adapters and model.mesh == self.mesh), None)

    def shared_decoder(self) -> Stage:
        return self.model

    def weight_pieces(self, names: Collection[str], master: bool = False) -> Iterator[Piece]:
        if master and self.optimizer:
            return super().weight_pieces(names, master)
        weights = cast(Iterator[Weight], self.model.parameters())  # borrowed and quantised ones too
        named = (weight for weight in weights if any(part.name in names for part in weight.parts))
        return (piece for piece in self.model.pieces(named) if piece.part.name in names)

    def _weights(self) -> Iterator[Piece]:
        for weight in self.model.weights():
            is_replica = not (weight.is_sharded or self.mesh.dp.is_first)
            for piece in () if weight.quantized else self.model.pieces([weight]):
                yield replace(piece, is_copy=piece.is_copy or is_replica)

    def _execute(self, work: Work) -> None:
        mesh, model = self.mesh, self.model
        order = turns(work, mesh.dp if mesh.shards_weights else Group())
        tasks = [turn.forward for turn in order if turn.forward]
        numbers = {task: number for number, task in enumerate(tasks)}
        postponed: Postponed = []
        prefix = PrefixKeys()

        def forward_step(task: Task, received: Tensor | None) -> Tensor:
            nonlocal prefix
            prefix = PrefixKeys() if task.is_prefix else prefix
            run = self._pass(task, work, prefix)
            run = self._for_training(run, numbers[task], postponed) if work.train else run
            output = model.as_one_pass(lambda: finish(task, model(run, received)))
            return prefix.complete(output) if task.is_prefix else output

        def finish(task: Task, hidden: Tensor) -> Tensor:
            if work.needs is None or not mesh.pp.is_last:
                return hidden
            if task.index is None:  # the head still runs, since other ranks may be gathering its weight
                return 0 * model.outputs(hidden, task.batch, Needs()).values.sum()
            return work.consume(task.index, model.outputs(hidden, task.batch, work.needs))

        def buffer(task: Task) -> Tensor:
            return model.stage_buffer(self._region(task))

        if work.train:
            run_one_forward_one_backward(mesh.pp, order, forward_step, buffer, partial(catch_up, postponed))
        else:
            run_forward(mesh.pp, tasks, forward_step, buffer)

    def _region(self, task: Task) -> TensorRegion:
        return TensorRegion(self.mesh.tp, len(task.batch.tokens), self.layout.sequence_parallel)

    def _pass(self, task: Task, work: Work, prefix: PrefixKeys) -> Pass:
        batch = task.batch
        attention = SplitAttention(
            batch,
            Group() if task.is_filler else self.mesh.cp,
            after=prefix if task.follows_prefix else None,
            record=prefix if task.is_prefix else None,
            recomputed=bool(self.training and self.training.settings.activations_checkpoint_granularity == "full"),
        )
        return Pass(
            batch.tokens,
            batch.positions,
            attention,
            self._region(task),
            on_routing=work.balance.hook(batch) if work.balance and not task.is_filler else None,
            wanted=batch.sources,
            recurrence=TreeRecurrence(batch.segments),
        )

    def _for_training(self, run: Pass, number: int, postponed: Postponed) -> Pass:
        assert self.training, "this engine is frozen"
        settings, seed = self.training.settings, self._dropout_seed(number)
        dropout = Dropout(
            settings.hidden_dropout, settings.attention_dropout, settings.ffn_dropout, settings.peft.dropout, seed
        )
        recompute = settings.activations_checkpoint_granularity
        postpones = postpones_gradients(self.mesh.pp.size, self.mesh.pp.rank, recompute, self.mesh.shards_weights)
        return replace(run, dropout=dropout, recompute=recompute, postponed=postponed if postpones else None)


def postpones_gradients(stages: int, stage: int, recompute: str | None, sharded: bool) -> bool:
    """Whether this stage delays its weight gradients until it has sent the input gradient to the previous stage.

    Only the last stage does: the previous one is waiting for it, and it has spare memory, as it holds one micro-batch.
    """
    return 0 < stage == stages - 1 and not (recompute or sharded)
