"""The `Admin` for PostgreSQL."""

from collections.abc import Awaitable, Callable
from typing import Any

from ...errors import StoreError
from ...jobs import RunningJob
from .. import admin
from ..format import decode
from . import schema
from .address import Address
from .batches import RESET_JOB_COLUMNS, BatchRow
from .database import Database, run_connected

_UP_TO_SIZE = """SELECT number, id, value FROM (
    SELECT *, sum(octet_length(value)) OVER (ORDER BY number) - octet_length(value) AS size_before
    FROM (%s) AS page
) AS sized WHERE size_before <= %d ORDER BY number"""


class Admin(admin.Admin):
    """Reads and changes the batches in a database. Each call has a connection of its own."""

    def read(self, *statements: admin.Statement, most_bytes: int | None = None) -> list[list[Any]]:
        async def read(db: Database) -> list[list[Any]]:
            async with db.connection.transaction(read_only=True):
                await db.connection.execute("SET LOCAL enable_seqscan = on")
                if not await schema.is_store(db):
                    return [[] for _ in statements]
                details = "NULL, attempts" if await schema.version(db) == 1 else "traceback, attempts"
                answers = []
                for number, (sql, *args) in enumerate(statements, 1):
                    sql = sql.format(jobs="jobs", details=details, has_id="md5(id) = md5($2)")
                    sql = _UP_TO_SIZE % (sql, most_bytes) if most_bytes and number == len(statements) else sql
                    answers.append(await db.connection.fetch(sql, *args))
                return answers

        return run_connected(Address(self.location), read)

    def running(self) -> dict[str, list[RunningJob]]:
        async def read(db: Database) -> Any:
            async with db.connection.transaction(read_only=True):
                has_members = await schema.is_store(db) and await schema.version(db) > 1
                return await db.queue.running() if has_members else []

        running: dict[str, list[RunningJob]] = {}
        for name, id, seconds, worker in run_connected(Address(self.location), read):
            running.setdefault(decode(name), []).append(RunningJob(decode(id), seconds, worker))
        return running

    def _change(self, name: str, change: Callable[[Database, BatchRow], Awaitable[None]]) -> None:
        async def change_if_idle(db: Database) -> None:
            await schema.install(db)
            async with db.connection.transaction():
                await db.lock_batch(name)
                if (batch := await BatchRow.read(db, name)) is None:
                    raise admin.no_such_batch(name)
                callers, workers = await db.count_processes(name)
                if callers or (workers and batch.outstanding and not batch.stop_reason):
                    raise StoreError(f"the batch {name!r} is already running")
                await change(db, batch)

        run_connected(Address(self.location), change_if_idle)

    def reset(self, name: str, ids: list[str]) -> None:
        async def reset(db: Database, batch: BatchRow) -> None:
            sql = f"""UPDATE jobs SET {RESET_JOB_COLUMNS}, started = NULL FROM unnest($2::text[]) AS chosen
                WHERE batch = $1 AND md5(id) = md5(chosen) RETURNING id"""
            known = {id for (id,) in await db.connection.fetch(sql, batch.number, ids)}
            if unknown := [id for id in ids if id not in known]:
                raise KeyError(decode(unknown[0]))
            batch.digest = None  # so that the next call counts and queues the jobs afresh
            await batch.write(db)

        self._change(name, reset)

    def delete(self, name: str) -> None:
        async def delete(db: Database, batch: BatchRow) -> None:
            await db.queue.remove_batch(batch.number)
            for table, column in (("keys", "batch"), ("jobs", "batch"), ("batches", "number")):
                await db.connection.execute(f"DELETE FROM {table} WHERE {column} = $1", batch.number)

        self._change(name, delete)
