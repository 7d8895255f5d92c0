"""Looking at a PostgreSQL store, and resetting its jobs, without running a batch."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from ...errors import StoreError
from ...scheduler import Scheduler
from ...storage.format import DONE, FAILED, decode
from ...storage.postgres import schema
from ...storage.postgres.address import Address
from ...storage.postgres.database import Database
from ..rows import status_of
from ..values import BatchStatus
from .batches import BatchRow
from .submit import RESET_JOB_COLUMNS

T = TypeVar("T")

_LONGEST_SCAN = 120  # the seconds that a statement may take if it reads every job in the store


async def _status(db: Database) -> list[BatchStatus]:
    jobs = "jobs JOIN batches ON batch = batches.number"
    async with db.connection.transaction(read_only=True):
        await db.connection.execute("SET LOCAL enable_seqscan = on")
        if not await schema.is_store(db):
            return []
        return status_of(
            [name for (name,) in await db.connection.fetch("SELECT name FROM batches ORDER BY number")],
            await db.connection.fetch(
                f"""SELECT name, jobs.rank, sum((state = {DONE})::int), sum((state >= {FAILED})::int),
                    count(*) FROM {jobs} GROUP BY 1, 2 ORDER BY 1, 2"""
            ),
            await db.connection.fetch(
                f"SELECT name, id, value FROM {jobs} WHERE state >= {FAILED} ORDER BY jobs.rank, position"
            ),
        )


async def _has_batch(db: Database, name: str) -> bool:
    async with db.connection.transaction(read_only=True):
        return await schema.is_store(db) and (await BatchRow.read(db, name))[0] is not None


async def _reset(db: Database, name: str, ids: list[str]) -> None:
    await schema.install(db)
    async with db.connection.transaction():
        await db.lock_batch(name)
        batch, _ = await BatchRow.read(db, name)
        if batch is None:
            raise StoreError(f"the store has no batch named {name!r}")
        callers, workers = await db.count_processes(name)
        if callers or (workers and batch.outstanding and not batch.stop_reason):
            raise StoreError(f"the batch {name!r} is already running")
        found = await db.connection.fetch(
            f"""UPDATE jobs SET {RESET_JOB_COLUMNS}, started = NULL FROM unnest($2::text[]) AS chosen
            WHERE batch = $1 AND md5(id) = md5(chosen) RETURNING id""",
            batch.number,
            ids,
        )
        known = {id for (id,) in found}
        for id in ids:
            if id not in known:
                raise KeyError(decode(id))
        batch.digest = None  # so that the next call counts and queues the jobs afresh
        await batch.write(db)


def _connected(location: str, action: Callable[..., Awaitable[T]], *args: object) -> T:
    """Run `action(database, *args)` on a connection of its own."""
    address = Address(location)

    async def connect_and_act() -> T:
        db = await Database.connect(address)
        db.connection.timeout = max(db.connection.timeout, _LONGEST_SCAN)
        try:
            return await action(db, *args)
        finally:
            db.connection.close()

    with address.as_store_error(), Scheduler(1) as sched:  # the caller's thread may have an event loop
        return sched.schedule(connect_and_act).result()


def status(location: str) -> list[BatchStatus]:
    return _connected(location, _status)


def has_batch(location: str, name: str) -> bool:
    return _connected(location, _has_batch, name)


def reset(location: str, name: str, ids: list[str]) -> None:
    _connected(location, _reset, name, ids)
