"""The trainer classes of the Python API, one for each algorithm."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from nemo_aligner.algorithms.distillation.off_policy import Distillation
from nemo_aligner.algorithms.offline.dpo import DPO
from nemo_aligner.algorithms.offline.kto import KTO
from nemo_aligner.algorithms.offline.rm import RewardModelling
from nemo_aligner.algorithms.offline.sft import SFT
from nemo_aligner.algorithms.offline.spin import SPIN
from nemo_aligner.algorithms.offline.steerlm2 import SteerLM2
from nemo_aligner.algorithms.online.chord import CHORD
from nemo_aligner.algorithms.online.grpo import GRPO
from nemo_aligner.algorithms.online.ppo import PPO
from nemo_aligner.algorithms.online.reinforce import Reinforce
from nemo_aligner.algorithms.online.rs import RejectionSampling
from nemo_aligner.commands.dry_run.plan import make_plan
from nemo_aligner.commands.dry_run.report import describe
from nemo_aligner.config.load import defaulted_keys, load_settings
from nemo_aligner.config.overrides import Override, as_overrides, literal
from nemo_aligner.config.settings import leaves
from nemo_aligner.console import is_first_process, speak
from nemo_aligner.data.read.python_rows import Data, PathLike, files_or_rows
from nemo_aligner.errors import AlignerError, InputError
from nemo_aligner.losses.language import ExpertTokenLoss
from nemo_aligner.losses.policy_gradient import PerTokenLoss
from nemo_aligner.losses.preference import PairLoss
from nemo_aligner.models.loaded.save import SavedModel, check_model, is_loaded
from nemo_aligner.parallel.launch.job import launch, world_size
from nemo_aligner.parallel.launch.signals import STOP_SIGNALS
from nemo_aligner.rewards.function import RewardSource
from nemo_aligner.rollout.episodes.classes import Factories
from nemo_aligner.rollout.episodes.toolbox import GivenTools
from nemo_aligner.runs.folder import named_folder
from nemo_aligner.runs.logs import check_extras
from nemo_aligner.training.algorithm import Algorithm, Given
from nemo_aligner.training.callbacks import Callbacks
from nemo_aligner.training.fit import fit, settings_for_folder
from nemo_aligner.training.loaded import (
    ADAPTER_KEY,
    IN_MEMORY,
    MODEL_KEY,
    LoadedPolicy,
    save_frozen,
    warn_of_another_start,
)
from nemo_aligner.training.online.settings import OnlineSettings
from nemo_aligner.training.result import Interrupted, Result
from nemo_aligner.training.settings import RunSettings

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedTokenizerBase

_TEACHER_KEY = "teacher.restore_from_path"


class Trainer:
    """Trains one `algorithm`, which a subclass names. Each argument sets a key, and `overrides` are applied last.

    Args:
        model: A Hugging Face model's folder or hub name, or a loaded model or `PeftModel`, which `fit` updates.
        train: What `--train` takes, a list of those, a blend as `[0.3, file, 0.7, other]`, rows, or a `Dataset`.
        val: The same, for validation.
        tokenizer: A loaded tokenizer, to use instead of the one in the model's files.
        out: The run's folder. If it holds checkpoints, the run resumes.
        devices: Local ranks to start. Under a launcher, the process joins that job instead.
        reward: For online algorithms: what `--reward` takes, a function, a loaded classifier, or a list of those.
        loss: Replaces the method's loss. For DPO, a function of `Pairs`; for the policy-gradient methods, a function of
            `SampledTokens`.
        tools: For online algorithms: functions that the model may call, as in TRL.
        environment_factory: For online algorithms: an environment's class, or a dict of them, as in TRL.
        callbacks: Objects with any of `on_step(step, metrics)`, `on_validation(step, metrics)` and
            `on_save(step, path)`, which run in this process. One that returns True finishes the run at that step.
        overrides: Dotted keys with their values, or Hydra override strings.
    """

    algorithm: ClassVar[type[Algorithm[Any, Any]]]

    def __init__(
        self,
        model: "PathLike | Module | None" = None,
        train: Data | None = None,
        *,
        val: Data | None = None,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        out: PathLike | None = None,
        devices: int | None = None,
        reward: RewardSource | Sequence[RewardSource] | None = None,
        loss: PairLoss | PerTokenLoss | None = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        environment_factory: Factories | None = None,
        callbacks: Sequence[object] | None = None,
        overrides: Mapping[str, Any] | Sequence[str | Override] = (),
    ) -> None:
        speak(is_first_process())
        if not (schema := getattr(self.algorithm, "schema", None)):
            raise InputError(f"{self.algorithm.__name__} has no `schema`; set that to its settings class")
        is_in_files = isinstance(model, str | os.PathLike | None) and tokenizer is None
        self._policy = None if is_in_files else LoadedPolicy(model, tokenizer)
        self._callbacks, self._teacher = Callbacks(callbacks or ()), None
        if reward is not None and "reward" not in schema.model_fields:
            raise InputError(f"{schema.section} takes no reward")
        if (given_tools := GivenTools.of(tools, environment_factory)) and "reward" not in schema.model_fields:
            raise InputError(f"{schema.section} plays no episodes, so it takes no tools or environment_factory")
        if loss is not None and not self.algorithm.takes_loss:
            raise InputError(f"{schema.section} takes no loss")
        if not (loss is None or callable(loss)):
            raise InputError(f"loss must be a function, not {loss!r}; choose a built-in loss with a key in `overrides`")
        rewards: list[Any] = [] if reward is None else list(reward) if isinstance(reward, list | tuple) else [reward]
        for each in filter(is_loaded, rewards):
            check_model(each, "reward")
        with_function = any(map(callable, rewards))
        keys: dict[str, Any] = {
            **(self._policy.keys() if self._policy else {MODEL_KEY: model}),
            "exp_manager.explicit_log_dir": out,
            "trainer.devices": devices,
            "reward.source": None if with_function else reward,
        }
        rows: dict[str, Any] = {}
        for split, data in (("train", train), ("validation", val)):
            keys[f"model.data.data_prefix.{split}"], given = files_or_rows(data)
            if given is not None:
                rows[split] = given
        short_forms = [literal(key, value) for key, value in keys.items() if value is not None]
        self._overrides = [*short_forms, *as_overrides(overrides)]
        self.settings = load_settings(schema, self._overrides)
        if environment_factory or (isinstance(self.settings, OnlineSettings) and self.settings.rollout.environment):
            self._overrides.append(literal("model.data.prompt_is_optional", True))
            self.settings = load_settings(schema, self._overrides, quiet=True)
        functions = [each if callable(each) else os.fspath(each) for each in rewards if with_function]
        unset, hooks = defaulted_keys(schema, self._overrides), self._callbacks.hooks
        self._given = Given(rows, functions, loss=loss, tools=given_tools, hooks=hooks, defaulted_keys=unset)
        for key in (key for key in (MODEL_KEY, ADAPTER_KEY) if keys.get(key) == IN_MEMORY):
            self._refuse_both("a loaded model or tokenizer", key)
        for split in rows:
            self._refuse_both(f"the {split} rows", f"model.data.data_prefix.{split}")
        if functions:
            self._refuse_both("a reward function", "reward.source")
        self.settings.pretrained_checkpoint.required()
        check_extras(self.settings.exp_manager)

    def _refuse_both(self, argument: str, key: str) -> None:
        """Raise if an override sets `key`, for which the caller has also passed a Python object."""
        if (value := dict(leaves(self.settings.model_dump())).get(key)) and value != IN_MEMORY:
            raise InputError(f"{key} is set, and so is its argument ({argument}); give only one of them")

    def _with_folders(self, with_weights: bool) -> tuple[RunSettings, list[Override], Given, SavedModel | None]:
        """Save each loaded model, and name its folder instead, so that the run knows only files."""
        policy, out = self._policy, named_folder(self.settings.exp_manager, self.settings.section)
        start = policy.save(out, with_weights) if policy else None
        folders: dict[str, Any] = {MODEL_KEY: start.folder, ADAPTER_KEY: start.adapter} if start else {}
        if self._teacher is not None:
            folders[_TEACHER_KEY] = save_frozen(
                self._teacher, "teacher", with_weights, policy and policy.tokenizer
            ).folder
        rewards = [
            str(save_frozen(x, "reward", with_weights).folder) if is_loaded(x) else x for x in self._given.rewards
        ]
        overrides = [*self._overrides, *(literal(key, folder) for key, folder in folders.items() if folder)]
        settings = load_settings(type(self.settings), overrides, quiet=True) if folders else self.settings
        given = replace(self._given, rewards=rewards, base_name=start.base_name if start else None)
        return settings, overrides, given, start

    def dry_run(self) -> str:
        """Describe the layout, step counts and per-rank memory, estimated from the models' configs. Starts nothing."""
        settings, overrides, given, _ = self._with_folders(with_weights=False)
        return describe(make_plan(self.algorithm, settings_for_folder(settings, overrides), given))

    def fit(self) -> Result:
        """Train, or resume, to the run's limit, and export the model. A loaded model then holds its weights.

        SIGTERM and SIGUSR1 save and return early. Ctrl-C saves, and then raises `KeyboardInterrupt`.
        """
        size = world_size(self.settings.trainer.devices, self.settings.trainer.num_nodes)
        settings, overrides, given, start = self._with_folders(with_weights=True)
        self._callbacks.failure = None
        try:
            result = launch(
                partial(fit, self.algorithm, settings, overrides, given), size, STOP_SIGNALS, self._callbacks
            )
        except AlignerError as error:
            if start and isinstance(error, InputError):
                warn_of_another_start(settings)
            failure = self._callbacks.failure or error
            raise failure from failure.__cause__
        if self._policy and start:
            self._policy.update(start, result)
        if result.stopped == signal.SIGINT.name:
            raise Interrupted(result)
        return result


