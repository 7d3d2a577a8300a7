"""Where a step's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """A phase that runs within this one, on any thread, is taken out of it, so that no second counts twice."""
        started, counted = time.perf_counter(), sum(self._seconds.values())
        yield
        within = sum(self._seconds.values()) - counted
        self._seconds[phase] += max(time.perf_counter() - started - within, 0.0)

    def take(self) -> dict[str, float]:
        """Each phase's seconds since the last call, under its metric's name."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {f"time_{phase}": value for phase, value in seconds.items()}
