"""Turns the value of `--reward` into `Reward` objects."""

import re
from collections.abc import Callable, Sequence
from itertools import repeat
from pathlib import Path
from types import ModuleType
from typing import Literal

from nemo_aligner.config.imports import load_callable, names_code
from nemo_aligner.errors import InputError
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.models.info import CARD_KEY
from nemo_aligner.models.opening import open_files
from nemo_aligner.rewards.base import ClassifierSettings, PlayedIn, Reward, RewardSettings, Standardization, TokenReward
from nemo_aligner.rewards.classifier import ClassifierReward
from nemo_aligner.rewards.combined import Rewards
from nemo_aligner.rewards.function import FunctionReward, RewardFunction
from nemo_aligner.rewards.judge import JudgeReward
from nemo_aligner.rewards.math_answer import MathReward
from nemo_aligner.rewards.model import ModelReward
from nemo_aligner.rewards.remote import is_url

_BUILT_IN = ("math", "judge")
_FORMS = "a reward model, a Transformers classifier, file.py:function, http://host:port, math or judge"


def open_rewards(
    given: Sequence[str | RewardFunction],
    settings: RewardSettings,
    standardization: Standardization,
    attribute_weights: Sequence[float] | None,
    served: Callable[[str, Sequence[float] | None], Reward],
    command: Literal["train", "eval", "score"] = "eval",
    played_in: PlayedIn | None = None,
) -> Rewards:
    """Open the rewards `given` in Python, or else in the settings. `served(url, weights)` opens a remote one."""
    sources = given or ([settings.source] if isinstance(settings.source, str) else settings.source)
    if not sources and played_in and played_in.reward_name:
        return Rewards([], settings.weights, played_in)
    if not sources or not all(sources):
        raise InputError(f"no reward was given; pass --reward with {_FORMS}")
    if bare := [each for each in sources if isinstance(each, str) and re.fullmatch(r"[\w.-]+:\d+", each)]:
        raise InputError(f"the reward {bare[0]} looks like a server's address; write it as http://{bare[0]}")
    attribute_weights = attribute_weights or settings.attribute_weights
    files: dict[Path, ModuleType] = {}
    loaded = [
        load_callable(each, "reward", files)
        if isinstance(each, str) and not is_url(each) and names_code(each)
        else each
        for each in sources
    ]
    weighed = [each for each, weight in zip(sources, settings.weights or repeat(1), strict=False) if weight]
    is_math_alone = all(each == "math" for each in weighed) and not (played_in and played_in.reward_name)

    def opened(source: str | RewardFunction) -> Reward:
        if is_url(source):
            return served(str(source), attribute_weights)
        if source == "math":
            must_score = command == "train" and is_math_alone
            return MathReward(settings.timeout, is_sampled=command != "score", must_score=must_score)
        if source == "judge":
            return JudgeReward(settings.judge, settings.timeout)
        return _open(source, settings, standardization, attribute_weights)

    rewards = list(map(opened, loaded))
    kinds = set(map(type, rewards))
    if settings.label is not None and ModelReward in kinds and ClassifierReward not in kinds:
        raise InputError(
            "a reward model has no labels for reward.label; weigh its outputs with regression.attribute_weights"
        )
    return Rewards(rewards, settings.weights, played_in)


def _open(
    source: str | RewardFunction,
    settings: RewardSettings,
    standardization: Standardization,
    attribute_weights: Sequence[float] | None,
) -> Reward:
    if callable(source):
        return FunctionReward(source, settings.timeout, settings.retries)
    if source.endswith(".py"):
        raise InputError(f"name the function in the reward file, as in {source}:my_reward")
    return open_model(source, settings, standardization, attribute_weights)


def open_model(
    source: str,
    settings: ClassifierSettings,
    standardization: Standardization,
    attribute_weights: Sequence[float] | None,
) -> TokenReward:
    files = reward_files(source)
    if CARD_KEY not in files.raw_config:
        return ClassifierReward(files, settings)
    reward = ModelReward(files, attribute_weights)
    if standardization.enable and reward.card.regression:
        raise InputError(f"{source} is a regression model, whose labels set its scale; turn reward_standardization off")
    return reward


def names_model(source: object) -> bool:
    """Whether a reward source is a model, and not a built-in reward, a function or a server."""
    return isinstance(source, str) and not (source in _BUILT_IN or names_code(source) or is_url(source))


def reward_files(source: str) -> ModelFiles:
    try:
        files = open_files(source)
    except InputError as error:
        raise InputError(str(error) if "/" in source else f"{error}. A reward is {_FORMS}") from None
    architecture = (files.raw_config.get("architectures") or ["a model of unknown class"])[0]
    if not architecture.endswith("ForSequenceClassification"):
        raise InputError(f"{source} is {architecture} and has no reward head; train one with `nemo-aligner rm`")
    return files
