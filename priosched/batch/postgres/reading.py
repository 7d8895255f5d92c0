"""Results and status."""

from ...scheduler import Scheduler
from ..rows import DONE, FAILED, result_of, status_of
from ..values import BatchResult, BatchStatus
from .address import Address
from .database import Database
from .tiers import Batch


async def outcome(db: Database, name: str) -> tuple[BatchResult, str | None] | None:
    """None if another call has just opened the batch again."""
    await db.sql.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    batch, _ = await Batch.read(db, name)
    if batch is None or (batch.outstanding and not batch.complaint):
        await db.sql.execute("COMMIT")
        return None
    sql = """SELECT id, state, started, value FROM jobs WHERE batch = $1 AND run = $2
        ORDER BY started NULLS FIRST, rank, position"""
    rows = await db.sql.fetch(sql, batch.number, batch.run)
    await db.sql.execute("COMMIT")
    return result_of(rows), batch.complaint


async def _status(address: Address) -> list[BatchStatus]:
    db, jobs = await Database.connect(address), "jobs JOIN batches ON batch = batches.number"
    try:
        await db.sql.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL enable_seqscan = on")
        if not await db.is_store():
            return []
        return status_of(
            [name for (name,) in await db.sql.fetch("SELECT name FROM batches ORDER BY number")],
            await db.sql.fetch(
                f"""SELECT name, jobs.rank, sum((state = {DONE})::int), sum((state = {FAILED})::int), count(*)
                FROM {jobs} WHERE jobs.run = batches.run OR state = {DONE} GROUP BY 1, 2 ORDER BY 1, 2"""
            ),
            await db.sql.fetch(
                f"""SELECT name, id, value FROM {jobs} WHERE state = {FAILED} AND jobs.run = batches.run
                ORDER BY jobs.rank, position"""
            ),
        )
    finally:
        db.sql.terminate()


def status(place: str) -> list[BatchStatus]:
    address = Address(place)
    with address.as_store_error(), Scheduler(1) as sched:  # the caller's thread may have an event loop
        return sched.schedule(_status, args=(address,)).result()
