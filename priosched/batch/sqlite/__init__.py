"""Batches on one machine, in a SQLite file."""

from .runner import run
from .store import status

__all__ = ["run", "status"]
