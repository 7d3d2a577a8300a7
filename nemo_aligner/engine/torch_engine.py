"""The PyTorch engine: our decoder, pipeline schedule and sharded optimiser."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_aligner.batch.outputs import Needs, Outputs, S
from nemo_aligner.batch.plan import Limits, plan
from nemo_aligner.batch.tree import pack
from nemo_aligner.engine.balance import LoadBalance
from nemo_aligner.engine.base import Counters, Engine, Training
from nemo_aligner.engine.optimizer import ShardedOptimizer
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.kernels.attention import TreeAttention
from nemo_aligner.losses.base import Loss, Metrics, Objective
from nemo_aligner.models.decoder import Decoder
from nemo_aligner.models.forward_pass import Dropout, Pass
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.mesh import World
from nemo_aligner.parallel.pieces import Piece, assemble, fill
from nemo_aligner.parallel.pipeline import run_forward, run_one_forward_one_backward
from nemo_aligner.parallel.region import TensorRegion
from nemo_aligner.seeds import derive_seed

Consume = Callable[[list[int], Outputs[Any]], Tensor]
"""Takes a micro-batch's sample indices and outputs on the last stage. In training it returns the loss."""


class TorchEngine(Engine):
    def __init__(
        self,
        source: ModelSource,
        layout: LayoutSettings,
        world: World,
        dtype: torch.dtype,
        training: Training | None = None,
        peers: Iterable[Engine] = (),
    ) -> None:
        self.source, self.layout, self.dtype, self.training = source, layout, dtype, training
        self.mesh = world.mesh(layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size)
        self.model = Decoder(source.spec, self.mesh, dtype, self._lender(peers))
        self.optimizer = training and ShardedOptimizer(self.model, training.settings.optim, layout.sequence_parallel)
        self.counters = Counters()
        self._losses: list[float] = []
        frozen = self.model.pieces(weight for weight in self.model.weights() if weight.sink is None)
        source.load([*frozen, *(self.optimizer.masters() if self.optimizer else ())])
        self.restored()

    def _lender(self, peers: Iterable[Engine]) -> Decoder | None:
        if self.training and not self.source.spec.adapters:
            return None
        same = (each.shared_decoder() for each in peers if each.source.files is self.source.files)
        return next((model for model in same if model and model.spec.adapters and model.mesh == self.mesh), None)

    def forward(self, samples: Sequence[S], needs: Needs = Needs()) -> Outputs[S]:
        own: list[tuple[list[int], Outputs[S]]] = []

        def keep(indices: list[int], outputs: Outputs[S]) -> Tensor:
            own.append((indices, outputs))
            return outputs.values

        self._run(samples, needs, keep, train=False)
        found = dict(
            self._collect([each for ids, outputs in own for each in zip(ids, _by_sample(outputs), strict=True)])
        )
        columns = {name: [found[index][name] for index in range(len(samples))] for name in found[0]}
        return Outputs(samples, **{name: torch.from_numpy(np.concatenate(each)) for name, each in columns.items()})

    def evaluate(self, samples: Sequence[S], loss: Loss[S]) -> Metrics:
        return self._run_loss(samples, loss, train=False)

    def forward_backward(self, samples: Sequence[S], loss: Loss[S]) -> Metrics:
        assert self.training, "this engine is frozen"
        weight, balance = self.training.settings.router_aux_loss_coef * loss.scale, None
        if weight and samples and self.source.spec.experts:
            balance = LoadBalance(self.source.spec.experts, weight, self.mesh)
            self._run(samples, None, lambda _, outputs: outputs.values, train=False, balance=balance)
            balance.settle()
        metrics = self._run_loss(samples, loss, train=True, balance=balance)
        if balance:
            metrics |= {"loss": metrics["loss"] + weight * balance.loss, "router_aux_loss": balance.loss}
        if samples:
            self._losses.append(metrics["loss"])
        return metrics

    def step(self) -> Metrics:
        assert self.training and self.optimizer, "this engine is frozen"
        counters, clip = self.counters, self.training.clip
        counters.updates += 1
        lr = self.training.schedule.rate(counters.updates)
        losses, self._losses = self._losses, []
        if not losses:
            return {"grad_norm": 0.0, "lr": lr, "skipped": 0.0}
        norm = self.optimizer.reduce()
        finite = math.isfinite(norm + sum(losses))
        if finite:
            self.optimizer.apply(lr, min(1.0, clip / (norm + 1e-6)) if clip and clip > 0 else 1.0, counters.applied)
            counters.applied += 1
        counters.skipped_in_a_row = 0 if finite else counters.skipped_in_a_row + 1
        self.optimizer.zero_grads()
        return {"grad_norm": norm, "lr": lr, "skipped": float(not finite)}

    def state(self) -> list[Piece]:
        if self.optimizer:
            return [*self.optimizer.masters(), *self.optimizer.moment_pieces()]
        return [replace(piece, is_copy=piece.is_copy or not self.mesh.dp.is_first) for piece in self.model.pieces()]

    def restored(self) -> None:
        if self.optimizer:
            self.optimizer.publish()

    def export_weights(self, master: bool = False) -> Iterator[tuple[str, Tensor]]:
        shapes = self.source.spec.trained_shapes()
        if master and self.optimizer:
            return assemble(self.optimizer.masters(), shapes, self.mesh.world, self.mesh.device)
        return assemble(self.model.pieces(), shapes, self.mesh.replica, self.mesh.device)

    def import_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        assert not self.optimizer, "this engine is trained"
        fill(self.model.pieces(), weights)
        self.counters.applied += 1

    def shared_decoder(self) -> Decoder:
        return self.model

    def _run_loss(
        self, samples: Sequence[S], loss: Loss[S], train: bool, balance: LoadBalance | None = None
    ) -> Metrics:
        objective = Objective(loss, samples)
        shares = []

        def apply_loss(indices: list[int], outputs: Outputs[S]) -> Tensor:
            total, share = objective(outputs)
            shares.append(share)
            return total

        self._run(samples, loss.needs, apply_loss, train, balance)
        return objective.metrics(self._collect([{name: x.item() for name, x in share.items()} for share in shares]))

    def _collect(self, own: list[Any]) -> list[Any]:
        """What the last stage of each replica found, on every rank."""
        gathered = self.mesh.world.gather_objects(own if self.mesh.replica.is_last else [])
        return [item for items in gathered for item in items]

    def _run(
        self,
        samples: Sequence[S],
        needs: Needs | None,
        consume: Consume,
        train: bool,
        balance: LoadBalance | None = None,
    ) -> None:
        """Without `needs`, the head does not run."""
        layout, mesh = self.layout, self.mesh
        limits = Limits(
            tokens=layout.token_budget(mesh.device),
            units=layout.micro_batch_size if train else layout.forward_micro_batch_size or layout.micro_batch_size,
            share=layout.share_prefixes,
            min_micro_batches=2 * mesh.pp.size - 1,
        )
        members = plan(samples, limits, mesh.dp.size)[mesh.dp.rank]
        batches = [
            pack([samples[i] for i in indices], limits.share, mesh.device, whole=bool(balance)) for indices in members
        ]
        regions = [TensorRegion(mesh.tp, len(batch.tokens), layout.sequence_parallel) for batch in batches]

        def forward_step(index: int, received: Tensor | None) -> Tensor:
            batch = batches[index]
            run = Pass(batch.tokens, batch.positions, TreeAttention(batch.segments), regions[index])
            run = replace(run, on_routing=balance.hook(batch)) if balance else run
            hidden = self.model(self._for_training(run, index) if train else run, received)
            if needs is None or not mesh.pp.is_last:
                return hidden
            return consume(members[index], self.model.head(hidden.index_select(0, batch.sources), batch, needs))

        schedule = run_one_forward_one_backward if train else run_forward
        with torch.set_grad_enabled(train):
            schedule(mesh.pp, len(batches), forward_step, lambda index: self.model.stage_buffer(regions[index]))

    def _for_training(self, run: Pass, micro_batch: int) -> Pass:
        assert self.training, "this engine is frozen"
        settings = self.training.settings
        seed = derive_seed(self.training.seed, self.counters.updates, len(self._losses), self.mesh.dp.rank, micro_batch)
        dropout = Dropout(
            settings.hidden_dropout, settings.attention_dropout, settings.ffn_dropout, settings.peft.dropout, seed
        )
        return replace(run, dropout=dropout, recompute=settings.activations_checkpoint_granularity)


def _by_sample(outputs: Outputs[Any]) -> list[dict[str, np.ndarray]]:
    """Each sample's outputs. As arrays, since a pickled tensor would carry its whole micro-batch's storage."""
    split = {name: outputs.split(tensor.cpu()) for name, tensor in outputs.tensors.items()}
    return [{name: parts[index].numpy() for name, parts in split.items()} for index in range(len(outputs.samples))]
