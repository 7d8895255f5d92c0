"""A batch's row in the store, its result, and moving its jobs into the queue a tier at a time."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...jobs import BatchProgress, BatchResult
from ...keys import path_of
from ..format import DONE, PENDING, decode, decode_key, encode
from ..rows import result_of
from .database import Database

RESET_RETRIES = "attempts = 0, failures = 0, retry_afters = 0, excused = 0, blamed_at = 'infinity'"
RESET_JOB_COLUMNS = f"state = {PENDING}, value = NULL, traceback = NULL, strikes = 0, {RESET_RETRIES}"
_PAGE = 5000
WORTH_ANALYZING = 500  # after so many new rows, a table's statistics are updated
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
    async def read(cls, db: Database, name: str, known: "BatchRow | None" = None) -> "BatchRow | None":
        """The plan may be large, so that of `known` is reused."""
        sql = f"""SELECT {_COLUMNS}, date_part('epoch', clock_timestamp()),
            CASE WHEN (number, revision) = ($2, $3) THEN NULL ELSE plan END
            FROM batches WHERE md5(name) = md5($1)"""
        row = await db.connection.fetchrow(
            sql, encode(name), known and known.number, known and known.revision
        )
        if row is None:
            return None
        batch = cls(*row)
        batch.plan = known.plan if known and row[-1] is None else batch.plan
        return batch

    async def write(self, db: Database) -> None:
        """Write all but the plan."""
        values = list(vars(self).values())[:-2]
        placeholders = ", ".join(f"${n}" for n, _ in enumerate(values, 1))
        await db.connection.execute(
            f"UPDATE batches SET ({_COLUMNS}) = ({placeholders}) WHERE number = $1", *values
        )

    @property
    def progress(self) -> BatchProgress:
        return BatchProgress(self.total, self.completed, self.failed)

    def entrypoint(self, key: str) -> str:
        """The queue's name for one of this batch's keys."""
        return f"{self.number}:{hashlib.sha256(key.encode()).hexdigest()[:24]}"


async def upsert_keys(db: Database, batch: BatchRow, keys: Iterable[str]) -> None:
    """Create these keys and their outer keys, and have their summaries refreshed."""
    paths = {key: [encode(each) for each in path_of(decode_key(key))] for key in keys}
    paths |= {key: path[depth:] for path in paths.values() for depth, key in enumerate(path)}
    await db.connection.execute(
        """INSERT INTO keys (batch, entrypoint, key, outers, refresh_at)
        SELECT $1, entrypoint, key, string_to_array(outers, ' '), '-infinity'
        FROM unnest($2::text[], $3::text[], $4::text[]) AS new (entrypoint, key, outers)
        ON CONFLICT (entrypoint) DO UPDATE SET outers = excluded.outers, refresh_at = excluded.refresh_at""",
        batch.number,
        [batch.entrypoint(key) for key in paths],
        list(paths),
        [" ".join(batch.entrypoint(each) for each in path if each != key) for key, path in paths.items()],
    )


async def enqueue(db: Database, batch: BatchRow, jobs: list[Any]) -> None:
    """Queue these rows of `jobs`, which need their `number`, `key` and `tier`."""
    numbers, keys, tiers = ([job[name] for job in jobs] for name in ("number", "key", "tier"))
    await upsert_keys(db, batch, set(keys))
    batch.outstanding += await db.queue.add(numbers, [batch.entrypoint(key) for key in keys], tiers)


async def open_tier(db: Database, batch: BatchRow) -> None:
    """Queue the pending jobs of the first tier that has not succeeded, or without `strict` of all tiers."""
    pending = f"FROM jobs WHERE batch = $1 AND run = $2 AND state = {PENDING}"
    first, last = -math.inf, math.inf
    if decode(batch.plan)["strict"]:
        sql = f"""SELECT rank FROM jobs WHERE batch = $1 AND run = $2 AND state != {DONE} AND rank >= $3
            ORDER BY rank LIMIT 1"""
        start = -math.inf if batch.rank is None else batch.rank
        if (rank := await db.connection.fetchval(sql, batch.number, batch.run, start)) is None:
            return
        first = last = batch.rank = rank
    cursor, before = (first, -1), batch.outstanding
    while rows := await db.connection.fetch(
        f"""SELECT rank, position, number, key, tier {pending} AND (rank, position) > ($3, $4) AND rank <= $5
        ORDER BY rank, position LIMIT {_PAGE}""",
        *(batch.number, batch.run, *cursor, last),
    ):
        await enqueue(db, batch, rows)
        cursor = (rows[-1]["rank"], rows[-1]["position"])
    if batch.outstanding - before > WORTH_ANALYZING:
        await db.queue.analyze()


async def read_result(
    db: Database, name: str, load_results: bool
) -> tuple[BatchResult[Any], str | None] | None:
    """Return the result and stop reason of an ended batch, or None if it has just been started again."""
    async with db.connection.transaction(read_only=True):
        batch = await BatchRow.read(db, name)
        if batch is None or (batch.outstanding and not batch.stop_reason):
            return None
        value = "value" if load_results else f"CASE WHEN state != {DONE} THEN value END"
        sql = f"""SELECT id, state, started, {value} FROM jobs WHERE batch = $1 AND run = $2
            ORDER BY started NULLS FIRST, rank, position"""
        rows = await db.connection.fetch(sql, batch.number, batch.run)
    return result_of(rows, load_results), batch.stop_reason
