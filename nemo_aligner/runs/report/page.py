"""Renders the report's HTML, with its tables of settings."""

import base64
import hashlib
import time
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from nemo_aligner import __version__
from nemo_aligner.runs.report.charts import COLOURS, make_charts
from nemo_aligner.runs.report.comparison import compare, differences, shown
from nemo_aligner.runs.report.logged_run import LoggedRun
from nemo_aligner.runs.report.numbers import duration, figure
from nemo_aligner.runs.report.summary import headlines, phases

_TAIL_BYTES = 1 << 16


class Status(NamedTuple):
    kind: str
    """`running`, `finished`, `stopped` or `failed`."""
    detail: str = ""


class _Inline(NamedTuple):
    """An inline style sheet or script, with the digest that the page's Content Security Policy allows."""

    text: Markup
    digest: str


def _inline(name: str) -> _Inline:
    text = (files(__package__) / "templates" / name).read_text(encoding="utf-8")
    return _Inline(Markup(text), base64.b64encode(hashlib.sha256(text.encode()).digest()).decode())


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "duration": duration, "setting": shown, "phases": phases}
    constants = {"style": _inline("style.css"), "script": _inline("script.js"), "version": __version__}
    return environment.get_template("page.html", globals=constants | {"colours": COLOURS})


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Mapping[str, Sequence[str]]
    is_open: bool = True


def _in_common(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    differing = differences(columns)
    return {key: [shown(columns[0], key)] for key in columns[0] if key not in differing}


def _tables(runs: Sequence[LoggedRun], defaults: Mapping[str, Any] | None) -> list[Table]:
    settings = [run.settings for run in runs]
    if len(runs) > 1:
        differing = Table("Settings that differ between the runs", [run.name for run in runs], differences(settings))
        return [differing, Table("Settings in common", ["Value"], _in_common(settings), is_open=False)]
    everything = Table("All settings", ["Value"], _in_common(settings), is_open=False)
    if defaults is None:
        return [everything]
    changed = differences([*settings, defaults])
    return [Table("Settings that differ from the defaults", ["Value", "Default"], changed), everything]


def render(runs: Sequence[LoggedRun], status: Status | None = None, defaults: Mapping[str, Any] | None = None) -> bytes:
    """Render the report. `status` and `defaults` are given only when a run writes its own."""
    page = _template().render(
        runs=runs,
        status=status,
        figures=headlines(runs[0]),
        comparison=compare(runs),
        charts=make_charts(runs),
        tables=_tables(runs, defaults),
        written=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
    )
    return page.encode(errors="replace")  # JSON can hold half a surrogate pair, and UTF-8 cannot


def is_report(path: Path) -> bool:
    """Whether the file is a page that `render` made."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return b"<footer>Written by nemo_aligner " in file.read()
