"""A call of `run_batch` arrives: it starts the batch, takes it up again, or joins it."""

import hashlib
from uuid import UUID

from ..intake import Intake
from ..plan import Plan
from ..rows import DONE, FAILED, PENDING, UNSTORABLE, check_same_data, decode, encode
from ..values import StoreError
from .database import Database, lock_number
from .tiers import Batch, encode_plan, open_tier, touch_keys

_FRESH = f"state = {PENDING}, value = NULL, attempts = 0, failures = 0, retry_afters = 0, strikes = 0"


def digest(jobs: Intake) -> str:
    """The same for the same jobs in any order."""
    hashes = (int.from_bytes(hashlib.sha256(repr(row[:4]).encode()).digest()) for row in jobs.rows())
    return f"{sum(hashes):x}"


async def enter(db: Database, me: UUID, plan: Plan, jobs: Intake, jobs_digest: str) -> Batch:
    """All of it, or nothing."""
    async with db.sql.transaction():
        await db.sql.execute(
            """CREATE TEMPORARY TABLE given
            (id text, data text, key text, rank float8, named int, position bigint) ON COMMIT DROP"""
        )
        await db.sql.copy("given", jobs.rows())
        await db.sql.execute("ANALYZE given")
        await db.sql.lock(lock_number("batch", plan.name), db.address.takeover)
        await db.sql.execute("SET LOCAL enable_seqscan = on; SET LOCAL plan_cache_mode = auto")
        await db.sql.execute(
            "INSERT INTO batches (name) VALUES ($1) ON CONFLICT DO NOTHING", encode(plan.name)
        )
        batch, _ = await Batch.read(db, plan.name)
        assert batch is not None
        alone = not any(await db.live_members(plan.name))
        same_jobs = batch.digest == jobs_digest
        if not (alone or same_jobs):
            raise StoreError(f"the batch {plan.name!r} is already running, with other jobs")
        on_course = same_jobs and batch.rules.strict == plan.strict and not (batch.failed or batch.complaint)
        old_plan, batch.plan, batch.takeover = batch.plan, encode_plan(plan), db.address.takeover
        if old_plan != batch.plan:
            batch.revision += 1
            await db.sql.execute("UPDATE batches SET plan = $2 WHERE number = $1", batch.number, batch.plan)
        if not same_jobs:
            batch.run, batch.digest, batch.total = batch.run + 1, jobs_digest, jobs.count
            await _replace_jobs(db, batch, jobs)
        if not on_course:
            await _requeue(db, batch)
        if not on_course or old_plan != batch.plan:
            keys = await db.sql.fetch("SELECT key FROM keys WHERE batch = $1", batch.number)
            await touch_keys(db, batch, [key for (key,) in keys])
        if alone:
            await db.sql.execute("UPDATE keys SET refused_until = 0 WHERE batch = $1", batch.number)
        await batch.write(db)
        await db.heartbeat(me, plan.name, True, batch.takeover)
    return batch


async def reset(db: Database, name: str, ids: list[str]) -> None:
    await db.install()
    async with db.sql.transaction():
        await db.sql.lock(lock_number("batch", name), db.address.takeover)
        batch, _ = await Batch.read(db, name)
        if batch is None:
            raise StoreError(f"the store has no batch named {name!r}")
        members = await db.live_members(name)
        if any(members) or (members and batch.outstanding and not batch.complaint):
            raise StoreError(f"the batch {name!r} is already running")
        found = await db.sql.fetch(
            f"""UPDATE jobs SET {_FRESH}, started = NULL FROM unnest($2::text[]) AS chosen
            WHERE batch = $1 AND md5(id) = md5(chosen) RETURNING id""",
            *(batch.number, ids),
        )
        known = {id for (id,) in found}
        for id in ids:
            if id not in known:
                raise KeyError(decode(id))
        batch.digest = None  # so that the next call counts and queues the jobs afresh
        await batch.write(db)


async def _replace_jobs(db: Database, batch: Batch, jobs: Intake) -> None:
    changed = """FROM given JOIN jobs USING (id)
        WHERE batch = $1 AND md5(jobs.id) = md5(given.id) AND jobs.data != given.data"""
    done = f"SELECT id, jobs.data, given.data {changed} AND state = {DONE}"
    for id, recorded, given in await db.sql.fetch(done, batch.number):
        check_same_data(id, recorded, given)
    # What comes of an attempt on the old data must not be recorded for the new.
    await db.sql.execute(
        f"DELETE FROM queue WHERE dedupe_key IN (SELECT number::text {changed})", batch.number
    )
    await db.sql.execute(
        """INSERT INTO jobs (batch, run, id, data, key, rank, named, position, tier)
        SELECT $1, $2, *, dense_rank() OVER (ORDER BY rank DESC) FROM given ORDER BY rank, position
        ON CONFLICT (batch, md5(id)) DO UPDATE SET run = excluded.run, data = excluded.data,
            key = excluded.key, rank = excluded.rank, named = excluded.named, position = excluded.position,
            tier = excluded.tier""",
        *(batch.number, batch.run),
    )
    if jobs.count > 500:
        await db.sql.execute("ANALYZE (SKIP_LOCKED) jobs")


async def _requeue(db: Database, batch: Batch) -> None:
    """Give failed jobs another chance, and build the line again. Jobs that are running go on."""
    ours, these = "entrypoint IN (SELECT entrypoint FROM keys WHERE batch = $1)", "batch = $1 AND run = $2"
    await db.sql.execute(f"DELETE FROM queue WHERE status = 'queued' AND {ours}", batch.number)
    await db.sql.execute(
        f"UPDATE jobs SET {_FRESH} WHERE {these} AND state = {FAILED}", batch.number, batch.run
    )
    batch.outstanding = await db.sql.fetchval(f"SELECT count(*) FROM queue WHERE {ours}", batch.number)
    batch.completed = await db.sql.fetchval(
        f"SELECT count(*) FROM jobs WHERE {these} AND state = {DONE}", batch.number, batch.run
    )
    batch.failed = await db.sql.fetchval(
        f"SELECT count(*) FROM jobs WHERE {these} AND state = {UNSTORABLE}", batch.number, batch.run
    )
    batch.complaint = batch.rank = None
    await open_tier(db, batch)
