"""What a hook is told."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

EVENTS = ("queued", "sent", "retry", "done", "error", "cancelled")


@dataclass(frozen=True, slots=True)
class Event:
    """One step in a task's life. `queued` and the outcome come once for each caller of a shared task."""

    name: str
    id: Hashable
    task: Any  # the callable
    key: Hashable
    priority: float
    attempt: int  # 0 until the first attempt starts
    time: float  # on the clock of time.monotonic()
    error: BaseException | None  # for `retry` and `error`
    delay: float | None  # for `retry`, and for `queued` with a delay
    serial: int  # the same in every event of one task, whichever caller it is for
    worker: str | None  # for `sent`: the name of the thread


def task_name(task: object) -> str:
    """What to call a task in a log or a trace. Never its repr, which may show its arguments."""
    return str(getattr(task, "__name__", type(task).__name__))
