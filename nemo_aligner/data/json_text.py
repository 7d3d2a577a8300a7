"""Parsing JSON, with errors that name the line, and an array's items one at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from nemo_aligner.errors import InputError

BLOCK = 1 << 20
DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
# A value that the end of a block cuts short fails this near to that end, unless the cut is in a string.
_LONGEST_TOKEN = 16


def _not_utf8(error: UnicodeDecodeError, name: str, line: int) -> InputError:
    line += error.object.count(b"\n", 0, error.start)
    return InputError(f"{name}, line {line}: the text is not UTF-8; save the file as UTF-8 JSON Lines")


def decode_text(data: bytes, name: str, line: int) -> str:
    try:
        return data.removeprefix(codecs.BOM_UTF8).decode()
    except UnicodeDecodeError as error:
        raise _not_utf8(error, name, line) from None


@contextmanager
def parsing(name: str, line: int, column: int = 0) -> Iterator[None]:
    """For text that starts on `line`, after `column` characters."""
    try:
        yield
    except json.JSONDecodeError as error:
        column = error.colno + column * (error.lineno == 1)
        raise InputError(
            f"{name}, line {line + error.lineno - 1}: not valid JSON ({error.msg}, column {column}). "
            "The file must hold one JSON object per line, or one JSON array"
        ) from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{name}, line {line}: cannot read the row ({error})") from None


class _Window:
    """The part of a file's text that is being parsed."""

    def __init__(self, start: bytes, file: IO[bytes], name: str, line: int) -> None:
        self._file, self._name, self._line, self._column = file, name, line, 0
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")()
        self._text, self._at = "", 0
        self._append(start)

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._advance():
                return self._text[self._at : self._at + 1]

    def take(self, *expected: str, problem: str) -> str:
        if (found := self.peek()) not in expected:
            with parsing(self._name, self._line, self._column):
                raise json.JSONDecodeError(problem, self._text, self._at)
        self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            with parsing(self._name, self._line, self._column):
                try:
                    value, self._at = DECODER.raw_decode(self._text, self._at)
                    return value
                except json.JSONDecodeError as error:
                    is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                    if not (is_cut and self._advance()):
                        raise

    def _advance(self) -> bool:
        """Drop what is parsed, and read at least as much as is left, so that a long item takes linear time."""
        if not (block := self._file.read(max(BLOCK, len(self._text) - self._at))):
            self._append(b"")
            return False
        parsed, self._text, self._at = self._text[: self._at], self._text[self._at :], 0
        self._line += (lines := parsed.count("\n"))
        self._column = len(parsed.rpartition("\n")[2]) + (0 if lines else self._column)
        self._append(block)
        return True

    def _append(self, block: bytes) -> None:
        try:
            self._text += self._decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            raise _not_utf8(error, self._name, self._line + self._text.count("\n")) from None


def read_array(start: bytes, file: IO[bytes], name: str, line: int) -> Iterator[Any]:
    """`start` has been read from `file`, and is on `line`."""
    window = _Window(start, file, name, line)
    window.take("[", problem="Expecting '['")
    separator = window.take("]", problem="") if window.peek() == "]" else ","
    while separator == ",":
        yield window.value()
        separator = window.take(",", "]", problem="Expecting ',' delimiter")
    window.take("", problem="Extra data")
