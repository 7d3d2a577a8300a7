"""PPO's clipped policy and value losses."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_aligner.batch.outputs import Needs, Outputs
from nemo_aligner.batch.sample import Sample
from nemo_aligner.losses.base import Loss, Mean, Peak, Terms
from nemo_aligner.losses.policy_gradient import (
    PerTokenLoss,
    SampledTokens,
    call_token_loss,
    clipped_surrogate,
    kl_estimate,
)
from nemo_aligner.losses.reward import merge


@dataclass(frozen=True, eq=False, kw_only=True)
class PolicySample(Sample):
    old_logprobs: Tensor
    advantages: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class ValueSample(Sample):
    old_values: Tensor
    returns: Tensor


@dataclass
class ClippedPolicyLoss(Loss[PolicySample]):
    """PPO's actor loss: the clipped surrogate, minus an entropy bonus."""

    ratio_eps: float
    entropy_bonus: float = 0.0
    temperature: float = 1.0
    per_token: PerTokenLoss | None = None
    """A user's replacement for the clipped surrogate."""

    @property
    def needs(self) -> Needs:
        return Needs(self.temperature, entropy=True)

    def __call__(self, outputs: Outputs[PolicySample]) -> Terms:
        assert outputs.entropy is not None
        advantages = outputs.per_target(lambda sample: sample.advantages)
        old = outputs.per_target(lambda sample: sample.old_logprobs)
        ratio = (outputs.values - old).exp()
        losses, clamped = clipped_surrogate(ratio, advantages, self.ratio_eps, self.ratio_eps)
        if self.per_token:
            tokens = SampledTokens(outputs.values, old, advantages, outputs.entropy, reference_logprobs=None)
            losses = call_token_loss(self.per_token, tokens, outputs.values)
        return {
            "policy_loss": Mean(losses, "tokens", weight=1),
            "entropy": Mean(outputs.entropy, "tokens", weight=-self.entropy_bonus),
            "scaled_entropy": Mean(self.entropy_bonus * outputs.entropy, "tokens"),
            "ppo_ratio": Mean(ratio, "tokens"),
            "ppo_ratio_clamped": Mean(clamped, "tokens"),
            "update_kl": Mean(kl_estimate(ratio.log()), "tokens"),
            "clip_fraction": Mean((ratio != clamped).float(), "tokens"),
            "logprob_gap": Peak((outputs.values - old).abs()),
        }


@dataclass(frozen=True)
class ValueScale:
    """Turns a scalar head's attributes into one standardised value."""

    attribute_weights: Sequence[float] = (1.0,)
    mean: float = 0.0
    std: float = 1.0

    def __call__(self, scalars: Tensor) -> Tensor:
        return (merge(scalars, self.attribute_weights) - self.mean) / self.std


class ClippedValueLoss(Loss[ValueSample]):
    """PPO's critic loss: half the squared error of the values, with value clipping if `clip` is above 0."""

    def __init__(self, clip: float, scale: ValueScale) -> None:
        self.clip = clip
        self.value_scale = scale

    def __call__(self, outputs: Outputs[ValueSample]) -> dict[str, Mean]:
        values = self.value_scale(outputs.values)
        returns = outputs.per_target(lambda sample: sample.returns)
        errors = (values - returns).square()
        if self.clip > 0:
            old = outputs.per_target(lambda sample: sample.old_values)
            errors = torch.maximum(errors, (values.clamp(old - self.clip, old + self.clip) - returns).square())
        return {"loss": Mean(errors / 2, "tokens", weight=1)}
