"""The training loop, which every algorithm shares."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nemo_aligner.config.settings import leaves
from nemo_aligner.console import log
from nemo_aligner.data.order import DataOrder, Position, rows_within
from nemo_aligner.data.store import Lazy
from nemo_aligner.errors import AlignerError, InputError
from nemo_aligner.losses.base import Metrics
from nemo_aligner.models.lora import describe_adapters
from nemo_aligner.training.algorithm import Algorithm, Example, Report, Step
from nemo_aligner.training.checkpoints import Checkpoints, RunState, read_saved_tensors, read_state
from nemo_aligner.training.export import export
from nemo_aligner.training.folder import refuse_other_algorithm, write_settings
from nemo_aligner.training.logs import Log, open_logs
from nemo_aligner.training.progress import progress
from nemo_aligner.training.settings import RunSettings

# Validation metrics that go to the logs, but not to the console.
_DETAIL = re.compile(r"^(rewards_|rollout_size|fraction_|global_)|_lengths?$")


@dataclass(frozen=True)
class Result:
    out: Path
    """The run's folder."""
    model: Path | None
    """The exported model, or None if the run stopped at its time limit."""
    step: int
    metrics: Metrics
    """Those of the last step."""


class Loop:
    def __init__(self, algorithm: Algorithm[Any, Any], folder: Path, deadline: float) -> None:
        self.algorithm, self.folder, self.deadline = algorithm, folder, deadline
        self.settings: RunSettings = algorithm.settings
        self.ranks = algorithm.world.group
        loop, data, train = self.settings.loop, self.settings.model.data, algorithm.datasets["train"]
        if len(set(self.ranks.gather_objects(tuple(each.fingerprint for each in algorithm.datasets.values())))) > 1:
            raise InputError("the ranks have read different rows; give every node the same data files")
        seed = self.settings.model.seed if data.shuffle else None
        self.order = DataOrder(
            len(train.items), algorithm.batch_size, loop.limit_train_batches, data.drop_last, seed, train.shares
        )
        self.checkpoints = Checkpoints(folder, self.settings.exp_manager, self.ranks)
        self.state = RunState(self.settings.section, train.fingerprint, self.settings.model_dump(mode="json"))
        self.logs: list[Log] = []

    def run(self) -> Result:
        checkpoint = self.ranks.from_first(self.checkpoints.to_resume())
        if checkpoint:
            self._take_up(checkpoint)
        elif self.ranks.is_first:
            refuse_other_algorithm(self.folder, self.settings.section)
        state, total = self.state, self._total_steps()
        if checkpoint and state.step >= total:
            log.info(
                "step %d is at the run's limit, so nothing is trained; to go on, raise %s",
                state.step,
                self.settings.limit_keys,
            )
        self._start(checkpoint, total)

        with ExitStack() as stack:
            if self.ranks.is_first:
                write_settings(self.folder, state.settings)
                self.logs = open_logs(self.folder, state.step + 1 if checkpoint else 0, self.settings)
            for each in self.logs:
                stack.callback(each.close)
            if not checkpoint:
                self._record({}, {}, validate=True)
            self._train(total)

        resumable = state.step < total and self.settings.exp_manager.create_checkpoint_callback
        if state.step < total:
            advice = "; repeat the command to go on" if resumable else ""
            log.info("stopped at the time limit, at step %d of %d%s", state.step, total, advice)
        return Result(
            self.folder, None if resumable else export(self.algorithm, self.folder), state.step, state.metrics
        )

    def _take_up(self, checkpoint: Path) -> None:
        saved, fresh = read_state(checkpoint), self.state
        if saved.algorithm != fresh.algorithm:
            raise InputError(
                f"{checkpoint} is from a run of {saved.algorithm}, not {fresh.algorithm}; give a new --out"
            )
        if saved.data_fingerprint != fresh.data_fingerprint:
            raise InputError(
                f"the training data has changed since {checkpoint} was saved, so the run's place in it is lost. "
                "Restore the data and length limit to resume, or give a new --out to train on this data"
            )
        log.info("resuming from %s", checkpoint)
        before, now = dict(leaves(saved.settings)), dict(leaves(fresh.settings))
        # A key that the checkpoint's version did not have is no change, but one under a section that was null is.
        known = [key for key in now if key in before or key.rpartition(".")[0] in before]
        changes = [f"{key}: {before.get(key)} -> {now[key]}" for key in known if before.get(key) != now[key]]
        if changes:
            log.warning("the weights are the checkpoint's, but these settings have changed: %s", "; ".join(changes))
        saved.settings = fresh.settings
        self.state = saved

    def _start(self, checkpoint: Path | None, total: int) -> None:
        algorithm, state = self.algorithm, self.state
        algorithm.start(list(self.order.sizes(total)))
        for role, source in algorithm.rereads.items():
            fingerprint = source.fingerprint()
            if state.model_fingerprints.setdefault(role, fingerprint) != fingerprint:
                raise InputError(
                    f"{checkpoint} does not hold the {role}'s pretrained weights, and {source.files.name} is not the "
                    "model that its run read them from. Restore that model to resume, or give a new --out"
                )
        for role, engine in algorithm.engines.items():
            adapters = describe_adapters(engine.source.spec)
            if role != "reference" and state.adapters.setdefault(role, adapters) != adapters:
                raise InputError(
                    f"the {role} in {checkpoint} has {state.adapters[role]}, but the settings ask for {adapters}. "
                    "Restore the peft keys to resume, or give a new --out"
                )
        training = islice(self._upcoming(state.position), max(total - state.step, 0))
        batches = chain(training, (items for _, items in self._validation_sets()))
        algorithm.look_ahead(batches, read_saved_tensors(checkpoint) if checkpoint else {})
        if checkpoint:
            self.checkpoints.load(checkpoint, state, algorithm.engines)

    def _total_steps(self) -> int:
        steps, epochs = self.settings.limits()
        by_epochs = None if epochs is None else self.state.step + self.order.steps_left(self.state.position, epochs)
        return min(limit for limit in (steps, by_epochs) if limit is not None)

    def _batches(self, start: Position) -> Iterator[tuple[Sequence[Any], Position]]:
        items = self.algorithm.datasets["train"].items
        return (([items[index] for index in indices], after) for indices, after in self.order.batches(start))

    def _upcoming(self, start: Position) -> Iterator[Sequence[Any]]:
        items = self.algorithm.datasets["train"].items
        yield from (Lazy(items.__getitem__, indices) for indices, _ in self.order.batches(start))

    def _is_due(self, interval: int | float) -> bool:
        if isinstance(interval, float) and interval:
            interval = max(int(interval * self.order.steps_per_epoch + 1e-9), 1)
        return bool(interval) and self.state.step % interval == 0

    def _train(self, total: int) -> None:
        state, loop = self.state, self.settings.loop
        save_interval = loop.val_check_interval if loop.save_interval is None else loop.save_interval
        batches = self._batches(state.position)
        with progress(self.settings.section, state.step, total, self.ranks.is_first) as advance:
            while state.step < total:
                report, metrics = self._step(*next(batches), is_last=state.step + 1 == total)
                advance(state.step, metrics)
                out_of_time = self.ranks.from_first(time.monotonic() >= self.deadline)
                ends = state.step == total or out_of_time
                saves = out_of_time or self._is_due(save_interval) or (ends and loop.save_interval != 0)
                validate = saves or ends or self._is_due(loop.val_check_interval)
                self._record(metrics, {"train": report.examples}, validate)
                if saves and self.settings.exp_manager.create_checkpoint_callback:
                    self.algorithm.before_save(self.folder, state.step, self.checkpoints.steps())
                    saved = self.checkpoints.save(state, self.algorithm.engines, self.algorithm.saved_tensors())
                    log.info("saved %s", saved)
                if out_of_time:
                    return

    def _step(self, items: Sequence[Any], after: Position, is_last: bool) -> tuple[Report, Metrics]:
        state, started = self.state, time.perf_counter()
        state.step += 1
        state.consumed_samples += len(items)
        report = self.algorithm.step(Step(state.step, items, self._upcoming(after), state.position))
        state.position = after
        seconds = time.perf_counter() - started + report.earlier_seconds
        for role, engine in self.algorithm.engines.items():
            skipped = engine.counters.skipped_in_a_row
            if skipped >= self.settings.loop.max_skipped_updates or (
                skipped and is_last and not engine.counters.applied
            ):
                raise AlignerError(
                    f"step {state.step}: the {role}'s loss or gradient was not finite in {skipped} update(s) in a row. "
                    "None reached the weights or a checkpoint. Lower the learning rate, or check the model and data"
                )
            if skipped:
                log.warning(
                    "step %d: the %s's loss or gradient is not finite, so the update is skipped", state.step, role
                )
        metrics = {
            **report.metrics,
            "step_time": seconds,
            "tokens_per_second": report.tokens / seconds,
            "consumed_samples": state.consumed_samples,
            "epoch": self.order.epochs_done(state.position),
        }
        return report, {name if "/" in name else f"train/{name}": value for name, value in metrics.items()}

    def _record(self, metrics: Metrics, examples: dict[str, Sequence[Example]], validate: bool) -> None:
        for name, items in self._validation_sets() if validate else ():
            report = self.algorithm.validate(items)
            metrics = metrics | {f"{name}/{key}": value for key, value in report.metrics.items()}
            examples = examples | {name: report.examples}
            shown = [f"{key} {value:.4f}" for key, value in report.metrics.items() if not _DETAIL.search(key)]
            log.info("%s at step %d: %s", name, self.state.step, "  ".join(shown))
        if self.state.step <= 1:
            self.checkpoints.check_monitor(metrics)
        self.state.metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        for each in self.logs if metrics else ():
            each.write(self.state.step, self.state.metrics, {split: rows for split, rows in examples.items() if rows})

    def _validation_sets(self) -> Iterator[tuple[str, Sequence[Any]]]:
        data, loop = self.settings.model.data, self.settings.loop
        size = data.validation_batch_size or self.algorithm.batch_size
        for split, dataset in self.algorithm.datasets.items():
            rows = rows_within(len(dataset.items), size, loop.limit_val_batches, data.validation_drop_last)
            if split != "train" and rows and loop.val_check_interval:
                yield "val" if split == "validation" else f"val/{split}", dataset.items[:rows]
