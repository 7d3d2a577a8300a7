"""Trains, and prints the JSON line that says how the run ended."""

import json
from typing import Any

from nemo_aligner.console import is_first_process
from nemo_aligner.trainers import Trainer
from nemo_aligner.training.result import Interrupted, Result

_HEADLINE_METRICS = ("train/loss", "rollout/rewards", "val/loss", "val/acc", "val/rewards", "val/distance")


def fit_and_print(trainer: Trainer) -> Result:
    try:
        result = trainer.fit()
    except Interrupted as interrupted:
        _print_result(interrupted.result)
        raise
    _print_result(result)
    return result


def _print_result(result: Result) -> None:
    line = {"out": str(result.out), "model": result.model and str(result.model), "step": result.step}
    optional: dict[str, Any] = {"stopped": result.stopped, "best_step": result.best_step}
    optional |= {name: result.metrics.get(name) for name in _HEADLINE_METRICS}
    if is_first_process():
        print(json.dumps(line | {name: value for name, value in optional.items() if value is not None}), flush=True)
