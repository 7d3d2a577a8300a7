"""A sampler and a toolbox that show their work as it happens, and that Ctrl-C can stop."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from threading import Event
from typing import Any, TypeVar

from nemo_aligner.commands.chat.screen import Screen
from nemo_aligner.data.records import Record
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.rollout.base import Completion, Conversations, Request, Sampler
from nemo_aligner.rollout.builtin.sampler import LocalSampler
from nemo_aligner.rollout.decoding import Decoding
from nemo_aligner.rollout.episodes.calling import CallFailed
from nemo_aligner.rollout.episodes.environment import Session
from nemo_aligner.rollout.episodes.toolbox import Toolbox

T = TypeVar("T")

_POLL_SECONDS = 0.05


class AnswerStopped(Exception):
    """The user has stopped an answer."""


class WatchedSampler(Sampler):
    """Generates one request at a time on one rank, and calls `watch` whenever there are new tokens."""

    def __init__(self, sampler: LocalSampler, watch: Callable[[Decoding], None], stop: Event) -> None:
        super().__init__(sampler.policy)
        self._sampler, self._watch, self._stop, self.hosts = sampler, watch, stop, sampler.hosts

    def generate(self, requests: Divided[Request]) -> Divided[Completion]:
        return requests.holding(list(map(self._complete, requests.own)))

    def converse(self, conversations: Conversations[T]) -> Callable[[], T]:
        async def ask(request: Request) -> Completion:
            return self._complete(request)

        result = asyncio.run(conversations(ask))
        return lambda: result

    def _complete(self, request: Request) -> Completion:
        backend, seen = self._sampler.backend, 0
        backend.add([decoding := Decoding(0, replace(request, keep_cache=True))])  # the next turn continues this one
        while backend.busy:
            decoding.cancelled = self._stop.is_set()
            backend.step()
            if len(decoding.tokens) > seen and not decoding.cancelled:
                seen = len(decoding.tokens)
                self._watch(decoding)
        if decoding.cancelled:
            raise AnswerStopped
        return backend.stop.generated(decoding).of(request, self.loaded_version)

    def _load(self) -> None:
        self._sampler.sync()


class WatchedToolbox(Toolbox):
    def __init__(self, screen: Screen, stop: Event, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._screen, self._stop = screen, stop

    async def call(self, session: Session, record: Record, name: str, arguments: Mapping[str, Any]) -> str:
        self._screen.call(name, arguments)
        calling = asyncio.ensure_future(super().call(session, record, name, arguments))
        while not calling.done():
            if self._stop.is_set():
                calling.cancel()
                raise AnswerStopped
            await asyncio.wait([calling], timeout=_POLL_SECONDS)
        try:
            self._screen.result(calling.result())
        except CallFailed as failure:
            self._screen.result(f"error: {failure}")
        return calling.result()
