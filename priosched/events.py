"""The events that a scheduler passes to the callbacks registered with `Scheduler.on`."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, get_args

EventName = Literal["queued", "sent", "retry", "done", "error", "cancelled"]
EVENTS: tuple[EventName, ...] = get_args(EventName)


@dataclass(frozen=True, slots=True)
class Event:
    """One step in the life of a task.

    If several callers share a task through a `dedupe_key`, each caller gets its own "queued" event and its
    own "done", "error" or "cancelled" event.

    Attributes:
        name: What happened. It is "queued" when the task is accepted, "sent" when an attempt starts, "retry"
            when the task is going to run again, and "done", "error" or "cancelled" for the outcome.
        id: The `id` that the task was scheduled with, or None.
        task: The callable that was scheduled.
        key: The task's key, or None.
        priority: The task's priority.
        attempt: The number of the latest attempt, counting from 1. It is 0 until the first attempt starts.
        time: When the event happened, on the clock of `time.perf_counter()`.
        error: The exception, in a "retry" or "error" event. Otherwise it is None.
        delay: How many seconds the task must wait, in a "retry" event or in the "queued" event of a delayed
            task. Otherwise it is None.
        serial: A number that identifies the task. All of a task's events have the same one, even if they are
            for different callers.
        worker: The name of the thread that runs the attempt, in a "sent" event. Otherwise it is None.
    """

    name: str
    id: Hashable
    task: Any
    key: Hashable
    priority: float
    attempt: int
    time: float
    error: BaseException | None
    delay: float | None
    serial: int
    worker: str | None


def task_name(task: object) -> str:
    """Return a name for a task in a log or a trace. It avoids `repr`, which may reveal the arguments."""
    return str(getattr(task, "__name__", type(task).__name__))
