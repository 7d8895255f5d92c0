"""PgQueuer's queue. This is the one file that knows its API and its tables.

The queue has a row for each job of the open tier that has not ended. Each key of each batch is one of
PgQueuer's entrypoints. PgQueuer's own way of claiming knows neither rates nor nested keys, so rows are
chosen, claimed and given back here. Every method runs in the caller's transaction, which for a claim holds
the batch's lock.
"""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, cast
from uuid import UUID

from pgqueuer import AsyncpgDriver, Queries
from pgqueuer.adapters.persistence import qb
from pgqueuer.domain.settings import DBSettings, Durability
from pgqueuer.types import JobId

from .connection import Connection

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
# A row with a delay of 0 would not be due within the transaction that adds it, so this delay is negative.
_NO_DELAY = timedelta(hours=-1)
_JOB = "encode(payload, 'escape')::bigint"  # the number of a row's job
_OF_THE_BATCH = "entrypoint IN (SELECT entrypoint FROM keys WHERE batch = $1)"

# `+ '0 s'` keeps the planner to the index that has the right order.
_REFRESH_KEYS = """
UPDATE keys SET
    picked = (SELECT count(*) FROM queue WHERE entrypoint = keys.entrypoint AND status = 'picked'),
    (head_priority, head_id) = (SELECT priority, id FROM queue WHERE entrypoint = keys.entrypoint
        AND status = 'queued' AND execute_after + '0 s' < now() ORDER BY priority DESC, id LIMIT 1),
    refresh_at = (SELECT min(execute_after) FROM queue WHERE entrypoint = keys.entrypoint
        AND status = 'queued' AND execute_after >= now())
WHERE entrypoint = ANY($2::text[] || ARRAY(
    SELECT entrypoint FROM keys WHERE batch = $1 AND refresh_at <= now()))
"""
# A key in a pause that is too long counts as ready too, because its jobs are claimed in order to be failed.
_KEY_IS_READY = """batch = $1 AND (refused_until > $2 OR greatest(token_at, paused_until) <= $2
    AND NOT outers && ARRAY(SELECT entrypoint FROM keys WHERE batch = $1 AND paused_until > $2))"""
_CANDIDATE_COLUMNS = f"""id, entrypoint, key,
    (SELECT cost FROM jobs WHERE number = {_JOB}),
    greatest(refused_until, (SELECT max(refused_until) FROM keys WHERE entrypoint = ANY(first.outers)))
        AS refused_until"""
_UNDER = "queue JOIN keys USING (entrypoint) WHERE batch = $1 AND $2 = ANY(outers || entrypoint)"
_PROBE = f"""
SELECT {_CANDIDATE_COLUMNS} FROM (
    SELECT * FROM {_UNDER} AND status = 'queued' AND execute_after < now() AND paused_until <= $3
    ORDER BY attempts != $4, attempts, random() LIMIT 1
) AS first
"""
# The n most urgent jobs are among the n keys whose first jobs are the most urgent.
_CANDIDATES = f"""
SELECT {_CANDIDATE_COLUMNS}
FROM (
    SELECT * FROM (
        SELECT * FROM keys WHERE {_KEY_IS_READY} AND head_id IS NOT NULL
            AND picked < coalesce(cap, picked + 1) AND NOT (outers || entrypoint) && $4::text[]
        ORDER BY head_priority DESC, head_id LIMIT $3
    ) AS ready, LATERAL (
        SELECT id, priority, payload FROM queue WHERE entrypoint = ready.entrypoint
            AND status = 'queued' AND execute_after + '0 s' < now()
        ORDER BY priority DESC, id LIMIT least($3, cap - picked)
    ) AS heads
    ORDER BY priority DESC, id LIMIT $3
) AS first ORDER BY priority DESC, id
"""
_RELEASE_STALE = f"""
UPDATE queue SET status = 'queued', queue_manager_id = NULL
WHERE status = 'picked' AND heartbeat < now() - $3::interval AND id != ALL($4)
    AND EXISTS (SELECT FROM keys WHERE entrypoint = queue.entrypoint AND {_KEY_IS_READY})
RETURNING entrypoint
"""
_CLAIM = f"""
WITH claimed AS (
    UPDATE queue SET status = 'picked', updated = now(), heartbeat = now(), queue_manager_id = $1
    WHERE id = ANY($2) RETURNING id, entrypoint, payload, priority
), changed AS (
    UPDATE keys SET refresh_at = '-infinity' WHERE entrypoint = ANY(ARRAY(SELECT entrypoint FROM claimed))
)
SELECT id, entrypoint, {_JOB} FROM claimed ORDER BY priority DESC, id
"""


class QueueRow(NamedTuple):
    """A row of the queue that has been claimed."""

    id: int
    entrypoint: str
    job: int  # the number of its job


def owner_of(row_id: str) -> str:
    """SQL for the id of the process that holds a row of the queue, given SQL for the row's id."""
    return f"(SELECT queue_manager_id FROM queue WHERE id = {row_id})"


