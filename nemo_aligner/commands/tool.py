"""What the commands that turn rows into JSON lines share: their settings, their launch and their output."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.nn import Module

from nemo_aligner.config.load import load_settings
from nemo_aligner.config.overrides import Override, as_overrides, literal
from nemo_aligner.config.settings import CommandSettings, Settings
from nemo_aligner.console import is_first_process, log, speak
from nemo_aligner.data.read import given_rows, is_cut_off, locate, read_file, read_rows
from nemo_aligner.data.read.python_rows import PathLike, each_value, is_arrow_dataset
from nemo_aligner.data.records import Row
from nemo_aligner.data.settings import DataSettings, FileSettings
from nemo_aligner.disk.atomic import explaining_failure, is_stream, sole_writer
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.errors import InputError
from nemo_aligner.parallel.launch.job import launch, world_size
from nemo_aligner.parallel.mesh import World
from nemo_aligner.runs.outputs import Line, append_lines, checked_output, files_named_in, making_room_for, write_lines
from nemo_aligner.training.loaded import MODEL_KEY, as_named
from nemo_aligner.training.settings import LaunchSettings, StartModel

Inputs = PathLike | Iterable[str | Sequence[int] | Mapping[str, Any]]
Overrides = Mapping[str, Any] | Sequence[str | Override]


class ReadingSettings(Settings):
    data: DataSettings = DataSettings()


class ToolSettings(CommandSettings):
    input_path: str | None = None
    """`--input`: the rows to read, as a file, glob, folder or hub data set."""
    output_path: str | None = None
    """`--output`: the file to write the JSON lines to. Unset: standard output."""
    trainer: LaunchSettings = LaunchSettings()
    model: ReadingSettings = ReadingSettings()


class InferenceModelSettings(LayoutSettings, ReadingSettings):
    pass


class InferenceSettings(ToolSettings):
    pretrained_checkpoint: StartModel = StartModel()
    model: InferenceModelSettings = InferenceModelSettings()


@dataclass(frozen=True)
class Tool:
    """A command that reads rows and produces JSON lines, such as `generate` or `score`."""

    schema: type[ToolSettings]
    lines: Callable[[Any, list[Row], World], Iterator[Line]]
    """Produces the output lines from the settings and all the rows. It runs on every rank."""
    remaining: Callable[[Any, list[Row], list[Row]], list[Row]] | None = None
    """Makes the command resumable: given the input rows and the output file's, it returns the rows left to do."""
    write: Callable[[Any, Path, Iterator[Line]], None] | None = None
    """Writes the lines to the output file, for a command that does not simply replace that file."""

    def call(self, model: PathLike | Module, inputs: Inputs, devices: int | None, overrides: Overrides) -> list[Line]:
        """Run the command from Python, and return its lines."""

        def as_row(item: Any) -> Any:
            return (
                {"prompt": item} if isinstance(item, str) else {"prompt_ids": item} if isinstance(item, list) else item
            )

        short_forms = [literal(MODEL_KEY, as_named(model)), literal("trainer.devices", devices)]
        settings = self._settings([*short_forms, *as_overrides(overrides)])
        if isinstance(inputs, str | os.PathLike):
            rows = read_rows(os.fspath(inputs), settings.model.data)
        else:
            values = inputs if is_arrow_dataset(inputs) else map(as_row, each_value(inputs))
            rows = given_rows(values, "input", settings.model.data)
        return self._launch(settings, list(rows), list)

    def run(self, overrides: Sequence[Override]) -> None:
        """Run the command from the command line, and print or write its lines."""
        settings = self._settings(overrides)
        if not settings.input_path:
            raise InputError("no input was given; pass --input FILE")
        data, files = settings.model.data, locate(settings.input_path)
        rows = [row for file in files for row in read_file(file, data)]
        if not settings.output_path:
            self._launch(settings, rows, _print)
            return
        output = checked_output(settings.output_path, [*files, *files_named_in(settings)])
        if self.remaining and output.is_file():
            written = read_rows(str(output), FileSettings(max_row_mib=data.max_row_mib), cut_off_end=True)
            rows = self.remaining(settings, rows, list(written))
        if self.write:
            self._launch(settings, rows, partial(self.write, settings, output))
        else:
            self._launch(
                settings, rows, partial(_append if self.remaining and not is_stream(output) else write_lines, output)
            )

    def _settings(self, overrides: Sequence[Override]) -> ToolSettings:
        speak(is_first_process())
        return load_settings(self.schema, overrides)

    def _launch(self, settings: ToolSettings, rows: list[Row], consume: Callable[[Iterator[Line]], Any]) -> Any:
        size = world_size(settings.trainer.devices, settings.trainer.num_nodes)
        return launch(partial(_drain, partial(self.lines, settings, rows), consume), size)


def _drain(lines: Callable[[World], Iterator[Line]], consume: Callable[[Iterator[Line]], Any], world: World) -> Any:
    """Compute the lines on every rank. Only the first rank writes them."""
    if world.group.is_first or consume is list:
        return consume(lines(world))
    for _ in lines(world):
        pass


def _print(lines: Iterator[Line]) -> None:
    for line in lines:
        print(json.dumps(line), flush=True)


def _append(path: Path, lines: Iterable[Line]) -> None:
    """Append lines to a file, after removing any partial last line that a killed job left."""
    with making_room_for(path), sole_writer(path.resolve()):
        with explaining_failure(path), path.open("a+b") as file:
            file.seek(0)
            for last in deque(file, maxlen=1):
                if is_cut_off(last):
                    file.truncate(file.tell() - len(last))
                elif not last.endswith(b"\n"):
                    file.write(b"\n")
        log.info("wrote %d rows to %s", append_lines(path, lines), path)
