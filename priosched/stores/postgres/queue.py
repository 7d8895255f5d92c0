"""PgQueuer's queue. This is the one file that knows its API and its tables.

The queue has a row for each job of the open tier that has not ended. Each key of each batch is one of
PgQueuer's entrypoints. PgQueuer's own calls add, claim, take over, retry and complete the rows.

A claim slows down with the number of entrypoints that it is given. So the table `keys` has a summary of each
key's most urgent row, from which SQL of our own finds the few keys to ask for. Our own SQL also changes or
removes waiting rows, for which PgQueuer has no call, and sets the rows' priorities. Every method runs in the
caller's transaction.
"""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, cast
from uuid import UUID

from pgqueuer import AsyncpgDriver, Queries
from pgqueuer.adapters.persistence import qb
from pgqueuer.domain.settings import DBSettings, Durability
from pgqueuer.models import Job
from pgqueuer.queries import EntrypointExecutionParameter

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
CLAIMED_ROWS = f"""SELECT id, {_JOB} AS job, queue_manager_id AS owner, updated AS claimed_at
    FROM queue WHERE status = 'picked'"""
_OF_THE_BATCH = "entrypoint IN (SELECT entrypoint FROM keys WHERE batch = $1)"

# PgQueuer's calls take a priority of only 32 bits, and a job's rank is a float. So a trigger gives each row
# the 64 bits of that rank, which as a whole number are in the same order. Nobody reads the queue's log, which
# would grow with every job. Claims run one at a time, so they need no unique slots. No statement reads the
# other two indexes.
CHANGED_IN_VERSION_3 = """
ALTER TABLE queue ALTER priority TYPE bigint;
CREATE FUNCTION set_priority() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$ BEGIN
    SELECT -sign(rank)::int * ('x' || encode(float8send(abs(rank)), 'hex'))::bit(64)::bigint INTO NEW.priority
    FROM jobs WHERE number = encode(NEW.payload, 'escape')::bigint;
    RETURN NEW;
END $$;
CREATE TRIGGER set_priority BEFORE INSERT OR UPDATE OF payload ON queue
    FOR EACH ROW EXECUTE FUNCTION set_priority();
TRUNCATE queue_log;
ALTER TABLE queue_log ALTER priority TYPE bigint;
CREATE FUNCTION no_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TRIGGER no_log BEFORE INSERT ON queue_log FOR EACH ROW EXECUTE FUNCTION no_row();
DROP INDEX queue_picked_slot_idx, queue_priority_id_id1_idx, queue_updated_id_id1_idx;
UPDATE queue SET payload = payload;  -- which runs the trigger for the rows of an older format
"""

_FOR_EVER = timedelta(days=36500)
# `+ '0 s'` keeps the planner to the index that has the right order.
_REFRESH_KEYS = """
UPDATE keys SET
    (head_priority, head_id) = (SELECT priority, id FROM queue WHERE entrypoint = keys.entrypoint
        AND status = 'queued' AND execute_after + '0 s' < now() ORDER BY priority DESC, id LIMIT 1),
    refresh_at = (SELECT min(execute_after) FROM queue WHERE entrypoint = keys.entrypoint
        AND status = 'queued' AND execute_after >= now())
WHERE batch = $1 AND refresh_at <= now()
"""
# The n most urgent jobs are among the n keys whose first jobs are the most urgent.
_CANDIDATES = f"""
SELECT entrypoint, key, (SELECT cost FROM jobs WHERE number = {_JOB}),
    (SELECT rank FROM jobs WHERE number = {_JOB}) FROM (
    SELECT * FROM (
        SELECT * FROM keys WHERE batch = $1 AND head_id IS NOT NULL AND entrypoint != ALL($4::text[])
            AND NOT (outers || entrypoint) && $5::text[]
        ORDER BY head_priority DESC, head_id LIMIT $2
    ) AS first_keys, LATERAL (
        SELECT id, priority, payload FROM queue WHERE entrypoint = first_keys.entrypoint
            AND status = 'queued' AND execute_after + '0 s' < now()
        ORDER BY priority DESC, id LIMIT $3
    ) AS heads
    ORDER BY priority DESC, id LIMIT $2
) AS first ORDER BY priority DESC, id
"""
_PICKED = f"""WITH refreshed AS ({_REFRESH_KEYS})
SELECT entrypoint, (SELECT key FROM keys WHERE entrypoint = queue.entrypoint),
    heartbeat < now() - $2::interval AS is_stale
FROM queue WHERE status = 'picked' AND starts_with(entrypoint, $1::int || ':')"""

# It picks among the entrypoint's first rows: those with the fewest attempts, and of them the most urgent.
_PUT_RANDOM_FIRST = """UPDATE queue SET priority = 9223372036854775807 FROM (
    SELECT * FROM (
        SELECT id, priority, attempts FROM queue WHERE entrypoint = $1 AND status = 'queued'
            AND execute_after + '0 s' < now() ORDER BY priority DESC, id LIMIT 2000
    ) AS first ORDER BY attempts, priority DESC, random() LIMIT $2
) AS picked WHERE queue.id = picked.id RETURNING queue.id, picked.priority"""

NO_BOUND = 0  # PgQueuer's value for any number of claimed rows
QueueRow = Job  # a row of the queue that has been claimed


