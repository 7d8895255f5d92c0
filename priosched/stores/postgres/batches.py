"""A batch in the store: its row, the processes that work on it, and how its jobs get into the queue.

A call of `run_batch` starts its batch, resumes it, or joins it. The jobs are queued a tier at a time.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from ...errors import StoreError
from ...jobs import BatchProgress, BatchResult
from ...keys import path_of
from ..format import (
    ADDED_POSITION,
    DONE,
    FAILED,
    NEEDS_RESET,
    PENDING,
    decode,
    decode_key,
    encode,
    worker_name,
)
from ..rows import Row, check_same_data, result_columns, result_of
from ..spool import JobSpool
from .address import DRIVER_ERRORS
from .connection import Connection, lock_number
from .schema import IS_ALIVE

RESET_RETRIES = "attempts = 0, failures = 0, retry_afters = 0, excused = 0, blamed_at = 'infinity'"
RESET_JOB_COLUMNS = f"state = {PENDING}, value = NULL, traceback = NULL, strikes = 0, {RESET_RETRIES}"
_THIS_CALL = "batch = $1 AND run = $2"
# What a job that is entered again takes from its new form.
_ON_CONFLICT = """ON CONFLICT (batch, md5(id)) DO UPDATE SET run = excluded.run, data = excluded.data,
    key = excluded.key, rank = excluded.rank, named = excluded.named, cost = excluded.cost"""
_PAGE = 5000
_WORTH_ANALYZING = 500  # after so many new rows, a table's statistics are updated
# These are in the order of `BatchRow`'s first fields. `complaint` holds `stop_reason`.
_COLUMNS = """number, revision, takeover, run, digest, total, completed, failed, starts, rank, outstanding,
    complaint, pauses"""


@dataclass
class BatchRow:
    """A row of `batches`, which `schema.py` explains. Change it only under the batch's lock."""

    number: int
    revision: int
    takeover: float
    run: int
    digest: str | None
    total: int
    completed: int
    failed: int
    starts: int
    rank: float | None
    outstanding: int
    stop_reason: str | None
    pauses: int
    now: float  # when it was read, on the database's clock
    plan: str  # the settings of `run_batch`, as JSON

    @classmethod
    async def read(cls, db: Connection, name: str, known: "BatchRow | None" = None) -> "BatchRow | None":
        """The plan may be large, so that of `known` is reused."""
        sql = f"""SELECT {_COLUMNS}, date_part('epoch', clock_timestamp()),
            CASE WHEN (number, revision) = ($2, $3) THEN NULL ELSE plan END
            FROM batches WHERE md5(name) = md5($1)"""
        row = await db.fetchrow(sql, encode(name), known and known.number, known and known.revision)
        if row is None:
            return None
        batch = cls(*row)
        batch.plan = known.plan if known and row[-1] is None else batch.plan
        return batch

    async def write(self, db: Connection) -> None:
        """Write all but the plan."""
        values = list(vars(self).values())[:-2]
        placeholders = ", ".join(f"${n}" for n, _ in enumerate(values, 1))
        await db.execute(f"UPDATE batches SET ({_COLUMNS}) = ({placeholders}) WHERE number = $1", *values)

    @property
    def progress(self) -> BatchProgress:
        return BatchProgress(self.total, self.completed, self.failed)

    def entrypoint(self, key: str) -> str:
        """The queue's name for one of this batch's keys."""
        return f"{self.number}:{hashlib.sha256(key.encode()).hexdigest()[:24]}"


async def register(db: Connection, process: UUID, name: str, is_caller: bool, seconds: float) -> None:
    """Show for the next `seconds` that a process works on the batch."""
    await db.execute(
        """INSERT INTO members VALUES ($1, $2, $3, clock_timestamp() + $4 * interval '1 s', $5, $6)
        ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, pid = excluded.pid""",
        *(process, encode(name), is_caller, min(seconds, 1e9), db.server_pid, worker_name()),
    )


async def leave(db: Connection, process: UUID) -> None:
    """End the registration and close the connection. It needs no open transaction."""
    with closing(db), suppress(*DRIVER_ERRORS):  # if this fails, the registration expires
        db.timeout = 1
        await db.execute("ROLLBACK")
        async with db.transaction():
            await db.execute("DELETE FROM members WHERE id = $1", process)


async def lock_batch(db: Connection, name: str) -> tuple[int, int]:
    """Take the batch's lock, and return how many live calls of `run_batch` and live workers it has."""
    await db.lock(lock_number("batch", name))
    await db.execute(f"DELETE FROM members WHERE name = $1 AND NOT ({IS_ALIVE})", encode(name))
    rows = await db.fetch("SELECT is_caller FROM members WHERE name = $1", encode(name))
    return (callers := sum(is_caller for (is_caller,) in rows)), len(rows) - callers


