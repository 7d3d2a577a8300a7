"""Proximal policy optimisation, with a critic and a per-token KL penalty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor

from nemo_aligner.algorithms.online import OnlineAlgorithm, Prompt, Rollout, update_in_batches
from nemo_aligner.algorithms.ppo_settings import PPOSettings
from nemo_aligner.batch.outputs import Outputs
from nemo_aligner.batch.sample import Sample
from nemo_aligner.console import log
from nemo_aligner.losses.advantages import generalised_advantages, normalise
from nemo_aligner.losses.base import Metrics
from nemo_aligner.losses.ppo import ClippedPolicyLoss, ClippedValueLoss, PolicySample, ValueSample, ValueScale
from nemo_aligner.models.lora import adapt
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rewards.model import ModelReward
from nemo_aligner.seeds import permutation
from nemo_aligner.training.algorithm import Given, Report, Step
from nemo_aligner.training.trainer import Trainer


@dataclass(frozen=True)
class Experience:
    rollout: Rollout
    rewards: list[float]
    logprobs: Outputs[Sample]
    for_actor: list[PolicySample | None]
    """Shuffled, with None for a masked response."""
    for_critic: list[ValueSample]
    metrics: Metrics


class PPO(OnlineAlgorithm[PPOSettings]):
    schema = PPOSettings

    def __init__(self, settings: PPOSettings, world: World, given: Given) -> None:
        super().__init__(settings, world, given)
        critic, actor = settings.critic, settings.model.ppo
        self.prepare(critic.reward_standardization, critic.regression.attribute_weights)
        source, self.value_scale = self._choose_critic()
        self.critic_source = adapt(source, critic.peft, settings.model.seed, "critic")
        critic.check(self.critic_source.spec, world.group.size, "critic")
        self.actor_loss = ClippedPolicyLoss(actor.ratio_eps, actor.entropy_bonus, self.needs.temperature)
        self.critic_loss = ClippedValueLoss(critic.loss_clip_val, self.value_scale)

    def _choose_critic(self) -> tuple[ModelSource, ValueScale]:
        """Our reward model if it can read the policy's token ids, else the policy with a new head."""
        if isinstance(reward := self.reward, ModelReward):
            spec = reward.source.spec
            self.settings.critic.check(spec, self.world.group.size, "critic")
            fits = spec.vocab_size >= self.source.spec.vocab_size and spec.max_positions >= self.sequence_length
            if fits and reward.encoder.tokenizer.get_vocab() == self.encoder.tokenizer.get_vocab():
                log.info("the critic starts from the reward model")
                return reward.source, ValueScale(reward.attribute_weights, *self.standardization.mean_and_std())
        log.info("the critic starts from the policy")
        return self.source.with_new_head(1, self.settings.model.seed), ValueScale()

    def start(self, batch_sizes: Sequence[int]) -> None:
        model, critic, ppo = self.settings.model, self.settings.critic, self.settings.trainer.ppo
        actor_updates = sum(math.ceil(size / model.global_batch_size) for size in batch_sizes)
        critic_sizes = [*[self.batch_size] * ppo.critic_warmup_steps, *batch_sizes]
        critic_updates = sum(math.ceil(size / critic.global_batch_size) for size in critic_sizes)
        self.start_policy(actor_updates, with_reference=ppo.initial_policy_kl_penalty > 0, reward_layout=critic)
        self.critic = self.add_engine("critic", self.critic_source, critic, critic_updates)

    def step(self, step: Step[Prompt]) -> Report:
        warmup = self.settings.trainer.ppo.critic_warmup_steps if step.number == 1 else 0
        for round_, prompts in enumerate([step.items, *islice(step.upcoming, warmup)]):
            experience = self._experience(prompts, step.number, round_)
            with self.timed("critic"):
                size = self.settings.critic.global_batch_size
                critic = update_in_batches(self.critic, experience.for_critic, size, self.critic_loss)
        with self.timed("actor"):
            size = self.settings.model.global_batch_size
            actor = update_in_batches(self.policy, experience.for_actor, size, self.actor_loss)
        metrics = {**actor, **{f"critic_{name}": value for name, value in critic.items()}, **experience.metrics}
        metrics["optim_step"] = self.policy.counters.updates
        return self.report_step(experience.rollout, experience.rewards, experience.logprobs, metrics)

    def _experience(self, prompts: Sequence[Prompt], step: int, round_: int) -> Experience:
        ppo = self.settings.trainer.ppo
        rollout = self.roll_out(prompts, "rollout", step, round_)
        samples = rollout.samples
        with self.timed("logprobs"):
            old = self.policy.forward(samples, self.needs)
            initial = self.reference.forward(samples, self.needs) if self.reference else old
            values = old.split(self.value_scale(self.critic.forward(samples).values))
        rewards = self.collect_rewards(rollout)

        log_ratio = old.values - initial.values
        kl = old.split(log_ratio.abs() if ppo.use_absolute_kl else log_ratio)
        penalties = [ppo.initial_policy_kl_penalty * each for each in kl]
        advantages = [
            generalised_advantages(*each, ppo.discount_factor, ppo.gae_lambda)
            for each in zip(rewards, penalties, values, strict=True)
        ]
        returns = [advantage + value for advantage, value in zip(advantages, values, strict=True)]
        metrics = _spread(advantages=advantages, returns=returns, values=values)
        metrics["rewards_with_kl"] = fmean(
            r / len(p) - p.mean().item() for r, p in zip(rewards, penalties, strict=True)
        )
        if self.reference:
            metrics["init_policy_kl"] = fmean(each.mean().item() for each in kl)
            metrics["sequence_kl"] = log_ratio.sum().item() / len(samples)
        if ppo.normalize_advantages:
            advantages = normalise(advantages)

        order, logprobs = (
            permutation(len(samples), self.settings.model.seed, "order", step, round_),
            old.split(old.values),
        )
        counts = [each.finished or not self.settings.model.ppo.mask_unfinished for each in rollout.completions]
        for_actor = [
            PolicySample(**vars(samples[i]), old_logprobs=logprobs[i], advantages=advantages[i]) if counts[i] else None
            for i in order
        ]
        for_critic = [ValueSample(**vars(samples[i]), old_values=values[i], returns=returns[i]) for i in order]
        return Experience(rollout, rewards, old, for_actor, for_critic, metrics)


def _spread(**named: Sequence[Tensor]) -> Metrics:
    metrics: Metrics = {}
    for name, parts in named.items():
        std, mean = torch.std_mean(torch.cat(list(parts)), correction=0)
        metrics |= {f"{name}_mean": mean.item(), f"{name}_std": std.item()}
    return metrics


class PPOTrainer(Trainer):
    algorithm = PPO
