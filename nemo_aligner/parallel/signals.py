"""Signals that ask a job to stop at its next safe point."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Python gives signals to the main thread alone, so on another this does nothing."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda received, _: handler(signal.Signals(received)))
        for number in (numbers if on_main_thread else ())
    }
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def stop_requests(numbers: Iterable[signal.Signals]) -> Iterator[list[signal.Signals]]:
    """The list gains each of these signals that this rank gets. Ranks must agree among themselves when to stop."""
    received: list[signal.Signals] = []
    with handling(numbers, received.append):
        yield received


def ignore_until_fork(numbers: Iterable[signal.Signals]) -> None:
    """This process ignores the signals, and its children start with the handlers that it had before."""
    previous = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}

    def restore() -> None:
        while previous:
            signal.signal(*previous.popitem())

    os.register_at_fork(after_in_child=restore)
