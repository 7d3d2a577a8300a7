"""Losses on a policy's log-ratio to its reference: DPO and its relatives on pairs, and KTO on single answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import AfterValidator, NonNegativeFloat, model_validator
from torch import Tensor

from nemo_aligner.batch.outputs import Outputs
from nemo_aligner.config.imports import describe
from nemo_aligner.config.settings import Settings
from nemo_aligner.errors import AlignerError
from nemo_aligner.losses.base import Mean, Metrics
from nemo_aligner.losses.reward import RankedSample, RankingLoss, pair_indices

# An untrained policy's log-ratios are 0 but for rounding, which must not count as a right answer.
_TIE = 1e-4


def checked_beta(beta: float) -> float:
    if beta <= 0:
        raise ValueError("beta must be above 0: at 0 the loss does not depend on the policy, and nothing is learned")
    return beta


class PreferenceSettings(Settings):
    ref_policy_kl_penalty: Annotated[float, AfterValidator(checked_beta)] = 0.2
    """Beta. A higher one keeps the policy nearer its start."""
    preference_loss_weight: NonNegativeFloat = 1.0
    """Weight of the preference loss."""
    sft_loss_weight: NonNegativeFloat = 0.0
    """Weight of the chosen answers' negative log-prob."""
    preference_average_log_probs: bool = False
    """Average an answer's log-ratios, rather than sum them."""
    sft_average_log_probs: bool | None = None
    """The same in the SFT term. Unset: `preference_average_log_probs`."""

    @model_validator(mode="after")
    def _has_a_loss(self) -> "PreferenceSettings":
        if not (self.preference_loss_weight or self.sft_loss_weight):
            raise ValueError("preference_loss_weight and sft_loss_weight are both 0, so nothing is learned; raise one")
        return self


@dataclass(frozen=True, eq=False, kw_only=True)
class ReferencedSample(RankedSample):
    reference: float = torch.nan
    """The reference's log-prob of all its targets."""


@dataclass(frozen=True)
class Side:
    """The chosen or the rejected answers of some pairs. Each tensor has an entry per pair."""

    logprob: Tensor
    """The policy's, summed over the answer's tokens."""
    log_ratio: Tensor
    """That minus the reference's. With `preference_average_log_probs`, per token."""
    length: Tensor


@dataclass(frozen=True)
class Pairs:
    """What a preference loss is given. It returns a tensor with each pair's loss."""

    chosen: Side
    rejected: Side
    beta: float
    reward_gap: Tensor
    """The rows' chosen reward minus their rejected one, times `gt_reward_scale`."""

    @property
    def lead(self) -> Tensor:
        return self.chosen.log_ratio - self.rejected.log_ratio


def _bernoulli_kl(a: Tensor, b: Tensor) -> Tensor:
    """Between two coins, given as logits."""
    heads, tails = (x.sigmoid() * (F.logsigmoid(x) - F.logsigmoid(y)) for x, y in ((a, b), (-a, -b)))
    return heads + tails


PairLoss = Callable[[Pairs], Tensor]
PAIR_LOSSES: dict[str, PairLoss] = {
    "dpo": lambda pairs: -F.logsigmoid(pairs.beta * pairs.lead),
    "ipo": lambda pairs: (pairs.lead - 1 / (2 * pairs.beta)).square(),
    "rpo_sq": lambda pairs: (pairs.beta * pairs.lead - pairs.reward_gap).square(),
    "rpo_bwd_kl": lambda pairs: _bernoulli_kl(pairs.reward_gap, pairs.beta * pairs.lead),
    "rpo_fwd_kl": lambda pairs: _bernoulli_kl(pairs.beta * pairs.lead, pairs.reward_gap),
}


