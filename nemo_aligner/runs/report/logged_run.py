"""Reads a run's logs, even while they are being written."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from nemo_aligner.config.settings import leaves
from nemo_aligner.errors import InputError
from nemo_aligner.runs.names import CONFIG, METRICS, SAMPLES
from nemo_aligner.runs.report.curve import Curve, Logged
from nemo_aligner.runs.report.numbers import as_number
from nemo_aligner.runs.report.samples import Samples
from nemo_aligner.runs.settings import Monitor

FILES = (CONFIG, METRICS, SAMPLES)


class LoggedRun:
    """A run's settings, curves and samples, read incrementally. Its memory does not grow with the number of steps."""

    def __init__(self, folder: Path, name: str, settings: dict[str, Any]) -> None:
        self.folder, self.name, self.settings = folder, name, dict(leaves(settings))
        self.step = 0
        self.status = ""
        """How the run ended, if it is a job of the sweep that is being run."""
        self.curves: dict[str, Curve] = {}
        self.samples: dict[str, Samples] = defaultdict(Samples)
        self.unreadable: Counter[str] = Counter()
        """The number of lines that could not be parsed, by file name."""
        self._offsets: Counter[str] = Counter()
        self._occasions: Counter[str] = Counter()

    @property
    def algorithm(self) -> str:
        """The algorithm's name, taken from the only section under `trainer`."""
        paths = (key.split(".") for key in self.settings)
        return next((path[1] for path in paths if path[0] == "trainer" and len(path) > 2), "")

    @property
    def monitor(self) -> Monitor:
        return Monitor.of(
            *(self.settings.get(f"exp_manager.checkpoint_callback_params.{x}") for x in ("monitor", "mode"))
        )

    def best(self) -> tuple[str, Logged] | None:
        """The metric that ranks the run's checkpoints, and its best reading. None if it was never logged."""
        if name := self.monitor.among(self.curves):
            return name, self.curves[name].highest if self.monitor.sign > 0 else self.curves[name].lowest
        return None

    def catch_up(self) -> None:
        """Read the lines that have been added since the last call."""
        for step, line in self._new_lines(METRICS):
            self.step = max(self.step, step)
            prefixes = {name: name.partition("/")[0] for name in line}
            self._occasions.update(set(prefixes.values()))
            for name, prefix in prefixes.items():
                if (value := as_number(line[name])) is None:
                    continue
                if name in self.curves:
                    self.curves[name].add(Logged(step, value), self._occasions[prefix])
                else:
                    self.curves[name] = Curve(Logged(step, value), self._occasions[prefix])
        for step, line in self._new_lines(SAMPLES):
            self.samples[str(line.get("split", "train"))].add(step, line)

    def _new_lines(self, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
        path = self.folder / name
        if not path.exists():
            return
        with path.open("rb") as file:
            file.seek(self._offsets[name])
            for text in file:
                line = _parse(text)
                if line is None and not text.endswith(b"\n"):
                    return  # an incomplete line: still being written, or its writer was killed
                self._offsets[name] += len(text)
                if line is not None:
                    yield line.pop("step"), line
                elif text.strip():
                    self.unreadable[name] += 1


def _parse(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) and type(line.get("step")) is int and 0 <= line["step"] < 2**53 else None


def read_run(folder: Path, name: str) -> LoggedRun:
    config = folder / CONFIG
    try:
        settings = yaml.safe_load(config.read_bytes()) if config.exists() else {}
        if not isinstance(settings, dict):
            raise InputError(f"{config} is not a run's settings: it must be a mapping of keys to values")
        run = LoggedRun(folder, name, settings)
        run.catch_up()
    except OSError as error:
        raise InputError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{config} is not valid YAML: {' '.join(str(error).split())}") from None
    return run
