"""Batches across machines, on PostgreSQL.

The queue and its heartbeats are PgQueuer's. Results, strict tiers and limits are added here. Start at
`store.py`.
"""

from .admin import delete, failures, has_batch, reset, result, results, running, status
from .store import CallerStore, WorkerStore

open_store = CallerStore

__all__ = [
    "WorkerStore",
    "delete",
    "failures",
    "has_batch",
    "open_store",
    "reset",
    "result",
    "results",
    "running",
    "status",
]
