"""Rows' labels and preferences, and NeMo's reward-model files, where a pair is two adjacent rows."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from nemo_aligner.data.records import Record, Row

_GOOD = ("chosen", "true", "1", "1.0", "good", "desirable")
_BAD = ("rejected", "false", "0", "0.0", "bad", "undesirable")


def is_good(row: Row) -> bool:
    key = next((key for key in ("preference", "label", "kto_tag") if key in row.fields), None)
    if key is None:
        raise row.error(f"a 'label' of true or false is needed, but the row has only the fields {list(row.fields)}")
    value = str(row.fields[key]).strip().lower()
    if value not in _GOOD + _BAD:
        raise row.error(
            f"'{key}' is {row.fields[key]!r:.60}, which is neither good (true, chosen) nor bad (false, rejected)"
        )
    return value in _GOOD


def numbers(row: Row, key: str) -> list[float]:
    value = row.fields.get(key)
    values: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not values or not all(isinstance(each, int | float) and math.isfinite(each) for each in values):
        raise row.error(f"'{key}' must be a finite number or a list of them, but it is {value!r:.60}")
    return [float(each) for each in values]


def pair_up(records: Iterable[Record], by_label: bool) -> Iterator[Record]:
    """Join adjacent `text` rows into pairs, and pass on rows that already are.

    The first of two rows is the chosen one. With `by_label` it is so only if its first label is negative, and that
    label's size becomes the pair's `margin`.
    """
    remaining = iter(records)
    for first in remaining:
        if first.rejected is not None:
            yield first
            continue
        second = next(remaining, None) if first.layout == "text" else None
        if second is None or second.layout != "text":
            raise first.row.error(
                "a ranking reward model needs prompt/chosen/rejected rows, or text rows in twos, the chosen one first"
                + (
                    "; this row has no partner"
                    if first.layout == "text"
                    else f"; this row is {first.layout}. For regression, give each row a 'label'"
                )
            )
        strength = numbers(first.row, "label")[0] if by_label else -1.0
        chosen, rejected = (str(each.prompt) for each in ((first, second) if strength < 0 else (second, first)))
        row = replace(first.row, fields={"chosen": chosen, "rejected": rejected, "margin": abs(strength)})
        yield Record(row, "text pairs", "", chosen, rejected, whole=True)
