"""The entry points of `eval`, for the command line and for Python."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from nemo_aligner.commands.evaluation.figures import Evaluation
from nemo_aligner.commands.evaluation.finished_run import (
    MODEL_KEY,
    FinishedRun,
    Start,
    defaults_without_a_run,
    start_of,
)
from nemo_aligner.commands.evaluation.language import LanguageComparison
from nemo_aligner.commands.evaluation.reward_models import RewardComparison
from nemo_aligner.commands.evaluation.rows import HeldOut, Kind
from nemo_aligner.commands.evaluation.settings import EvalSettings
from nemo_aligner.commands.tool import Overrides
from nemo_aligner.config.load import load_settings
from nemo_aligner.config.overrides import Override, as_overrides, literal
from nemo_aligner.console import is_first_process, log, speak
from nemo_aligner.data.read.python_rows import Data, PathLike, files_or_rows
from nemo_aligner.data.splits import Rows
from nemo_aligner.errors import InputError
from nemo_aligner.models.info import CARD_KEY
from nemo_aligner.models.loaded.save import is_loaded
from nemo_aligner.models.opening import open_files
from nemo_aligner.parallel.launch.job import launch, world_size
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rewards.function import RewardFunction, RewardSource
from nemo_aligner.rollout.episodes.classes import Factories
from nemo_aligner.rollout.episodes.toolbox import GivenTools
from nemo_aligner.runs.outputs import append_lines, checked_output, files_named_in, writing_output
from nemo_aligner.training.loaded import as_named

_HELD_OUT = "model.data.data_prefix.validation"


@dataclass(frozen=True)
class _Job:
    settings: EvalSettings
    run: FinishedRun | None
    rows: Rows | None
    rewards: Sequence[str | RewardFunction]
    tools: GivenTools

    @classmethod
    def plan(
        cls,
        overrides: Sequence[Override],
        rows: Rows | None = None,
        rewards: Sequence[str | RewardFunction] = (),
        tools: GivenTools = GivenTools(),
    ) -> "_Job":
        speak(is_first_process())
        settings = load_settings(EvalSettings, overrides)
        run, last = FinishedRun.of(settings.pretrained_checkpoint.required()), []
        if settings.input_path:
            last.append(literal(_HELD_OUT, [settings.input_path]))
        if run:
            last.append(literal(MODEL_KEY, run.model))
        if tools.environment or settings.model.inference.environment:
            last.append(literal("model.data.prompt_is_optional", True))
        inherited = run.defaults() if run else defaults_without_a_run(settings.pretrained_checkpoint.required())
        if settings.model.data.columns:  # the user's column mapping replaces the run's; they are not merged
            inherited = [each for each in inherited if not each.key.startswith("model.data.columns")]
        return cls(load_settings(EvalSettings, [*inherited, *overrides, *last]), run, rows, rewards, tools)

    def launch(self) -> Evaluation:
        return launch(self._evaluate, world_size(self.settings.trainer.devices, self.settings.trainer.num_nodes))

    def _evaluate(self, world: World) -> Evaluation:
        settings, model = self.settings, self.settings.pretrained_checkpoint.required()
        kind, has_reward = _kind_of(model), bool(self.rewards or settings.reward.source)
        is_reward_model = kind != "language"
        texts_are_prompts = has_reward or bool(self.run and self.run.is_online)
        rows = HeldOut.read(settings.model.data, self.rows, settings.eval.max_rows, kind, texts_are_prompts)
        inputs = [*map(str, files_named_in(settings)), *rows.files]
        output = checked_output(settings.output_path, inputs) if settings.output_path else None
        base = world.group.first_does(lambda: self._base(is_reward_model))
        result = Evaluation(model, base.name if base else None, rows.name, base_adapter=base.adapter if base else None)
        if is_reward_model and (has_reward or settings.eval.asks_for_passes):
            raise InputError(f"{model} is a reward model, so it has no responses for --reward or pass@k")
        comparison = (
            RewardComparison(settings, world, rows, result)
            if is_reward_model
            else LanguageComparison(settings, world, base, rows, result, self.rewards, self.tools)
        )
        if self.run and world.group.is_first:
            self._review_run(self.run, rows, result)
        with writing_output(output) if output and world.group.is_first else nullcontext() as draft:
            comparison.run()
            if draft:
                log.info("wrote %d rows to %s", append_lines(draft, result.rows), output)
        return result

    def _base(self, is_reward_model: bool) -> Start | None:
        base, adapter = self.settings.eval.base_model, self.settings.eval.base_adapter
        if base is not None:
            return Start(run.model if (run := FinishedRun.of(base)) else base, adapter) if base else None
        start = start_of(self.settings.pretrained_checkpoint.required(), adapter)
        # A reward model cannot be compared with the language model that it started from.
        return start if start and (_kind_of(start.name) != "language") == is_reward_model else None

    def _review_run(self, run: FinishedRun, rows: HeldOut, result: Evaluation) -> None:
        if run.keys.get("reward.source") and not (self.rewards or self.settings.reward.source):
            log.info("to compare rewards, pass --reward; the run's was %s", run.keys["reward.source"])
        keys = self.settings.model.inference
        if run.played_episodes and not (self.tools or keys.tools or keys.environment):
            problem = "the run had tools or an environment; give them as model.inference.tools or .environment"
            log.warning("%s", problem)
            result.notes.append(f"Evaluated in single turns: {problem}.")
        if seen := rows.count_trained_on(load_settings(EvalSettings, run.defaults()).model.data):
            problem = f"{seen} of the {len(rows.records)} rows have a prompt that is in the run's training data"
            log.warning("%s", problem)
            result.notes.append(f"Not held out: {problem}.")


def _kind_of(model: str) -> Kind:
    config = open_files(model).raw_config
    if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return "language"
    is_regression = config.get(CARD_KEY, {}).get("regression", config.get("problem_type") == "regression")
    return "regression" if is_regression else "ranking"


class EvalCommand:
    schema = EvalSettings

    @staticmethod
    def run(overrides: Sequence[Override]) -> None:
        job = _Job.plan(overrides)
        result = job.launch()
        if is_first_process():
            print(json.dumps(result.summary()) if job.settings.as_json else result, flush=True)


def evaluate(
    model: PathLike | Module,
    inputs: Data | None = None,
    *,
    base: PathLike | Module | None = None,
    reward: RewardSource | Sequence[RewardSource] | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    environment_factory: Factories | None = None,
    devices: int | None = None,
    overrides: Overrides = (),
) -> Evaluation:
    """Compare a model with its base, as `nemo-aligner eval` does.

    `inputs` is a file, several files or rows. `reward`, `tools` and `environment_factory` are a trainer's.
    """
    files, rows = files_or_rows(inputs)
    keys = {MODEL_KEY: as_named(model), "eval.base_model": as_named(base, "base")}
    keys |= {_HELD_OUT: files, "trainer.devices": devices}
    short_forms = [literal(key, value) for key, value in keys.items() if value is not None]
    rewards: list[Any] = [] if reward is None else list(reward) if isinstance(reward, list | tuple) else [reward]
    rewards = [as_named(each, "reward") if is_loaded(each) else each for each in rewards]
    sources = [each if callable(each) else os.fspath(each) for each in rewards]
    return _Job.plan(
        [*short_forms, *as_overrides(overrides)], rows, sources, GivenTools.of(tools, environment_factory)
    ).launch()
