"""What the servers share: launching the ranks, and a queue of calls that every rank executes in order."""

import importlib.util
import queue
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol

from nemo_aligner.config.load import load_settings
from nemo_aligner.config.overrides import Override
from nemo_aligner.console import is_first_process, log, speak
from nemo_aligner.errors import AlignerError, Broken, InputError
from nemo_aligner.parallel.launch.job import launch, world_size
from nemo_aligner.parallel.launch.signals import stop_requests
from nemo_aligner.parallel.mesh import World
from nemo_aligner.serve.settings import ServerSettings

_EXTRA_WITH = {"aiohttp": "serve", "pytriton": "pytriton"}
_STOP_ON = (signal.SIGINT, signal.SIGTERM)
_IDLE_SECONDS = 0.25  # interval of the heartbeat that keeps idle ranks from timing out, and carries stop signals


class Front(Protocol):
    """A server's network listener, which runs on threads of rank 0."""

    def is_alive(self) -> bool: ...

    def stop(self) -> None:
        """Refuse new requests, and return when those under way are answered."""


@dataclass(frozen=True)
class _Call:
    method: str
    arguments: tuple[Any, ...]
    result: Future[Any]


class Service(ABC):
    """A server's logic, with one instance per rank. The constructor validates, and `start` loads the weights."""

    schema: ClassVar[type[ServerSettings]]
    role: ClassVar[str]
    needs: ClassVar[str]
    """The module that the listener needs."""

    def __init__(self, settings: Any, world: World) -> None:
        self.world = world
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._closed = threading.Event()

    @abstractmethod
    def start(self, stack: ExitStack) -> None: ...

    @abstractmethod
    def front(self, address: str) -> AbstractContextManager[Front]: ...

    def call(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Queue a call of one of this service's methods, for every rank to run. Use it from any thread of rank 0."""
        call = _Call(method.__name__, arguments, Future())
        call.result.set_running_or_notify_cancel()
        self._calls.put(call)
        if self._closed.is_set():
            self._refuse_waiting()
        return call.result

    @classmethod
    def run(cls, overrides: Sequence[Override]) -> None:
        speak(is_first_process())
        settings = load_settings(cls.schema, overrides)
        settings.pretrained_checkpoint.required()
        if not importlib.util.find_spec(cls.needs):
            command = f"pip install '.[{_EXTRA_WITH[cls.needs]}]'"
            raise InputError(f"the {cls.role} server needs {cls.needs}. In the project's folder, run: {command}")
        size = world_size(settings.trainer.devices, settings.trainer.num_nodes)
        launch(partial(_serve, cls, settings), size, _STOP_ON)

    def work(self, front: Front | None, signals: Sequence[signal.Signals]) -> None:
        """Run queued calls until any rank gets a stop signal and the listener has answered its open requests."""
        ranks, stopping = self.world.group, None
        try:
            while True:
                signalled = any(ranks.gather_objects(bool(signals)))
                call, ends = None, False
                if front:
                    if signalled and not stopping:
                        (stopping := threading.Thread(target=front.stop, daemon=True)).start()
                    ends = not (stopping or front).is_alive()
                    call = None if ends else self._next_call()
                ends, order = ranks.from_first((ends, call and (call.method, call.arguments)))
                if ends and any(ranks.gather_objects(bool(signals))):
                    return
                if ends:
                    raise AlignerError(f"the {self.role} server's listener has died")
                if order:
                    self._carry_out(*order, call.result if call else Future())
        finally:
            self._closed.set()
            self._refuse_waiting()

    def _next_call(self) -> _Call | None:
        try:
            return self._calls.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            return None

    def _carry_out(self, method: str, arguments: tuple[Any, ...], result: Future[Any]) -> None:
        """Run a call, which must raise an `AlignerError` on all ranks or none. `Broken` or other errors are fatal."""
        try:
            result.set_result(getattr(self, method)(*arguments))
        except AlignerError as error:
            result.set_exception(error)
            if isinstance(error, Broken):
                raise
        except Exception as error:
            result.set_exception(AlignerError(f"the server has failed ({type(error).__name__}); see its log"))
            raise

    def _refuse_waiting(self) -> None:
        while True:
            try:
                self._calls.get_nowait().result.set_exception(AlignerError("the server is shutting down"))
            except queue.Empty:
                return


def _serve(kind: type[Service], settings: ServerSettings, world: World) -> None:
    with stop_requests(_STOP_ON) as signals:
        with ExitStack() as stack:
            address, service = world.group.first_does(settings.inference.address), kind(settings, world)
            service.start(stack)
            front = stack.enter_context(service.front(address)) if world.group.is_first else None
            settings.inference.announce(kind.role)
            service.work(front, signals)
        log.info("the %s server has stopped", kind.role)
