"""Saves and loads a run's checkpoints, and chooses which to resume from and which to keep."""

import difflib
import math
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path

from torch import Tensor

from nemo_aligner.console import log
from nemo_aligner.disk import checksums
from nemo_aligner.disk.atomic import discard, drafting, explaining_failure, publish, remove_drafts
from nemo_aligner.engine.base import Engine
from nemo_aligner.errors import InputError
from nemo_aligner.losses.base import Metrics
from nemo_aligner.models.export.hugging_face import save_tensors
from nemo_aligner.models.files import open_weights
from nemo_aligner.parallel.group import Group
from nemo_aligner.parallel.launch.process import side_group
from nemo_aligner.parallel.pieces import Piece
from nemo_aligner.runs.names import CHECKPOINTS
from nemo_aligner.runs.settings import ExperimentSettings, Monitor
from nemo_aligner.runs.state import DamagedState, RunState, dump_state, read_state
from nemo_aligner.runs.tensor_store import find_unreadable, load_pieces, save_pieces

# How long a failed rank waits for a background write, which may depend on ranks that have exited.
_LAST_WRITE_SECONDS = 20
_NAME = r"step_\d{8}"


def saved_checkpoints(run_folder: Path) -> list[Path]:
    """The run's checkpoint folders, oldest first."""
    return sorted(path for path in (run_folder / CHECKPOINTS).glob("step_*") if re.fullmatch(_NAME, path.name))


def checkpoint_path(run_folder: Path, step: int) -> Path:
    return run_folder / CHECKPOINTS / f"step_{step:08}"


def remove_unfinished_checkpoints(run_folder: Path) -> None:
    remove_drafts(run_folder / CHECKPOINTS, f"(lock-)?{_NAME}")


def remove_checkpoint(checkpoint: Path) -> None:
    """Delete a checkpoint, unless it is a symlink or holds files that the user added."""
    if not checkpoint.is_symlink() and not checksums.unlisted_files(checkpoint):
        discard(checkpoint)


def read_saved_tensors(checkpoint: Path) -> dict[str, Tensor]:
    path = checkpoint / "algorithm.safetensors"
    return {name: tensor.clone() for name, tensor in open_weights(path).items()} if path.exists() else {}


def _pieces(engines: Mapping[str, Engine]) -> Iterator[Piece]:
    for role, engine in engines.items():
        for piece in engine.state():
            yield replace(piece, part=replace(piece.part, name=f"{role}.{piece.part.name}"))


def find_damage(checkpoint: Path, ranks: Group) -> str | None:
    """Describe what is wrong with a checkpoint, or return None. Collective: the ranks share the reading."""
    try:
        read_state(checkpoint)
        own = checksums.find_damage(checkpoint, ranks.rank, ranks.size)
    except DamagedState as error:
        own = str(error)
    own = own or (find_unreadable(checkpoint) if ranks.is_first else None)
    return next(filter(None, ranks.gather_objects(own)), None)


