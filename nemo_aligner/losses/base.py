"""The loss interface. A loss returns terms for a micro-batch, each naming the global count that divides its sum."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Generic, NamedTuple

from torch import Tensor

from nemo_aligner.batch.outputs import Needs, Outputs, S

Metrics = dict[str, float]


@dataclass(frozen=True)
class Mean:
    """A loss term or metric: the sum of `values`, divided by the global batch's count of `per`, such as "tokens"."""

    values: Tensor
    per: str
    weight: float = 0.0
    """The term's coefficient in the loss. At 0, the term is only logged."""


@dataclass(frozen=True)
class Peak:
    """A logged metric: the maximum of `values` over the global batch."""

    values: Tensor


Terms = Mapping[str, Mean | Peak]


class Label(NamedTuple):
    """A term without its values. A `Peak` has no `per`."""

    name: str
    per: str | None = None
    weight: float = 0.0


class Loss(ABC, Generic[S]):
    """Base class of losses: maps a micro-batch's outputs to named terms, independently of how the batch was split."""

    scale: float = 1.0
    """This loss's weight when an update has several. It scales the total `loss`, but not the other logged terms."""

    def scaled(self, scale: float) -> "Loss[S]":
        scaled = copy.copy(self)
        scaled.scale = scale
        return scaled

    @property
    def needs(self) -> Needs:
        return Needs()

    @abstractmethod
    def __call__(self, outputs: Outputs[S]) -> Terms:
        """The terms and metrics of one micro-batch. `loss` is logged as the weighted total."""

    def has_gradient(self, sample: S) -> bool:
        """False if the sample's gradient is always 0, which lets the engine skip its backward pass."""
        return True

    def counts(self, samples: Sequence[S]) -> dict[str, int]:
        """The counts that `Mean.per` can name as its denominator. Those of a divided batch's parts are added up."""
        return {
            "tokens": sum(len(sample.sources) for sample in samples),
            "samples": len(samples),
            "pairs": len({sample.pair for sample in samples} - {None}),
        }

    def finish(self, metrics: Metrics) -> Metrics:
        """Add metrics that are derived from the global means, such as a standard deviation."""
        return metrics


class Objective(Generic[S]):
    """A loss with the counts of one global batch. The last pipeline stage calls it on each micro-batch."""

    def __init__(self, loss: Loss[S], counts: Mapping[str, int]) -> None:
        self._loss, self._counts = loss, counts

    def __call__(self, outputs: Outputs[S]) -> tuple[Tensor, dict[Label, Tensor]]:
        """This micro-batch's contribution to the loss, and each term's sum or peak over it."""
        total, sums = outputs.values.new_zeros(()), {}
        for name, term in self._loss(outputs).items():
            if isinstance(term, Peak):
                sums[Label(name)] = term.values.detach().max().double()
                continue
            summed = term.values.double().sum()
            sums[Label(name, term.per, term.weight)] = summed.detach()
            if term.weight:
                total = total + self._loss.scale * term.weight * (summed / max(self._counts[term.per], 1))
        return total, sums


@dataclass
class Totals:
    """A loss's counts and sums over some samples. Those of micro-batches, ranks or batches add up to the whole's."""

    counts: Counter[str] = field(default_factory=Counter)
    sums: dict[Label, float] = field(default_factory=dict)

    def add(self, sums: Mapping[Label, float], counts: Mapping[str, int] | None = None) -> None:
        self.counts.update(counts)
        for label, value in sums.items():
            known = self.sums.get(label, 0.0 if label.per else value)
            self.sums[label] = known + value if label.per else max(known, value)

    def metrics(self, loss: Loss[Any]) -> Metrics:
        """The weighted total as `loss`, each peak, and each mean whose count is not 0."""
        metrics, total = {"loss": 0.0}, 0.0
        for (name, per, weight), value in self.sums.items():
            if per is None or self.counts[per]:
                metrics[name] = value / self.counts[per] if per else value
                total += loss.scale * weight * metrics[name] if weight else 0
        return loss.finish(metrics | {"loss": total})


def mean_of(updates: Sequence[Metrics], batches: Sequence[Sized]) -> Metrics:
    """Average each metric over the updates whose batch was not empty."""
    counted = [each for each, batch in zip(updates, batches, strict=True) if batch] or updates
    metrics = {name: fmean(each[name] for each in counted) for name in counted[0]}
    # `logprob_gap` comes from the first update, since later ones are off-policy.
    return metrics | {name: counted[0][name] for name in metrics.keys() & {"logprob_gap"}}
