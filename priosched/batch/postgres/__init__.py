"""Batches across machines, on PostgreSQL.

The queue and its heartbeats are PgQueuer's. Results, strict tiers and limits are added here. Start at
`store.py`.
"""

from .admin import has_batch, reset, status
from .store import CallerStore, WorkerStore

open_store = CallerStore

__all__ = ["WorkerStore", "has_batch", "open_store", "reset", "status"]
