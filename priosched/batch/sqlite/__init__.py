"""Batches on one machine, in a SQLite file."""

from .admin import delete, failures, has_batch, reset, result, results, running, status
from .store import SqliteStore

open_store = SqliteStore

__all__ = [
    "SqliteStore",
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
