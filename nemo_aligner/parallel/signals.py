"""Signals that ask a job to stop at its next safe point."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@dataclass(frozen=True)
class _Handler:
    act: Callable[[signal.Signals], None]
    earlier: Any

    def __call__(self, number: int, frame: object) -> None:
        self.act(signal.Signals(number))


def handle(numbers: Iterable[signal.Signals], handler: Callable[[signal.Signals], None]) -> dict[signal.Signals, Any]:
    """In this process, but not in those that it forks. Returns the earlier handlers."""
    return {number: signal.signal(number, _Handler(handler, signal.getsignal(number))) for number in numbers}


def _forget_handlers() -> None:
    """Or else a reward function could not terminate its own workers."""
    for number in signal.Signals:
        while isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.earlier or signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_handlers)


@contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Python gives signals to the main thread alone, so on another this does nothing."""
    previous = handle(numbers if threading.current_thread() is threading.main_thread() else (), handler)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier or signal.SIG_DFL)  # None, if it was not set from Python


@contextmanager
def stop_requests(numbers: Iterable[signal.Signals]) -> Iterator[list[signal.Signals]]:
    """The list gains each of these signals that this rank gets. Ranks must agree among themselves when to stop."""
    received: list[signal.Signals] = []
    with handling(numbers, received.append):
        yield received
