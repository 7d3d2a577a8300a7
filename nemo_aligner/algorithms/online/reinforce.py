"""REINFORCE, with the mean of a prompt's other responses as the baseline."""

from statistics import fmean

from nemo_aligner.losses.advantages import leave_one_out
from nemo_aligner.losses.base import Metrics
from nemo_aligner.losses.policy_gradient import WeightedLogprobLoss
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rewards.base import Score
from nemo_aligner.training.algorithm import Given
from nemo_aligner.training.online.attempts import Attempt, ResponseGroup, Rollout, assign, known_mean
from nemo_aligner.training.online.groups import GroupAlgorithm
from nemo_aligner.training.online.settings import GroupSettings, OnlineSettings, PenalisedLoopSettings


class ReinforceSettings(OnlineSettings):
    section = "reinforce"
    base_config = "gpt_reinforce_actor"
    method_keys = GroupSettings
    loop_keys = PenalisedLoopSettings
    aliases = ((r"trainer\.reinforce\.(num_rollouts_per_prompt)", r"model.reinforce.\1"),)


class Reinforce(GroupAlgorithm[ReinforceSettings]):
    """REINFORCE with a leave-one-out baseline (RLOO). The KL penalty is subtracted from each response's reward."""

    schema = ReinforceSettings

    def __init__(self, settings: ReinforceSettings, world: World, given: Given) -> None:
        super().__init__(settings, world, given)
        self.penalty: float = settings.loop.initial_policy_kl_penalty
        self.use_loss(WeightedLogprobLoss(self.needs.temperature, importance_cap=self.importance_cap))

    @classmethod
    def needs_reference(cls, settings: ReinforceSettings) -> bool:
        return settings.loop.initial_policy_kl_penalty > 0

    def needs_old_logprobs(self, prompts: int) -> bool:
        uses_them = self.importance_cap is not None or self.given.loss is not None
        return self.penalty > 0 or (uses_them and super().needs_old_logprobs(prompts))

    def assign_advantages(self, group: ResponseGroup) -> None:
        assign(group, leave_one_out([self._penalised(each) if each.is_trained_on else None for each in group]))

    def learn(self, groups: Rollout) -> Metrics:
        metrics, attempts = super().learn(groups), groups.flat()
        metrics["rewards_with_kl"] = known_mean(attempts.map(self._penalised).gathered())
        if self.reference:
            metrics["init_policy_kl"] = fmean(attempts.map(self._kl).gathered())
        return metrics

    def _kl(self, attempt: Attempt) -> float:
        log_ratio = attempt.log_ratio()
        return (log_ratio.abs() if self.settings.loop.use_absolute_kl else log_ratio).mean().item()

    def _penalised(self, attempt: Attempt) -> Score:
        if attempt.reward is None or not self.penalty:
            return attempt.reward
        return attempt.reward - self.penalty * self._kl(attempt)
