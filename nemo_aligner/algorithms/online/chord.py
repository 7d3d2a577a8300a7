"""CHORD: GRPO, with an SFT loss on expert answers mixed into every update."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveInt, field_validator

from nemo_aligner.algorithms.online.grpo import GRPO, GroupPolicySettings
from nemo_aligner.batch.sample import Sample
from nemo_aligner.config.settings import Proportion
from nemo_aligner.console import log
from nemo_aligner.data.blend import weights_and_files
from nemo_aligner.data.dataset import Dataset
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.data.splits import Rows, split_records, training_records
from nemo_aligner.errors import InputError
from nemo_aligner.losses.base import Loss, Metrics
from nemo_aligner.losses.language import ExpertLoss
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rollout.episodes.player import Prompt
from nemo_aligner.training.algorithm import Given, Report, Step
from nemo_aligner.training.cycle import Cycle
from nemo_aligner.training.offline import flatten
from nemo_aligner.training.online.settings import OnlineSettings
from nemo_aligner.training.roles import StepOutline


class MixingSettings(GroupPolicySettings):
    expert_file: list[str] = []  # noqa: RUF012
    """`--expert`: the expert's SFT rows, as a file, several files or a blend."""
    expert_batch_size: PositiveInt = 16
    """Number of expert rows in each update. A smaller dataset is used whole."""
    mu_warmup_steps: NonNegativeInt = 0
    """Number of steps over which mu, the weight of the expert loss, rises from 0 to `mu_peak`."""
    mu_decay_steps: NonNegativeInt = 0
    """Number of steps after the warm-up over which mu falls from `mu_peak` to `mu_valley`, on a cosine."""
    mu_peak: Proportion = 0.1
    """The value of mu, the weight of the expert loss, at the end of the warm-up."""
    mu_valley: Proportion = 0.1
    """The value of mu once the decay has ended. With no warm-up and no decay, it applies throughout."""
    enable_phi_function: bool = True
    """Weight each expert token by p(1 - p), so that very likely and very unlikely tokens count little."""

    @field_validator("expert_file", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        files = [value] if isinstance(value, str) else value or []
        if isinstance(files, list):
            weights_and_files(files)
        return files

    def mu(self, steps_done: int) -> float:
        decayed = steps_done - self.mu_warmup_steps
        if decayed < 0:
            return self.mu_peak * steps_done / self.mu_warmup_steps
        if decayed >= self.mu_decay_steps:
            return self.mu_valley
        return (
            self.mu_valley
            + (self.mu_peak - self.mu_valley) * (1 + math.cos(math.pi * decayed / self.mu_decay_steps)) / 2
        )


class CHORDSettings(OnlineSettings):
    section = "chord"
    base_config = "gpt_chord_actor"
    method_keys = MixingSettings


def _expert_data(settings: CHORDSettings, given: Given) -> tuple[DataSettings, dict[str, Rows]]:
    files = settings.model.data.model_copy(update={"data_prefix": {"expert": settings.method.expert_file}})
    return files, {} if given.expert is None else {"expert": given.expert}


class CHORD(GRPO[CHORDSettings]):
    """Minimises (1 - mu) times GRPO's loss plus mu times an SFT loss on expert rows."""

    schema = CHORDSettings

    def __init__(self, settings: CHORDSettings, world: World, given: Given) -> None:
        chord, data = settings.method, settings.model.data
        has_expert = chord.expert_file or given.expert is not None
        if not (has_expert or given.inspector):
            raise InputError("no expert data was given; pass --expert with a file that `nemo-aligner sft` would take")
        has_schedule = chord.mu_warmup_steps or chord.mu_decay_steps
        if not has_schedule and chord.mu_peak not in (chord.mu_valley, MixingSettings().mu_peak):
            log.warning("without mu_warmup_steps or mu_decay_steps, mu is mu_valley=%g throughout", chord.mu_valley)
        super().__init__(settings, world, given)
        if not has_expert:
            return
        records = split_records(*_expert_data(settings, given), blended="expert")
        self.expert_data = self.prepare_data(self.answers.supervised, list[Sample], records=records)
        rows = self.expert_data["expert"]
        self.expert = Cycle("expert", rows, settings.model.seed if data.shuffle else None)
        self.expert_loss = ExpertLoss(chord.enable_phi_function, given.expert_loss)
        self.expert_batch_size = min(chord.expert_batch_size, len(rows.items))
        self.cycles.append(self.expert)

    @classmethod
    def step_outline(cls, settings: CHORDSettings, given: Given) -> StepOutline:
        expert = training_records(*_expert_data(settings, given), "expert")
        return replace(super().step_outline(settings, given), more_records=expert or ())

    def all_datasets(self) -> Mapping[str, Dataset[Any]]:
        return {**self.datasets, **self.expert_data}

    def step(self, step: Step[Prompt]) -> Report:
        self.mu, self.expert_tokens = self.settings.method.mu(steps_done=step.number - 1), 0
        report = super().step(step)
        metrics = {**report.metrics, "mu": self.mu, "expert_samples": self.expert.drawn}
        return replace(report, metrics=metrics, tokens=report.tokens + self.expert_tokens)

    def update(self, samples: Divided[Sample], loss: Loss[Any]) -> Metrics:
        """Make one update on both losses. A loss with weight 0 gets no backward pass; mu = 0 draws no expert rows."""
        run = self.policy.forward_backward if self.mu < 1 else self.policy.evaluate
        metrics = run(samples, loss.scaled(1 - self.mu))
        if self.mu > 0:
            rows = flatten(self.expert.draw(self.expert_batch_size))
            self.expert_tokens += sum(len(row.tokens) for row in rows)
            of_expert = self.policy.forward_backward(rows, self.expert_loss.scaled(self.mu))
            metrics = {**of_expert, **metrics, "loss": metrics["loss"] + of_expert["loss"]}
        return {**metrics, **self.policy.step()}
