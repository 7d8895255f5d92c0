"""Batches across machines, on PostgreSQL.

Queueing, claiming, heartbeats and take-over are PgQueuer's. Results, strict tiers and rates are added here.
"""

from .member import run, work
from .reading import has_batch, reset, status

__all__ = ["has_batch", "reset", "run", "status", "work"]
