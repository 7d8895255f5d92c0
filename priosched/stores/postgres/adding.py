"""Entering the jobs that other jobs have added.

The queue orders its rows by a whole number, which each job has as its `tier`. A new rank gets a number
between those of its neighbours. If there is no room between them, all the numbers are spread out afresh.
"""

from collections.abc import Sequence

from ..format import ADDED_POSITION, FAILED, PENDING
from ..rows import Row
from .batches import RESET_JOB_COLUMNS, BatchRow, enqueue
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
