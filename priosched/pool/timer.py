"""The timer thread, which runs a transaction whenever the core has something due. It runs no user code."""

import math
import sys
import time

from .. import clock
from .lifecycle import Lifecycle, Phase
from .monitor import Monitor, Transaction
from .thread import SchedulerThread

# On Windows, a wait on a Condition ends only at the system's next tick, which may be 15.6 ms late.
# `time.sleep` is exact there, so the timer spends the last part of each wait in short sleeps.
_TICK = 0.016 if sys.platform == "win32" else 0
_SHORT_SLEEP = 0.001


class Timer:
    """Runs `on_time` as a transaction at the times that it is given. Its thread starts on first need."""

    def __init__(self, monitor: Monitor, lifecycle: Lifecycle, name: str, on_time: Transaction) -> None:
        self._monitor = monitor
        self._lifecycle = lifecycle
        self._name = name
        self._on_time = on_time
        self._time_changed = monitor.new_wait_queue()
        self.thread: SchedulerThread | None = None
        self.wakes_at = math.inf

    def wake_at(self, at: float) -> None:
        """Under the lock: bring the next wake-up forward. Raises RuntimeError if no thread can be started."""
        self.wakes_at = at
        if self.thread is None:
            thread = _TimerThread(self, self._monitor, self._name)
            thread.start()
            self.thread = thread
        self._time_changed.wake_all()

    def notify(self) -> None:
        self._time_changed.wake_all()

    def reset(self) -> None:
        """Under the lock: forget the wake-up time, so that the end of this transaction sets it afresh."""
        self.wakes_at = math.inf

    def tick(self) -> None:
        self._monitor.transact(self._tick)

    def _tick(self, _: None, now: float) -> None:
        self.reset()
        self._on_time(None, now)

    def serve(self, thread: SchedulerThread) -> None:
        if self._monitor.read_locked(lambda: self.thread) is not thread:
            return  # Ctrl-C cut its start short
        while self._lifecycle.phase is not Phase.FINISHED:
            if self.wakes_at <= clock.now():
                self.tick()
            if 0 < (left := self._time_to_sleep()) <= _TICK:
                time.sleep(min(left, _SHORT_SLEEP))
            else:
                self._time_changed.sleep(lambda: self._time_to_sleep() - _TICK)

    def _time_to_sleep(self) -> float:
        return 0 if self._lifecycle.phase is Phase.FINISHED else self.wakes_at - clock.now()


class _TimerThread(SchedulerThread):
    """The thread of a `Timer`."""

    def __init__(self, timer: Timer, monitor: Monitor, name: str) -> None:
        super().__init__(monitor, name)
        self._timer = timer

    def serve(self) -> None:
        self._timer.serve(self)
