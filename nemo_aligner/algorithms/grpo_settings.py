"""GRPO's and CHORD's keys."""

import math
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from nemo_aligner.algorithms.online_settings import GroupSettings, OnlineLoopSettings, OnlineSettings
from nemo_aligner.config.settings import Proportion
from nemo_aligner.data.blend import weights_and_files
from nemo_aligner.training.settings import ModelSettings, TrainerSettings


class GroupPolicySettings(GroupSettings):
    ratio_eps: PositiveFloat = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    ratio_eps_high: PositiveFloat | None = None
    """And above at 1 plus this. Unset: `ratio_eps`."""
    kl_penalty: NonNegativeFloat = 0.0
    """Weight of the KL from the start model. At 0, no reference model is held."""
    advantage_eps: NonNegativeFloat = 1e-6
    """Added to a group's standard deviation."""
    loss_mean: Literal["token", "sequence"] = "token"
    """`sequence` averages each response first."""
    num_iterations: PositiveInt = 1
    """Passes over a rollout, each in updates of `model.global_batch_size`."""
    max_resample_times: NonNegativeInt = 0
    """Rounds in which each group whose rewards are all equal is replaced by one for another prompt."""


class MixingSettings(GroupPolicySettings):
    expert_file: list[str] = []  # noqa: RUF012
    """`--expert`: SFT rows, as a file, several files or a blend."""
    expert_batch_size: PositiveInt = 16
    """Expert rows in each update, or all of them if there are fewer."""
    mu_warmup_steps: NonNegativeInt = 0
    """Steps in which mu, the weight of the expert term, rises from 0 to `mu_peak`."""
    mu_decay_steps: NonNegativeInt = 0
    """Steps in which it then falls to `mu_valley`, on a cosine."""
    mu_peak: Proportion = 0.1
    """See `mu_warmup_steps`."""
    mu_valley: Proportion = 0.1
    """mu from the end of the decay on. With no warm-up and no decay, in every step."""
    enable_phi_function: bool = True
    """Weigh each expert token by p(1 - p), so that the very likely and the very unlikely ones count little."""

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


class GRPOModelSettings(ModelSettings):
    grpo: GroupPolicySettings = GroupPolicySettings()


class GRPOTrainerSettings(TrainerSettings):
    grpo: OnlineLoopSettings = OnlineLoopSettings()


class GRPOSettings(OnlineSettings):
    section = "grpo"
    base_config = "gpt_grpo_actor"

    trainer: GRPOTrainerSettings = GRPOTrainerSettings()
    model: GRPOModelSettings = GRPOModelSettings()


class CHORDModelSettings(ModelSettings):
    chord: MixingSettings = MixingSettings()


class CHORDTrainerSettings(TrainerSettings):
    chord: OnlineLoopSettings = OnlineLoopSettings()


class CHORDSettings(OnlineSettings):
    section = "chord"
    base_config = "gpt_chord_actor"

    trainer: CHORDTrainerSettings = CHORDTrainerSettings()
    model: CHORDModelSettings = CHORDModelSettings()
