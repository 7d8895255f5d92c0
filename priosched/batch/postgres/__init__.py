"""Batches across machines, on PostgreSQL.

Queueing, claiming, heartbeats and take-over are PgQueuer's. Results, strict tiers and rates are added here.
"""

from .member import run, work
from .reading import status

__all__ = ["run", "status", "work"]