async def upsert_keys(db: Connection, batch: BatchRow, keys: Iterable[str]) -> None:
    """Create these keys and their outer keys, and have their summaries refreshed."""
    paths = {key: [encode(each) for each in path_of(decode_key(key))] for key in keys}
    paths |= {key: path[depth:] for path in paths.values() for depth, key in enumerate(path)}
    await db.execute(
        """INSERT INTO keys (batch, entrypoint, key, outers, refresh_at)
        SELECT $1, entrypoint, key, string_to_array(outers, ' '), '-infinity'
        FROM unnest($2::text[], $3::text[], $4::text[]) AS new (entrypoint, key, outers)
        ON CONFLICT (entrypoint) DO UPDATE SET outers = excluded.outers, refresh_at = excluded.refresh_at""",
        batch.number,
        [batch.entrypoint(key) for key in paths],
        list(paths),
        [" ".join(batch.entrypoint(each) for each in path if each != key) for key, path in paths.items()],
    )


async def _enqueue(db: Connection, batch: BatchRow, jobs: list[Any]) -> None:
    """Queue these rows of `jobs`, which need their `number` and `key`."""
    await upsert_keys(db, batch, {job["key"] for job in jobs})
    entrypoints = [batch.entrypoint(job["key"]) for job in jobs]
    batch.outstanding += await db.queue.add([job["number"] for job in jobs], entrypoints)


async def open_tier(db: Connection, batch: BatchRow) -> None:
    """Queue the pending jobs of the first tier that has not succeeded, or without `strict` of all tiers."""
    pending = f"FROM jobs WHERE {_THIS_CALL} AND state = {PENDING}"
    first, last = -math.inf, math.inf
    if decode(batch.plan)["strict"]:
        sql = f"""SELECT rank FROM jobs WHERE {_THIS_CALL} AND state != {DONE} AND rank >= $3
            ORDER BY rank LIMIT 1"""
        start = -math.inf if batch.rank is None else batch.rank
        if (rank := await db.fetchval(sql, batch.number, batch.run, start)) is None:
            return
        first = last = batch.rank = rank
    cursor, before = (first, -1), batch.outstanding
    while rows := await db.fetch(
        f"""SELECT rank, position, number, key {pending} AND (rank, position) > ($3, $4) AND rank <= $5
        ORDER BY rank, position LIMIT {_PAGE}""",
        *(batch.number, batch.run, *cursor, last),
    ):
        await _enqueue(db, batch, rows)
        cursor = (rows[-1]["rank"], rows[-1]["position"])
    if batch.outstanding - before > _WORTH_ANALYZING:
        await db.queue.analyze()


async def add_jobs(db: Connection, batch: BatchRow, rows: Sequence[Row]) -> None:
    """Enter those of these jobs that are new to this call and have no result, and queue the open tier's."""
    unique: dict[str, Row] = {}  # of two jobs with one id, the first counts
    for row in rows:
        unique.setdefault(row.id, row)
    entered = await db.fetch(
        f"""INSERT INTO jobs (number, batch, run, id, data, key, rank, named, position, cost, is_added)
        SELECT number, $1, $2, id, data, key, rank, named, {ADDED_POSITION} + number, cost, true FROM (
            SELECT nextval('jobs_number_seq') AS number, * FROM unnest(
                $3::text[], $4::text[], $5::text[], $6::float8[], $7::int[], $8::int[], $9::text[]
            ) AS given (id, data, key, rank, named, position, cost)
        ) AS new {_ON_CONFLICT}, is_added = true, position = {ADDED_POSITION} + jobs.number,
            {RESET_JOB_COLUMNS}
        WHERE jobs.run != $2 AND jobs.state IN ({PENDING}, {FAILED})
        RETURNING number, key, rank""",
        *(batch.number, batch.run, *zip(*unique.values(), strict=True)),
    )
    batch.total += len(entered)
    if in_open_tier := [job for job in entered if batch.rank in (None, job["rank"])]:
        await _enqueue(db, batch, in_open_tier)


def digest(jobs: JobSpool) -> str:
    """A hash that is the same for the same jobs in any order."""
    hashes = (hashlib.sha256(repr((*row[:4], row[6])).encode()).digest() for row in jobs.rows())
    return f"{sum(map(int.from_bytes, hashes)):x}"


