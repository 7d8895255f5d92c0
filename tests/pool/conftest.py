import gc
import time
from types import SimpleNamespace

import pytest


class Clock:
    """The time as schedulers read it. It stands still until it is started, however late any thread is.

    The timer still sleeps in real seconds, so it notices an `advance` only when its present sleep ends.
    """

    def __init__(self):
        self._state = (time.monotonic(), None)  # a reading, and the real time from which it has run

    def __call__(self):
        reading, since = self._state
        return reading if since is None else reading + (time.monotonic() - since)

    def advance(self, seconds):
        reading, since = self._state
        self._state = (reading + seconds, since)

    def start(self):
        reading, since = self._state
        if since is None:
            self._state = (reading, time.monotonic())


@pytest.fixture
def clock(monkeypatch, make):
    """Stops the schedulers' time, so that no delay or time limit ends before the test is ready for it."""
    clock = Clock()
    monkeypatch.setattr("priosched.scheduler.monotonic", clock)
    for module in ("callbacks", "helpers", "limit_thread", "monitor", "timer", "workers"):
        monkeypatch.setattr(
            f"priosched.pool.{module}.time", SimpleNamespace(monotonic=clock, sleep=time.sleep)
        )
    yield clock
    clock.start()  # `make` shuts its schedulers down after this


@pytest.fixture
def caplog(caplog):
    """An unread failure is logged when it is collected, so those of earlier tests are collected first."""
    gc.collect()
    return caplog
