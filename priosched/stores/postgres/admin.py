"""The `Admin` for PostgreSQL."""

from collections.abc import Awaitable, Callable
from typing import Any

from ...errors import StoreError
from .. import admin
from ..format import decode
from . import schema
from .address import Address
from .batches import RESET_JOB_COLUMNS, BatchRow, lock_batch
from .connection import Connection, run_connected
from .queue import CLAIMED_ROWS

_UP_TO_SIZE = """SELECT number, id, value, traceback, attempts FROM (
    SELECT *, sum(octet_length(value)) OVER (ORDER BY number) - octet_length(value) AS size_before
    FROM (%s) AS page (number, id, value, traceback, attempts)
) AS sized WHERE size_before <= %d ORDER BY number"""
_RUNNING = f"""SELECT name, (SELECT id FROM jobs WHERE number = job),
        date_part('epoch', clock_timestamp() - claimed_at), worker
    FROM ({CLAIMED_ROWS}) AS claimed JOIN members ON members.id = owner
    WHERE {schema.IS_ALIVE} ORDER BY claimed_at, claimed.id"""


class Admin(admin.Admin):
    """Reads and changes the batches in a database. Each call has a connection of its own."""

    def read(self, *statements: admin.Statement, oldest_version: int = 1) -> list[list[Any]]:
        async def read(db: Connection) -> list[list[Any]]:
            async with db.transaction(read_only=True):
                await db.execute("SET LOCAL enable_seqscan = on")
                if (version := await schema.version(db)) < oldest_version:
                    return [[] for _ in statements]
                details = "NULL, attempts" if version == 1 else "traceback, attempts"
                answers = []
                for sql, args, most_bytes in statements:
                    sql = sql.format(jobs="jobs", details=details, has_id="md5(id) = md5($2)")
                    sql = _UP_TO_SIZE % (sql, most_bytes) if most_bytes else sql
                    answers.append(await db.fetch(sql, *args))
                return answers

        return run_connected(Address(self.location), read)

    def read_running(self) -> list[tuple[str, str, float, str]]:
        return self.read(admin.Statement(_RUNNING), oldest_version=2)[0]

    def _change(self, name: str, change: Callable[[Connection, int], Awaitable[None]]) -> None:
        """Call `change` with the batch's number, under its lock."""

        async def change_if_idle(db: Connection) -> None:
            await schema.install(db)
            async with db.transaction():
                callers, workers = await lock_batch(db, name)
                if (batch := await BatchRow.read(db, name)) is None:
                    raise admin.no_such_batch(name)
                if callers or (workers and batch.outstanding and not batch.stop_reason):
                    raise StoreError(f"the batch {name!r} is already running")
                await change(db, batch.number)

        run_connected(Address(self.location), change_if_idle)

    def reset(self, name: str, ids: list[str]) -> None:
        async def reset(db: Connection, batch: int) -> None:
            sql = f"""UPDATE jobs SET {RESET_JOB_COLUMNS}, started = NULL FROM unnest($2::text[]) AS chosen
                WHERE batch = $1 AND md5(id) = md5(chosen) RETURNING id"""
            known = {id for (id,) in await db.fetch(sql, batch, ids)}
            if unknown := [id for id in ids if id not in known]:
                raise KeyError(decode(unknown[0]))
            # The next call then counts and queues the jobs afresh.
            await db.execute("UPDATE batches SET digest = NULL WHERE number = $1", batch)

        self._change(name, reset)

    def delete(self, name: str) -> None:
        async def delete(db: Connection, batch: int) -> None:
            await db.queue.remove_batch(batch, keeps_claimed=False)
            for table, column in (("keys", "batch"), ("jobs", "batch"), ("batches", "number")):
                await db.execute(f"DELETE FROM {table} WHERE {column} = $1", batch)

        self._change(name, delete)
