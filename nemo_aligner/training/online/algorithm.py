"""What the online algorithms share: prompts, sampling, reward scoring and rollout metrics."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from nemo_aligner.batch.chunks import chunks
from nemo_aligner.batch.outputs import Needs
from nemo_aligner.batch.sample import Sample, ints
from nemo_aligner.data.encode.tokens import decode
from nemo_aligner.data.records import Record
from nemo_aligner.errors import InputError
from nemo_aligner.losses.base import Loss, Metrics, mean_of
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import World
from nemo_aligner.remote.endpoint import Endpoint
from nemo_aligner.rewards.base import Reward, TrainerState
from nemo_aligner.rewards.combined import Rewards
from nemo_aligner.rewards.function import FunctionReward
from nemo_aligner.rewards.remote import RemoteReward
from nemo_aligner.rewards.resolve import open_rewards
from nemo_aligner.rollout.agreement import ROUNDING_GAPS
from nemo_aligner.rollout.choice import SamplerChoice
from nemo_aligner.rollout.episodes.player import Episode, Player, Prompt
from nemo_aligner.rollout.episodes.toolbox import Toolbox
from nemo_aligner.runs.logs import Example
from nemo_aligner.training.algorithm import Algorithm, Given, Report
from nemo_aligner.training.online.ahead import RolloutQueue
from nemo_aligner.training.online.attempts import Attempt, Outcome, Outcomes, Rollout, outcomes_of, response_of
from nemo_aligner.training.online.health import Warnings, statistics
from nemo_aligner.training.online.roles import reward_roles, rollout_outline
from nemo_aligner.training.online.settings import OnlineSettings
from nemo_aligner.training.roles import Role, StepOutline

C = TypeVar("C", bound=OnlineSettings)

# Validation holds the responses to this many prompts at a time, or to those of a step if that has more.
_VALIDATED_AT_ONCE = 1024


class OnlineAlgorithm(Algorithm[C, Prompt]):
    """A method whose steps sample responses to prompts, score them and train on them. Subclasses define `step`."""

    def __init__(self, settings: C, world: World, given: Given) -> None:
        super().__init__(settings, world, _with_rows_for_an_environment(settings, given))
        model = settings.model
        toolbox = Toolbox(settings.rollout, f"model.{settings.section}", given.tools, self.encoder, world.group)
        self.toolbox = self.cleanup.enter_context(closing(toolbox))
        self.standardization, attribute_weights = settings.reward_options()
        self.rewards = self._open_rewards(attribute_weights)
        self.declare_roles()  # now, so that a bad layout fails before the data is tokenised
        self.needs = Needs(settings.rollout.sampling_params.temperature)
        max_new_tokens = settings.rollout.max_new_tokens(self.sequence_length)
        settings.rollout.require_room(self.sequence_length, f"model.{settings.section}")
        if model.hidden_dropout or model.attention_dropout or model.ffn_dropout or model.peft.dropout:
            raise InputError(
                "dropout would make the trained policy differ from the sampled one; set each *_dropout to 0"
            )
        self._lengths = self.length_rule(reserved=max_new_tokens)
        self.datasets = self.prepare_data(
            self._prompt,
            Prompt,
            depends_on={
                "prompt limit": self._lengths.limit,
                "checks": [each.row_check for each in self.rewards.members],
                "tools": toolbox.fingerprint,
            },
            chat_format=lambda record: self.encoder.formats.of(toolbox.offered(record), as_prompt=True),
        )
        self.rewards.check_fields([name for dataset in self.datasets.values() for name in dataset.field_names])
        self._warnings = Warnings(settings.section, settings.rollout, max_new_tokens)
        url = settings.sampler.url
        self._generation_server = (
            self.server(url, "generation", f"model.{settings.section}.generation_url") if url else None
        )
        is_own = settings.sampler.is_builtin and not settings.rollout.max_staleness
        self.sampler_is_exact = is_own and self.dtype == torch.float32 and not self.source.info.long_from
        """Whether the sampler's log-probs are the trainer's, up to fp32 rounding."""
        self.importance_cap = None if self.sampler_is_exact else settings.rollout.importance_cap

    @property
    def has_reward(self) -> bool:
        """Whether a reward was given directly. A server named by NeMo-Aligner's keys does not count."""
        return bool(self.given.rewards or self.settings.reward.source)

    def server(self, url: str, role: str, setting: str) -> Endpoint:
        return Endpoint(url, role, setting, self.settings.remote, self.world.signals)

    def _open_rewards(self, attribute_weights: list[float] | None) -> Rewards:
        settings, (url, key) = self.settings, self.settings.reward_server(self.has_reward) or (None, "--reward")
        if url and self.has_reward:
            raise InputError(f"both --reward and {key} are set; give one, or list {url} in reward.source")

        def served(address: str, weights: Sequence[float] | None) -> Reward:
            return RemoteReward(self.server(address, "reward", key), weights, self.encoder)

        sources = [url] if url else self.given.rewards
        if self.given.inspector and not self.has_reward:
            return Rewards([FunctionReward(lambda: None, settings.reward.timeout)], None)
        played_in = self.toolbox.environment or None
        return open_rewards(
            sources, settings.reward, self.standardization, attribute_weights, served, "train", played_in
        )

    @classmethod
    def roles(cls, settings: C, given: Given, policy: ModelSource, tokenizer: Any) -> list[Role]:
        return super().roles(settings, given, policy, tokenizer) + reward_roles(settings, given)

    @classmethod
    def step_outline(cls, settings: C, given: Given) -> StepOutline:
        return rollout_outline(settings, given)

    def _prompt(self, record: Record) -> Prompt:
        context = self.encoder.prompt(self.toolbox.offered(record), self._lengths)
        self.rewards.check_row(record)
        return Prompt(record, context)

    def samples_of(self, item: Any) -> Sequence[Sample]:
        return [Sample(tokens=ints(item.context.ids), sources=ints([]))] if isinstance(item, Prompt) else item

    @property
    def batch_size(self) -> int:
        return self.settings.rollout.num_rollout_samples

    def updates_for(self, responses: int) -> int:
        return math.ceil(responses / self.settings.model.global_batch_size)

    @abstractmethod
    def updates_in_step(self, prompts: int) -> int:
        """The number of policy updates in a step with this many prompts."""

    def planned_updates(self, role: str, batch_sizes: Sequence[int]) -> int:
        return sum(map(self.updates_in_step, batch_sizes))

    def start(self, batch_sizes: Sequence[int]) -> None:
        settings, rollout, tokenizer = self.settings, self.settings.rollout, self.encoder.tokenizer
        choice = SamplerChoice(
            settings.sampler,
            self.world,
            self.source,
            settings.model,
            tokenizer,
            self.sequence_length,
            self._generation_server,
        )
        choice.check(rollout.sampling_params, rollout.length_params.min_length)
        self.start_models()  # checks the adapters before a reward model loads
        self.rewards.start(self.world, getattr(settings, settings.reward_layout), self.dtype)
        if self.standardization.enable and self.served_standardization() != (0, 1):
            raise InputError(
                "the reward server standardises its rewards, and this run would do so again. Leave "
                "reward_standardization to the server"
            )
        self._planned_updates = self.planned_updates("model", batch_sizes)
        super().start(batch_sizes)
        sampler = self.cleanup.enter_context(closing(choice.sampler(self.policy, rollout.rollout_micro_batch_size)))
        player = Player(self.responder_for(self.policy, rollout, sampler), self.toolbox)
        self.player = self.cleanup.enter_context(closing(player))
        self.rollouts = RolloutQueue(rollout, player, self._begin_step)

    def look_ahead(self, batches: Iterable[Sequence[Prompt]], saved: Mapping[str, Tensor]) -> None:
        self.rollouts.restore(saved)

    def before_save(self, run_folder: Path, step: int, kept: Sequence[int]) -> None:
        self.rollouts.forget_through(step)

    def saved_tensors(self) -> dict[str, Tensor]:
        return self.rollouts.tensors()

    def served_standardization(self) -> tuple[float, float]:
        """The mean and std that a reward server already standardises with, if it is the only reward. Else (0, 1)."""
        reward = self.rewards.members[0]
        info = reward.info if isinstance(reward, RemoteReward) and self.rewards.weights == [1] else {}
        mean, std = info.get("mean_and_std", (0.0, 1.0))
        return mean, std

    def roll_out(self, prompts: Sequence[Prompt], *occasion: int | str, each: int = 1, earlier: int = 0) -> Rollout:
        """Sample `each` responses to every prompt with the current weights, and return a group per prompt.

        `occasion` names the call, as in `("resample", 7)`. The sampling seeds are derived from it, and from each
        response's index. `earlier` is the number of responses that the same occasion has already had. A step's own
        rollout comes from `rollouts.take` instead.
        """
        self.rollouts.settle()
        return self._begin(prompts, islice(self.seeds(*occasion), earlier, None), each)()

    def step_seeds(self, step: int) -> Iterable[int]:
        return self.seeds("rollout", step)

    def _begin_step(self, prompts: Sequence[Prompt], step: int) -> Callable[[], Rollout]:
        return self._begin(prompts, self.step_seeds(step), self.settings.rollout.responses_per_prompt)

    def _begin(self, prompts: Sequence[Prompt], seeds: Iterable[int], each: int) -> Callable[[], Rollout]:
        with self.timed("generate"), self.policy.offloaded(self.settings.rollout.offloads):
            episodes = self.player.begin(self.player.deal(prompts), seeds, each)

        def attempt(episode: Episode) -> Attempt:
            is_masked = self.settings.rollout.mask_unfinished and not episode.trajectory.finished
            return Attempt(episode.trajectory, response_of(episode), is_masked)

        def wait() -> Rollout:
            with self.timed("generate"):
                groups = episodes().map(attempt).grouped([each] * len(prompts))
            if self.toolbox.environment:  # now, since the next rollout reuses the environment's objects
                self._score(groups)
            return groups

        return wait

    def score(self, groups: Rollout, meanwhile: Callable[[], None] | None = None) -> None:
        """Fill in the rewards while `meanwhile` runs. An environment's episodes were already scored when they ended."""
        if not self.toolbox.environment:
            self._score(groups, meanwhile)
        elif meanwhile:
            meanwhile()

    def _score(self, groups: Rollout, meanwhile: Callable[[], None] | None = None) -> None:
        attempts, (mean, std) = groups.flat(), self.standardization.mean_and_std()
        self.rewards.advance(TrainerState(self.policy.counters.updates, self._planned_updates))
        with self.timed("reward"):
            verdicts = self.rewards.score_each(attempts.map(lambda each: each.response), self.policy.teams, meanwhile)
        for attempt, verdict in zip(attempts.own, verdicts.own, strict=True):
            attempt.reward = None if verdict.total is None else (verdict.total - mean) / std
            attempt.reward_parts, attempt.logged_metrics = verdict.parts, verdict.metrics
            attempt.extras = verdict.extras

    def add_logprobs(self, attempts: Divided[Attempt], old: bool) -> None:
        """Fill in each attempt's reference log-probs, if there is a reference, and with `old` the policy's too."""
        for name, engine in (("old_logprobs", self.policy if old else None), ("reference_logprobs", self.reference)):
            if engine and attempts:
                with self.timed("reference" if engine is self.reference else "logprobs"):
                    outputs = engine.forward_each(attempts.map(lambda each: each.sample), self.needs)
                for attempt, its in zip(attempts.own, outputs.own, strict=True):
                    setattr(attempt, name, its.values)

    def train_on(
        self, attempts: Divided[Attempt], to_sample: Callable[[Attempt], Sample], loss: Loss[Any], passes: int = 1
    ) -> Metrics:
        """Train on a sample for each attempt, in updates of `global_batch_size`. Returns their mean metrics.

        An attempt that is masked or has no reward is dropped from its update.
        """
        with self.timed("actor"):
            counted = attempts.map(lambda each: to_sample(each) if each.is_trained_on else None)
            batches = counted.batches(self.settings.model.global_batch_size) * passes
            health = {} if any(batches) else self.policy.evaluate(attempts.map(to_sample), loss)  # still log these
            return health | mean_of([self.update(batch, loss) for batch in batches], batches)

    def update(self, samples: Divided[Sample], loss: Loss[Any]) -> Metrics:
        return self.policy.update(samples, loss)

    def describe(self, groups: Outcomes, examples: Sequence[Example]) -> Report:
        tokens = sum(each.prompt_length + each.length for group in groups for each in group)
        return Report(statistics(groups), tokens, examples)

    def _examples(self, groups: Rollout, most: int) -> list[Example]:
        """Responses to log: every prompt's first response, then every second one, and so on."""

        def example(each: Attempt) -> Example:
            prompt = decode(self.encoder.tokenizer, each.sample.prompt.tolist())
            if not (messages := each.trajectory.messages):
                return Example(prompt, each.trajectory.text, each.reward, each.extras)
            transcript = decode(self.encoder.tokenizer, each.sample.answer.tolist())
            asked = each.response.record.prompt
            assert isinstance(asked, list)
            return Example(prompt, transcript, each.reward, each.extras, asked + messages)

        attempts = groups.flat()
        order = np.arange(len(attempts)).reshape(len(groups), -1).T.ravel()
        return attempts.select(order[:most]).map(example).gathered()

    def report_step(self, groups: Rollout, metrics: Metrics, trained: Rollout | None = None) -> Report:
        """Build the step's report, and warn of an unhealthy rollout.

        Pass `trained` if the updates used other groups than the sampled `groups`.
        """
        sampled = outcomes_of(groups)
        used = outcomes_of(trained) if trained else sampled
        report = self.describe(sampled, self._examples(groups, self.settings.rollout.num_logged_samples))
        gaps = [each.logprob_gap for group in used for each in group if each.logprob_gap is not None]
        gap = max(gaps, default=metrics.pop("logprob_gap", math.nan))  # the fallback comes from the first update
        rounding, own = ROUNDING_GAPS[self.player.responder.sampler.dtype], {"logprob_gap": gap}
        if self.settings.rollout.max_staleness:
            rounding, own["weight_version"] = math.inf, sampled[0][0].version
        self._warnings.review(used, gap, rounding)
        of_rollout = {f"rollout/{name}": value for name, value in (report.metrics | own).items()}
        return replace(report, metrics={**metrics, "optim_step": self.policy.counters.updates, **of_rollout})

    def validate(self, items: Sequence[Prompt]) -> Report:
        """Sample and score responses, with the same seeds every time, so only the policy changes the reward."""
        rollout, outcomes, examples = self.settings.rollout, list[Sequence[Outcome]](), list[Example]()
        for prompts in chunks(items[: rollout.num_val_samples], max(_VALIDATED_AT_ONCE, self.batch_size)):
            groups = self.roll_out(prompts, "validation", earlier=len(outcomes))
            self.score(groups)
            outcomes += outcomes_of(groups)
            examples += self._examples(groups, rollout.num_logged_samples - len(examples))
        return self.describe(outcomes, examples)


def _with_rows_for_an_environment(settings: OnlineSettings, given: Given) -> Given:
    """Without training data, an environment supplies each prompt. Every step then has the same empty rows."""
    has_rows = "train" in given.rows or settings.model.data.data_prefix.get("train")
    if has_rows or not (given.tools.environment or settings.rollout.environment):
        return given
    if settings.limits()[0] is None:
        raise InputError("with an environment and no training data, set trainer.max_steps to the length of the run")
    rows = [{"prompt": [{"role": "user", "content": ""}]}] * settings.rollout.num_rollout_samples
    return replace(given, rows={**given.rows, "train": rows})
