"""Config overrides, built from Hydra's override syntax, a flag or a Python mapping."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser import types
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from nemo_aligner.errors import InputError


@dataclass(frozen=True)
class Override:
    """One change to the configuration: set a dotted key to a value, or reset it with `delete`."""

    key: str
    value: Any = None
    delete: bool = False


def literal(key: str, value: Any) -> Override:
    """An override whose value is not parsed or interpolated, so that a path may hold `${`, commas or spaces."""
    return Override(key, _escape(value))


def _escape(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(value))
    return [_escape(item) for item in value] if isinstance(value, list | tuple) else value


def parse_word(text: str, sweeping: ConfigLoader | None = None) -> types.Override:
    """Parse one argument with Hydra's grammar. In a sweep, give the loader that lists a config group's options."""
    spellings, (key, _, value) = [text], text.partition("=")
    # The grammar wants quotes around non-ASCII text. In a sweep, they would turn several values into one.
    if not value.isascii() and not value.startswith(("[", "{", "'", '"')) and not (sweeping and "," in value):
        spellings.append(f"{key}={types.QuotedString(value, types.Quote.single).with_quotes()}")
    for spelling in spellings:
        with suppress(HydraException):
            return OverridesParser.create(sweeping).parse_overrides([spelling])[0]
    if os.path.exists(text):
        raise InputError(
            f"the path {text} needs a flag, such as --train or --model. A flag takes one value, so quote a glob"
        )
    raise InputError(
        f"cannot read the override {text!r}. Write KEY=VALUE, and quote a value that holds spaces or "
        "punctuation: \"KEY='a, b'\""
    )


def parse_override(text: str) -> Override:
    """Parse `k=v`, `+k=v`, `++k=v` or `~k`. The plus signs are accepted and never needed."""
    parsed = parse_word(text)
    if parsed.is_sweep_override():
        raise InputError(
            f"the override {text!r} is a sweep, which needs a training command with --multirun. Otherwise write a "
            "list as KEY=[a,b], or text as \"KEY='a,b'\""
        )
    return Override(parsed.key_or_group, parsed.value(), parsed.is_delete())


def as_overrides(given: Mapping[str, Any] | Sequence[str | Override]) -> list[Override]:
    if isinstance(given, str):
        return [parse_override(given)]
    if isinstance(given, Mapping):
        return [
            Override(key.lstrip("+~"), os.fspath(value) if isinstance(value, os.PathLike) else value, key[:1] == "~")
            for key, value in given.items()
        ]
    return [parse_override(item) if isinstance(item, str) else item for item in given]
