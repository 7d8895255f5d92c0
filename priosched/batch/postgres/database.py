"""A connection, and the schema behind it. Everything is in the schema `priosched`, PgQueuer's tables too."""

import hashlib
from typing import Any, cast
from uuid import UUID

from pgqueuer import AsyncpgDriver, Queries
from pgqueuer.adapters.persistence import qb
from pgqueuer.domain.settings import DBSettings, Durability

from ..rows import FAILED, check_version, encode, redact_stored
from ..values import StoreError
from .address import Address
from .connection import Connection

VERSION = 2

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


# Version 2 adds this table and the state UNSTORABLE, and keeps no URL's query or password in an error.
_MEMBERS = """
CREATE TABLE members (                      -- the processes that work on a batch
    id uuid PRIMARY KEY, name text NOT NULL, is_caller bool NOT NULL, expires_at timestamptz NOT NULL,
    pid int                                 -- of its server process, unless it comes through a pooler
)"""


def lock_number(*words: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(("priosched", *words)).encode()).digest()[:7])


class Database:
    def __init__(self, address: Address, connection: Connection) -> None:
        self.address, self.sql = address, connection
        settings = DBSettings(**_NAMES)
        self.queue = Queries(
            AsyncpgDriver(cast(Any, connection)),
            qbe=qb.QueryBuilderEnvironment(settings),
            qbq=qb.QueryQueueBuilder(settings),
        )

    @classmethod
    async def connect(cls, address: Address) -> "Database":
        return cls(address, await Connection.open(address))

    async def is_store(self) -> bool:
        tables = await self.sql.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'priosched'")
        names = {name for (name,) in tables}
        if names and not names >= {"format", "batches"}:
            raise StoreError(f"{self.address}: the schema priosched holds other tables, and is not a store")
        if names:
            check_version(str(self.address), await self.sql.fetchval("SELECT version FROM format"), VERSION)
        return bool(names)

    async def install(self) -> None:
        """Create the schema, or bring it up to date."""
        async with self.sql.transaction():
            await self.sql.lock(lock_number("schema"), self.address.takeover)
            if not await self.is_store():
                exists = await self.sql.fetchval(
                    "SELECT count(*) FROM pg_namespace WHERE nspname = 'priosched'"
                )
                await self.queue.install(create_schema=not exists)
                await self.sql.execute(_SCHEMA + _MEMBERS)
            elif await self.sql.fetchval("SELECT version FROM format") == 1:
                await self._migrate_from_version_1()

    async def _migrate_from_version_1(self) -> None:
        errors = await self.sql.fetch(f"SELECT number, value FROM jobs WHERE state = {FAILED}")
        await self.sql.execute(
            """UPDATE jobs SET value = new.value FROM unnest($1::bigint[], $2::text[]) AS new (job, value)
            WHERE number = job""",
            [number for number, _ in errors],
            [redact_stored(text) for _, text in errors],
        )
        await self.sql.execute(f"{_MEMBERS}; UPDATE format SET version = {VERSION}")

    async def heartbeat(self, me: UUID, name: str, is_caller: bool, takeover: float) -> None:
        """Show, for the next `takeover` seconds, that this process works on the batch."""
        await self.sql.execute(
            """INSERT INTO members VALUES ($1, $2, $3, clock_timestamp() + $4 * interval '1 s', $5)
            ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, pid = excluded.pid""",
            *(me, encode(name), is_caller, min(takeover, 1e9), self.sql.server_pid),
        )

    async def live_members(self, name: str) -> list[bool]:
        """For each live process that works on the batch, whether it is a call of `run_batch`."""
        await self.sql.execute(
            """DELETE FROM members WHERE name = $1 AND (expires_at < clock_timestamp()
                OR pid NOT IN (SELECT pid FROM pg_stat_activity))""",
            encode(name),
        )
        return [
            row[0]
            for row in await self.sql.fetch("SELECT is_caller FROM members WHERE name = $1", encode(name))
        ]

    async def leave(self, me: UUID) -> None:
        async with self.sql.transaction():
            await self.sql.execute("DELETE FROM members WHERE id = $1", me)
