"""Putting a task into the queue, and failing the waiting tasks that could never start."""

from collections.abc import Hashable, Mapping
from typing import Any

from ..errors import StoreError
from ..keys import check_storable
from ..policy import Settings
from ..rules.cost import ONE, check_cost_fits
from ..rules.retry import ServiceCall, refusal
from ..rules.shared import with_rates
from .bookings import Bookings
from .endings import Endings
from .key_queue import KeyQueue
from .ready_queue import ReadyQueue
from .slots import Slots
from .task import (
    CANCELLED,
    DELAYED,
    INACTIVE,
    Task,
)


class Queueing:
    """Queues a task, for the first time or again, unless its key, its limits or a shutdown rule that out."""

    def __init__(
        self, settings: Settings, ready: ReadyQueue, slots: Slots, bookings: Bookings | None, endings: Endings
    ) -> None:
        self._settings = settings
        self._ready = ready
        self._keys = ready.keys
        self._slots = slots
        self._bookings = bookings
        self._endings = endings
        self.is_stopped = False  # whether nothing is queued or retried any more
        self.has_seen_key = self._has_seen_cost = False

    def objection_to(self, task: Task) -> Exception | None:
        """Why the task's limits could never let it start, if they could not."""
        try:
            check_cost_fits(task.cost, levels := self._settings.levels(task.key))
            for level in with_rates(levels) if self._bookings else ():
                check_storable(level.key)
        except (TypeError, ValueError) as error:
            return error.with_traceback(None)
        return None

    def set_key(self, task: Task, key: Hashable) -> None:
        account = task.fn.account if isinstance(task.fn, ServiceCall) else None
        task.ensure_options().key = key
        task.queue = self._keys.queue_of(key if account is None else (key, account))
        self.has_seen_key |= key is not None
        self._has_seen_cost |= task.cost is not ONE

    def enqueue(self, task: Task, ready_at: float, now: float, has_turn: bool = False) -> None:
        if self.is_stopped:
            return self._endings.end(task, CANCELLED, None, now)
        task.ready_at = ready_at
        self._ready.put(task, now, has_turn)
        self._slots.request_deadlock_check()
        self.fail_if_refused(task, now)

    def enqueue_again(self, task: Task, ready_at: float, now: float, has_turn: bool = False) -> None:
        """Queue a task that has had a slot. Its key or its limits may have changed since it was accepted."""
        self.enqueue(task, ready_at, now, has_turn)
        if task.state is not INACTIVE:
            self._fail_if_objected(task, now)

    def _fail_if_objected(self, task: Task, now: float) -> None:
        if (error := self.objection_to(task)) is not None:
            self._endings.give_up(task, error, now)

    def fail_if_refused(self, task: Task, now: float) -> None:
        refused_until = max(queue.service.refused_until for queue in task.queue.path())
        if refused_until > now and refused_until > task.ready_at:
            self._endings.give_up(task, refusal(refused_until, now), now)

    def unassign(self, tasks: list[Task], now: float) -> None:
        """Queue again tasks that were about to start. They are to be given in the order chosen."""
        for task in reversed(tasks):
            self._endings.end_attempt(task, now)
            self.enqueue_again(task, task.ready_at, now, has_turn=True)

    def put_back_bookings(self, queue: KeyQueue | None, now: float) -> None:
        """Queue again the BOOKING tasks of a key and the keys inside it, or with None all of them."""
        if self._bookings is not None:
            self._bookings.put_back_under(queue, now)

    def follow_limits(self, changes: Mapping[str, Any], now: float) -> None:
        keys, is_default = changes.get("limits", {}), "default_limit" in changes
        if is_default or not self._keys.apply_limits(keys, now):
            self._keys.apply_all_limits(self._slots.counted_in_caps(), now)
        # A cost of 1 passes any limit that has no unit, so most changes need no look at the waiting tasks.
        limits = [limit for key in keys for limit in self._settings.limits_of(key)]
        limits += self._settings.default_limit if is_default else ()
        if any(limit.rate and (limit.unit or self._has_seen_cost or self._bookings) for limit in limits):
            queues = filter(None, map(self._keys.find, keys))
            for task in (
                self._ready.tasks()
                if is_default
                else {task: None for queue in queues for task in queue.waiting_tasks()}
            ):
                self._fail_if_objected(task, now)

    def fail_for_want_of_store(self, bookings: Bookings, why: str, now: float) -> None:
        for task in self._ready.tasks():
            if task.state is not DELAYED and bookings.is_needed(task):
                self._endings.give_up(task, StoreError(why), now)
