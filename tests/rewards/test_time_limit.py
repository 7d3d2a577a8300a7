"""The time limit on users' functions, with its signal arriving at every point where Python could handle it."""

import asyncio
import signal
import sys
import threading
import time
from itertools import count

import pytest

from nemo_aligner.rewards.base import RewardSettings
from nemo_aligner.rewards.calling import Caller
from nemo_aligner.time_limit import TimedOut, call_within


@pytest.fixture
def own_handler():
    def handler(number, frame):
        pass

    previous = signal.signal(signal.SIGVTALRM, handler)
    yield handler
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, previous)


def call_with_a_signal_at(place, function):
    """Signal at the call or return with this index, after the deadline. Returns whether there were that many."""
    events = count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(events) == place:
            signal.raise_signal(signal.SIGVTALRM)

    sys.setprofile(profile)
    try:
        call_within(1e-9, function)
    except TimedOut:
        pass
    finally:
        sys.setprofile(None)
    return next(events) > place


@pytest.mark.parametrize(
    "function", [lambda: None, lambda: signal.raise_signal(signal.SIGVTALRM)], ids=["ends", "late"]
)
def test_no_timer_outlives_its_call(own_handler, function):
    threads = set(threading.enumerate())
    for place in count():
        was_signalled = call_with_a_signal_at(place, function)
        assert signal.getsignal(signal.SIGVTALRM) is own_handler, place
        assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0), place
        assert set(threading.enumerate()) <= threads, place
        if not was_signalled:
            break
    assert place > 20


def test_a_function_that_catches_the_timeout_and_raises_its_own_error_has_still_timed_out():
    def converts():
        try:
            time.sleep(600)
        except BaseException as error:
            raise RuntimeError("the request failed") from error

    with pytest.raises(TimedOut):
        call_within(0.01, converts)
    assert call_within(600, lambda: 7) == 7


def test_ctrl_c_after_a_timeout_is_still_ctrl_c():
    def is_cancelled_while_it_cleans_up():
        try:
            time.sleep(600)
        finally:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        call_within(0.01, is_cancelled_while_it_cleans_up)


def test_a_huge_timeout_overflows_no_timer():
    async def waits():
        return await asyncio.sleep(0.05, 7)

    seconds = RewardSettings(timeout=1e100).timeout
    assert [Caller(function).begin({}, seconds)() for function in (lambda: 7, waits)] == [7, 7]
