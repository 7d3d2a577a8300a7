"""Proximal policy optimisation, with a critic and a per-token KL penalty."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator
from torch import Tensor

from nemo_aligner.algorithms.online.critic import Critic, CriticSettings, LocalCritic
from nemo_aligner.config.load import load_settings
from nemo_aligner.config.settings import Proportion, Settings, leaves
from nemo_aligner.console import log
from nemo_aligner.engine.learning_rate import CRITIC, DefaultRates
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.losses.advantages import generalised_advantages
from nemo_aligner.losses.base import Metrics
from nemo_aligner.losses.policy_gradient import importance_weights
from nemo_aligner.losses.ppo import ClippedPolicyLoss, PolicySample, ValueSample, ValueScale
from nemo_aligner.models.lora.settings import completed
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import World
from nemo_aligner.remote.critic import RemoteCritic
from nemo_aligner.remote.settings import CRITIC_PORT, REWARD_PORT, CriticAddress
from nemo_aligner.rewards.base import Standardization
from nemo_aligner.rewards.model import ModelReward
from nemo_aligner.rollout.episodes.player import Prompt
from nemo_aligner.seeds import permutation
from nemo_aligner.training.algorithm import Given, Report, Step, length_limit
from nemo_aligner.training.online.algorithm import OnlineAlgorithm
from nemo_aligner.training.online.attempts import Attempt, Rollout, Spread, known_mean
from nemo_aligner.training.online.roles import reward_sources
from nemo_aligner.training.online.settings import OnlineSettings, PenalisedLoopSettings, RolloutSettings
from nemo_aligner.training.roles import Role, StepOutline


class PPOLoopSettings(PenalisedLoopSettings):
    discount_factor: Proportion = 1.0
    """The discount factor, gamma, of generalised advantage estimation (GAE)."""
    gae_lambda: Proportion = 0.95
    """The lambda of generalised advantage estimation (GAE)."""
    normalize_advantages: bool = True
    """Normalise advantages to zero mean and unit variance over a rollout's tokens."""
    critic_warmup_steps: NonNegativeInt = 0
    """Number of extra rollouts in the first step that train only the critic."""


class ActorSettings(RolloutSettings):
    ratio_eps: PositiveFloat = 0.2
    """Clip range: the probability ratio is clipped to 1 plus or minus this value."""
    entropy_bonus: NonNegativeFloat = 0.0
    """Weight of the entropy bonus: the mean token entropy, which is subtracted from the loss."""
    num_iterations: PositiveInt = 1
    """Number of passes that the policy and the critic make over each rollout: TRL's `num_ppo_epochs`."""


class RemoteCriticSettings(Settings):
    critic: CriticAddress = CriticAddress()
    combine_rm_and_critic_server: bool = True
    """If no other reward is given, get rewards from the critic's server. False uses a separate reward server."""


class PPOSettings(OnlineSettings):
    section = "ppo"
    base_config = "gpt_ppo_actor"
    method_keys = ActorSettings
    loop_keys = PPOLoopSettings
    reward_layout = "critic"
    rates = DefaultRates(2e-5, 5e-7, 5e-6)
    aliases = (
        (r"model\.(reward_standardization\.\w+)", r"critic.\1"),
        (r"remote_critic_rm\.(reward_model\.\w+)", r"remote_rm.\1"),
    )

    critic: CriticSettings = CriticSettings()
    remote_critic_rm: RemoteCriticSettings = RemoteCriticSettings()

    @field_validator("critic", mode="before")
    @classmethod
    def _follows_the_policys_lora(cls, critic: Any, info: ValidationInfo) -> Any:
        """Default the critic's peft keys to the policy's. Interpolation cannot: validation decides the scheme."""
        if isinstance(critic, dict) and "model" in info.data:
            return critic | {"peft": completed(critic.get("peft", {}), info.data["model"].peft)}
        return critic

    def reward_options(self) -> tuple[Standardization, list[float] | None]:
        own = self.critic.reward_standardization
        return own if own.enable else self.reward.standardization, self.critic.regression.attribute_weights

    def critic_training_keys(self) -> list[str]:
        """The `critic.*` keys that the user has changed but that a remote critic ignores."""
        policy, critic = (dict(leaves(each.model_dump())) for each in (self.model, self.critic))
        defaults = dict(leaves(load_settings(PPOSettings, []).critic.model_dump()))
        for_rewards = (*LayoutSettings.model_fields, "reward_standardization", "regression")
        return [
            f"critic.{key}"
            for key, value in critic.items()
            if not key.startswith(for_rewards) and value not in (defaults.get(key), policy.get(key))
        ]

    def critic_url(self, has_reward: bool) -> str | None:
        server = self.remote_critic_rm.critic
        return server.url(CRITIC_PORT) if server.is_set or (self.remote.default_ports and not has_reward) else None

    def reward_server(self, has_reward: bool) -> tuple[str, str] | None:
        own, critic = self.remote_rm.reward_model, self.critic_url(has_reward)
        # NeMo-Aligner's config always has this default address, but uses it only if the servers are not combined.
        is_chosen = own.is_set and (own.ip, own.port) != ("localhost", REWARD_PORT)
        if critic and not is_chosen and self.remote_critic_rm.combine_rm_and_critic_server:
            return None if has_reward else (f"{critic}/{own.name}", "remote_critic_rm.critic")
        if not (own.is_set or (critic and not has_reward)):
            return None
        return f"{own.url(REWARD_PORT)}/{own.name}", "remote_critic_rm.reward_model"


