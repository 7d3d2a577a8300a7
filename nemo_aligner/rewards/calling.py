"""Calls a user's function with a time limit.

A synchronous function runs on the main thread, because many use signals, as answer checkers do for their own timeouts.
Signals fail on other threads, and a function that catches the error would silently score everything 0.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from nemo_aligner.time_limit import TimedOut, call_within, on_main_thread


class Caller:
    """Calls a sync or async function. Async calls share one event loop, so a client kept between calls stays usable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._loop: asyncio.AbstractEventLoop | None = None

    def begin(self, arguments: dict[str, Any], seconds: float) -> Callable[[], Any]:
        """Return a function that gives the result or raises `TimedOut`. Async calls start now, and sync ones lazily."""
        if self._is_async or not on_main_thread():
            return self._in_loop(lambda: self._function(**arguments), seconds)

        def result() -> Any:
            returned = call_within(seconds, lambda: _unrolled(self._function(**arguments)))
            return self._in_loop(lambda: returned, seconds)() if inspect.isawaitable(returned) else returned

        return result

    def _in_loop(self, call: Callable[[], Any], seconds: float) -> Callable[[], Any]:
        async def run() -> Any:
            try:
                returned = call()
                return _unrolled(await returned if inspect.isawaitable(returned) else returned)
            except SystemExit as error:  # it would end the loop, and leave its caller waiting
                raise RuntimeError(f"it exited with {error.code!r}") from None

        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        deadline, future = time.monotonic() + seconds, asyncio.run_coroutine_threadsafe(run(), self._loop)

        def result() -> Any:
            try:
                future.exception(max(deadline - time.monotonic(), 0))
            except TimeoutError:
                future.cancel()
                self._loop = None  # it may be blocked for good
                raise TimedOut from None
            return future.result()

        return result


def _unrolled(returned: Any) -> Any:
    """An iterator as a list, so that its work counts towards the time limit."""
    return list(returned) if isinstance(returned, Iterator) else returned
