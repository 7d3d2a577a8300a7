"""Compares runs by their settings and figures. Reports get shared, so secrets in the settings are hidden."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nemo_aligner.redaction import without_secrets
from nemo_aligner.runs.report.logged_run import LoggedRun
from nemo_aligner.runs.report.numbers import figure
from nemo_aligner.runs.report.samples import excerpt
from nemo_aligner.runs.report.summary import LABELS, Headline, headlines

_MOST_CHARACTERS = 600
_MOST_KEYS = 6
_LONGEST_CELL = 32
_NOT_COMPARED = re.compile(r"exp_manager\.(explicit_log_dir|exp_dir|name|max_time_per_run)")
_ONLY_ON_THE_PAGE = ("Time", "Tokens a second")


class Column(NamedTuple):
    """A column of the table that has a row for each run."""

    title: str
    cells: list[Headline]
    key: str = ""
    """The full name of the setting that it shows, if it shows one."""


def shown(settings: Mapping[str, Any], key: str) -> str:
    """A setting's value as display text, shortened and without secrets. Empty if there is no such key."""
    if key not in settings:
        return ""
    value = without_secrets(settings[key], key)
    is_plain = isinstance(value, str) and value.isprintable() and value.strip()
    text = excerpt(value if is_plain else json.dumps(value, ensure_ascii=False, default=str), _MOST_CHARACTERS)
    return f"{text.start} … {text.end}" if text.left_out else text.start


def differences(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for settings in columns for key in settings)
    return {
        key: [shown(settings, key) for settings in columns]
        for key in keys
        if any(settings.get(key) != columns[0].get(key) for settings in columns)
    }


def short_names(keys: Sequence[str]) -> list[str]:
    """The fewest trailing parts of each dotted key that tell it from the others."""

    def shorten(key: str) -> str:
        parts = key.split(".")
        endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        return next((end for end in endings if not any(f".{x}".endswith(f".{end}") for x in keys if x != key)), key)

    return list(map(shorten, keys))


def compare(runs: Sequence[LoggedRun]) -> list[Column]:
    """The runs' names, what sets them apart, and their final and best figures. Empty columns are left out."""
    differing = differences([run.settings for run in runs])
    # Keys that every run has come first: two methods differ in all of their own.
    keys = sorted((x for x in differing if not _NOT_COMPARED.fullmatch(x)), key=lambda x: "" in differing[x])
    keys, methods, figures = keys[:_MOST_KEYS], [run.algorithm for run in runs], list(map(headlines, runs))
    texts = [("Run", [run.name for run in runs], ""), ("Method", methods if len(set(methods)) > 1 else [], "")]
    texts += [(name, list(map(_tail, differing[key])), key) for name, key in zip(short_names(keys), keys, strict=True)]
    texts.append(("Status", [run.status for run in runs], ""))
    columns = [Column(title, list(map(Headline, values)), key) for title, values, key in texts]
    for label in LABELS:
        own = Column(label, [each.get(label, Headline("")) for each in figures])
        columns += _best(runs) if label == "Best step" else [own]
    return [column for column in columns if any(cell.value for cell in column.cells)]


def _best(runs: Sequence[LoggedRun]) -> list[Column]:
    """The best value of each monitored metric, with a star for the run that beats the others, and its step."""
    bests, columns = [run.best() for run in runs], []
    for name in dict.fromkeys(best[0] for best in bests if best):
        values = {n: best[1].value for n, best in enumerate(bests) if best and best[0] == name}
        scores = {n: value * runs[n].monitor.sign for n, value in values.items()}
        winners = [n for n, score in scores.items() if score == max(scores.values()) > min(scores.values())]
        cells = ["* " * (n in winners) + figure(values[n]) if n in values else "" for n in range(len(runs))]
        columns.append(Column(f"Best {name}", list(map(Headline, cells))))
    return [*columns, Column("Best step", [Headline(f"{best[1].step:,}" if best else "") for best in bests])]


def _tail(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else f"…{text[1 - _LONGEST_CELL :]}"


def as_text(columns: Sequence[Column]) -> str:
    """The table for a terminal, without the cells' notes."""
    texts = [[x.title, *(cell.value or "-" for cell in x.cells)] for x in columns if x.title not in _ONLY_ON_THE_PAGE]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in texts]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