def job_number(row: QueueRow) -> int:
    return int(row.payload or 0)


def _interval(stale_after: float | None) -> timedelta:
    return _FOR_EVER if stale_after is None else timedelta(seconds=min(stale_after, 1e9))


def owner_of(row_id: str) -> str:
    """SQL for the id of the process that holds a row of the queue, given SQL for the row's id."""
    return f"(SELECT queue_manager_id FROM queue WHERE id = {row_id})"


class Queue:
    """The queue of one database, through one connection."""

    def __init__(self, connection: Any) -> None:
        self._sql, settings = connection, DBSettings(**_NAMES)
        self._queries = Queries(
            AsyncpgDriver(connection),
            qbe=qb.QueryBuilderEnvironment(settings),
            qbq=qb.QueryQueueBuilder(settings),
        )

    async def install(self, create_schema: bool) -> None:
        await self._queries.install(create_schema=create_schema)
        await self._sql.execute("DROP TRIGGER queue_changed ON queue")  # processes poll, and nobody listens
        await self._sql.execute("CREATE INDEX ON queue (entrypoint) WHERE status = 'picked'")

    async def add(self, numbers: Sequence[int], entrypoints: list[str]) -> int:
        """Queue jobs, and return how many were added. A job that is in the queue already is left as it is."""
        ids = await self._queries.enqueue(
            entrypoints,
            [b"%d" % number for number in numbers],
            [0] * len(numbers),  # the trigger sets the priorities
            execute_after=[_NO_DELAY] * len(numbers),
            dedupe_key=[str(number) for number in numbers],
            on_conflict="skip",
        )
        return sum(id is not None for id in ids)

    async def analyze(self) -> None:
        await self._sql.execute("ANALYZE (SKIP_LOCKED) queue, keys")

    async def refresh(self, batch: int, stale_after: float | None) -> list[Any]:
        """Bring the keys' summaries up to date, and return the entrypoint and key of each claimed row.

        A row is stale if its last heartbeat is `stale_after` seconds old.
        """
        return list(await self._sql.fetch(_PICKED, batch, _interval(stale_after)))

    async def candidates(
        self, batch: int, most: int, most_each: int, skipped: list[str], skipped_trees: list[str]
    ) -> Any:
        """The `most` most urgent rows that are due, with at most `most_each` of one entrypoint.

        This leaves out the entrypoints that are set aside, `skipped`, or in or inside `skipped_trees`.
        """
        return await self._sql.fetch(_CANDIDATES, batch, most, most_each, skipped, skipped_trees)

    async def set_aside(self, seconds: Mapping[str, float]) -> None:
        """Leave entrypoints out of `candidates` for so long, or until one of their rows changes."""
        await self._sql.execute(
            """UPDATE keys SET head_id = NULL, refresh_at = now() + least(seconds, 1e9) * interval '1 s'
            FROM unnest($1::text[], $2::float8[]) AS new (name, seconds)
            WHERE entrypoint = ANY($1) AND entrypoint = name""",
            *(list(seconds), list(seconds.values())),
        )

    async def claim(
        self, owner: UUID, most: int, most_picked: Mapping[str, int], stale_after: float | None
    ) -> list[QueueRow]:
        """Claim or take over the `most` most urgent rows of the entrypoints in `most_picked`.

        That says how many claimed rows each may then have. A takeover ignores that bound.
        """
        entrypoints: Any = {name: EntrypointExecutionParameter(count) for name, count in most_picked.items()}
        return await self._queries.dequeue(most, entrypoints, cast(Any, owner), None, _interval(stale_after))

    @asynccontextmanager
    async def random_rows_first(self, counts: Mapping[str, int]) -> AsyncIterator[None]:
        """Within the block, so many random rows of each entrypoint come before all others."""
        moved = [row for each in counts.items() for row in await self._sql.fetch(_PUT_RANDOM_FIRST, *each)]
        yield
        for row in moved:
            await self._sql.execute("UPDATE queue SET priority = $2 WHERE id = $1", *row)

    async def heartbeat(self, rows: Iterable[QueueRow]) -> None:
        await self._queries.update_heartbeat([row.id for row in rows])

    async def retry(self, row: QueueRow, delay: float, new_entrypoint: str | None) -> None:
        await self._queries.retry_job(row, timedelta(seconds=delay) if delay else _NO_DELAY, None)
        if new_entrypoint is not None:
            await self._sql.execute("UPDATE queue SET entrypoint = $2 WHERE id = $1", row.id, new_entrypoint)

    async def complete(self, rows: Iterable[QueueRow]) -> None:
        await self._queries.log_jobs([(row, "successful", None) for row in rows])

    async def remove_jobs(self, numbers: Iterable[int]) -> None:
        await self._sql.execute("DELETE FROM queue WHERE dedupe_key = ANY($1)", list(map(str, numbers)))

    async def remove_batch(self, batch: int, keeps_claimed: bool) -> int:
        """Remove a batch's rows, or only those that nobody has claimed, and return how many it has left."""
        sql = f"DELETE FROM queue WHERE {_OF_THE_BATCH} AND (status = 'queued' OR NOT $2)"
        await self._sql.execute(sql, batch, keeps_claimed)
        return int(await self._sql.fetchval(f"SELECT count(*) FROM queue WHERE {_OF_THE_BATCH}", batch))
