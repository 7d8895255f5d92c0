"""Batches on one machine, in a SQLite file."""

from .admin import has_batch, reset, status
from .store import SqliteStore

open_store = SqliteStore

__all__ = ["SqliteStore", "has_batch", "open_store", "reset", "status"]
