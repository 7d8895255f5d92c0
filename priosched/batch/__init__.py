"""Tiered batches that survive a crash."""

from .handler import add_jobs
from .run import run_batch, run_worker
from .stored import StoredBatch, batch_status, open_batch

__all__ = ["StoredBatch", "add_jobs", "batch_status", "open_batch", "run_batch", "run_worker"]
