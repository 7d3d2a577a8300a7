"""`report`: writes an HTML page with the curves, samples and settings of one or more runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from nemo_aligner.console import log
from nemo_aligner.disk.atomic import is_stream
from nemo_aligner.errors import InputError
from nemo_aligner.runs.names import CONFIG, METRICS, PAGE
from nemo_aligner.runs.outputs import checked_output, writing_output
from nemo_aligner.runs.report.comparison import as_text, compare
from nemo_aligner.runs.report.logged_run import FILES, LoggedRun, read_run
from nemo_aligner.runs.report.page import is_report, render


def write_report(given: Sequence[str], output: str) -> Path:
    folders = list({folder.resolve(): folder for text in given for folder in _run_folders(text)}.values())
    target = checked_page(output, folders)
    runs = [read_run(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    for run in runs:
        for name, count in run.unreadable.items():
            log.warning("%s: %d line(s) are not JSON with a step, and are left out", run.folder / name, count)
        if not run.curves:
            log.warning("%s has logged no metrics", run.folder)
    write_page(target, runs)
    if len(runs) > 1:
        log.info("%s", as_text(compare(runs)))
    return target


def write_page(target: Path, runs: Sequence[LoggedRun]) -> None:
    with writing_output(target) as draft, draft.open("ab") as file:
        file.write(render(runs))


def checked_page(output: str | Path, folders: Sequence[Path]) -> Path:
    """The path for a report on these runs, unless it would replace anything but an earlier report."""
    target = Path(output).expanduser()
    if target.is_dir():
        raise InputError(f"the output {target} is a folder; name a file, such as {target / 'runs.html'}")
    if target.resolve() in {(folder / name).resolve() for folder in folders for name in FILES}:
        raise InputError(f"the output {target} is one of a run's own files; name another")
    checked_output(target, may_replace=PAGE)
    if target.is_file() and not is_stream(target) and target.stat().st_size and not is_report(target):
        raise InputError(f"{target} is not a report, and would be replaced; remove it, or give another --output")
    return target


def _is_run(folder: Path) -> bool:
    return os.path.exists(folder / CONFIG) or os.path.exists(folder / METRICS)


def _run_folders(text: str) -> list[Path]:
    """The run in this folder, or else the runs directly under it, as a sweep leaves them."""
    folder = Path(text).expanduser()
    if not os.path.exists(folder):
        raise InputError(f"the run folder {folder} does not exist; give the --out of a training command")
    if found := [folder] if _is_run(folder) else list(filter(_is_run, sorted(folder.glob("*")))):
        return found
    advice = f". Did you mean {folder.parent}?" if _is_run(folder.parent) else "; give the --out of a training command"
    raise InputError(f"{folder} is not a run's folder, which holds {CONFIG} and {METRICS}{advice}")


def _names(folders: Sequence[Path]) -> list[str]:
    """Short names for the runs: the fewest trailing path components that tell them apart."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    longest = max(map(len, paths))
    length = next((n for n in range(1, longest) if len({parts[-n:] for parts in paths}) == len(paths)), longest)
    return [str(Path(*parts[-length:])) for parts in paths]