class _LogRatioLoss(RankingLoss[ReferencedSample]):
    def __init__(self, settings: PreferenceSettings) -> None:
        self.settings = settings

    def _answers(self, outputs: Outputs[ReferencedSample]) -> Side:
        logprob, length = outputs.sample_sums(outputs.values), outputs.per_sample(lambda sample: len(sample.sources))
        log_ratio = logprob - outputs.per_sample(lambda sample: sample.reference)
        return Side(logprob, log_ratio / length if self.settings.preference_average_log_probs else log_ratio, length)

    def _shared_terms(self, outputs: Outputs[ReferencedSample], answers: Side) -> dict[str, Mean]:
        settings, chosen = self.settings, outputs.per_sample(lambda sample: sample.chosen)
        averaged = settings.sft_average_log_probs
        averaged = settings.preference_average_log_probs if averaged is None else averaged
        sft = -chosen * (answers.logprob / answers.length if averaged else answers.logprob)
        return {
            "sft_loss": Mean(sft, "chosen", settings.sft_loss_weight),
            **self.statistics(outputs, answers.log_ratio),
        }


class PreferenceLoss(_LogRatioLoss):
    def __init__(self, settings: PreferenceSettings, pair_loss: PairLoss = PAIR_LOSSES["dpo"]) -> None:
        super().__init__(settings)
        self.pair_loss = pair_loss

    def __call__(self, outputs: Outputs[ReferencedSample]) -> dict[str, Mean]:
        answers, indices = self._answers(outputs), pair_indices(outputs)
        chosen, rejected = (Side(*(field[side] for field in vars(answers).values())) for side in indices)
        gap = outputs.per_sample(lambda sample: sample.margin)[indices[0]]
        pairs = Pairs(chosen, rejected, self.settings.ref_policy_kl_penalty, gap)
        try:
            losses = self.pair_loss(pairs)
        except Exception as error:
            raise AlignerError(f"the preference loss raised {describe(error)}") from None
        if not isinstance(losses, Tensor) or losses.shape != gap.shape:
            raise AlignerError("a preference loss must return a tensor with one loss per pair, and not their mean")
        return {
            "preference_loss": Mean(losses, "pairs", self.settings.preference_loss_weight),
            "acc": Mean((pairs.lead > _TIE).float(), "pairs"),
            **self._shared_terms(outputs, answers),
        }


class KTOLossSettings(PreferenceSettings):
    desirable_loss_weight: NonNegativeFloat = 1.0
    """Weight of a good answer's loss."""
    undesirable_loss_weight: NonNegativeFloat = 1.0
    """Weight of a bad answer's loss."""

    @model_validator(mode="after")
    def _weighs_something(self) -> "KTOLossSettings":
        if not (self.desirable_loss_weight or self.undesirable_loss_weight):
            raise ValueError("desirable_loss_weight and undesirable_loss_weight are both 0, so nothing is learned")
        return self


class KTOLoss(_LogRatioLoss):
    settings: KTOLossSettings

    def __init__(self, settings: KTOLossSettings, baseline: float) -> None:
        super().__init__(settings)
        self.baseline = baseline

    def __call__(self, outputs: Outputs[ReferencedSample]) -> dict[str, Mean]:
        settings, answers = self.settings, self._answers(outputs)
        gain = (answers.log_ratio - self.baseline) * outputs.per_sample(lambda sample: 1 if sample.chosen else -1)
        weights = outputs.per_sample(
            lambda sample: settings.desirable_loss_weight if sample.chosen else settings.undesirable_loss_weight
        )
        losses = weights * torch.sigmoid(-settings.ref_policy_kl_penalty * gain)
        return {
            "preference_loss": Mean(losses, "samples", settings.preference_loss_weight),
            "acc": Mean((gain > _TIE).float(), "samples"),
            **self._shared_terms(outputs, answers),
        }

    def finish(self, metrics: Metrics) -> Metrics:
        if "rewards_chosen_mean" in metrics and "rewards_rejected_mean" in metrics:
            metrics["rewards_margin"] = metrics["rewards_chosen_mean"] - metrics["rewards_rejected_mean"]
        return {**super().finish(metrics), "kl": self.baseline}
