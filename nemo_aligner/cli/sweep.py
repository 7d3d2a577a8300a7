"""`--multirun`: checks all of a sweep's jobs, trains them one after another, and compares them."""

import gc
import logging
import math
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from nemo_aligner.cli.result_line import fit_and_print
from nemo_aligner.cli.sweep_folders import job_folders, sweep_folder
from nemo_aligner.commands.report import checked_page, write_page
from nemo_aligner.config.compose import SweepJob
from nemo_aligner.config.overrides import Override, literal
from nemo_aligner.console import is_first_process, log
from nemo_aligner.errors import AlignerError, InputError, Stuck
from nemo_aligner.launcher import read_placement
from nemo_aligner.parallel.launch import signals
from nemo_aligner.parallel.launch.job import world_size
from nemo_aligner.redaction import without_secrets
from nemo_aligner.runs.names import PAGE
from nemo_aligner.runs.report.comparison import as_text, compare
from nemo_aligner.runs.report.logged_run import LoggedRun
from nemo_aligner.trainers import Trainer
from nemo_aligner.training.settings import RunSettings
from nemo_aligner.training.stop import TIME_LIMIT

_STOPS = (*(number.name for number in signals.STOP_SIGNALS), TIME_LIMIT)


class _Job(NamedTuple):
    folder: Path
    overrides: list[Override]
    settings: RunSettings

    def logged(self, status: str) -> LoggedRun:
        run = LoggedRun(self.folder, self.folder.name, without_secrets(self.settings.model_dump(mode="json")))
        run.status = status
        if is_first_process():
            run.catch_up()
        return run


def run_sweep(kind: type[Trainer], sweep: Sequence[SweepJob], is_dry_run: bool) -> None:
    started, settings, jobs, plans = time.monotonic(), [], [], []
    with _each_warning_once():
        for each in sweep:
            with _naming(each):
                settings.append(kind(overrides=each.overrides).settings)
        parent = sweep_folder(settings)
        folders = job_folders(parent, settings, [each.swept for each in sweep])
        page = checked_page(parent / PAGE, folders)
        for each, folder in zip(sweep, folders, strict=True):
            with _naming(each):
                overrides = [*each.overrides, literal("exp_manager.explicit_log_dir", folder)]
                trainer = kind(overrides=overrides)
                jobs.append(_Job(folder, overrides, trainer.settings))
                plans.append(f"job {len(jobs)} of {len(sweep)}: {folder}\n{trainer.dry_run()}")
                if not is_dry_run:
                    world_size(trainer.settings.trainer.devices, trainer.settings.trainer.num_nodes)
    if not is_dry_run:
        _train_all(kind, jobs, page, started + min(each.exp_manager.time_limit() for each in settings))
    elif is_first_process():
        print("\n\n".join(plans), flush=True)


def _train_all(kind: type[Trainer], jobs: Sequence[_Job], page: Path, deadline: float) -> None:
    """A job that fails does not hold up the others. One that is stopped ends the sweep."""
    runs, earlier_signals = [job.logged("waiting") for job in jobs], len(signals.handled)
    try:
        for index, job in enumerate(jobs):
            for late in signals.handled[earlier_signals:]:  # it came while the last job was ending anyway
                signal.raise_signal(late)
            log.info("job %d of %d: %s", index + 1, len(jobs), job.folder)
            status = "stopped"
            try:
                if fit_and_print(kind(overrides=[*job.overrides, *_time_left(deadline)])).stopped in _STOPS:
                    break
                status = "finished"
            except Exception as error:
                status = "failed"
                # A launcher's ranks may be out of step after a failure, and stuck threads would outlive their job.
                if read_placement() or isinstance(error, Stuck | BrokenPipeError):
                    raise
                cause = error if isinstance(error, AlignerError) else traceback.format_exc()
                log.warning("job %d failed: %s", index + 1, cause)
            finally:
                runs[index] = job.logged(status)
                _write_report(page, runs)
            gc.collect()
            torch.cuda.empty_cache()
    finally:
        log.info("\n%s\n\nthe sweep's curves are in %s", as_text(compare(runs)), page)
    if failed := [run.name for run in runs if run.status == "failed"]:
        raise AlignerError(f"{len(failed)} of {len(runs)} jobs failed, as reported above: {', '.join(failed)}")


def _time_left(deadline: float) -> list[Override]:
    """Limit a job to the time that the sweep has left, since a scheduler's limit covers the whole command."""
    if math.isinf(deadline):
        return []
    return [Override("exp_manager.max_time_per_run", f"00:00:00:{max(round(deadline - time.monotonic()), 0):02}")]


def _write_report(page: Path, runs: Sequence[LoggedRun]) -> None:
    try:
        if is_first_process():
            write_page(page, runs)
    except (AlignerError, OSError) as error:
        log.warning("cannot write %s, which training does not need: %s", page, error)


@contextmanager
def _naming(job: SweepJob) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        values = "".join(f" {each.key}={without_secrets(each.value, each.key)}" for each in job.swept)
        raise InputError(f"nothing was started, because of the job{values and ' with'}{values}: {error}") from None


@contextmanager
def _each_warning_once() -> Iterator[None]:
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(seen)
        seen.add(record.getMessage())
        return len(seen) > count

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
