"""A row, whatever its layout, as a prompt and what follows it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from nemo_aligner.data.files import Row

Messages = list[dict[str, Any]]
Answer = str | Messages


class Span(NamedTuple):
    text: str
    trained: bool = False


@dataclass(frozen=True)
class Turn:
    speaker: str
    text: str
    label: str | None = None


@dataclass(frozen=True)
class NemoChat:
    system: str
    mask: str
    """The speaker whose turns are not trained."""
    type: str | None
    turns: tuple[Turn, ...]


@dataclass(frozen=True)
class Record:
    row: Row
    layout: str
    prompt: str | Messages | NemoChat
    answer: Answer | None = None
    """In a preference pair, the chosen one."""
    rejected: Answer | None = None
    whole: bool = False
    """The row does not mark off a prompt: all of its text, or each of its assistant turns, is trained."""
    instruction: bool = False
    """The prompt is a user's message, even though it is a string."""


def as_messages(text: Answer | None, role: str) -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else list(text or [])