async def submit_jobs(
    db: Connection, process: UUID, name: str, plan: str, jobs: JobSpool, jobs_digest: str
) -> BatchRow:
    """In one transaction, make these the batch's jobs and settings, and queue what is to be done."""
    async with db.transaction():
        await db.execute(
            """CREATE TEMPORARY TABLE given
            (id text, data text, key text, rank float8, named int, position bigint, cost text)
            ON COMMIT DROP"""
        )
        # This comes before the lock, which other processes wait for.
        await db.copy("given", jobs.rows())
        await db.execute("ANALYZE given")
        other_callers, workers = await lock_batch(db, name)
        await db.execute("SET LOCAL enable_seqscan = on; SET LOCAL plan_cache_mode = auto")
        await db.execute("INSERT INTO batches (name) VALUES ($1) ON CONFLICT DO NOTHING", encode(name))
        batch = await BatchRow.read(db, name)
        assert batch is not None
        has_same_jobs, old, new = batch.digest == jobs_digest, decode(batch.plan or "{}"), decode(plan)
        if other_callers and not has_same_jobs:
            raise StoreError(f"the batch {name!r} is already running, with other jobs")
        if other_callers and old.get("handler") not in (None, new["handler"]):
            raise StoreError(f"the batch {name!r} is already running, with the handler {old['handler']}")
        batch.takeover = db.address.takeover
        if plan != batch.plan or not other_callers:
            batch.plan, batch.revision = plan, batch.revision + 1
            await db.execute("UPDATE batches SET plan = $2 WHERE number = $1", batch.number, plan)
        if not has_same_jobs:
            batch.run, batch.digest = batch.run + 1, jobs_digest
            await _replace_jobs(db, batch, jobs)
        if not has_same_jobs or old["strict"] != new["strict"] or batch.failed or batch.stop_reason:
            await _rebuild_queue(db, batch)
        # Keys may have been set aside for other limits, and format version 1 did not list the outer ones.
        keys = await db.fetch("SELECT key FROM keys WHERE batch = $1", batch.number)
        await upsert_keys(db, batch, [key for (key,) in keys])
        if not other_callers:  # as on SQLite, a new call knows nothing of the last one's keys
            sql = """UPDATE keys SET refused_until = 0, paused_until = 0, pause_number = 0, succeeded_at = 0
                WHERE batch = $1"""
            await db.execute(sql, batch.number)
        if not other_callers and not workers:  # as on SQLite, a resumed job has all its retries again
            sql = f"UPDATE jobs SET {RESET_RETRIES} WHERE {_THIS_CALL} AND state = {PENDING} AND attempts > 0"
            await db.execute(sql, batch.number, batch.run)
        await batch.write(db)
        await register(db, process, name, True, batch.takeover)
    return batch


async def _replace_jobs(db: Connection, batch: BatchRow, jobs: JobSpool) -> None:
    changed = """FROM given JOIN jobs USING (id)
        WHERE batch = $1 AND md5(jobs.id) = md5(given.id) AND jobs.data != given.data"""
    done = f"SELECT id, jobs.data, given.data {changed} AND state = {DONE}"
    for id, recorded, given in await db.fetch(done, batch.number):
        check_same_data(id, recorded, given)
    # The outcome of an attempt on the old data must not be recorded for the new.
    await db.queue.remove_jobs(row[0] for row in await db.fetch(f"SELECT number {changed}", batch.number))
    for sql in (
        f"""INSERT INTO jobs (batch, run, id, data, key, rank, named, position, cost)
        SELECT $1, $2, * FROM given ORDER BY rank, position {_ON_CONFLICT}, position = excluded.position""",
        f"""UPDATE jobs SET run = $2, position = {ADDED_POSITION} + number
        WHERE batch = $1 AND is_added AND run != $2""",
    ):
        await db.execute(sql, batch.number, batch.run)
    if jobs.count > _WORTH_ANALYZING:
        await db.execute("ANALYZE (SKIP_LOCKED) jobs")


async def _rebuild_queue(db: Connection, batch: BatchRow) -> None:
    """Set the failed jobs to run again, and queue the first unfinished tier. Jobs that are running go on."""
    batch.outstanding = await db.queue.remove_batch(batch.number, keeps_claimed=True)
    batch.stop_reason = batch.rank = None
    batch.total, batch.completed, batch.failed = await db.fetchrow(
        f"""WITH reset AS (
            UPDATE jobs SET {RESET_JOB_COLUMNS}, has_failed = true WHERE {_THIS_CALL} AND state = {FAILED}
        )
        SELECT count(*), count(*) FILTER (WHERE state = {DONE}), count(*) FILTER (WHERE state = {NEEDS_RESET})
        FROM jobs WHERE {_THIS_CALL}""",
        *(batch.number, batch.run),
    )
    await open_tier(db, batch)


async def read_result(
    db: Connection, name: str, load_results: bool, even_if_unfinished: bool
) -> tuple[BatchResult[Any], str | None] | None:
    """Return the result and stop reason of an ended batch, or None if it has just been started again."""
    async with db.transaction(read_only=True):
        batch = await BatchRow.read(db, name)
        if batch is None or (batch.outstanding and not (batch.stop_reason or even_if_unfinished)):
            return None
        sql = f"""SELECT {result_columns(load_results)} FROM jobs WHERE {_THIS_CALL}
            ORDER BY started NULLS FIRST, rank, position"""
        rows = await db.fetch(sql, batch.number, batch.run)
    return result_of(rows, load_results), batch.stop_reason