@dataclass(frozen=True)
class Experience:
    """One scored rollout, turned into training samples for the actor and the critic."""

    groups: Rollout
    shuffled: Divided[Attempt]
    for_actor: Callable[[Attempt], PolicySample]
    for_critic: Divided[ValueSample | None]
    """The critic's samples in the order of `shuffled`, with None for a response that has no reward."""
    metrics: Metrics


class PPO(OnlineAlgorithm[PPOSettings]):
    """Samples one response per prompt, estimates advantages by GAE, and updates the policy and the critic."""

    schema = PPOSettings
    takes_loss = True

    def __init__(self, settings: PPOSettings, world: World, given: Given) -> None:
        super().__init__(settings, world, given)
        actor = settings.method
        self.actor_loss = ClippedPolicyLoss(actor.ratio_eps, actor.entropy_bonus, self.needs.temperature, given.loss)
        url = settings.critic_url(self.has_reward)
        self.critic_server = self.server(url, "critic", "remote_critic_rm.critic") if url else None
        if self.critic_server and (idle := settings.critic_training_keys()):
            log.warning("the critic is on a server, so give these to it as model.*: %s", ", ".join(idle))

    @classmethod
    def default_rates(cls, settings: PPOSettings, given: Given) -> dict[str, DefaultRates]:
        is_served = settings.critic_url(bool(given.rewards or settings.reward.source))
        return super().default_rates(settings, given) | ({} if is_served else {"critic": CRITIC})

    @classmethod
    def needs_reference(cls, settings: PPOSettings) -> bool:
        return settings.loop.initial_policy_kl_penalty > 0

    @classmethod
    def roles(cls, settings: PPOSettings, given: Given, policy: ModelSource, tokenizer: Any) -> list[Role]:
        """The critic starts from the reward model if that is the only reward and can read the policy's token ids.
        Otherwise it starts from the policy, with a new head.
        """
        roles, sources = super().roles(settings, given, policy, tokenizer), reward_sources(settings, given)
        if settings.critic_url(has_reward=bool(sources)):
            return roles
        critic = Role("critic", policy.with_new_head(1, settings.model.seed), "trained", section="critic")
        reward = roles[-1].source
        if roles[-1].kind == "reward" and len(sources) == 1 and settings.reward.weights in (None, [1]):
            length = length_limit(settings, policy.info)
            fits = reward.info.vocab_size >= policy.info.vocab_size and reward.info.max_positions >= length
            if fits and (tokenizer is None or reward.files.tokenizer().get_vocab() == tokenizer.get_vocab()):
                assumption = "The reward model is taken to have the policy's tokenizer, so the critic starts from it."
                critic = replace(critic, source=reward, assumption=assumption)
        return [*roles, critic]

    @classmethod
    def step_outline(cls, settings: PPOSettings, given: Given) -> StepOutline:
        outline = super().step_outline(settings, given)
        return replace(outline, offloaded=[*outline.offloaded, *["critic"] * settings.critic.offload_adam_states])

    def updates_in_step(self, prompts: int) -> int:
        return self.updates_for(prompts) * self.settings.method.num_iterations

    def planned_updates(self, role: str, batch_sizes: Sequence[int]) -> int:
        if role != "critic":
            return super().planned_updates(role, batch_sizes)
        rollouts = [*[self.batch_size] * self.settings.loop.critic_warmup_steps, *batch_sizes]
        passes, per_update = self.settings.method.num_iterations, self.settings.critic.global_batch_size
        return passes * sum(math.ceil(size / per_update) for size in rollouts)

    def start(self, batch_sizes: Sequence[int]) -> None:
        self.critic: Critic
        if self.critic_server:  # before any weights load, so that a wrong address fails quickly
            names, tokenizer = self.settings.remote_critic_rm.critic, self.encoder.tokenizer
            self.critic = RemoteCritic(self.critic_server, names, self.world.group, tokenizer, self.sequence_length)
        super().start(batch_sizes)
        if "critic" in self.models:
            self.critic = LocalCritic(self.models["critic"], self.settings.critic, self._value_scale())
        if isinstance(self.critic, RemoteCritic):
            own = self.standardization
            self.critic.check_scale(own.mean_and_std() if own.enable else self.served_standardization())

    def _value_scale(self) -> ValueScale:
        """How the local critic's outputs become values. One that starts from the reward model scales as that does."""
        roles, reward = self.declare_roles(), self.rewards.members[0]
        if isinstance(reward, ModelReward) and roles["critic"].source is roles["reward"].source:
            log.info("the critic starts from the reward model")
            return ValueScale(reward.attribute_weights, *self.standardization.mean_and_std())
        log.info("the critic starts from the policy")
        return ValueScale()

    def look_ahead(self, batches: Iterable[Sequence[Prompt]], saved: Mapping[str, Tensor]) -> None:
        super().look_ahead(batches, saved)
        self.critic.restore(saved)

    def before_save(self, run_folder: Path, step: int, kept: Sequence[int]) -> None:
        super().before_save(run_folder, step, kept)
        self.critic.save(run_folder, step, kept)

    def saved_tensors(self) -> dict[str, Tensor]:
        return super().saved_tensors() | self.critic.saved_tensors()

    def step_seeds(self, step: int) -> Iterable[int]:
        return self.seeds("rollout", step, 0)  # the later rounds are those of the critic's warm-up

    def step(self, step: Step[Prompt]) -> Report:
        """Roll out, then train both models. A remote critic trains beside the actor: `time_critic` is the wait."""
        warmup = self.settings.loop.critic_warmup_steps if step.number == 1 else 0
        passes = self.settings.method.num_iterations
        for round_, prompts in enumerate([step.items, *islice(step.upcoming(), warmup)]):
            groups = self.roll_out(prompts, "rollout", step.number, round_) if round_ else self.rollouts.take(step)
            experience = self._experience(groups, step.number, round_)
            with self.timed("critic"):
                trained = self.critic.train(experience.for_critic, passes)
            if round_ == warmup:
                actor = self.train_on(experience.shuffled, experience.for_actor, self.actor_loss, passes)
            with self.timed("critic"):
                critic = trained()
        metrics = {**actor, **{f"critic_{name}": value for name, value in critic.items()}, **experience.metrics}
        return self.report_step(experience.groups, metrics)

    def _experience(self, groups: Rollout, step: int, round_: int) -> Experience:
        ppo, attempts = self.settings.loop, groups.flat()
        values: dict[Attempt, Tensor] = {}

        def without_gradients() -> None:
            self.add_logprobs(attempts, old=not self.sampler_is_exact)
            with self.timed("logprobs"):
                found = self.critic.values(attempts.map(lambda each: each.sample))
            values.update(zip(attempts.own, found.own, strict=True))

        self.score(groups, meanwhile=without_gradients)
        scored = attempts.where(lambda each: each.reward is not None)
        rewards = {each: each.reward for each in scored.own if each.reward is not None}
        log_ratios = {each: each.log_ratio() if self.reference else torch.zeros_like(values[each]) for each in rewards}
        kl = {each: ratio.abs() if ppo.use_absolute_kl else ratio for each, ratio in log_ratios.items()}
        weight = ppo.initial_policy_kl_penalty
        advantages = {
            each: generalised_advantages(reward, weight * kl[each], values[each], ppo.discount_factor, ppo.gae_lambda)
            for each, reward in rewards.items()
        }
        returns = {each: advantage + values[each] for each, advantage in advantages.items()}

        def mean(of: Callable[[Attempt], Tensor]) -> float:
            return known_mean(scored.map(lambda each: of(each).item()).gathered())

        spreads = {
            name: Spread.of(some.map(per_token.__getitem__))
            for name, some, per_token in (
                ("advantages", scored, advantages),
                ("returns", scored, returns),
                ("values", attempts, values),
            )
            if some
        }
        metrics = {f"{name}_{what}": x for name, spread in spreads.items() for what, x in spread._asdict().items()}
        metrics["rewards_with_kl"] = mean(lambda x: rewards[x] / len(kl[x]) - weight * kl[x].mean().double())
        if self.reference:
            metrics["init_policy_kl"] = mean(lambda each: kl[each].mean())
            metrics["sequence_kl"] = mean(lambda each: log_ratios[each].sum())
        for each, advantage in advantages.items():
            weights = importance_weights(each.policy_logprobs, each.trajectory.logprobs, self.importance_cap)
            whitened = spreads["advantages"].whiten(advantage) if ppo.normalize_advantages else advantage
            advantages[each] = whitened * weights

        def for_actor(each: Attempt) -> PolicySample:
            its = advantages.get(each, 0 * values[each])
            return each.sample.extended(PolicySample, old_logprobs=each.policy_logprobs, advantages=its)

        def for_critic(each: Attempt) -> ValueSample | None:
            if each not in returns:
                return None
            return each.sample.extended(ValueSample, old_values=values[each], returns=returns[each])

        shuffled = attempts.select(permutation(len(attempts), self.settings.model.seed, "order", step, round_))
        return Experience(groups, shuffled, for_actor, shuffled.map(for_critic), metrics)
