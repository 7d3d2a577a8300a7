"""A time limit on users' code that runs on the main thread."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_REPEAT_SECONDS = 0.1


class TimedOut(BaseException):
    """A timeout. It is not an `Exception`, so that the user's `except Exception` does not catch it."""


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Return the function's result, or raise `TimedOut` after `seconds`.

    A thread interrupts waits, and a CPU timer interrupts code that holds the GIL. Both repeat until the function ends.
    This is no context manager, because a signal could then arrive as `__exit__` begins, and leave them running.
    """
    deadline, done = time.monotonic() + seconds, threading.Event()
    is_running = was_interrupted = False

    def interrupt(number: int, frame: Any) -> None:
        nonlocal was_interrupted
        if is_running and time.monotonic() >= deadline:
            was_interrupted = True
            raise TimedOut

    def watch(main: int) -> None:
        while not done.wait(max(deadline - time.monotonic(), _REPEAT_SECONDS)):
            signal.pthread_kill(main, signal.SIGVTALRM)

    previous = signal.signal(signal.SIGVTALRM, interrupt)  # SIGALRM is left to the function
    watcher = threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True)
    watcher.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
    try:
        is_running = True
        return function()
    finally:
        is_running = False  # before any call, since Python runs signal handlers at calls
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)
        # Even if a bare `except` caught the timeout, the result or the error cannot be trusted. Ctrl-C still counts.
        if was_interrupted and not isinstance(sys.exception(), KeyboardInterrupt):
            raise TimedOut
