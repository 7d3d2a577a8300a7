"""Next-token prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from nemo_aligner.batch.outputs import Outputs
from nemo_aligner.batch.sample import Sample
from nemo_aligner.losses.base import Loss, Mean
from nemo_aligner.losses.policy_gradient import call_token_loss


class NextTokenLoss(Loss[Sample]):
    """Cross-entropy, averaged over all target tokens or, with `per_sequence`, within each dialogue first."""

    def __init__(self, per_sequence: bool = False) -> None:
        self.per_sequence = per_sequence

    def counts(self, samples: Sequence[Sample]) -> dict[str, int]:
        return {**super().counts(samples), "dialogues": round(sum(sample.share for sample in samples))}

    def __call__(self, outputs: Outputs[Sample]) -> dict[str, Mean]:
        if self.per_sequence:
            means = outputs.sample_means(outputs.values) * outputs.per_sample(lambda sample: sample.share)
            return {"loss": Mean(-means, "dialogues", weight=1)}
        return {"loss": Mean(-outputs.values, "tokens", weight=1)}


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedSample(Sample):
    weight: float


class WeightedLikelihoodLoss(Loss[WeightedSample]):
    """The sum of each sample's weight times its negative log-prob. The weights carry any normalisation."""

    def counts(self, samples: Sequence[WeightedSample]) -> dict[str, int]:
        return {"batch": 1}

    def __call__(self, outputs: Outputs[WeightedSample]) -> dict[str, Mean]:
        weights = outputs.per_sample(lambda sample: sample.weight)
        return {"loss": Mean(-weights * outputs.sample_sums(outputs.values), "batch", weight=1)}


ExpertTokenLoss = Callable[[Tensor], Tensor]
"""Takes the log-probs of the expert's tokens, and returns one loss for each."""


@dataclass
class ExpertLoss(Loss[Sample]):
    """CHORD's SFT loss on expert data. With `phi`, each token is weighted by p(1 - p), which carries no gradient."""

    phi: bool
    per_token: ExpertTokenLoss | None = None
    """A user's replacement for the weighted negative log-prob."""

    def _weighted(self, logprobs: Tensor) -> Tensor:
        p = logprobs.detach().exp()
        return -logprobs * (p * (1 - p) if self.phi else 1)

    def __call__(self, outputs: Outputs[Sample]) -> dict[str, Mean]:
        losses = call_token_loss(self.per_token or self._weighted, outputs.values, outputs.values)
        return {"expert_loss": Mean(losses, "tokens", weight=1), "expert_nll": Mean(-outputs.values, "tokens")}
