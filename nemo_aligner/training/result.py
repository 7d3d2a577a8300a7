"""How a training command ended."""

from dataclasses import dataclass
from pathlib import Path

from nemo_aligner.console import log
from nemo_aligner.losses.base import Metrics
from nemo_aligner.parallel.group import Group
from nemo_aligner.runs.checkpoints import checkpoint_path
from nemo_aligner.runs.folder import RunFolder
from nemo_aligner.runs.report.logged_run import LoggedRun
from nemo_aligner.runs.state import RunState


@dataclass(frozen=True)
class Result:
    """The outcome of a training run: where its model is, its last metrics, and why it stopped."""

    out: Path
    """The run's folder."""
    model: Path | None
    """The exported model's folder. None if the run stopped early with a checkpoint, from which it can resume."""
    step: int
    metrics: Metrics
    """The metrics of the last step."""
    stopped: str | None = None
    """Why the run stopped early, if it did: `SIGTERM`, `SIGUSR1`, `SIGINT` or `max_time_per_run`."""
    best_step: int | None = None
    """The step with the best value of the monitored metric, once the model is exported. 0 is the start model."""
    ended_by: str | None = None
    """What finished the run early, if anything: `early_stopping`, or a callback's method, such as `Stop.on_step`."""


class Interrupted(KeyboardInterrupt):
    """Raised after Ctrl-C, once the run has saved. `result` says where it stopped."""

    def __init__(self, result: Result) -> None:
        super().__init__(f"stopped at step {result.step}")
        self.result = result


def stopped_early(folder: Path, step: int, metrics: Metrics, reason: str, total: int | None = None) -> Result:
    log.info("stopped by %s at step %d%s; repeat the command to go on", reason, step, f" of {total}" if total else "")
    return Result(folder, None, step, metrics, reason)


def finished(folder: RunFolder, state: RunState, ranks: Group, stopped: str | None = None) -> Result:
    """Build the result of a run whose model is exported. Collective."""
    best_step = ranks.first_does(lambda: _announce_best_step(folder, state))
    return Result(folder.path, folder.model, state.step, state.metrics, stopped, best_step, state.ended_by)


def _announce_best_step(folder: RunFolder, state: RunState) -> int | None:
    if folder.exported and (chosen := folder.exported.best_step) is not None:
        if chosen:
            log.info("the model is that of step %d, the best of %d", chosen, state.step)
        else:
            log.warning("no step beat the start model, so that is exported. Try a lower learning rate")
        return chosen
    run = LoggedRun(folder.path, "", state.settings)
    run.catch_up()
    best = run.best()
    if not best or best[1].step > state.step:  # the log may hold later steps, from a stopped continuation
        return None
    name, (step, value) = best
    if step < state.step:
        checkpoint, advice = checkpoint_path(folder.path, step), ""
        if step == 0:
            advice = ", before any training. Try a lower learning rate or fewer steps"
        elif checkpoint.exists():
            key = "exp_manager.checkpoint_callback_params.save_best_model=true"
            advice = f". To export that step, repeat the command with {key}"
        log.info(
            "the model is that of step %d, but %s was best at step %d (%.4g)%s", state.step, name, step, value, advice
        )
    return step
