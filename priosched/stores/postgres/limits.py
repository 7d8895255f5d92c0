"""Shared rates in PostgreSQL. One advisory lock puts all transactions on them in order."""

import asyncio
import os
from collections.abc import Callable
from functools import partial

from ... import clock
from ...limits.shared import Ledger, Reply, Request
from . import schema
from .address import Address
from .connection import Connection, lock_number, run_connected

_LOCK = lock_number("limits")

_READ = """SELECT date_part('epoch', clock_timestamp()), key, record, written_at
    FROM unnest($1::text[] || '{""}') AS wanted LEFT JOIN spending ON md5(key) = md5(wanted)"""
_WRITE = """WITH expired AS (DELETE FROM spending WHERE expires_at <= ($3::float8[])[1] AND key != ALL($1))
    INSERT INTO spending SELECT * FROM unnest($1::text[], $2::text[], $3::float8[], $4::float8[])
    ON CONFLICT (md5(key)) DO UPDATE
    SET record = excluded.record, written_at = excluded.written_at, expires_at = excluded.expires_at"""


def prepare(location: str) -> Callable[[], "PostgresLimitStore"]:
    """Create the store or check it, and return a function that makes a `LimitStore` for it."""
    address = Address(location)

    async def install(db: Connection) -> None:
        await schema.install(db)
        async with db.transaction():  # this proves it writable
            await db.execute(_WRITE, [], [], [], [])

    run_connected(address, install)
    return partial(PostgresLimitStore, address)


class PostgresLimitStore:
    """The `LimitStore` for PostgreSQL."""

    def __init__(self, address: Address, asker: str | None = None) -> None:
        self._address, self._asker = address, asker or os.urandom(8).hex()
        self._runner = asyncio.Runner()
        self._db: Connection | None = None

    def spend(self, request: Request) -> list[Reply]:
        with self._address.as_store_error():
            return self._runner.run(self._spend(request))

    async def _spend(self, request: Request) -> list[Reply]:
        db = self._db = self._db or await Connection.open(self._address)
        try:
            while not await db.try_to_begin(_LOCK, self._address.takeover):
                pass
            before = clock.now()
            rows = await db.fetch(_READ, request.record_keys())  # it has a row for the time
            found = [row[1:] for row in rows if row["key"] is not None]
            ledger = Ledger(self._asker, found, rows[0][0], (before, clock.now()))
            replies = ledger.run(request)
            if written := ledger.rows():
                await db.execute(_WRITE, *zip(*written, strict=True))
            await db.execute("COMMIT")
            return replies
        except BaseException:
            db.close()
            self._db = None
            raise

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
        self._runner.close()
