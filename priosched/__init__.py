"""A priority scheduler for blocking Python code."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import DeadlockError, Provisional, QueueFull, Requeue, RetryAfter, StoreError, TaskTimeout
from .events import Event
from .jobs import BatchError, BatchProgress, BatchResult, BatchStatus, FailedJob, Job, RunningJob, TierStatus
from .metrics import Histogram, KeyMetrics, Metrics
from .policy import Limit, Operation, Retry
from .pool.attempt import CurrentTask, current_task
from .preset import PresetExecutor
from .scheduler import Scheduler

if TYPE_CHECKING:
    from .batch import StoredBatch, add_jobs, batch_status, open_batch, run_batch, run_worker
    from .http import RequestScheduler, ResponseTooLarge
    from .resumable_map import run_map
else:

    def __getattr__(name: str) -> object:
        """Import `http` or `batch` on first use, so that `requests` and `sqlite3` load only if needed."""
        if name not in __all__:
            raise AttributeError(f"module 'priosched' has no attribute {name!r}")
        modules = {"RequestScheduler": "http", "ResponseTooLarge": "http", "run_map": "resumable_map"}
        return getattr(import_module(f"priosched.{modules.get(name, 'batch')}"), name)


__all__ = [
    "BatchError",
    "BatchProgress",
    "BatchResult",
    "BatchStatus",
    "CurrentTask",
    "DeadlockError",
    "Event",
    "FailedJob",
    "Histogram",
    "Job",
    "KeyMetrics",
    "Limit",
    "Metrics",
    "Operation",
    "PresetExecutor",
    "Provisional",
    "QueueFull",
    "RequestScheduler",
    "Requeue",
    "ResponseTooLarge",
    "Retry",
    "RetryAfter",
    "RunningJob",
    "Scheduler",
    "StoreError",
    "StoredBatch",
    "TaskTimeout",
    "TierStatus",
    "add_jobs",
    "batch_status",
    "current_task",
    "open_batch",
    "run_batch",
    "run_map",
    "run_worker",
]
