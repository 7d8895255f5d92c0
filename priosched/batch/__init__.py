"""Tiered batches that survive a crash."""

from ..jobs import BatchError, BatchProgress, BatchResult, BatchStatus, FailedJob, Job, RunningJob, TierStatus
from .handler import add_jobs
from .run import run_batch, run_worker
from .stored import StoredBatch, batch_status, open_batch

__all__ = [
    "BatchError",
    "BatchProgress",
    "BatchResult",
    "BatchStatus",
    "FailedJob",
    "Job",
    "RunningJob",
    "StoredBatch",
    "TierStatus",
    "add_jobs",
    "batch_status",
    "open_batch",
    "run_batch",
    "run_worker",
]
