"""A run's folder: choosing it, claiming it, and putting the run's settings and results into it."""

import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import yaml

from nemo_aligner.console import log
from nemo_aligner.disk.atomic import drafting, has_content, publish, remove_drafts, sole_writer, write_file
from nemo_aligner.disk.lease import holding, own_lease, rival_of
from nemo_aligner.errors import AlignerError, InputError
from nemo_aligner.models.small_files import SMALL_FILE
from nemo_aligner.parallel.group import Group
from nemo_aligner.runs.checkpoints import remove_unfinished_checkpoints, saved_checkpoints
from nemo_aligner.runs.names import ADAPTER, CONFIG, EARLIER, MODEL, REPLACED
from nemo_aligner.runs.ownership import refuse_foreign_files, refuse_own_inputs
from nemo_aligner.runs.record import RunRecord, read_record, write_record
from nemo_aligner.runs.settings import ExperimentSettings
from nemo_aligner.runs.state import DamagedState, RunState, read_state

_WEIGHTS = re.compile(r".*\.(safetensors|bin|gguf|onnx(_data)?|pth?|ckpt|h5|msgpack|nemo|engine)(\.index\.json)?")


def named_folder(settings: ExperimentSettings, algorithm: str) -> Path | None:
    """The run folder that the settings name. None if they name none, in which case each run gets a new one."""
    if settings.explicit_log_dir or settings.exp_dir:
        return Path(settings.explicit_log_dir or f"{settings.exp_dir}/{settings.name or algorithm}").expanduser()
    return None


