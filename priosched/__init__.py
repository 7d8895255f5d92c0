"""A priority scheduler for blocking Python code."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import DeadlockError, Provisional, QueueFull, Requeue, RetryAfter, TaskTimeout
from .events import Event
from .metrics import Histogram, KeyMetrics, Metrics
from .policy import Limit, Operation, Retry
from .pool.attempt import CurrentTask, current_task
from .scheduler import Scheduler

if TYPE_CHECKING:
    from .http import RequestScheduler, ResponseTooLarge
else:
    _WINGS = {"RequestScheduler": "http", "ResponseTooLarge": "http"}

    def __getattr__(name: str) -> object:
        """Import a wing on first use, and `requests` or `sqlite3` with it."""
        if name not in _WINGS:
            raise AttributeError(f"module 'priosched' has no attribute {name!r}")
        return getattr(import_module(f"priosched.{_WINGS[name]}"), name)


__all__ = [
    "CurrentTask",
    "DeadlockError",
    "Event",
    "Histogram",
    "KeyMetrics",
    "Limit",
    "Metrics",
    "Operation",
    "Provisional",
    "QueueFull",
    "RequestScheduler",
    "Requeue",
    "ResponseTooLarge",
    "Retry",
    "RetryAfter",
    "Scheduler",
    "TaskTimeout",
    "current_task",
]
