"""Tiered batches that survive a crash."""

from .run import StoredBatch, batch_status, open_batch, run_batch, run_worker
from .values import BatchError, BatchProgress, BatchResult, BatchStatus, Job, TierStatus

__all__ = [
    "BatchError",
    "BatchProgress",
    "BatchResult",
    "BatchStatus",
    "Job",
    "StoredBatch",
    "TierStatus",
    "batch_status",
    "open_batch",
    "run_batch",
    "run_worker",
]
