"""A sequence in runs of equal length."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def chunks(items: Sequence[T], size: int = 1024) -> Iterator[Sequence[T]]:
    """The last may be shorter. The default is the rows that a command handles between two writes of results."""
    return (items[first : first + size] for first in range(0, len(items), size))
