"""Tiered batches that survive a crash."""

from .run import batch_status, run_batch, run_worker
from .values import BatchError, BatchProgress, BatchResult, BatchStatus, Job, StoreError, TierStatus

__all__ = [
    "BatchError",
    "BatchProgress",
    "BatchResult",
    "BatchStatus",
    "Job",
    "StoreError",
    "TierStatus",
    "batch_status",
    "run_batch",
    "run_worker",
]
