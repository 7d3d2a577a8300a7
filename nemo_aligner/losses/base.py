"""What a loss is: sums over a micro-batch, each naming the count that divides it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from nemo_aligner.batch.outputs import Needs, Outputs, S

Metrics = dict[str, float]


@dataclass(frozen=True)
class Mean:
    """The sum of `values`, divided by the global batch's count of `per`."""

    values: Tensor
    per: str
    weight: float = 0.0
    """Its coefficient in the loss. With none, it is only logged."""


@dataclass(frozen=True)
class Peak:
    """The largest of `values` in the global batch. It is only logged."""

    values: Tensor


Terms = Mapping[str, Mean | Peak]
_PEAK = "peak of "


class Loss(ABC, Generic[S]):
    scale: float = 1.0
    """Its weight among the losses of one update. It multiplies `loss`, and not the terms that are logged."""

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
        """False if the sample's gradient is 0 whatever the weights. It then skips the backward pass."""
        return True

    def counts(self, samples: Sequence[S]) -> dict[str, int]:
        """The denominators, over a whole global batch."""
        return {
            "tokens": sum(len(sample.sources) for sample in samples),
            "samples": len(samples),
            "pairs": len({sample.pair for sample in samples} - {None}),
        }

    def finish(self, metrics: Metrics) -> Metrics:
        """Derive what is not itself a mean, such as a standard deviation."""
        return metrics


class Objective(Generic[S]):
    """A loss bound to one global batch, in the form that a pipeline schedule calls on its last stage."""

    def __init__(self, loss: Loss[S], samples: Sequence[S]) -> None:
        self._loss = loss
        self._counts = loss.counts(samples)

    def __call__(self, outputs: Outputs[S]) -> tuple[Tensor, dict[str, Tensor]]:
        """This micro-batch's share of the loss and of each metric. Shares add up; nothing is averaged again."""
        terms = self._loss(outputs)
        means = {name: term for name, term in terms.items() if isinstance(term, Mean)}
        peaks = {_PEAK + name: term.values.max() for name, term in terms.items() if isinstance(term, Peak)}
        shares = {name: mean.values.double().sum() / max(self._counts[mean.per], 1) for name, mean in means.items()}
        total = outputs.values.new_zeros(())
        for name, mean in means.items():
            if mean.weight:
                total = total + self._loss.scale * mean.weight * shares[name]
        defined = {name: share for name, share in shares.items() if self._counts[means[name].per]}
        return total, {name: share.detach() for name, share in {**defined, **peaks, "loss": total}.items()}

    def metrics(self, shares: Iterable[Metrics]) -> Metrics:
        totals = {"loss": 0.0}
        for share in shares:
            for name, value in share.items():
                totals[name] = (
                    max(totals.get(name, value), value) if name.startswith(_PEAK) else totals.get(name, 0.0) + value
                )
        return self._loss.finish({name.removeprefix(_PEAK): value for name, value in totals.items()})
