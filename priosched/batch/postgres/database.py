"""A connection, and the schema behind it. Everything is in the schema `priosched`, PgQueuer's tables too."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import asyncpg
from pgqueuer import AsyncpgDriver, Queries
from pgqueuer.adapters.persistence import qb
from pgqueuer.domain.settings import DBSettings, Durability

from ..rows import check_version
from ..values import StoreError
from .address import Address

VERSION = 1

# Every name is given, as the user's own PGQUEUER_ variables would fill in any that is not.
_NAMES: dict[str, Any] = {
    "prefix": "",
    "db_schema": "priosched",
    "channel": "priosched",
    "function": "queue_changed",
    "trigger": "queue_changed",
    "queue_status_type": "queue_status",
    "queue_table": "queue",
    "queue_table_log": "queue_log",
    "statistics_table": "queue_statistics",
    "schedules_table": "queue_schedules",
    "durability": Durability.durable,
}

# Names, ids, data, keys and values are JSON text. Times are seconds on the database's clock.
_SCHEMA = f"""
DROP TRIGGER queue_changed ON queue;  -- members poll, and nobody listens
CREATE INDEX ON queue (entrypoint) WHERE status = 'picked';
CREATE TABLE format (version int NOT NULL);
INSERT INTO format VALUES ({VERSION});
CREATE TABLE batches (
    number serial PRIMARY KEY, name text NOT NULL, plan text NOT NULL DEFAULT '', takeover float8,
    revision int NOT NULL DEFAULT 0,        -- of the plan
    run int NOT NULL DEFAULT 0,             -- counts the lists of jobs; a job belongs to its latest
    digest text,                            -- of that list
    total bigint NOT NULL DEFAULT 0, completed bigint NOT NULL DEFAULT 0, failed bigint NOT NULL DEFAULT 0,
    starts bigint NOT NULL DEFAULT 0,
    rank float8,                            -- of the open tier, if the batch is strict
    outstanding bigint NOT NULL DEFAULT 0,  -- its rows in the queue; with none, the batch has ended
    complaint text                          -- why nothing more may start
);
CREATE UNIQUE INDEX ON batches (md5(name));
CREATE TABLE jobs (
    number bigserial PRIMARY KEY, batch int NOT NULL, run int NOT NULL,
    id text NOT NULL, data text NOT NULL, key text NOT NULL,
    rank float8 NOT NULL, named int NOT NULL, position bigint NOT NULL,
    tier int NOT NULL,                      -- its rank as a whole number, for the queue
    state int NOT NULL DEFAULT 0, started bigint, value text,
    attempts int NOT NULL DEFAULT 0, failures int NOT NULL DEFAULT 0, retry_afters int NOT NULL DEFAULT 0,
    strikes int NOT NULL DEFAULT 0          -- starts in a row whose worker was never heard of again
) WITH (fillfactor = 70);
CREATE UNIQUE INDEX ON jobs (batch, md5(id));
CREATE INDEX ON jobs (batch, run, rank, position);
CREATE TABLE keys (
    entrypoint text PRIMARY KEY, batch int NOT NULL, key text NOT NULL, cap bigint,
    full_at float8 NOT NULL DEFAULT 0, token_at float8 NOT NULL DEFAULT 0,
    paused_until float8 NOT NULL DEFAULT 0, refused_until float8 NOT NULL DEFAULT 0,
    -- What the queue holds of it, so that a claim visits only the keys that could win. Good until refresh_at.
    picked bigint NOT NULL DEFAULT 0, head_priority int, head_id bigint, refresh_at timestamptz
) WITH (fillfactor = 50);
CREATE INDEX ON keys (batch, head_priority DESC, head_id) WHERE head_id IS NOT NULL;
CREATE INDEX ON keys (batch, refresh_at);
"""


_SESSION = """
SET application_name = priosched; SET search_path = priosched; SET synchronous_commit = on;
SET default_transaction_isolation = 'read committed';
-- The queue's statistics are always out of date, and planning a claim costs more than running it.
SET enable_seqscan = off; SET enable_bitmapscan = off; SET plan_cache_mode = force_generic_plan; SET jit = off
"""
_END_FROZEN = """
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND (classid::bigint << 32) + objid::bigint = $1
    AND datname = current_database() AND usename = current_user AND application_name = 'priosched'
    AND wait_event_type = 'Client' AND state_change < clock_timestamp() - $2::int * interval '1 ms'
"""


def lock_number(*words: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(("priosched", *words)).encode()).digest()[:7])


class Database:
    def __init__(self, address: Address, connection: Any) -> None:
        self.address, self.sql = address, connection
        settings = DBSettings(**_NAMES)
        self.queue = Queries(
            AsyncpgDriver(connection),
            qbe=qb.QueryBuilderEnvironment(settings),
            qbq=qb.QueryQueueBuilder(settings),
        )

    @classmethod
    async def connect(cls, address: Address) -> "Database":
        try:
            connection = await asyncpg.connect(address.dsn, timeout=10)
        except (ValueError, OverflowError):
            raise StoreError("the store's URL is not a valid PostgreSQL URL") from None
        await connection.execute(_SESSION)
        return cls(address, connection)

    async def try_to_begin(self, lock: int, takeover: float) -> bool:
        """Begin a transaction that holds a lock, or give up soon, so that heartbeats can go on.

        A holder that has frozen for half of `takeover` is ended: by the server if it is between statements,
        else by whoever waits. After an error in the transaction, the connection is of no more use.
        """
        patience, wait = min(round(takeover * 500), 10**9) + 1, min(round(takeover * 100), 1000) + 1
        try:
            await self.sql.execute(
                f"""BEGIN; SET LOCAL idle_in_transaction_session_timeout = {patience};
                SET LOCAL lock_timeout = {wait}; SELECT pg_advisory_xact_lock({lock});
                SET LOCAL lock_timeout = 0"""
            )
        except asyncpg.LockNotAvailableError:
            await self.sql.execute("ROLLBACK")
            await self.sql.execute(_END_FROZEN, lock, patience)
            return False
        return True

    @asynccontextmanager
    async def locked(self, lock: int) -> AsyncIterator[None]:
        while not await self.try_to_begin(lock, max(self.address.takeover, 10)):
            pass
        yield
        await self.sql.execute("COMMIT")

    async def is_store(self) -> bool:
        tables = await self.sql.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'priosched'")
        names = {name for (name,) in tables}
        if names and not names >= {"format", "batches"}:
            raise StoreError(f"{self.address}: the schema priosched holds other tables, and is not a store")
        if names:
            check_version(str(self.address), await self.sql.fetchval("SELECT version FROM format"), VERSION)
        return bool(names)

    async def install(self) -> None:
        async with self.locked(lock_number("schema")):
            if not await self.is_store():
                exists = await self.sql.fetchval(
                    "SELECT count(*) FROM pg_namespace WHERE nspname = 'priosched'"
                )
                await self.queue.install(create_schema=not exists)
                await self.sql.execute(_SCHEMA)
