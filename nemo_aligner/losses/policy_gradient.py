"""Policy-gradient losses in which a whole response has one advantage."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from nemo_aligner.batch.outputs import Needs, Outputs
from nemo_aligner.batch.sample import Sample
from nemo_aligner.errors import InputError
from nemo_aligner.losses.base import Loss, Mean, Peak, Terms

T = TypeVar("T")


@dataclass(frozen=True, eq=False, kw_only=True)
class RolloutSample(Sample):
    """A prompt and a sampled response, with the response's advantage and per-token log-probs."""

    advantage: float
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None = None
    """The policy's log-probs before this rollout's updates. Not needed if the rollout has a single update."""
    reference_logprobs: Tensor | None = None


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """The k3 estimator of KL(p, q), from log q - log p at samples of p. It is unbiased and never negative."""
    return log_ratio.expm1() - log_ratio


def clipped_surrogate(ratio: Tensor, advantages: Tensor, below: float, above: float) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate loss for each token, and the clamped ratio."""
    clamped = ratio.clamp(1 - below, 1 + above)
    return torch.maximum(-advantages * ratio, -advantages * clamped), clamped


def importance_weights(logprobs: Tensor, sampler_logprobs: Tensor, cap: float | None) -> Tensor:
    """Truncated importance weights, which correct for the sampler differing from the trainer. All 1 without `cap`."""
    return torch.ones_like(logprobs) if cap is None else (logprobs.detach() - sampler_logprobs).exp().clamp(max=cap)


@dataclass
class RolloutLoss(Loss[RolloutSample]):
    """Base class of the losses on sampled responses. Log-probs are taken at `temperature`."""

    temperature: float
    importance_cap: float | None = field(default=None, kw_only=True)

    @property
    def needs(self) -> Needs:
        return Needs(self.temperature, entropy=True)

    def has_gradient(self, sample: RolloutSample) -> bool:
        return sample.advantage != 0

    def _old(self, outputs: Outputs[RolloutSample]) -> Tensor:
        has_none = outputs.samples[0].old_logprobs is None
        return outputs.values.detach() if has_none else outputs.per_target(lambda sample: sample.old_logprobs)

    def _advantages(self, outputs: Outputs[RolloutSample]) -> Tensor:
        """Each token's advantage, multiplied by its importance weight."""
        sampled = outputs.per_target(lambda sample: sample.sampler_logprobs)
        advantages = outputs.per_target(lambda sample: torch.full((len(sample.sources),), sample.advantage))
        return advantages * importance_weights(self._old(outputs), sampled, self.importance_cap)

    def _health(self, outputs: Outputs[RolloutSample]) -> Terms:
        """Diagnostics: entropy, and the drift from the sampler's log-probs, which is only rounding until an update."""
        assert outputs.entropy is not None
        drift = outputs.values.detach() - outputs.per_target(lambda sample: sample.sampler_logprobs)
        return {
            "entropy": Mean(outputs.entropy, "tokens"),
            "update_kl": Mean(kl_estimate(drift), "tokens"),
            "logprob_gap": Peak(drift.abs()),
        }


class WeightedLogprobLoss(RolloutLoss):
    """REINFORCE's loss. With advantages of 1 it is fine-tuning on the responses."""

    def __call__(self, outputs: Outputs[RolloutSample]) -> Terms:
        return {"loss": Mean(-outputs.values * self._advantages(outputs), "tokens", weight=1), **self._health(outputs)}


@dataclass(frozen=True)
class SampledTokens:
    """The response tokens of a micro-batch. Each tensor has one entry for each token."""

    logprobs: Tensor
    """Log-probs under the current weights, with gradient."""
    old_logprobs: Tensor
    """Log-probs under the weights that the step began with."""
    advantages: Tensor
    """The advantage of the token's response, times the importance weight that corrects for the sampler's precision."""
    entropy: Tensor
    """The entropy of the policy's distribution at this position, with gradient."""
    reference_logprobs: Tensor | None
    """Log-probs under the reference (initial) model. None unless the algorithm `needs_reference`."""


PerTokenLoss = Callable[[SampledTokens], Tensor]


@dataclass
class TokenLoss(RolloutLoss):
    """Wraps a custom per-token loss, and averages it over the response tokens of the global batch."""

    per_token: PerTokenLoss

    def has_gradient(self, sample: RolloutSample) -> bool:
        return True

    def __call__(self, outputs: Outputs[RolloutSample]) -> Terms:
        assert outputs.entropy is not None
        has_reference = outputs.samples[0].reference_logprobs is not None
        reference = outputs.per_target(lambda sample: sample.reference_logprobs) if has_reference else None
        tokens = SampledTokens(
            outputs.values, self._old(outputs), self._advantages(outputs), outputs.entropy, reference
        )
        losses = call_token_loss(self.per_token, tokens, outputs.values)
        return {"loss": Mean(losses, "tokens", weight=1), **self._health(outputs)}


def call_token_loss(per_token: Callable[[T], Tensor], tokens: T, logprobs: Tensor) -> Tensor:
    """Call a user's loss on `tokens`, which have these `logprobs`, and refuse a result that cannot be trained on."""
    losses = per_token(tokens)
    name = getattr(per_token, "__name__", "the loss")
    if not isinstance(losses, Tensor):
        raise InputError(f"{name} must return a tensor with one loss for each token, not {type(losses).__name__}")
    if losses.shape != logprobs.shape:  # a mean would be that of one micro-batch, and depend on the layout
        raise InputError(f"{name} must return one loss for each token, but its shape is {list(losses.shape)}")
    if logprobs.requires_grad and not losses.requires_grad:
        raise InputError(f"{name} has no gradient; compute it from the current log-probs or entropy")
    return losses
