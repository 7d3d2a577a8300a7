"""REINFORCE, with the mean of a prompt's other responses as the baseline."""

from collections.abc import Sequence
from statistics import fmean

from nemo_aligner.algorithms.attempts import Attempt, assign, flat, known_mean
from nemo_aligner.algorithms.online import OnlineAlgorithm, Prompt
from nemo_aligner.algorithms.online_settings import GroupSettings, OnlineSettings, PenalisedLoopSettings
from nemo_aligner.losses.advantages import leave_one_out
from nemo_aligner.losses.policy_gradient import WeightedLogprobLoss
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rewards.base import Score
from nemo_aligner.training.algorithm import Given, Report, Step
from nemo_aligner.training.cast import Cast
from nemo_aligner.training.settings import ModelSettings, TrainerSettings
from nemo_aligner.training.trainer import Trainer


class ReinforceModelSettings(ModelSettings):
    reinforce: GroupSettings = GroupSettings()


class ReinforceTrainerSettings(TrainerSettings):
    reinforce: PenalisedLoopSettings = PenalisedLoopSettings()


class ReinforceSettings(OnlineSettings):
    section = "reinforce"
    base_config = "gpt_reinforce_actor"
    aliases = ((r"trainer\.reinforce\.(num_rollouts_per_prompt)", r"model.reinforce.\1"),)

    trainer: ReinforceTrainerSettings = ReinforceTrainerSettings()
    model: ReinforceModelSettings = ReinforceModelSettings()


class Reinforce(OnlineAlgorithm[ReinforceSettings]):
    schema = ReinforceSettings

    def __init__(self, settings: ReinforceSettings, world: World, given: Given) -> None:
        super().__init__(settings, world, given)
        self.prepare()
        self.group_size = settings.model.reinforce.num_rollouts_per_prompt
        self.penalty = settings.trainer.reinforce.initial_policy_kl_penalty
        self.loss = WeightedLogprobLoss(self.needs.temperature, importance_cap=self.importance_cap)

    @classmethod
    def cast(cls, settings: ReinforceSettings, given: Given) -> Cast:
        cast = super().cast(settings, given)
        return cast.with_reference() if settings.trainer.reinforce.initial_policy_kl_penalty > 0 else cast

    def start(self, batch_sizes: Sequence[int]) -> None:
        updates = sum(self.updates_for(size * self.group_size) for size in batch_sizes)
        self.start_policy(updates, with_reference=self.penalty > 0)

    def step(self, step: Step[Prompt]) -> Report:
        groups = self.roll_out(step.items, "rollout", step.number, each=self.group_size)
        attempts = flat(groups)
        old = self.penalty > 0 or (self.importance_cap is not None and self.updates_for(len(attempts)) > 1)
        self.score(groups, meanwhile=lambda: self.add_logprobs(attempts, old))
        for group in groups:
            assign(group, leave_one_out([self._penalised(each) if each.counts else None for each in group]))
        metrics = self.train_on(attempts, [each.to_train() for each in attempts], self.loss)
        metrics["rewards_with_kl"] = known_mean(map(self._penalised, attempts))
        if self.reference:
            metrics["init_policy_kl"] = fmean(map(self._kl, attempts))
        return self.report_step(groups, metrics)

    def _kl(self, attempt: Attempt) -> float:
        log_ratio = attempt.log_ratio()
        return (log_ratio.abs() if self.settings.trainer.reinforce.use_absolute_kl else log_ratio).mean().item()

    def _penalised(self, attempt: Attempt) -> Score:
        if attempt.reward is None or not self.penalty:
            return attempt.reward
        return attempt.reward - self.penalty * self._kl(attempt)


class ReinforceTrainer(Trainer):
    algorithm = Reinforce
