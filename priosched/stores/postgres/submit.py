"""Entering jobs: those that a call of `run_batch` brings, and those that other jobs add.

A call starts its batch, resumes it, or joins it.

The queue orders its rows by a whole number, which each job has as its `tier`. A new rank gets a number
between those of its neighbours. If there is no room between them, all the numbers are spread out afresh.
"""

import hashlib
from collections.abc import Sequence
from uuid import UUID

from ...errors import StoreError
from ..format import ADDED_POSITION, DONE, FAILED, NEEDS_RESET, PENDING, decode, encode
from ..rows import Row, check_same_data
from ..spool import JobSpool
from .batches import (
    RESET_JOB_COLUMNS,
    RESET_RETRIES,
    WORTH_ANALYZING,
    BatchRow,
    enqueue,
    open_tier,
    upsert_keys,
)
from .database import Database

_RANGE = 1 << 30  # spread-out tiers lie between 0 and this, which leaves room on both sides
_STEP = 1 << 10  # between the outermost tier and a new one
_NEIGHBOUR = "SELECT tier, rank FROM jobs WHERE batch = $1 AND run = $2 AND rank {} LIMIT 1"


async def add(db: Database, batch: BatchRow, rows: Sequence[Row]) -> None:
    """Enter those of these jobs that are new to this call and have no result, and queue the ones whose tier
    is open.
    """
    by_rank: dict[float, list[Row]] = {}
    for row in {row.id: row for row in reversed(rows)}.values():  # of two with one id, the first counts
        by_rank.setdefault(row.rank, []).append(row)
    for rank, its_rows in by_rank.items():
        await _add_to_tier(db, batch, rank, its_rows[::-1])


async def _add_to_tier(db: Database, batch: BatchRow, rank: float, rows: list[Row]) -> None:
    if (tier := await _free_tier(db, batch, rank)) is None:
        await spread_tiers(db, batch)
        tier = await _free_tier(db, batch, rank)
    entered = await db.connection.fetch(
        f"""INSERT INTO jobs (number, batch, run, rank, tier, id, data, key, named, cost, position, is_added)
        SELECT number, $1, $2, $3, $4, id, data, key, named, cost, {ADDED_POSITION} + number, true FROM (
            SELECT nextval('jobs_number_seq') AS number, *
            FROM unnest($5::text[], $6::text[], $7::text[], $8::int[], $9::text[])
                AS given (id, data, key, named, cost)
        ) AS new ON CONFLICT (batch, md5(id)) DO UPDATE SET
            run = $2, rank = $3, tier = $4, data = excluded.data,
            key = excluded.key, named = excluded.named, cost = excluded.cost, is_added = true,
            position = {ADDED_POSITION} + jobs.number, {RESET_JOB_COLUMNS}
        WHERE jobs.run != $2 AND jobs.state IN ({PENDING}, {FAILED})
        RETURNING number, key, tier""",
        *(batch.number, batch.run, rank, tier),
        *zip(*((row.id, row.data, row.key, int(row.named), row.cost) for row in rows), strict=True),
    )
    batch.total += len(entered)
    if entered and batch.rank in (None, rank):
        await enqueue(db, batch, entered)