class _Background:
    """A background task runner. Its thread is a daemon, unlike an executor's, so that a failed job does not wait at
    exit for ranks that have gone.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._error = error

        self.wait()
        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        """Wait for the task, for at most `seconds`, and re-raise its error if it failed."""
        if self._thread:
            self._thread.join(seconds)
        if error := self._error:
            self._error = None
            raise error


class Checkpoints:
    """Manages a run's `checkpoints/` folder. `to_resume`, `save` and `wait` are collective."""

    def __init__(self, run_folder: Path, settings: ExperimentSettings, ranks: Group) -> None:
        self.folder, self.settings, self.ranks = run_folder / CHECKPOINTS, settings, ranks
        self.keep = settings.checkpoint_callback_params
        self.monitor = Monitor.of(self.keep.monitor, self.keep.mode)
        self._background = _Background()
        self.damaged: list[Path] = []
        """The damaged checkpoints that `to_resume` skipped."""

    @cached_property
    def _side_group(self) -> Group:
        return side_group(self.ranks)

    def to_resume(self) -> Path | None:
        """The run's newest undamaged checkpoint, else `resume_from_checkpoint`, else None."""
        saved, named = self.ranks.from_first(self._saved()), self.settings.resume_from_checkpoint
        if saved and not self.settings.resume_if_exists:
            raise InputError(f"{self.folder} is not empty and exp_manager.resume_if_exists is false; give a new --out")
        if named and Path(named).resolve() in [path.resolve() for path in saved[:-1]]:
            raise InputError(f"{self.folder} has checkpoints after {named}; to branch off from it, give a new --out")
        if not (saved or named or self.settings.resume_ignore_no_checkpoint):
            raise InputError(f"{self.folder} has no checkpoint and exp_manager.resume_ignore_no_checkpoint is false")
        faults: list[str] = []
        for checkpoint in saved[::-1] or ([Path(named)] if named else []):
            if (damage := find_damage(checkpoint, self.ranks)) is None:
                for fault in faults:
                    log.warning("%s. The run goes back to %s", fault, checkpoint.name)
                return checkpoint
            faults.append(f"{checkpoint} is damaged{'' if saved else ' or not a checkpoint'}: {damage}")
            self.damaged.append(checkpoint)
        if faults:
            raise InputError("; ".join(faults) + ". There is no earlier one: restore it, or give a new --out")
        return None

    def set_damaged_aside(self) -> None:
        """Rename damaged checkpoints, so their steps can be saved again. Call on one rank, once sure to resume."""
        for checkpoint in self.damaged:
            names = (f"damaged-{checkpoint.name}{f'-{n}' if n > 1 else ''}" for n in count(1))
            aside = next(path for name in names if not (path := self.folder / name).exists())
            log.warning("%s is now %s; remove it when you have seen it", checkpoint.name, checkpoint.rename(aside))

    def load(self, checkpoint: Path, state: RunState, engines: Mapping[str, Engine]) -> None:
        """Load a checkpoint into the engines. An engine that it does not hold keeps its current weights."""
        present = {role: engine for role, engine in engines.items() if role in state.counters}
        load_pieces(checkpoint, _pieces(present))
        for role, engine in present.items():
            engine.counters = state.counters[role]
            engine.restored()

    def save(
        self, state: RunState, engines: Mapping[str, Engine], tensors: dict[str, Tensor], in_background: bool = False
    ) -> Path:
        """Write a checkpoint. A background write copies the state to the CPU first, so training can continue."""
        self._background.wait()
        state.counters = {role: engine.counters for role, engine in engines.items()}
        pieces = [piece for piece in _pieces(engines) if not piece.is_copy]
        target = self.path(state.step)
        if in_background:
            pieces = [replace(piece, data=piece.data.detach().to("cpu", copy=True)) for piece in pieces]
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            self._background.start(partial(self._write, self._side_group, target, dump_state(state), pieces, tensors))
        else:
            self._write(self.ranks, target, dump_state(state), pieces, tensors)
        return target

    def wait(self) -> list[int]:
        """Wait for any background write, and return the steps of the checkpoints on disk."""
        self._background.wait()
        return self.ranks.from_first(self.steps())

    def raise_failure(self) -> None:
        """Raise the error of a background write that has failed. Does not wait for one in progress."""
        self._background.wait(0)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Wait for any background write on leaving the block, even after an error."""
        try:
            yield
        except BaseException:
            with suppress(Exception):
                self._background.wait(_LAST_WRITE_SECONDS if self.ranks.size > 1 else None)
            raise
        self.wait()

    def _write(
        self, ranks: Group, target: Path, state: bytes, pieces: Iterable[Piece], tensors: dict[str, Tensor]
    ) -> None:
        with ExitStack() as stack, explaining_failure(target):

            def make_draft() -> Path:
                with explaining_failure(target):
                    self.folder.mkdir(parents=True, exist_ok=True)
                    (draft := stack.enter_context(drafting(target))).mkdir()
                return draft

            staging = ranks.first_does(make_draft)
            measured = ranks.gather_objects(checksums.measure(save_pieces(staging, pieces, ranks)))
            if self.ranks.is_first:
                (staging / "state.json").write_bytes(state)
                if tensors:
                    save_tensors(tensors, staging / "algorithm.safetensors")
                checksums.write(staging, measured)
                for added in checksums.unlisted_files(target):  # keep the user's files if this step is saved again
                    if not (staging / added.name).exists():
                        (shutil.copytree if added.is_dir() else shutil.copy)(added, staging / added.name)
                publish(staging, target)
        if self.ranks.is_first:
            self._prune()
        log.info("saved %s", target)

    def check_monitor(self, metrics: Metrics) -> None:
        """Refuse a `monitor` that is not logged, once other metrics with its prefix are."""
        names = [name.replace("/", "_") for name in metrics]
        monitor = self.monitor.name
        prefix = next((each for each in ("train_", "val_", "rollout_") if monitor.startswith(each)), "")
        if monitor not in names and any(name.startswith(prefix) for name in names):
            nearest = difflib.get_close_matches(monitor, names, n=1, cutoff=0)[0]
            raise InputError(
                f"exp_manager.checkpoint_callback_params.monitor={monitor} is not logged. Did you mean '{nearest}'?"
            )

    def path(self, step: int) -> Path:
        return checkpoint_path(self.folder.parent, step)

    def steps(self) -> list[int]:
        return [int(path.name.removeprefix("step_")) for path in self._saved()]

    def _saved(self) -> list[Path]:
        return saved_checkpoints(self.folder.parent)

    def _prune(self) -> None:
        def merit(checkpoint: Path) -> float:
            try:
                metrics = read_state(checkpoint).metrics
            except InputError:
                return -math.inf
            return metrics[name] * self.monitor.sign if (name := self.monitor.among(metrics)) else -math.inf

        newest_first = self._saved()[::-1]
        if self.keep.save_top_k >= 0:
            kept = {newest_first[0], *sorted(newest_first, key=merit, reverse=True)[: self.keep.save_top_k]}
            spare = newest_first[1:2] if len(kept) == 1 else []  # a fallback, in case the newest is damaged
            for checkpoint in set(newest_first) - kept - set(spare):
                remove_checkpoint(checkpoint)
