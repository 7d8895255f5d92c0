"""A priority scheduler for blocking Python code."""

from .errors import DeadlockError, Provisional, QueueFull, Requeue, RetryAfter, TaskTimeout
from .events import Event
from .metrics import Histogram, KeyMetrics, Metrics
from .policy import Limit, Operation, Retry
from .pool.attempt import CurrentTask, current_task
from .scheduler import Scheduler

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
    "Requeue",
    "Retry",
    "RetryAfter",
    "Scheduler",
    "TaskTimeout",
    "current_task",
]
