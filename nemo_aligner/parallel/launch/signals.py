"""Signals that ask a job to stop at its next safe point."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nemo_aligner.launcher import read_placement

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

handled: list[signal.Signals] = []
"""The signals that any handler here has received, so that a sweep notices one that came too late to stop its job."""

_passed_on: list[signal.Signals] | None = None
"""In a local rank, the signals received so far, including any Ctrl-C from before its work began. Otherwise None."""


@dataclass(frozen=True)
class _Handler:
    act: Callable[[signal.Signals], None]
    earlier: Any

    def __call__(self, number: int, frame: object) -> None:
        handled.append(signal.Signals(number))
        self.act(signal.Signals(number))


def handle(numbers: Iterable[signal.Signals], handler: Callable[[signal.Signals], None]) -> dict[signal.Signals, Any]:
    """Install `handler` in this process, but not in its forked children. Returns the previous handlers."""
    return {number: signal.signal(number, _Handler(handler, signal.getsignal(number))) for number in numbers}


def _forget_handlers() -> None:
    """Restore the previous handlers in a forked child, so that a reward function can terminate its own workers."""
    for number in signal.Signals:
        while isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.earlier or signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_handlers)


@contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Install `handler` for the block. Does nothing off the main thread, since Python handles signals only there."""
    previous = handle(numbers if threading.current_thread() is threading.main_thread() else (), handler)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier or signal.SIG_DFL)  # None, if it was not set from Python


@contextmanager
def stop_requests(numbers: Iterable[signal.Signals]) -> Iterator[list[signal.Signals]]:
    """Yield a list that collects these signals as this rank receives them. The ranks must agree on when to stop."""
    received = [] if _passed_on is None else _passed_on
    with handling(numbers, quitting_at_second_ctrl_c(received.append) if _passed_on is None else received.append):
        yield received


def leave_ctrl_c_to_parent() -> None:
    """Let only the parent count Ctrl-Cs: a local rank gets each one twice, from the terminal and from the parent."""
    global _passed_on
    _passed_on = []
    handle([signal.SIGINT], _passed_on.append)


def quitting_at_second_ctrl_c(handler: Callable[[signal.Signals], None]) -> Callable[[signal.Signals], None]:
    """Wrap `handler` so that a second Ctrl-C raises `KeyboardInterrupt`. All other signals are passed to it."""
    place, first = read_placement(), list[float]()

    def count(number: signal.Signals) -> None:
        if number == signal.SIGINT and first:
            if not place or time.monotonic() > first[0] + 1:  # a launcher may forward the same Ctrl-C again
                raise KeyboardInterrupt
        elif number == signal.SIGINT:
            first.append(time.monotonic())
            if not (place and place.rank):  # `print` is not reentrant, and the signal may have interrupted it
                os.write(2, b"\nstopping without losing work; press Ctrl-C again to quit at once\n")
        handler(number)

    return count
