"""Reading rows, each with the place that an error message should point to."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nemo_aligner.data.pretokenized import read_packs
from nemo_aligner.data.records import Row
from nemo_aligner.errors import InputError


def _row(value: Any, where: str) -> Row:
    if not isinstance(value, Mapping):
        raise InputError(f"{where}: a row must be an object with named fields, not {type(value).__name__}")
    return Row(value, where)


def given_rows(values: Iterable[Any], name: str) -> Iterator[Row]:
    for number, value in enumerate(values, 1):
        yield _row(value, f"the {name} rows, row {number}")


def read_rows(name: str, cut_off_end: bool = False) -> Iterator[Row]:
    """JSON Lines or a JSON array, in UTF-8. A byte-order mark, CRLF and blank lines make no difference.

    A `.npy` file of packs is known by its first bytes. With `cut_off_end`, half a last line is passed over.
    """
    try:
        with Path(name).expanduser().open("rb") as file:
            if file.peek(6).startswith(b"\x93NUMPY"):
                yield from read_packs(file, name)
                return
            started = False
            for number, line in enumerate(file, 1):
                if cut_off_end and is_cut_off(line):
                    return
                text = _decode(line, name, number).strip()
                if text and not started and text.startswith("["):
                    array = _parse(_decode(line + file.read(), name, number), name, number)
                    yield from (_row(value, f"{name}, item {item}") for item, value in enumerate(array, 1))
                elif text:
                    started = True
                    yield _row(_parse(text, name, number), f"{name}, line {number}")
    except FileNotFoundError:
        raise InputError(f"the data file {name} does not exist") from None
    except OSError as error:
        raise InputError(f"cannot read the data file {name}: {error.strerror}") from None


def is_cut_off(line: bytes) -> bool:
    """Whether this is the start of a row, as a killed writer leaves it."""
    try:
        return not line.endswith(b"\n") and line.startswith(b"{") and not json.loads(line)
    except ValueError:
        return True


def chunk_files(pattern: str, count: int | None) -> list[str]:
    """`CHUNK_ID` in a path stands for 0, 1 and so on: `count` files, or as many as there are."""
    if "CHUNK_ID" not in pattern:
        return [pattern]
    names = (pattern.replace("CHUNK_ID", str(number)) for number in itertools.count())
    found = (
        itertools.islice(names, count) if count else itertools.takewhile(lambda n: Path(n).expanduser().exists(), names)
    )
    return list(found) or [pattern.replace("CHUNK_ID", "0")]


def _decode(data: bytes, name: str, line: int) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line += data.count(b"\n", 0, error.start)
        raise InputError(f"{name}, line {line}: the text is not UTF-8; save the file as UTF-8 JSON Lines") from None


def _parse(text: str, name: str, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "The file must hold one JSON object per line, or one JSON array"
        ) from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{name}, line {line}: cannot read the row ({error})") from None
