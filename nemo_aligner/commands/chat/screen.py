"""Shows a conversation. Answers go to standard output, and all else to standard error."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any, TextIO

from nemo_aligner.redaction import with_codes_escaped

_BOLD, _DIM = "1", "2"


class Screen:
    """Text from a model or a tool has its control codes escaped, so that it cannot command the terminal."""

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}
        """What has been shown of each text of the current message."""
        self._open_line: TextIO | None = None

    def label(self, name: str) -> None:
        self._line(sys.stdout, f"[{name}]", _BOLD)

    def note(self, text: str) -> None:
        self._line(sys.stderr, f"({text})", _DIM)

    def call(self, name: str, arguments: Mapping[str, Any]) -> None:
        listed = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
        self._line(sys.stderr, f"-> {name}({listed})", _DIM)

    def result(self, text: str) -> None:
        self._line(sys.stderr, f"<- {text}", _DIM)

    def message(self, message: Mapping[str, Any], is_whole: bool) -> None:
        """Show what an assistant's message has gained since the last call."""
        for key, stream, style in (("reasoning_content", sys.stderr, _DIM), ("content", sys.stdout, "")):
            text, shown = message.get(key, ""), self._shown.get(key, "")
            if not text.startswith(shown) and is_whole and not shown.startswith(text):
                self.end_line()  # it reads differently now that it is whole, as after a call that is not valid
                shown = ""
            if text.startswith(shown):
                self._write(stream, text[len(shown) :], style)
                self._shown[key] = text
        if is_whole:
            self.end_message()

    def end_message(self) -> None:
        self._shown = {}
        self.end_line()

    def end_line(self) -> None:
        if self._open_line:
            print(file=self._open_line, flush=True)
        self._open_line = None

    def _line(self, stream: TextIO, text: str, style: str) -> None:
        self.end_line()
        self._write(stream, text, style)
        self.end_line()

    def _write(self, stream: TextIO, text: str, style: str) -> None:
        if not text:
            return
        if stream is not self._open_line:
            self.end_line()
        encoding = stream.encoding or "utf-8"
        text = with_codes_escaped(text).encode(encoding, "backslashreplace").decode(encoding)
        is_styled = style and stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        print(f"\x1b[{style}m{text}\x1b[0m" if is_styled else text, end="", file=stream, flush=True)
        self._open_line = stream
