"""Shared rates in PostgreSQL. One advisory lock puts all transactions on them in order."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ... import clock
from ...rules.shared import Adjustment, Ask, Exchange, Reply, Request, keys_in
from . import schema
from .address import Address
from .database import Database, lock_number

LOCK = lock_number("limits")

_READ = """SELECT date_part('epoch', clock_timestamp()), key, record, written_at
    FROM unnest($1::text[] || '{""}') AS wanted LEFT JOIN spending ON md5(key) = md5(wanted)"""
_WRITE = """WITH expired AS (DELETE FROM spending WHERE expires_at <= ($3::float8[])[1] AND key != ALL($1))
    INSERT INTO spending SELECT * FROM unnest($1::text[], $2::text[], $3::float8[], $4::float8[])
    ON CONFLICT (md5(key)) DO UPDATE
    SET record = excluded.record, written_at = excluded.written_at, expires_at = excluded.expires_at"""


async def begin_exchange(
    db: Database, asker: str, margin: float, items: Iterable[Ask | Adjustment]
) -> Exchange:
    """Read the records that these items need. The caller's transaction must hold `LOCK`."""
    keys, before = keys_in(items), clock.now()
    rows = await db.connection.fetch(_READ, keys)  # it has at least one row, for the time
    now, found = clock.now(), [row[1:] for row in rows if row["key"] is not None]
    return Exchange(asker, margin, found, rows[0][0], now, now - before)


async def write_exchange(db: Database, exchange: Exchange) -> None:
    if rows := exchange.rows():
        await db.connection.execute(_WRITE, *zip(*rows, strict=True))


def prepare(location: str) -> Callable[[], "PostgresLimitStore"]:
    """Create the store or check it, and return a function that makes a `LimitStore` for it."""
    address = Address(location)

    async def install() -> None:
        db = await Database.connect(address)
        try:
            await schema.install(db)
            async with db.connection.transaction():  # this proves it writable
                await db.connection.execute(_WRITE, [], [], [], [])
        finally:
            db.connection.close()

    # The caller's thread may have an event loop.
    with address.as_store_error(), ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: asyncio.run(install())).result()
    return partial(PostgresLimitStore, address)


class PostgresLimitStore:
    """The `LimitStore` for PostgreSQL."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._runner = asyncio.Runner()
        self._db: Database | None = None

    def exchange(self, request: Request) -> list[Reply]:
        with self._address.as_store_error():
            return self._runner.run(self._exchange(request))

    async def _exchange(self, request: Request) -> list[Reply]:
        try:
            db = self._db = self._db or await Database.connect(self._address)
            while not await db.connection.try_to_begin(LOCK, self._address.takeover):
                pass
            exchange = await begin_exchange(
                db, request.asker, request.margin, [*request.asks, *request.adjustments]
            )
            replies = exchange.run(request)
            await write_exchange(db, exchange)
            await db.connection.execute("COMMIT")
            return replies
        except BaseException:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.connection.close()
            self._db = None

    def close(self) -> None:
        self._disconnect()
        self._runner.close()
