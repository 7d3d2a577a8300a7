"""A run's folder: choosing it, locking it, and changing it so that a crash leaves it whole."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError

from nemo_aligner.errors import AlignerError, InputError
from nemo_aligner.parallel.group import Group
from nemo_aligner.training.settings import ExperimentSettings

_UNFINISHED = ".unfinished-"


@contextmanager
def claim_folder(settings: ExperimentSettings, algorithm: str, ranks: Group) -> Iterator[Path]:
    """Collective. The folder exists, and no other job can claim it until the block ends."""
    if not ranks.is_first:
        yield ranks.from_first(Path())
        return
    folder = _choose(settings, algorithm)
    if not (folder / ".lock").exists() and (
        taken := [p for p in ("model", "adapter", "config.yaml") if (folder / p).exists()]
    ):
        raise InputError(f"{folder} is not a run's folder, and its {taken[0]} would be replaced; give another --out")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise InputError(f"cannot write to the run folder {folder}: {error.strerror}; give another --out") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another job is writing to {folder}; wait for it, or give another --out") from None
        except OSError:
            pass  # some cluster file systems have no locks
        for leftover in (*folder.glob(f"{_UNFINISHED}*"), *folder.glob(f"checkpoints/{_UNFINISHED}*")):
            shutil.rmtree(leftover)
        yield ranks.from_first(folder)


def write_settings(folder: Path, settings: dict[str, Any]) -> None:
    draft = folder / ".config.yaml"
    draft.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")
    draft.replace(folder / "config.yaml")


def refuse_other_algorithm(folder: Path, algorithm: str) -> None:
    """A run that saved no checkpoint starts over in its folder, but must not replace another stage's model."""
    config = folder / "config.yaml"
    if (
        (folder / "model").exists()
        and config.exists()
        and algorithm not in yaml.safe_load(config.read_bytes())["trainer"]
    ):
        raise InputError(f"{folder} holds the model of a run that was not {algorithm}; give a new --out")


def _choose(settings: ExperimentSettings, algorithm: str) -> Path:
    name = settings.name or algorithm
    if settings.explicit_log_dir or settings.exp_dir:
        return Path(settings.explicit_log_dir or f"{settings.exp_dir}/{name}").expanduser()
    return new_folder(name)


def new_folder(name: str) -> Path:
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    return next(path for n in count(1) if not (path := Path(f"{stem}-{n}" if n > 1 else stem)).exists())


def staging_for(target: Path) -> Path:
    return target.with_name(_UNFINISHED + target.name)


def discard(folder: Path) -> None:
    """Remove a folder so that no crash leaves half of it under its name."""
    if folder.exists():
        shutil.rmtree(folder.rename(folder.with_name(f"{_UNFINISHED}old-{folder.name}")))


@contextmanager
def writing(target: Path, publishes: bool = True) -> Iterator[Path]:
    """A folder to fill, which becomes `target` all at once. Of the ranks that fill it, one `publishes` it."""
    staging = staging_for(target)
    try:
        staging.mkdir(parents=True, exist_ok=True)
        yield staging
        if publishes:
            for path in (*staging.iterdir(), staging):
                _flush(path)
            discard(target)
            staging.rename(target)
            _flush(target.parent)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(staging, ignore_errors=True)
        free = shutil.disk_usage(next(path for path in target.parents if path.exists())).free
        raise AlignerError(
            f"cannot write {target}: {getattr(error, 'strerror', None) or error} ({free / 1e6:,.1f} MB free on its "
            "disk). Earlier checkpoints are whole: free some space and repeat the command"
        ) from None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # not every file system can sync a folder
            raise
    finally:
        os.close(descriptor)
