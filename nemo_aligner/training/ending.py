"""Ends a run before its limit, when a callback says so or the monitored metric has stopped improving.

Unlike a run that a signal stops, such a run is finished, and exports its model.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nemo_aligner.errors import InputError
from nemo_aligner.runs.settings import EarlyStoppingSettings
from nemo_aligner.runs.state import RunState
from nemo_aligner.training.algorithm import Algorithm
from nemo_aligner.training.callbacks import call_back
from nemo_aligner.training.settings import RunSettings

EARLY_STOPPING = "early_stopping"


def check_validations(settings: RunSettings, has_sets: bool) -> None:
    """Refuse early stopping or `save_best_model` if the validations that it acts on would never happen."""
    manager, watchers = settings.exp_manager, {}
    if manager.create_early_stopping_callback:
        watchers["create_early_stopping_callback"] = manager.early_stopping_monitor()
    if manager.checkpoint_callback_params.save_best_model:
        watchers["checkpoint_callback_params.save_best_model"] = manager.checkpoint_monitor()
    for key, monitor in watchers.items():
        if not settings.loop.val_check_interval:
            raise InputError(f"exp_manager.{key} needs trainer.{settings.section}.val_check_interval above 0")
        if monitor.name.startswith("val_") and not has_sets:
            raise InputError(f"exp_manager.{key} watches {monitor.name}, which needs validation data; pass --val")


def has_stalled(scores: Iterable[float], settings: EarlyStoppingSettings) -> bool:
    """Whether none of the last `patience` scores beat the best by more than `min_delta`. Higher is better."""
    best, waited = -math.inf, 0
    for score in scores:
        best, waited = (score, 0) if score - settings.min_delta > best else (best, waited + 1)
    return waited >= settings.patience


class EarlyEnd:
    """Tells the callbacks of each event, and sets `state.ended_by` if the run is to end. Every method is collective."""

    def __init__(self, algorithm: Algorithm[Any, Any], state: RunState) -> None:
        self._world, self._hooks, self._state = algorithm.world, algorithm.given.hooks, state
        self._manager = algorithm.settings.exp_manager
        self._monitor = self._manager.early_stopping_monitor()

    def tell(self, hook: str, value: Any, only: str | None = None) -> None:
        if hook in self._hooks:
            ended_by = call_back(self._world, hook, self._state.step, value, only)
            self._state.ended_by = self._state.ended_by or ended_by

    def validated(self, is_regular: bool, has_sets: bool) -> None:
        """Record a validation and call `on_validation`. Only one that `val_check_interval` schedules uses patience."""
        state = self._state
        if is_regular and (name := self._monitor.among(state.metrics)):
            state.scores.setdefault(self._monitor.name, []).append(state.metrics[name])
            self._check_patience()
        if has_sets:
            self.tell("on_validation", state.metrics)

    def reconsider(self, exported: RunState | None, checkpoint: Path | None) -> None:
        """On resuming, keep a run ended only if the patience is still used up, or its callback says so again."""
        state = self._state
        last = exported if exported and exported.step == state.step else state  # `on_save` answers after the checkpoint
        name, state.ended_by = last.ended_by or state.ended_by or "", None
        self._check_patience()
        hook = name.rpartition(".")[2]
        self.tell(hook, checkpoint if hook == "on_save" else state.metrics, only=name)

    def _check_patience(self) -> None:
        scores = (self._monitor.sign * score for score in self._state.scores.get(self._monitor.name, ()))
        settings = self._manager.early_stopping_callback_params
        if self._manager.create_early_stopping_callback and has_stalled(scores, settings):
            self._state.ended_by = self._state.ended_by or EARLY_STOPPING
