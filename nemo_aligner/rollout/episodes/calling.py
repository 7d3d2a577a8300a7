"""Calls users' tools and environments with a time limit, so that one which is slow or hangs delays no other."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, TypeVar

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from nemo_aligner.config.imports import describe
from nemo_aligner.console import any_rank_log
from nemo_aligner.errors import InputError
from nemo_aligner.threads import WorkerThread, in_thread
from nemo_aligner.time_limit import TimedOut, call_within, on_main_thread

T = TypeVar("T")


class CallFailed(Exception):
    """A call gave no result. The message is for the model, and `details` are for the user."""

    def __init__(self, message: str, details: str | None = None) -> None:
        super().__init__(message)
        self.details = details or message


class NoReply(CallFailed):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"no result after {seconds:g} seconds", f"no result after tool_timeout={seconds:g} seconds")


def definition_of(tool: Callable[..., Any]) -> dict[str, Any]:
    """The description of a function that a chat template shows to the model."""
    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, AttributeError) as error:
        raise InputError(
            f"cannot describe the tool {getattr(tool, '__qualname__', tool)} to the model: {str(error).rstrip('.!')}. "
            "A tool is a function with type hints, and a docstring that has each argument under `Args:`. If an "
            "environment's method is no tool, begin its name with _"
        ) from None


class ToolCaller:
    """Runs functions on threads, and coroutines in one lasting event loop, so a client can be kept between calls."""

    def __init__(self, timeout: float, uses_threads: bool) -> None:
        self.timeout, self._uses_threads = timeout, uses_threads
        self._main = WorkerThread(is_new=False)
        self._reported: set[str] = set()

    def new_thread(self) -> WorkerThread | None:
        """A thread for an object's calls, or None if all calls run on the main thread."""
        return WorkerThread() if self._uses_threads else None

    def serving(self, start: Callable[[], Callable[[], T]]) -> Callable[[], T]:
        """Start episodes as `Sampler.converse` does. If calls need the main thread, run them until the episodes end."""
        if self._uses_threads:
            return start()
        playing = in_thread(lambda: start()())
        playing.add_done_callback(lambda _: self._main.close())
        self._main.serve()
        return playing.result

    def call_here(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Return the function's result, or raise `CallFailed`. The time limit holds only on the main thread."""
        call = partial(function, **arguments)
        try:
            return call_within(self.timeout, call) if on_main_thread() else call()
        except TimedOut:
            raise NoReply(self.timeout) from None
        except (Exception, SystemExit) as error:
            raise CallFailed(str(error), describe(error)) from None

    async def call(
        self, function: Callable[..., Any], arguments: Mapping[str, Any], thread: WorkerThread | None = None
    ) -> Any:
        """The same, from an episode. A plain function runs on `thread`, or else on a new one, or on the main one."""
        start = partial(self.call_here, function, arguments)
        if self._uses_threads:
            result = await self._in_time(thread.submit(start) if thread else in_thread(start))
        else:
            result = await asyncio.wrap_future(self._main.submit(start))
        if inspect.isawaitable(result):
            return await self._in_time(asyncio.run_coroutine_threadsafe(_finished(result), self._loop))
        return result

    async def _in_time(self, future: Future[Any]) -> Any:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), self.timeout)
        except TimeoutError:
            raise NoReply(self.timeout) from None

    def report(self, name: str, failure: CallFailed) -> None:
        """Warn of a tool's first failure. One that always fails would otherwise only show as a low reward."""
        if name not in self._reported:
            self._reported.add(name)
            any_rank_log.warning(
                "a call of the tool %s failed, and the model was told so: %.300s. Later ones are only counted, in "
                "tool_failures",
                *(name, failure.details),
            )

    def close(self) -> None:
        if loop := self.__dict__.pop("_loop", None):
            loop.call_soon_threadsafe(loop.stop)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        in_thread(loop.run_forever).add_done_callback(lambda _: loop.close())
        return loop


async def _finished(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():  # by our time limit
            raise asyncio.CancelledError from None
        raise CallFailed(str(error) or type(error).__name__, describe(error)) from None