async def _free_tier(db: Database, batch: BatchRow, rank: float) -> int | None:
    """The tier that this rank has already, or one between its neighbours."""
    lower, higher = [
        await db.connection.fetchrow(_NEIGHBOUR.format(side), batch.number, batch.run, rank)
        for side in (">= $3 ORDER BY rank", "<= $3 ORDER BY rank DESC")
    ]
    if lower is None or higher is None:
        tier: int = (higher["tier"] if higher else 0) - _STEP if lower is None else lower["tier"] + _STEP
        return tier if abs(tier) < 2 * _RANGE else None
    if (gap := higher["tier"] - lower["tier"]) < 2:
        return None if gap else int(lower["tier"])
    # It stays close to the nearer neighbour, so that a rank which moves step by step does not use the gap up.
    step = min(gap // 2, _STEP if gap > _STEP**2 else max(1, gap // 64))
    tier = lower["tier"] + step if lower["rank"] - rank < rank - higher["rank"] else higher["tier"] - step
    return int(tier)


async def spread_tiers(db: Database, batch: BatchRow) -> None:
    await db.connection.execute(
        f"""UPDATE jobs SET tier = new.tier FROM (
            SELECT rank, (row_number() OVER (ORDER BY rank DESC) * {_RANGE} / count(*) OVER ())::int AS tier
            FROM jobs WHERE batch = $1 AND run = $2 GROUP BY rank
        ) AS new WHERE batch = $1 AND run = $2 AND jobs.rank = new.rank""",
        batch.number,
        batch.run,
    )
    await db.queue.follow_tiers(batch.number)


def digest(jobs: JobSpool) -> str:
    """A hash that is the same for the same jobs in any order."""
    hashes = (
        int.from_bytes(hashlib.sha256(repr((*row[:4], row[6])).encode()).digest()) for row in jobs.rows()
    )
    return f"{sum(hashes):x}"


async def submit_jobs(
    db: Database, process: UUID, name: str, plan: str, jobs: JobSpool, jobs_digest: str
) -> BatchRow:
    """In one transaction, make these the batch's jobs and settings, and queue what is to be done."""
    async with db.connection.transaction():
        await db.connection.execute(
            """CREATE TEMPORARY TABLE given
            (id text, data text, key text, rank float8, named int, position bigint, cost text)
            ON COMMIT DROP"""
        )
        # This comes before the lock, which other processes wait for.
        await db.connection.copy("given", jobs.rows())
        await db.connection.execute("ANALYZE given")
        await db.lock_batch(name)
        await db.connection.execute("SET LOCAL enable_seqscan = on; SET LOCAL plan_cache_mode = auto")
        await db.connection.execute(
            "INSERT INTO batches (name) VALUES ($1) ON CONFLICT DO NOTHING", encode(name)
        )
        batch = await BatchRow.read(db, name)
        assert batch is not None
        other_callers, workers = await db.count_processes(name)
        has_same_jobs, old, new = batch.digest == jobs_digest, decode(batch.plan or "{}"), decode(plan)
        if other_callers and not has_same_jobs:
            raise StoreError(f"the batch {name!r} is already running, with other jobs")
        if other_callers and old.get("handler") not in (None, new["handler"]):
            raise StoreError(f"the batch {name!r} is already running, with the handler {old['handler']}")
        batch.takeover = db.address.takeover
        if plan != batch.plan or not other_callers:
            batch.plan, batch.revision = plan, batch.revision + 1
            await db.connection.execute("UPDATE batches SET plan = $2 WHERE number = $1", batch.number, plan)
        if not has_same_jobs:
            batch.run, batch.digest, batch.total = batch.run + 1, jobs_digest, jobs.count
            await _replace_jobs(db, batch, jobs)
        if not has_same_jobs or old["strict"] != new["strict"] or batch.failed or batch.stop_reason:
            await _rebuild_queue(db, batch)
        # Keys may have been set aside for other limits, and format version 1 did not list the outer ones.
        keys = await db.connection.fetch("SELECT key FROM keys WHERE batch = $1", batch.number)
        await upsert_keys(db, batch, [key for (key,) in keys])
        if not other_callers:  # as on SQLite, a new call knows nothing of the last one's keys
            sql = """UPDATE keys SET refused_until = 0, paused_until = 0, pause_number = 0, succeeded_at = 0
                WHERE batch = $1"""
            await db.connection.execute(sql, batch.number)
        if not other_callers and not workers:  # as on SQLite, a resumed job has all its retries again
            await db.connection.execute(
                f"""UPDATE jobs SET {RESET_RETRIES}
                WHERE batch = $1 AND run = $2 AND state = {PENDING} AND attempts > 0""",
                batch.number,
                batch.run,
            )
        await batch.write(db)
        await db.register(process, name, True, batch.takeover)
    return batch


async def _replace_jobs(db: Database, batch: BatchRow, jobs: JobSpool) -> None:
    changed = """FROM given JOIN jobs USING (id)
        WHERE batch = $1 AND md5(jobs.id) = md5(given.id) AND jobs.data != given.data"""
    done = f"SELECT id, jobs.data, given.data {changed} AND state = {DONE}"
    for id, recorded, given in await db.connection.fetch(done, batch.number):
        check_same_data(id, recorded, given)
    # The outcome of an attempt on the old data must not be recorded for the new.
    await db.queue.remove_jobs(
        number for (number,) in await db.connection.fetch(f"SELECT number {changed}", batch.number)
    )
    await db.connection.execute(
        """INSERT INTO jobs (batch, run, id, data, key, rank, named, position, cost, tier)
        SELECT $1, $2, *, dense_rank() OVER (ORDER BY rank DESC) FROM given ORDER BY rank, position
        ON CONFLICT (batch, md5(id)) DO UPDATE SET run = excluded.run, data = excluded.data,
            key = excluded.key, rank = excluded.rank, named = excluded.named, position = excluded.position,
            cost = excluded.cost, tier = excluded.tier""",
        batch.number,
        batch.run,
    )
    added = await db.connection.fetchval(
        f"""WITH kept AS (
            UPDATE jobs SET run = $2, position = {ADDED_POSITION} + number
            WHERE batch = $1 AND is_added AND run != $2 RETURNING true
        ) SELECT count(*) FROM kept""",
        batch.number,
        batch.run,
    )
    if added:
        batch.total += added
        await spread_tiers(db, batch)
    if jobs.count > WORTH_ANALYZING:
        await db.connection.execute("ANALYZE (SKIP_LOCKED) jobs")


async def _rebuild_queue(db: Database, batch: BatchRow) -> None:
    """Set the failed jobs to run again, and queue the first unfinished tier. Jobs that are running go on."""
    these = "batch = $1 AND run = $2 AND state = $3"
    batch.outstanding = await db.queue.remove_waiting(batch.number)
    await db.connection.execute(
        f"UPDATE jobs SET {RESET_JOB_COLUMNS}, has_failed = true WHERE {these}",
        batch.number,
        batch.run,
        FAILED,
    )
    count = f"SELECT count(*) FROM jobs WHERE {these}"
    batch.completed = await db.connection.fetchval(count, batch.number, batch.run, DONE)
    batch.failed = await db.connection.fetchval(count, batch.number, batch.run, NEEDS_RESET)
    batch.stop_reason = batch.rank = None
    await open_tier(db, batch)
