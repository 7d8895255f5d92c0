"""Results and status."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from ...scheduler import Scheduler
from ..rows import DONE, FAILED, result_of, status_of
from ..values import BatchResult, BatchStatus
from . import entering
from .address import Address
from .database import Database
from .tiers import Batch

T = TypeVar("T")

_LONGEST_SCAN = 120  # seconds for a statement that reads every job in the store


async def outcome(db: Database, name: str) -> tuple[BatchResult, str | None] | None:
    """None if another call has just opened the batch again."""
    async with db.sql.transaction(read_only=True):
        batch, _ = await Batch.read(db, name)
        if batch is None or (batch.outstanding and not batch.complaint):
            return None
        sql = """SELECT id, state, started, value FROM jobs WHERE batch = $1 AND run = $2
            ORDER BY started NULLS FIRST, rank, position"""
        rows = await db.sql.fetch(sql, batch.number, batch.run)
    return result_of(rows), batch.complaint


async def _status(db: Database) -> list[BatchStatus]:
    jobs = "jobs JOIN batches ON batch = batches.number"
    async with db.sql.transaction(read_only=True):
        await db.sql.execute("SET LOCAL enable_seqscan = on")
        if not await db.is_store():
            return []
        return status_of(
            [name for (name,) in await db.sql.fetch("SELECT name FROM batches ORDER BY number")],
            await db.sql.fetch(
                f"""SELECT name, jobs.rank, sum((state = {DONE})::int), sum((state >= {FAILED})::int),
                    count(*) FROM {jobs} GROUP BY 1, 2 ORDER BY 1, 2"""
            ),
            await db.sql.fetch(
                f"SELECT name, id, value FROM {jobs} WHERE state >= {FAILED} ORDER BY jobs.rank, position"
            ),
        )


async def _has_batch(db: Database, name: str) -> bool:
    async with db.sql.transaction(read_only=True):
        return await db.is_store() and (await Batch.read(db, name))[0] is not None


def _connected(place: str, action: Callable[..., Awaitable[T]], *args: object) -> T:
    """Run `action(database, *args)` on a connection of its own."""
    address = Address(place)

    async def connect_and_act() -> T:
        db = await Database.connect(address)
        db.sql.patience = max(db.sql.patience, _LONGEST_SCAN)
        try:
            return await action(db, *args)
        finally:
            db.sql.close()

    with address.as_store_error(), Scheduler(1) as sched:  # the caller's thread may have an event loop
        return sched.schedule(connect_and_act).result()


def status(place: str) -> list[BatchStatus]:
    return _connected(place, _status)


def has_batch(place: str, name: str) -> bool:
    return _connected(place, _has_batch, name)


def reset(place: str, name: str, ids: list[str]) -> None:
    _connected(place, entering.reset, name, ids)
