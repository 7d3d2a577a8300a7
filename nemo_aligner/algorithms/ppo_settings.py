"""PPO's keys."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from nemo_aligner.algorithms.online_settings import OnlineSettings, PenalisedLoopSettings, RolloutSettings
from nemo_aligner.config.settings import Proportion
from nemo_aligner.engine.settings import EngineSettings
from nemo_aligner.rewards.base import MergeSettings, Standardization
from nemo_aligner.training.settings import ModelSettings, TrainerSettings


class PPOLoopSettings(PenalisedLoopSettings):
    discount_factor: Proportion = 1.0
    """GAE's gamma."""
    gae_lambda: Proportion = 0.95
    """GAE's lambda."""
    normalize_advantages: bool = True
    """To zero mean and unit variance over a rollout's tokens."""
    critic_warmup_steps: NonNegativeInt = 0
    """Extra rollouts in the first step that train the critic alone."""


class PPOTrainerSettings(TrainerSettings):
    ppo: PPOLoopSettings = PPOLoopSettings()


class ActorSettings(RolloutSettings):
    ratio_eps: PositiveFloat = 0.2
    """The probability ratio is clipped to 1 plus or minus this."""
    entropy_bonus: NonNegativeFloat = 0.0
    """Weight of the mean token entropy."""


class PPOModelSettings(ModelSettings):
    ppo: ActorSettings = ActorSettings()


class CriticSettings(EngineSettings):
    """The reward model shares this layout."""

    loss_clip_val: float = 0.2
    """How far a value may move from its rollout's before the loss stops rewarding it. 0 or less is off."""
    reward_standardization: Standardization = Standardization()
    regression: MergeSettings = MergeSettings()


class PPOSettings(OnlineSettings):
    section = "ppo"
    base_config = "gpt_ppo_actor"
    aliases = ((r"model\.(reward_standardization\.\w+)", r"critic.\1"),)

    trainer: PPOTrainerSettings = PPOTrainerSettings()
    model: PPOModelSettings = PPOModelSettings()
    critic: CriticSettings = CriticSettings()
