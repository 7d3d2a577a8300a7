"""Policy-gradient losses in which a whole response has one advantage."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_aligner.batch.outputs import Needs, Outputs
from nemo_aligner.batch.sample import Sample
from nemo_aligner.losses.base import Loss, Mean, Peak, Terms


@dataclass(frozen=True, eq=False, kw_only=True)
class RolloutSample(Sample):
    advantage: float
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None = None
    """The trainer's, from before the rollout's updates. A rollout with a single update needs none."""
    reference_logprobs: Tensor | None = None


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """Of KL(p, q) from log q - log p at samples of p. It is unbiased and never negative."""
    return log_ratio.expm1() - log_ratio


def clipped_surrogate(ratio: Tensor, advantages: Tensor, below: float, above: float) -> tuple[Tensor, Tensor]:
    """PPO's loss of each token, and the clamped ratio."""
    clamped = ratio.clamp(1 - below, 1 + above)
    return torch.maximum(-advantages * ratio, -advantages * clamped), clamped


class _RolloutLoss(Loss[RolloutSample]):
    temperature: float

    @property
    def needs(self) -> Needs:
        return Needs(self.temperature, entropy=True)

    def _advantages(self, outputs: Outputs[RolloutSample]) -> Tensor:
        return outputs.per_target(lambda sample: torch.full((len(sample.sources),), sample.advantage))

    def _health(self, outputs: Outputs[RolloutSample]) -> Terms:
        """The gap and the KL from the sampler are rounding only while the weights are those that sampled."""
        assert outputs.entropy is not None
        drift = outputs.values.detach() - outputs.per_target(lambda sample: sample.sampler_logprobs)
        return {
            "entropy": Mean(outputs.entropy, "tokens"),
            "update_kl": Mean(kl_estimate(drift), "tokens"),
            "logprob_gap": Peak(drift.abs()),
        }


@dataclass
class WeightedLogprobLoss(_RolloutLoss):
    """REINFORCE's loss. With advantages of 1 it is fine-tuning on the responses."""

    temperature: float

    def __call__(self, outputs: Outputs[RolloutSample]) -> Terms:
        return {"loss": Mean(-outputs.values * self._advantages(outputs), "tokens", weight=1), **self._health(outputs)}


@dataclass
class GRPOLoss(_RolloutLoss):
    temperature: float
    below: float
    above: float
    kl_penalty: float = 0.0
    per_sequence: bool = False

    def __call__(self, outputs: Outputs[RolloutSample]) -> Terms:
        logprobs, first = outputs.values, outputs.samples[0]
        old = logprobs.detach() if first.old_logprobs is None else outputs.per_target(lambda each: each.old_logprobs)
        ratio, advantages = (logprobs - old).exp(), self._advantages(outputs)
        losses, clamped = clipped_surrogate(ratio, advantages, self.below, self.above)
        terms: dict[str, Mean | Peak] = {
            **self._health(outputs),
            "clip_fraction": Mean((ratio != clamped).float(), "tokens"),
        }
        if self.kl_penalty:
            kl = kl_estimate(outputs.per_target(lambda sample: sample.reference_logprobs) - logprobs)
            losses, terms["init_policy_kl"] = losses + self.kl_penalty * kl, Mean(kl, "tokens")
        total = Mean(outputs.sample_means(losses), "samples", 1) if self.per_sequence else Mean(losses, "tokens", 1)
        return {"grpo_loss": total, **terms}
