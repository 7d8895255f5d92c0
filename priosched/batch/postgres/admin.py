"""Reading and changing the batches in a PostgreSQL store, without running them. Reading never writes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from ...errors import StoreError
from ...scheduler import Scheduler
from ...storage.format import DONE, FAILED, decode
from ...storage.postgres import schema
from ...storage.postgres.address import Address
from ...storage.postgres.database import Database
from ..rows import failed_job, status_of
from ..store import PAGE_BYTES, PAGE_ROWS
from ..values import BatchStatus, FailedJob, RunningJob
from .batches import RESET_JOB_COLUMNS, BatchRow

T = TypeVar("T")

# A page goes on from a job's number. The `+ 0` keeps the planner from using an index that has another order.
_PAGE = f"FROM jobs WHERE batch + 0 = $1 AND number > $2 AND {{}} ORDER BY number LIMIT {PAGE_ROWS}"
_LONGEST_SCAN = 120  # the seconds that a statement may take if it reads every job in the store


async def _status(db: Database) -> list[BatchStatus]:
    jobs = "jobs JOIN batches ON batch = batches.number"
    async with db.connection.transaction(read_only=True):
        await db.connection.execute("SET LOCAL enable_seqscan = on")
        if not await schema.is_store(db):
            return []
        numbers = dict(await db.connection.fetch("SELECT name, number FROM batches ORDER BY number"))
        batches = status_of(
            numbers,
            await db.connection.fetch(
                f"""SELECT name, jobs.rank, sum((state = {DONE})::int), sum((state >= {FAILED})::int),
                    count(*) FROM {jobs} GROUP BY 1, 2 ORDER BY 1, 2"""
            ),
            await db.connection.fetch(
                f"SELECT name, id, value FROM {jobs} WHERE state >= {FAILED} ORDER BY jobs.rank, position"
            ),
        )
        for batch, number in zip(batches, numbers.values(), strict=True):
            batch.running.extend(await _running_in(db, number))
        return batches


async def _has_batch(db: Database, name: str) -> bool:
    async with db.connection.transaction(read_only=True):
        return await schema.is_store(db) and (await BatchRow.read(db, name))[0] is not None


async def _existing_batch(db: Database, name: str) -> BatchRow:
    batch = (await BatchRow.read(db, name))[0] if await schema.is_store(db) else None
    if batch is None:
        raise StoreError(f"the store has no batch named {name!r}")
    return batch


@asynccontextmanager
async def _reading(db: Database, name: str) -> AsyncIterator[BatchRow]:
    async with db.connection.transaction(read_only=True):
        yield await _existing_batch(db, name)


@asynccontextmanager
async def _changing(db: Database, name: str) -> AsyncIterator[BatchRow]:
    await schema.install(db)
    async with db.connection.transaction():
        await db.lock_batch(name)
        batch = await _existing_batch(db, name)
        callers, workers = await db.count_processes(name)
        if callers or (workers and batch.outstanding and not batch.stop_reason):
            raise StoreError(f"the batch {name!r} is already running")
        yield batch


async def _results(db: Database, name: str, after: int) -> list[tuple[int, str, str]]:
    sql = f"""SELECT number, id, value FROM (
        SELECT *, sum(octet_length(value)) OVER (ORDER BY number) - octet_length(value) AS size_before
        FROM (SELECT number, id, value {_PAGE.format(f"state = {DONE}")}) AS page
    ) AS sized WHERE size_before <= {PAGE_BYTES} ORDER BY number"""
    async with _reading(db, name) as batch:
        return [tuple(row) for row in await db.connection.fetch(sql, batch.number, after)]


async def _result(db: Database, name: str, id: str) -> str | None:
    sql = f"SELECT value FROM jobs WHERE batch = $1 AND md5(id) = md5($2) AND state = {DONE}"
    async with _reading(db, name) as batch:
        value: str | None = await db.connection.fetchval(sql, batch.number, id)
        return value


async def _failures(db: Database, name: str, after: int) -> list[tuple[int, FailedJob]]:
    async with _reading(db, name) as batch:
        traceback = "NULL" if await schema.version(db) == 1 else "traceback"
        sql = f"SELECT number, id, value, {traceback}, attempts {_PAGE.format(f'state >= {FAILED}')}"
        return [
            (number, failed_job(*fields))
            for number, *fields in await db.connection.fetch(sql, batch.number, after)
        ]


async def _running_in(db: Database, batch: int) -> list[RunningJob]:
    rows = [] if await schema.version(db) == 1 else await db.queue.running(batch)
    return [RunningJob(decode(id), seconds, worker) for id, seconds, worker in rows]


async def _running(db: Database, name: str) -> list[RunningJob]:
    async with _reading(db, name) as batch:
        return await _running_in(db, batch.number)


async def _delete(db: Database, name: str) -> None:
    async with _changing(db, name) as batch:
        await db.queue.remove_batch(batch.number)
        for table, column in (("keys", "batch"), ("jobs", "batch"), ("batches", "number")):
            await db.connection.execute(f"DELETE FROM {table} WHERE {column} = $1", batch.number)


async def _reset(db: Database, name: str, ids: list[str]) -> None:
    async with _changing(db, name) as batch:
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


def results(location: str, name: str, after: int) -> list[tuple[int, str, str]]:
    return _connected(location, _results, name, after)


def result(location: str, name: str, id: str) -> str | None:
    return _connected(location, _result, name, id)


def failures(location: str, name: str, after: int) -> list[tuple[int, FailedJob]]:
    return _connected(location, _failures, name, after)


def running(location: str, name: str) -> list[RunningJob]:
    return _connected(location, _running, name)


def delete(location: str, name: str) -> None:
    _connected(location, _delete, name)
