"""The thread that talks to the `limit_store`, so that no worker and no holder of the lock waits for it."""

import math
import os
from collections.abc import Callable
from functools import partial

from .. import clock
from ..core.bookings import Bookings
from ..rules.shared import LimitStore, Reply, Request
from .lifecycle import Lifecycle, Phase
from .monitor import Monitor
from .thread import SchedulerThread


class LimitThread:
    """Takes each request of the `Bookings` to the store, and brings back the replies.

    It starts on first need.
    """

    def __init__(
        self,
        monitor: Monitor,
        lifecycle: Lifecycle,
        bookings: Bookings,
        new_store: Callable[[], LimitStore],
        name: str,
    ) -> None:
        self._monitor = monitor
        self._lifecycle = lifecycle
        self._bookings = bookings
        self._name = name
        # It is a field, so that a forked child keeps it alive and does not close the parent's connection.
        self._store = new_store()
        self._asker = os.urandom(8).hex()
        self._has_request = monitor.new_wait_queue()
        self._thread: SchedulerThread | None = None

    def wake_if_needed(self, now: float) -> float:
        """Under the lock: see that the thread comes for a request.

        Returns when this has to be called again.
        """
        due_at = self._bookings.request_due_at()
        if due_at <= now and self._thread is None:
            try:
                (thread := _Thread(self, self._monitor, self._name)).start()
            except RuntimeError as error:
                self._bookings.on_error(error, now)
                return self._bookings.request_due_at()
            self._thread = thread
        if due_at > now:
            return due_at
        self._has_request.wake_one()
        return math.inf

    def wake(self) -> None:
        self._has_request.wake_all()

    def joinable(self) -> list[SchedulerThread]:
        """Under the lock: the thread, unless it may be stuck in a store that does not answer."""
        return [] if self._thread is None or self._bookings.is_failing else [self._thread]

    def serve(self, thread: SchedulerThread) -> None:
        if self._monitor.read_locked(lambda: self._thread) is not thread:
            return  # Ctrl-C cut its start short
        try:
            while self._lifecycle.phase is not Phase.FINISHED:
                if (request := self._monitor.transact(self._take_request)) is not None:
                    self._exchange(request)
                self._has_request.sleep(self._time_to_sleep)
        finally:
            self._store.close()

    def _take_request(self, _: None, now: float) -> Request | None:
        return self._bookings.take_request(self._asker, now)

    def _exchange(self, request: Request) -> None:
        began = clock.now()
        try:
            replies = self._store.exchange(request)
        except Exception as error:
            self._monitor.transact(self._bookings.on_error, error)
        else:
            self._monitor.transact(partial(self._on_replies, began), replies)

    def _on_replies(self, began: float, replies: list[Reply], now: float) -> None:
        self._bookings.on_replies(replies, now - began, now)

    def _time_to_sleep(self) -> float:
        return 0 if self._lifecycle.phase is Phase.FINISHED else self._bookings.request_due_at() - clock.now()


class _Thread(SchedulerThread):
    """The thread of a `LimitThread`."""

    def __init__(self, owner: LimitThread, monitor: Monitor, name: str) -> None:
        super().__init__(monitor, name)
        self._owner = owner

    def serve(self) -> None:
        self._owner.serve(self)