class Queue:
    """The queue of one database, through one connection."""

    def __init__(self, sql: Connection) -> None:
        self._sql = sql
        settings, connection = DBSettings(**_NAMES), cast(Any, sql)
        self._queries = Queries(
            AsyncpgDriver(connection),
            qbe=qb.QueryBuilderEnvironment(settings),
            qbq=qb.QueryQueueBuilder(settings),
        )

    async def install(self, create_schema: bool) -> None:
        await self._queries.install(create_schema=create_schema)
        await self._sql.execute("DROP TRIGGER queue_changed ON queue")  # processes poll, and nobody listens
        await self._sql.execute("CREATE INDEX ON queue (entrypoint) WHERE status = 'picked'")

    async def add(self, numbers: Sequence[int], entrypoints: list[str], priorities: Sequence[int]) -> int:
        """Queue jobs, and return how many were added. A job that is in the queue already is left as it is."""
        ids = await self._queries.enqueue(
            entrypoints,
            [b"%d" % number for number in numbers],
            list(priorities),
            execute_after=[_NO_DELAY] * len(numbers),
            dedupe_key=[str(number) for number in numbers],
            on_conflict="skip",
        )
        return sum(id is not None for id in ids)

    async def analyze(self) -> None:
        await self._sql.execute("ANALYZE (SKIP_LOCKED) queue, keys")

    async def refresh_keys(self, batch: int, changed: Iterable[str]) -> None:
        """Update the `keys` rows of the entrypoints in `changed`, and those whose refresh is due."""
        await self._sql.execute(_REFRESH_KEYS, batch, list(changed))

    async def release_stale(
        self, batch: int, now: float, stale_after: float, own: Iterable[QueueRow]
    ) -> list[str]:
        """Queue again the rows whose heartbeat is `stale_after` seconds old, and return their entrypoints."""
        age, own_ids = timedelta(seconds=stale_after), [row.id for row in own]
        return [row[0] for row in await self._sql.fetch(_RELEASE_STALE, batch, now, age, own_ids)]

    async def count_running(self, batch: int) -> list[tuple[str, int]]:
        """Each key that has claimed rows, with their number."""
        sql = """SELECT key, picked FROM keys WHERE batch = $1
            AND entrypoint = ANY(ARRAY(SELECT entrypoint FROM queue WHERE status = 'picked'))"""
        return [(key, picked) for key, picked in await self._sql.fetch(sql, batch)]

    async def candidates(self, batch: int, now: float, most: int, full: list[str]) -> Any:
        """The `most` most urgent rows whose keys are ready, and are not inside the entrypoints in `full`."""
        return await self._sql.fetch(_CANDIDATES, batch, now, most, full)

    async def probe(self, batch: int, entrypoint: str, now: float, attempts: int) -> Any:
        """One random row under a key that has been tried `attempts` times, or else the fewest times."""
        return await self._sql.fetch(_PROBE, batch, entrypoint, now, attempts)

    async def count_under(self, batch: int, entrypoint: str, most: int | None) -> int:
        """How many rows a key and the keys inside it have, up to `most`."""
        count: int = await self._sql.fetchval(
            f"SELECT count(*) FROM (SELECT FROM {_UNDER} LIMIT $3) AS rows", batch, entrypoint, most
        )
        return count

    async def claim(self, owner: UUID, ids: list[int]) -> list[QueueRow]:
        return [QueueRow(*row) for row in await self._sql.fetch(_CLAIM, owner, ids)]

    async def heartbeat(self, rows: Iterable[QueueRow]) -> None:
        await self._queries.update_heartbeat([JobId(row.id) for row in rows])

    async def put_back(self, row: QueueRow, delay: float, new_entrypoint: str | None) -> None:
        await self._sql.execute(
            """UPDATE queue SET status = 'queued', queue_manager_id = NULL, attempts = attempts + 1,
                updated = now(), execute_after = now() + $2::interval, entrypoint = $3 WHERE id = $1""",
            row.id,
            timedelta(seconds=delay) if delay else _NO_DELAY,
            new_entrypoint or row.entrypoint,
        )

    async def remove(self, rows: Iterable[QueueRow]) -> None:
        await self._sql.execute("DELETE FROM queue WHERE id = ANY($1)", [row.id for row in rows])

    async def clear_log(self, batch: int) -> None:
        await self._sql.execute("DELETE FROM queue_log WHERE entrypoint LIKE $1", f"{batch}:%")

    async def remove_jobs(self, numbers: Iterable[int]) -> None:
        await self._sql.execute("DELETE FROM queue WHERE dedupe_key = ANY($1)", list(map(str, numbers)))

    async def follow_tiers(self, batch: int) -> None:
        """Give a batch's rows the priorities that their jobs now have."""
        await self._sql.execute(
            f"""UPDATE queue SET priority = (SELECT tier FROM jobs WHERE number = {_JOB})
            WHERE {_OF_THE_BATCH}""",
            batch,
        )
        await self._sql.execute("UPDATE keys SET refresh_at = '-infinity' WHERE batch = $1", batch)

    async def running(self, batch: int) -> Any:
        """For each row that a live process holds: the job's id, the seconds it has run, and the worker."""
        sql = f"""SELECT (SELECT id FROM jobs WHERE number = {_JOB}),
                date_part('epoch', clock_timestamp() - updated), worker
            FROM queue JOIN members ON members.id = queue_manager_id
            WHERE status = 'picked' AND {_OF_THE_BATCH} AND expires_at > clock_timestamp()
                AND (pid IS NULL OR pid IN (SELECT pid FROM pg_stat_activity)) ORDER BY updated, queue.id"""
        return await self._sql.fetch(sql, batch)

    async def remove_batch(self, batch: int) -> None:
        await self._sql.execute(f"DELETE FROM queue WHERE {_OF_THE_BATCH}", batch)
        await self.clear_log(batch)

    async def remove_waiting(self, batch: int) -> int:
        """Remove a batch's rows that nobody has claimed, and return how many rows it has left."""
        await self._sql.execute(f"DELETE FROM queue WHERE status = 'queued' AND {_OF_THE_BATCH}", batch)
        left: int = await self._sql.fetchval(f"SELECT count(*) FROM queue WHERE {_OF_THE_BATCH}", batch)
        return left
