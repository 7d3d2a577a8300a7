"""The training loop, which every algorithm shares."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from nemo_aligner.console import log
from nemo_aligner.data.blend import shuffled
from nemo_aligner.data.item_file import Lazy
from nemo_aligner.data.order import DataOrder, Position, rows_within
from nemo_aligner.errors import AlignerError, InputError, Signalled
from nemo_aligner.losses.base import Metrics
from nemo_aligner.models.hub import HubFolder
from nemo_aligner.runs.checkpoints import Checkpoints, read_saved_tensors
from nemo_aligner.runs.folder import RunFolder
from nemo_aligner.runs.logs import Example, Log, open_logs
from nemo_aligner.runs.report.live import LiveReport
from nemo_aligner.runs.state import RunState, read_state
from nemo_aligner.training import resuming
from nemo_aligner.training.algorithm import Algorithm, Report, Step
from nemo_aligner.training.divergence import Diverged, DivergenceCheck
from nemo_aligner.training.ending import EARLY_STOPPING, EarlyEnd, check_validations
from nemo_aligner.training.export import export, export_notes, write_missing_archive
from nemo_aligner.training.progress import progress
from nemo_aligner.training.result import Result, finished, stopped_early
from nemo_aligner.training.settings import RunSettings, default_settings, report_length_cap
from nemo_aligner.training.stop import TIME_LIMIT, Stop
from nemo_aligner.training.summary import describe_disk, describe_rates

# Validation metrics that go to the logs, but not to the console.
_DETAIL = re.compile(r"^(rewards_|rollout_size|fraction_|global_)|_lengths?$")


def _finite(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


class Loop:
    """Runs an algorithm to its step limit: resumes, trains, validates, logs, saves checkpoints and exports."""

    def __init__(self, algorithm: Algorithm[Any, Any], folder: RunFolder, stop: Stop) -> None:
        self.algorithm, self.folder, self.stop = algorithm, folder, stop
        self.settings: RunSettings = algorithm.settings
        self.ranks = algorithm.world.group
        loop, data, train = self.settings.loop, self.settings.model.data, algorithm.datasets["train"]
        if len(set(self.ranks.gather_objects(tuple(each.fingerprint for each in algorithm.datasets.values())))) > 1:
            raise InputError("the ranks have read different rows; give every node the same data files")
        seed = self.settings.model.seed if data.shuffle else None
        self.order = DataOrder(
            len(train.items), algorithm.batch_size, loop.limit_train_batches, data.drop_last, seed, train.shares
        )
        self.checkpoints = Checkpoints(folder.path, self.settings.exp_manager, self.ranks)
        check_validations(self.settings, has_sets=any(self._validation_sets()))
        self.state = resuming.initial_state(algorithm)
        self.logs: list[Log] = []
        self.page: LiveReport | None = None
        self._is_half_updated = False
        """Whether a step failed after updating a model, which leaves weights that match no completed step."""

    def run(self) -> Result:
        checkpoint, fresh, done = self.checkpoints.to_resume(), self.state, self.folder.exported
        self.state = resuming.state_to_go_on_from(self.algorithm, fresh, self.folder, checkpoint)
        EarlyEnd(self.algorithm, self.state).reconsider(done, checkpoint)
        total = self.state.step if self.state.ended_by else self._total_steps()
        is_finished = not self.checkpoints.damaged and resuming.is_finished(self.folder, fresh, total, checkpoint)
        will_train = self.state.step < total and not is_finished
        if checkpoint and not is_finished:
            log.info("resuming from %s", checkpoint)
        self.state = resuming.with_this_commands_settings(self.state, fresh, will_train)
        self.ending = EarlyEnd(self.algorithm, self.state)
        if self.state.ended_by:
            way = "raise its patience" if self.state.ended_by == EARLY_STOPPING else "leave that callback out"
            log.info("%s has ended the run, so nothing is trained; to go on, %s", self.state.ended_by, way)
        elif (checkpoint or done) and not will_train:
            log.info("the run is at its limit, so nothing is trained; to go on, raise %s", self.settings.limit_keys)
        if done and is_finished:
            self.ranks.first_does(lambda: write_missing_archive(self.folder))
            return finished(self.folder, self.state if self.state.step == done.step else done, self.ranks)
        if self.stop.is_signalled():
            return self._stopped(total)
        try:
            self._start(checkpoint, total)
        except Signalled:
            self.stop.check()
            return self._stopped(total)

        self.ranks.first_does(self._begin_writing)
        try:
            result = self._finish(total)
        except BaseException as error:
            if self.page:
                self.page.fail(error)
            raise
        if self.page:
            self.page.end(result.stopped, self.state.step, total)
        return result

    def _begin_writing(self) -> None:
        """Make the first writes to the run's folder, on rank 0. A command refused before this leaves no trace."""
        folder, settings, adapter = self.folder, self.state.settings, self.settings.model.peft.restore_from_path
        folder.begin(self.algorithm.source.files.location, adapter and HubFolder(adapter, "adapter").location, settings)
        self.checkpoints.set_damaged_aside()
        defaults = default_settings(self.settings).model_dump(mode="json")
        self.page = LiveReport(folder.path, settings, defaults, folder.is_held)

    def _finish(self, total: int) -> Result:
        """Train and export."""
        state, manager = self.state, self.settings.exp_manager
        if self.stop.by_signal:  # signalled during `look_ahead`: save the work that it has done
            self._save(is_last=True)
            return self._stopped(total)
        first_step = state.step
        with self._explaining_divergence(), self.checkpoints.finishing(), ExitStack() as stack:
            stack.enter_context(self._saving_if_a_reward_fails())
            if self.ranks.is_first:
                self.logs = open_logs(self.folder.path, state.step + (state.unlogged is None), manager, state.settings)
            for each in self.logs:
                stack.callback(each.close)
            if state.unlogged is not None:
                self._record(state.metrics, state.unlogged, validate=True)
                if self._is_new_best() or (state.ended_by and state.unlogged is None):
                    self._save(is_last=bool(state.ended_by))
            if not self.stop.is_signalled():
                self._train(total)
            if state.step == first_step:
                self.divergence.check_weights()  # no step ran, so the checkpoint's weights are still unchecked

        is_unfinished = (state.step < total and not state.ended_by) or self.stop.by_signal
        # Without checkpoints, what has been trained would be lost unless it is exported.
        if is_unfinished and (manager.create_checkpoint_callback or state.step == first_step):
            return self._stopped(total)
        if stopped := self.stop.reason if is_unfinished else None:
            log.info("stopped by %s at step %d of %d", stopped, state.step, total)
        if state.ended_by and state.step < total:
            log.info("ended by %s at step %d of %d", state.ended_by, state.step, total)
        export(self.algorithm, self.folder, state, self._load_best())
        return finished(self.folder, state, self.ranks, stopped)

    def _is_new_best(self) -> bool:
        """Whether the step that was just validated needs a checkpoint for `save_best_model`."""
        is_wanted = self.checkpoints.keep.save_best_model and self.state.unlogged is None
        return is_wanted and not self.divergence.is_in_doubt and self.checkpoints.is_new_best(self.state.metrics)

    def _load_best(self) -> RunState | None:
        """With `save_best_model`, put the best checkpoint's weights into the policy, and return that step's state."""
        if not (checkpoint := self.checkpoints.keep.save_best_model and self.checkpoints.best()):
            return None
        if (best := read_state(checkpoint)).step != self.state.step:
            self.checkpoints.load(checkpoint, best, {"model": self.algorithm.checkpointed["model"]})
        return best

    @contextmanager
    def _explaining_divergence(self) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            steps, rate = self.checkpoints.wait(), getattr(self.settings, error.role, self.settings.model).optim.lr
            place = f"goes on from its last good checkpoint, of step {steps[-1]}" if steps else "starts again"
            raise AlignerError(
                f"the run has diverged at step {self.state.step}: {error}. These weights were not saved. Check the "
                f"data, or repeat the command with {error.role}.optim.lr well below {rate:g}, and the run {place}"
            ) from None

    @contextmanager
    def _saving_if_a_reward_fails(self) -> Iterator[None]:
        """Save the last completed step if a reward fails. If it failed in validation, the resumed run redoes that."""
        try:
            yield
        except AlignerError as error:
            step, has_checkpoints = self.state.step, self.settings.exp_manager.create_checkpoint_callback
            if error.is_from_reward and has_checkpoints and step and not self._is_half_updated:
                self.divergence.check_weights()
                try:
                    if step not in self.checkpoints.wait():
                        self._save(is_last=True)
                        self.checkpoints.wait()  # a rank that exited before rank 0 published it would end the job
                    log.info("step %d is saved; once the failure below is fixed, repeat the command to go on", step)
                except (AlignerError, OSError) as failure:
                    log.warning("step %d could not be saved: %s", step, failure)
            raise

    def _stopped(self, total: int) -> Result:
        return stopped_early(self.folder.path, self.state.step, self.state.metrics, str(self.stop.reason), total)

    def _start(self, checkpoint: Path | None, total: int) -> None:
        algorithm, state = self.algorithm, self.state
        algorithm.start(list(self.order.sizes(total)))
        resuming.check_started_models(algorithm, state, checkpoint)
        state.export_notes = export_notes(algorithm)
        if checkpoint:  # release 0.1.0 saved the reference, without a fingerprint, so its copy is the one to keep
            algorithm.checkpointed |= {role: each for role, each in algorithm.models.items() if role in state.counters}
        if state.step < total:
            report_length_cap(self.settings, algorithm.source)
            log.info("%s", describe_rates(self.settings, algorithm.default_rates(self.settings, algorithm.given)))
            held = [
                (role, engine.source.info, bool(engine.training)) for role, engine in algorithm.checkpointed.items()
            ]
            log.info("%s", describe_disk(self.settings, held, algorithm.dtype, self.folder.path))
        max_skipped = self.settings.loop.max_skipped_updates
        self.divergence = DivergenceCheck(algorithm.checkpointed, self.ranks, max_skipped, algorithm.chance_loss)
        self.divergence.note_start(state.metrics)
        saved = read_saved_tensors(checkpoint) if checkpoint else {}
        self.stop.reason, algorithm.should_stop = None, self.stop.check
        algorithm.look_ahead(self._batches_ahead(total - state.step), saved)
        # A job always takes at least one step, so that it makes progress. If the time limit interrupted `look_ahead`,
        # finish the part of it which that step and its validation need.
        if self.stop.reason == TIME_LIMIT:
            algorithm.should_stop = self.stop.is_signalled
            algorithm.look_ahead(self._batches_ahead(min(total - state.step, 1)), algorithm.saved_tensors())
        if checkpoint:
            self.checkpoints.load(checkpoint, state, algorithm.checkpointed)

    def _batches_ahead(self, steps: int) -> Iterator[Sequence[Any]]:
        yield from islice(self._upcoming(self.state.position), max(steps, 0))
        yield from (items for _, items in self._validation_sets())

    def _total_steps(self) -> int:
        steps, epochs = self.settings.limits()
        by_epochs = None if epochs is None else self.state.step + self.order.steps_left(self.state.position, epochs)
        return min(limit for limit in (steps, by_epochs) if limit is not None)

    def _batches(self, start: Position) -> Iterator[tuple[Sequence[Any], Position]]:
        items = self.algorithm.datasets["train"].items
        return ((Lazy(items.__getitem__, indices), after) for indices, after in self.order.batches(start))

    def _upcoming(self, start: Position) -> Iterator[Sequence[Any]]:
        yield from (batch for batch, _ in self._batches(start))

    def _is_due(self, interval: int | float) -> bool:
        if isinstance(interval, float) and interval:
            interval = max(int(interval * self.order.steps_per_epoch + 1e-9), 1)
        return bool(interval) and self.state.step % interval == 0

    @property
    def _save_interval(self) -> int | float:
        loop = self.settings.loop
        return loop.val_check_interval if loop.save_interval is None else loop.save_interval

    def _train(self, total: int) -> None:
        state, loop = self.state, self.settings.loop
        batches = self._batches(state.position)
        with progress(self.settings.section, state.step, total, self.ranks.is_first) as advance:
            while state.step < total and not state.ended_by:
                report, metrics = self._step(*next(batches), is_last=state.step + 1 == total)
                advance(state.step, metrics)
                self.folder.confirm()
                self.checkpoints.raise_failure()
                self.ending.tell("on_step", metrics)
                stops, ends = self.stop.check(), state.step == total or bool(state.ended_by)
                is_due = self._is_due(self._save_interval) and not self.divergence.is_in_doubt
                saves = is_due or (ends and loop.save_interval != 0)
                validate = saves or ends or self._is_due(loop.val_check_interval) or self.stop.reason == TIME_LIMIT
                if validate or stops:
                    self.divergence.check_weights()
                self._record(metrics, report.examples, validate)
                stops = stops or self.stop.is_signalled()  # a signal may have arrived during validation
                if saves or stops or state.ended_by or (validate and self._is_new_best()):
                    self._save(is_last=stops or ends or bool(state.ended_by))
                if stops:
                    return
                if self.page and not ends:
                    self.page.refresh(state.step, total)

    def _save(self, is_last: bool) -> None:
        """Save a checkpoint. The last one is written synchronously: no training is left to overlap it with.

        If a callback has `on_save`, all are written synchronously, so that it finds the files complete.
        """
        algorithm, settings = self.algorithm, self.settings.exp_manager
        if settings.create_checkpoint_callback:
            is_awaited = is_last or "on_save" in algorithm.given.hooks
            in_background = settings.checkpoint_callback_params.async_save and not is_awaited
            with algorithm.timed("checkpoint"):  # this step is logged already, so the time counts in the next one
                kept = self.checkpoints.wait()
                self.folder.confirm()
                algorithm.before_save(self.folder.path, self.state.step, kept)
                self.checkpoints.save(self.state, algorithm.checkpointed, algorithm.saved_tensors(), in_background)
            self.ending.tell("on_save", self.checkpoints.path(self.state.step))

    def _updates(self) -> list[int]:
        return [engine.counters.updates for engine in self.algorithm.checkpointed.values()]

    def _step(self, items: Sequence[Any], after: Position, is_last: bool) -> tuple[Report, Metrics]:
        state, started = self.state, time.perf_counter()
        updates = self._updates()
        try:
            report = self.algorithm.step(Step(state.step + 1, items, partial(self._upcoming, after), state.position))
        except AlignerError:
            self._is_half_updated = self._updates() != updates
            raise
        state.step += 1
        state.consumed_samples += len(items)
        state.position = after
        if (device := self.algorithm.world.device).type == "cuda":  # wait for queued kernels, to time them too
            torch.cuda.current_stream(device).synchronize()
        seconds = time.perf_counter() - started + report.earlier_seconds
        self.divergence.check_updates(state.step, report.metrics.get("loss", math.nan), is_last)
        metrics = {
            **report.metrics,
            **self.algorithm.stopwatch.take(),
            "step_time": seconds,
            "tokens_per_second": report.tokens / seconds,
            "consumed_samples": state.consumed_samples,
            "epoch": self.order.epochs_done(state.position),
        }
        return report, {name if "/" in name else f"train/{name}": value for name, value in metrics.items()}

    def _record(self, metrics: Metrics, trained: Sequence[Example], validate: bool) -> None:
        """Validate if asked to, and log the step. If a signal comes while validation is due, a resume does both."""
        state, examples, seconds = self.state, {"train": trained}, 0.0
        state.metrics, state.unlogged = _finite(metrics), list(trained)
        for name, items in self._validation_sets() if validate else ():
            if self.stop.is_signalled() and self.settings.exp_manager.create_checkpoint_callback:
                return
            with self.algorithm.timed("validation"):
                report = self.algorithm.validate(items)
            seconds += sum(self.algorithm.stopwatch.take().values())  # includes the phases timed inside validation
            metrics = (
                metrics | {f"{name}/{key}": value for key, value in report.metrics.items()} | {"val/time": seconds}
            )
            examples[name] = report.examples
            shown = [f"{key} {value:.4f}" for key, value in report.metrics.items() if not _DETAIL.search(key)]
            log.info("%s at step %d: %s", name, state.step, "  ".join(shown))
        if state.step <= 1:
            self.settings.exp_manager.check_monitors(metrics)
        state.metrics, state.unlogged = _finite(metrics), None
        for each in self.logs if metrics else ():
            each.write(state.step, state.metrics, {split: rows for split, rows in examples.items() if rows})
        if state.step:
            self.divergence.check_validation(metrics)
        else:
            self.divergence.note_start(state.metrics)
        if validate:
            self.ending.validated(self._is_due(self.settings.loop.val_check_interval), has_sets=len(examples) > 1)

    def _validation_sets(self) -> Iterator[tuple[str, Sequence[Any]]]:
        data, loop = self.settings.model.data, self.settings.loop
        size = data.validation_batch_size or self.algorithm.batch_size
        for split, dataset in self.algorithm.datasets.items():
            rows = rows_within(len(dataset.items), size, loop.limit_val_batches, data.validation_drop_last)
            if split != "train" and rows and loop.val_check_interval:
                order = shuffled(len(dataset.items), self.settings.model.seed if data.validation_shuffle else None)
                yield "val" if split == "validation" else f"val/{split}", Lazy(dataset.items.__getitem__, order[:rows])