def new_folder(name: str) -> Path:
    return _unused(Path(f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"))


def check_folder(path: Path, algorithm: str, inputs: Iterable[Path] = (), archive: str | None = None) -> None:
    """Refuse a folder that this run must not write to. Nothing is changed. `archive` is relative to the folder."""
    record = read_record(path)
    refuse_foreign_files(path, record, archive)
    if record and record.algorithm != algorithm and (_has_export(path) or saved_checkpoints(path)):
        raise InputError(f"{path} holds a run of {record.algorithm}, not {algorithm}; give a new --out")
    refuse_own_inputs(path, inputs)


def newest_state(folder: Path | None, branch_point: str | None) -> RunState | None:
    """The saved state that a command would resume from, if any. Damaged checkpoints are skipped silently."""
    for checkpoint in (saved_checkpoints(folder)[::-1] if folder else []) or [Path(x) for x in [branch_point] if x]:
        with suppress(DamagedState):
            return read_state(checkpoint)
    record = read_record(folder) if folder else None
    return record.exported if folder and record and _has_export(folder) else None


class RunFolder:
    """A folder that this job has claimed. Only the first rank calls the methods that write."""

    def __init__(self, path: Path, record: RunRecord, archive: str | None) -> None:
        self.path, self.record, self.model = path, record, path / MODEL
        self._archive = archive
        self.exported = record.exported if _has_export(path) else None
        """The run's state when it last exported. None if neither `model/` nor `adapter/` is there."""

    def is_held(self) -> bool:
        return own_lease(self.path).exists()

    def confirm(self) -> None:
        """Raise if this job no longer holds the folder. After a long suspension, another job may have taken it over."""
        if not self.is_held():
            raise AlignerError(f"{self.path} was removed, or another job has taken it over, so this one stops")

    def begin(self, model: str, adapter: str | None, settings: dict[str, Any] | None) -> None:
        """Mark the folder as this run's, and remove unfinished writes. An existing export keeps its config.yaml."""
        remove_drafts(self.path, "|".join(map(re.escape, REPLACED)))
        remove_unfinished_checkpoints(self.path)
        self.record = replace(self.record, model=model, adapter=adapter)
        write_record(self.path, self.record)
        if settings and not self.exported:
            _write_settings(self.path, settings)

    @contextmanager
    def exporting(self, state: RunState, names: Sequence[str]) -> Iterator[dict[str, Path]]:
        """Yield an empty draft folder for each name, and publish the drafts under those names when the block ends.

        `model` must be the last name, since its presence marks the run as exported.
        """
        self.confirm()
        with ExitStack() as stack:
            # A symlink to an empty folder sends the export there, for example to a larger disk.
            targets = {x: self.path / x if has_content(self.path / x) else (self.path / x).resolve() for x in names}
            drafts = {name: stack.enter_context(drafting(target)) for name, target in targets.items()}
            for draft in drafts.values():
                draft.mkdir()
            yield drafts
            earlier = self._set_aside()
            self.record, self.exported = replace(self.record, exported=state, archive=None), state
            write_record(self.path, self.record)
            _write_settings(self.path, state.settings)
            for name, draft in drafts.items():
                publish(draft, targets[name])
                if earlier:
                    _copy_added_files(earlier / name, targets[name])
                log.info("wrote %s", self.path / name)

    def missing_archive(self) -> Path | None:
        """Record and return the path for a `.nemo` archive of the export, if one is wanted and is not there yet."""
        if not self._archive or (self.path / self._archive).exists():
            return None
        self.record = replace(self.record, archive=self._archive)
        write_record(self.path, self.record)
        return self.path / self._archive

    def _set_aside(self) -> Path | None:
        """Move the previous export, with its record and config, to a folder under `earlier/`. Returns that folder."""
        results = [self.path / x for x in (MODEL, ADAPTER, self.record.archive) if x and has_content(self.path / x)]
        if not results:
            return None
        step = self.record.exported.step_of_weights if self.record.exported else 0
        earlier = _unused(self.path / EARLIER / f"step_{step:08}")
        earlier.mkdir(parents=True)
        write_record(earlier, self.record)
        if self.record.exported:
            _write_settings(earlier, self.record.exported.settings)
        for path in results:
            if path.is_symlink():
                (earlier / path.name).symlink_to(path.resolve())
                path.unlink()
            else:
                path.rename(earlier / path.name)
        log.info("the model of step %d is now in %s", step, earlier)
        return earlier


@contextmanager
def claim_folder(
    settings: ExperimentSettings, algorithm: str, ranks: Group, archive: str | None = None
) -> Iterator[RunFolder]:
    """Claim the run's folder, so that no other job can while any rank is in the block. Collective.

    A new folder that stays empty is removed afterwards.
    """
    with ExitStack() as stack:

        def claim() -> RunFolder:
            path = named_folder(settings, algorithm) or new_folder(settings.name or algorithm)
            try:
                _lock(path, stack)
            except OSError as error:
                raise InputError(
                    f"cannot write to the run folder {path}: {error.strerror}; give another --out"
                ) from None
            check_folder(path, algorithm, archive=archive)
            record = read_record(path) or RunRecord(algorithm)
            return RunFolder(path, replace(record, algorithm=algorithm), archive)

        folder = ranks.first_does(claim)
        if False in (sees := ranks.gather_objects(own_lease(folder.path).parent.is_dir())):
            raise InputError(f"rank {sees.index(False)} cannot see {folder.path}; give an --out that all nodes share")
        if not ranks.is_first:
            stack.enter_context(holding(own_lease(folder.path)))
        yield folder


def _lock(path: Path, stack: ExitStack) -> None:
    """Take a file lock and a lease. Both are needed: some cluster file systems have no locks, or only per-node ones."""

    def refuse(rival: str = "") -> None:
        raise InputError(
            f"another job is writing to {path}{rival and f' ({rival})'}; wait for it, or give another --out"
        )

    lease = own_lease(path)
    stack.callback(_remove_if_empty, list(takewhile(lambda each: not each.exists(), lease.parents)))
    lease.parent.mkdir(parents=True, exist_ok=True)
    stack.enter_context(sole_writer(path / "run", refuse))
    if rival := rival_of(lease):
        refuse(rival)
    stack.enter_context(holding(lease))


def _remove_if_empty(folders: Iterable[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _unused(path: Path) -> Path:
    names = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in count(1))
    return next(each for each in names if not os.path.lexists(each))


def _has_export(folder: Path) -> bool:
    return has_content(folder / MODEL) or has_content(folder / ADAPTER)


def _write_settings(folder: Path, settings: dict[str, Any]) -> None:
    write_file(folder / CONFIG, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())


def _copy_added_files(earlier: Path, export: Path) -> None:
    """Copy files that the user added to the earlier export, such as a licence, but no form of its weights."""
    for path in earlier.rglob("*"):
        name = path.relative_to(earlier).as_posix()
        if path.is_file() and not (_WEIGHTS.fullmatch(name) or SMALL_FILE.fullmatch(name) or (export / name).exists()):
            (export / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, export / name)