class SFTTrainer(Trainer):
    algorithm = SFT


class RewardModelTrainer(Trainer):
    algorithm = RewardModelling


class DPOTrainer(Trainer):
    algorithm = DPO


class KTOTrainer(Trainer):
    algorithm = KTO


class SPINTrainer(Trainer):
    algorithm = SPIN


class SteerLM2Trainer(Trainer):
    algorithm = SteerLM2


class DistillationTrainer(Trainer):
    """Distillation. The extra argument `teacher` is a model's folder or hub name, or a loaded model."""

    algorithm = Distillation

    def __init__(self, *arguments: Any, teacher: Any = None, overrides: Any = (), **named: Any) -> None:
        is_named = isinstance(teacher, str | os.PathLike | None)
        short_form = [literal(_TEACHER_KEY, teacher if is_named else IN_MEMORY)] if teacher else []
        super().__init__(*arguments, overrides=[*short_form, *as_overrides(overrides)], **named)
        if not is_named:
            check_model(teacher, "teacher")
            self._refuse_both("a loaded teacher", _TEACHER_KEY)
            self._teacher = teacher


class PPOTrainer(Trainer):
    algorithm = PPO


class GRPOTrainer(Trainer):
    algorithm = GRPO


class CHORDTrainer(Trainer):
    """CHORD.

    Args:
        expert: The expert data, in any form that `train` accepts.
        expert_loss: Replaces the loss on that data. It takes the tokens' log-probs, and returns one loss for each.
    """

    algorithm = CHORD

    def __init__(
        self,
        *arguments: Any,
        expert: Data | None = None,
        expert_loss: ExpertTokenLoss | None = None,
        overrides: Any = (),
        **named: Any,
    ) -> None:
        if not (expert_loss is None or callable(expert_loss)):
            raise InputError(f"expert_loss must be a function, not {expert_loss!r}")
        files, rows = files_or_rows(expert)
        short_form = [literal("model.chord.expert_file", files)] if files else []
        super().__init__(*arguments, overrides=[*short_form, *as_overrides(overrides)], **named)
        self._given = replace(self._given, expert=rows, expert_loss=expert_loss)
        if rows is not None:
            self._refuse_both("the expert rows", "model.chord.expert_file")


class ReinforceTrainer(Trainer):
    algorithm = Reinforce


class RejectionSamplingTrainer(Trainer):
    algorithm = RejectionSampling
