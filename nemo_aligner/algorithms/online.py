"""What the online algorithms share: prompts, a sampler, a reward, and the health of a rollout."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TypeVar

import torch
from pydantic import NonNegativeInt, PositiveInt

from nemo_aligner.batch.outputs import Needs, Outputs
from nemo_aligner.batch.sample import Sample
from nemo_aligner.config.settings import Settings
from nemo_aligner.console import log
from nemo_aligner.data.encoder import Context
from nemo_aligner.data.records import Record
from nemo_aligner.data.tokens import decode
from nemo_aligner.engine.base import Engine
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.errors import InputError
from nemo_aligner.losses.base import Loss, Metrics
from nemo_aligner.rewards.base import PendingScores, Response, Reward, RewardSettings, Standardization
from nemo_aligner.rewards.function import FunctionReward
from nemo_aligner.rewards.resolve import open_reward
from nemo_aligner.rollout.base import Completion
from nemo_aligner.rollout.settings import GenerationSettings
from nemo_aligner.training.algorithm import Algorithm, Example, Report
from nemo_aligner.training.settings import LoopSettings, RunSettings

# Above these, a gap between sampler and trainer log-probs is no longer rounding.
_GAP_LIMITS = {torch.float32: 1e-2, torch.bfloat16: 1.0}


class RolloutSettings(GenerationSettings):
    num_rollout_samples: PositiveInt = 32
    """Prompts in a step."""
    num_val_samples: PositiveInt | None = None
    """Most prompts in a validation. Unset: all."""
    mask_unfinished: bool = True
    """A response that was cut off gives the policy no gradient. False treats it as finished."""
    num_logged_samples: NonNegativeInt = 4
    """Responses of each rollout that are written to the logs."""


class GenerationLayout(Settings):
    reshard: bool = False
    """Generate with each pipeline stage as a whole replica. It takes memory for a second copy of the weights."""


class OnlineLoopSettings(LoopSettings):
    trt_llm: GenerationLayout = GenerationLayout()


class OnlineSettings(RunSettings):
    reward: RewardSettings = RewardSettings()

    @property
    def loop(self) -> OnlineLoopSettings:
        return getattr(self.trainer, self.section)

    @property
    def rollout(self) -> RolloutSettings:
        return getattr(self.model, self.section)


C = TypeVar("C", bound=OnlineSettings)


@dataclass(frozen=True, eq=False)
class Prompt:
    record: Record
    context: Context


@dataclass(frozen=True)
class Rollout:
    completions: list[Completion]
    samples: list[Sample]
    responses: list[Response]
    scores: PendingScores


class OnlineAlgorithm(Algorithm[C, Prompt]):
    """A subclass calls `prepare` from its constructor and `start_policy` from `start`."""

    def prepare(self, standardization: Standardization, attribute_weights: Sequence[float] | None) -> None:
        settings, function = self.settings, self.given.reward
        self.standardization = standardization
        self.reward: Reward = (
            FunctionReward(function)
            if function
            else open_reward(settings.reward.source, settings.reward, standardization, attribute_weights)
        )
        self.needs = Needs(settings.rollout.sampling_params.temperature)
        self.max_new_tokens = settings.rollout.max_new_tokens(self.sequence_length)
        if self.max_new_tokens >= self.sequence_length:
            raise InputError(
                f"model.{settings.section}.length_params.max_length={self.max_new_tokens} leaves no room for a prompt "
                f"in {self.sequence_length} tokens; lower it, or raise model.encoder_seq_length"
            )
        model = settings.model
        if model.hidden_dropout or model.attention_dropout or model.ffn_dropout or model.peft.dropout:
            raise InputError(
                "dropout would make the trained policy differ from the sampled one; set each *_dropout to 0"
            )
        self._lengths = self.length_rule(reserved=self.max_new_tokens)
        self.datasets = self.splits.prepare(self._prompt)
        self.times: Metrics = {}
        self._warned: set[str] = set()

    def _prompt(self, record: Record) -> Prompt:
        context = self.encoder.prompt(record)
        return Prompt(record, replace(context, ids=self._lengths.fit(record, context.ids, keep_end=True).tolist()))

    @property
    def batch_size(self) -> int:
        return self.settings.rollout.num_rollout_samples

    def start_policy(self, updates: int, with_reference: bool, reward_layout: LayoutSettings) -> None:
        model, rollout = self.settings.model, self.settings.rollout
        self.reward.start(self.world, reward_layout, self.dtype)
        self.policy = self.add_engine("model", self.start_model, model, updates)
        self.reference = self.add_reference() if with_reference else None
        self.responder = self.responder_for(self.policy, rollout, self.settings.loop.trt_llm.reshard)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.times[f"time_{phase}"] = self.times.get(f"time_{phase}", 0.0) + time.perf_counter() - started

    def roll_out(self, prompts: Sequence[Prompt], *occasion: int | str) -> Rollout:
        """One response to each entry of `prompts`, seeded by the occasion and the entry's place."""
        with self.timed("generate"):
            generated = self.responder.respond([prompt.context for prompt in prompts], self.seeds(*occasion))
        completions = [completion for completion, _ in generated]
        responses = [
            Response(prompt.record, text, completion.tokens.tolist())
            for prompt, (completion, text) in zip(prompts, generated, strict=True)
        ]
        return Rollout(completions, [each.sample() for each in completions], responses, self.reward.submit(responses))

    def collect_rewards(self, rollout: Rollout) -> list[float]:
        mean, std = self.standardization.mean_and_std()
        with self.timed("reward"):
            return [(score - mean) / std for score in rollout.scores()]

    def describe(self, rollout: Rollout, rewards: Sequence[float]) -> Report:
        completions, logged = rollout.completions, self.settings.rollout.num_logged_samples
        metrics = {
            "rewards": fmean(rewards),
            "rollout_size": len(completions),
            "prompt_lengths": fmean(len(each.request.prompt) for each in completions),
            "generation_length": fmean(len(each.tokens) for each in completions),
            "response_lengths": fmean(len(sample.tokens) for sample in rollout.samples),
            "fraction_of_samples_properly_ended": fmean(each.finished for each in completions),
        }
        examples = [
            Example(decode(self.encoder.tokenizer, each.request.prompt.tolist()), str(response.text), reward)
            for each, response, reward in zip(completions[:logged], rollout.responses, rewards, strict=False)
        ]
        return Report(metrics, sum(len(sample.tokens) for sample in rollout.samples), examples)

    def report_step(
        self, rollout: Rollout, rewards: Sequence[float], trainer: Outputs[Sample], metrics: Metrics
    ) -> Report:
        """`trainer` holds the policy's own log-probs of the rollout, from before its updates."""
        report, section = self.describe(rollout, rewards), self.settings.section
        gap = (torch.cat([each.logprobs for each in rollout.completions]) - trainer.values).abs().max().item()
        if gap > _GAP_LIMITS[self.dtype]:
            self._warn_once("gap", f"sampler and trainer log-probs differ by {gap:.3g}, so training is off-policy")
        if len(rewards) > 1 and min(rewards) == max(rewards):
            self._warn_once("flat", f"every response of a rollout got the reward {rewards[0]:g}, which teaches nothing")
        finished = report.metrics["fraction_of_samples_properly_ended"]
        if self.settings.rollout.mask_unfinished and finished <= 0.1:
            self._warn_once(
                "unfinished",
                f"{1 - finished:.0%} of the responses were cut off at {self.max_new_tokens} tokens, and give the "
                f"policy no gradient. Raise model.{section}.length_params.max_length, or set "
                f"model.{section}.mask_unfinished=false",
            )
        of_rollout = {f"rollout/{name}": value for name, value in {**report.metrics, "logprob_gap": gap}.items()}
        times, self.times = self.times, {}
        return Report({**metrics, **of_rollout, **times}, report.tokens, report.examples)

    def validate(self, items: Sequence[Prompt]) -> Report:
        """Every validation draws the same random numbers, so a change in its reward is a change in the policy."""
        rollout = self.roll_out(items[: self.settings.rollout.num_val_samples], "validation")
        report = self.describe(rollout, self.collect_rewards(rollout))
        self.times = {}
        return report

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)


def update_in_batches(engine: Engine, samples: Sequence[Sample | None], size: int, loss: Loss) -> Metrics:
    """One update per `size` entries, without those that are None. Returns the updates' mean metrics."""
    batches = [[each for each in samples[first : first + size] if each] for first in range(0, len(samples), size)]
    updates = [engine.update(batch, loss) for batch in batches]  # an empty one only advances the schedule
    counted = [update for update, batch in zip(updates, batches, strict=True) if batch] or updates
    return {name: fmean(update[name] for update in counted) for name in counted[0]}
