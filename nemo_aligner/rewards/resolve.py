"""From `--reward` to a reward."""

from collections.abc import Sequence

from nemo_aligner.config.imports import load_callable, names_a_file
from nemo_aligner.errors import InputError
from nemo_aligner.models.hub import ModelFiles
from nemo_aligner.rewards.base import ClassifierSettings, Reward, Standardization
from nemo_aligner.rewards.classifier import ClassifierReward
from nemo_aligner.rewards.function import FunctionReward
from nemo_aligner.rewards.model import CARD_KEY, ModelReward

_FORMS = "a reward model, a Transformers classifier or file.py:function"


def open_reward(
    source: str | None,
    settings: ClassifierSettings,
    standardization: Standardization,
    attribute_weights: Sequence[float] | None,
) -> Reward:
    if not source:
        raise InputError(f"no reward was given; pass --reward with {_FORMS}")
    if source.startswith(("http://", "https://")) or source == "math":
        raise InputError(f"the reward {source} is not supported yet; give {_FORMS}")
    if names_a_file(source):
        return FunctionReward(load_callable(source, "reward"))
    if source.endswith(".py"):
        raise InputError(f"name the function in the reward file, as in {source}:my_reward")

    files = ModelFiles(source)
    architecture = (files.raw_config.get("architectures") or ["a model of unknown class"])[0]
    if not architecture.endswith("ForSequenceClassification"):
        raise InputError(f"{source} is {architecture} and has no reward head; train one with `nemo-aligner rm`")
    if CARD_KEY not in files.raw_config:
        return ClassifierReward(files, settings)
    if settings.label is not None:
        raise InputError(
            f"{source} has no labels for reward.label; weigh its outputs with regression.attribute_weights"
        )
    reward = ModelReward(files, attribute_weights)
    if standardization.enable and reward.card.regression:
        raise InputError(f"{source} is a regression model, whose labels set its scale; turn reward_standardization off")
    return reward
