"""The keys that the online algorithms share."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from nemo_aligner.config.settings import Settings
from nemo_aligner.rewards.base import RewardSettings
from nemo_aligner.rollout.settings import GenerationSettings
from nemo_aligner.training.settings import LoopSettings, RunSettings


class RolloutSettings(GenerationSettings):
    num_rollout_samples: PositiveInt = 32
    """Prompts in a step."""
    num_val_samples: PositiveInt | None = None
    """Most prompts in a validation. Unset: all."""
    mask_unfinished: bool = True
    """A response that was cut off gives the policy no gradient. False treats it as finished."""
    num_logged_samples: NonNegativeInt = 4
    """Responses of each rollout that are written to the logs."""


class GroupSettings(RolloutSettings):
    num_rollouts_per_prompt: int = 8
    """Responses to each prompt."""

    @field_validator("num_rollouts_per_prompt")
    @classmethod
    def _can_compare(cls, value: int) -> int:
        if value < 2:
            raise ValueError("must be at least 2, since a prompt's responses are compared with each other")
        return value


class GenerationLayout(Settings):
    reshard: bool = False
    """Generate with each pipeline stage as a whole replica. It takes memory for a second copy of the weights."""


class OnlineLoopSettings(LoopSettings):
    trt_llm: GenerationLayout = GenerationLayout()


class PenalisedLoopSettings(OnlineLoopSettings):
    initial_policy_kl_penalty: NonNegativeFloat = 0.01
    """Penalty for a token's log-ratio to the start model. At 0, no reference model is held."""
    use_absolute_kl: bool = True
    """Penalise the size of the log-ratio, whatever its sign."""


class OnlineSettings(RunSettings):
    reward: RewardSettings = RewardSettings()

    @property
    def loop(self) -> OnlineLoopSettings:
        return getattr(self.trainer, self.section)

    @property
    def rollout(self) -> RolloutSettings:
        return getattr(self.model, self.section)
