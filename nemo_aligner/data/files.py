"""Reading rows, each with the place that an error message should point to."""

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from nemo_aligner.data.json_text import BLOCK, DECODER, decode_text, parsing, read_array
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


@contextmanager
def opened(name: str) -> Iterator[BufferedReader]:
    try:
        with Path(name).expanduser().open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"the data file {name} does not exist") from None
    except OSError as error:
        raise InputError(f"cannot read the data file {name}: {error.strerror}") from None


def read_rows(name: str, cut_off_end: bool = False) -> Iterator[Row]:
    """JSON Lines or a JSON array, in UTF-8. A byte-order mark, CRLF and blank lines make no difference.

    A `.npy` file of packs is known by its first bytes. With `cut_off_end`, half a last line is passed over.
    """
    with opened(name) as file:
        if file.peek(6).startswith(b"\x93NUMPY"):
            yield from read_packs(file, name)
            return
        number, start = 1, b""
        while not start.removeprefix(codecs.BOM_UTF8).strip():  # an array may be one line, too long to read whole
            number += start.count(b"\n")
            if not (start := file.readline(BLOCK)):
                return
        if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            values = read_array(start, file, name, number)
            yield from (_row(value, f"{name}, item {item}") for item, value in enumerate(values, 1))
            return
        lines = itertools.chain([start if start.endswith(b"\n") else start + file.readline()], file)
        for place, line in enumerate(lines, number):
            if cut_off_end and is_cut_off(line):
                return
            if text := decode_text(line, name, place).strip():
                with parsing(name, place):
                    value = DECODER.decode(text)
                yield _row(value, f"{name}, line {place}")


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
