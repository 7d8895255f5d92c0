"""Batches on one machine, in a SQLite file."""

from .runner import run
from .store import has_batch, reset, status

__all__ = ["has_batch", "reset", "run", "status"]
