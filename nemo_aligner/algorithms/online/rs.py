"""Online rejection sampling: fine-tune on the best of each prompt's responses."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import PositiveInt, model_validator

from nemo_aligner.console import log
from nemo_aligner.losses.policy_gradient import WeightedLogprobLoss
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rollout.episodes.player import Prompt
from nemo_aligner.runs.logs import Example
from nemo_aligner.training.algorithm import Given, Report, Step
from nemo_aligner.training.online.algorithm import OnlineAlgorithm
from nemo_aligner.training.online.attempts import Attempt, Outcomes, ResponseGroup, known_mean
from nemo_aligner.training.online.settings import GroupSettings, OnlineSettings

# NeMo-Aligner's names for the rollout's metrics in this algorithm.
_ALSO_NAMED = {
    "global_rewards": "rewards",
    "global_response_lengths_mean": "generation_length",
    "global_prompt_lengths": "prompt_lengths",
}


class SelectionSettings(GroupSettings):
    top_n_rollouts: PositiveInt = 1
    """Number of each prompt's highest-reward responses to train on. Ties go to the one sampled first."""

    @model_validator(mode="after")
    def _rejects_some(self) -> "SelectionSettings":
        if self.top_n_rollouts > self.num_rollouts_per_prompt:
            raise ValueError("top_n_rollouts is more than num_rollouts_per_prompt; lower it, or sample more")
        return self


class RSSettings(OnlineSettings):
    section = "rs"
    base_config = "gpt_rs_actor"
    method_keys = SelectionSettings


class RejectionSampling(OnlineAlgorithm[RSSettings]):
    """Samples several responses per prompt, and maximises the likelihood of those with the highest rewards."""

    schema = RSSettings

    def __init__(self, settings: RSSettings, world: World, given: Given) -> None:
        super().__init__(settings, world, given)
        self.keys, self.loss = settings.method, WeightedLogprobLoss(temperature=1.0)
        if self.keys.top_n_rollouts == self.keys.num_rollouts_per_prompt:
            log.warning("model.rs.top_n_rollouts keeps every response, so the reward teaches nothing; lower it")

    def updates_in_step(self, prompts: int) -> int:
        return self.updates_for(prompts * self.keys.top_n_rollouts)

    def step(self, step: Step[Prompt]) -> Report:
        groups = self.rollouts.take(step)
        self.score(groups)
        best = groups.map(self._best).flat()
        # The update measures the sampler-trainer log-prob gap only at its own temperature, so any other needs a pass.
        tempered = self.needs.temperature != self.loss.temperature
        self.add_logprobs(best, old=tempered)
        metrics = self.train_on(best, Attempt.to_train, self.loss)
        if tempered:
            del metrics["update_kl"]
        metrics["selected_rewards"] = known_mean(best.map(lambda each: each.reward).gathered())
        return self.report_step(groups, metrics)

    def _best(self, group: ResponseGroup) -> list[Attempt]:
        return sorted(group, key=lambda each: (not each.is_trained_on, -(each.reward or 0)))[: self.keys.top_n_rollouts]

    def describe(self, groups: Outcomes, examples: Sequence[Example]) -> Report:
        report = super().describe(groups, examples)
        return replace(
            report, metrics=report.metrics | {new: report.metrics[ours] for new, ours in _ALSO_NAMED.items()}
        )
