"""Tiered batches that survive a crash."""

from .adding import add_jobs
from .run import run_batch, run_worker
from .stored import StoredBatch, batch_status, open_batch
from .values import (
    BatchError,
    BatchProgress,
    BatchResult,
    BatchStatus,
    FailedJob,
    Job,
    RunningJob,
    TierStatus,
)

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
