"""Waits of tasks and callbacks for other tasks of the same scheduler, and whether such a wait can end."""

from collections import Counter
from collections.abc import Container
from typing import Any

from .task import DELAYED, QUEUED, Subscriber, Task


class NestedWait:
    """A worker that is blocked on a future, and offers its slot to that future's task."""

    def __init__(self, waiter: Task | None, awaited: Subscriber, latch: Any) -> None:
        self.waiter = waiter  # None if the worker is in a callback
        self.awaited = awaited
        self.latch = latch  # what the pool needs to wake the worker
        self.borrower: Task | None = None  # the awaited task, while it has the slot
        self.is_deadlocked = False


def find_deadlocks(waits: list[NestedWait], evicted: Container[Task]) -> list[NestedWait]:
    """The waits that must fail so that the others can end. `waits` are oldest first, and the newest fail.

    A waiter is stuck if it waits for a stuck waiter, or for a task of a key whose cap stuck waiters fill.
    No task can wait for a callback, so callbacks cannot be part of a cycle.
    """
    stuck = {wait.waiter: wait for wait in reversed(waits) if wait.waiter and not wait.is_deadlocked}
    places_held = Counter(
        queue for waiter in stuck if waiter not in evicted for queue in waiter.queue.limiting()
    )

    def can_end(task: Task | None) -> bool:
        if task is not None and task.state in (DELAYED, QUEUED):
            return all(places_held[queue] < queue.limiter.cap for queue in task.queue.limiting())
        return task not in stuck

    def set_free(waiter: Task) -> NestedWait:
        if waiter not in evicted:
            places_held.subtract(waiter.queue.limiting())
        return stuck.pop(waiter)

    deadlocked = []
    while stuck:
        before = len(stuck)
        for waiter, wait in list(stuck.items()):
            if can_end(wait.awaited._task):
                set_free(waiter)
        if len(stuck) == before:
            deadlocked.append(set_free(next(iter(stuck))))
    return deadlocked
