"""The time limit on users' functions, with its signal arriving at every point where Python could handle it."""

import signal
import sys
import threading
import time
from itertools import count

import pytest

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
