"""The transaction in which one process records the jobs that have ended, and claims the next ones.

It runs under the batch's lock. So a result is on disk before its slot is used again, and only one process at
a time claims jobs or opens a tier.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from ...jobs import BatchProgress
from ..format import DONE, PENDING
from ..rows import CRASHED, CRASHES_TO_FAIL, CRASHES_TO_RUN_ALONE, Claim, Row, key_ranges
from .batches import BatchRow, add_jobs, open_tier, upsert_keys
from .connection import Connection
from .queue import NO_BOUND, QueueRow, job_number, owner_of
from .schema import INDEXED_KEY

_OUTDATE_SUMMARIES = """UPDATE keys SET refresh_at = '-infinity'
    WHERE refresh_at IS DISTINCT FROM '-infinity' AND entrypoint ="""


@dataclass(eq=False, slots=True, kw_only=True)
class ClusterClaim(Claim):
    """A claim together with the queue's row for it. One that ends with no outcome is queued again."""

    queue_row: QueueRow
    crash_count: int  # it goes up in the store at each claim, and back to 0 when an attempt is recorded
    delay: float = 0  # before it may be claimed again
    new_key: str | None = None  # as JSON, if it is to move to another key
    # What its attempt has caused: each key as JSON, the seconds, whether the key's jobs fail, and why.
    pauses: list[tuple[str, float, bool, str]] = field(default_factory=list)

    @property
    def must_run_alone(self) -> bool:
        return self.crash_count >= CRASHES_TO_RUN_ALONE and self.outcome is None

    def columns(self, clock_offset: float) -> tuple[object, ...]:
        """The values that `record` stores. `clock_offset` turns our times into the database's."""
        outcome = self.outcome[:3] if self.outcome else (PENDING, None, None)
        *counts, blamed_at = self.history or (0, 0, 0, math.inf)
        history = self.earlier_attempts + self.attempts, *counts, blamed_at + clock_offset
        crash_count = 0 if self.attempts else self.crash_count
        has_never_started = self.start_number is not None and not self.attempts
        return self.queue_row.id, self.number, *outcome, *history, crash_count, has_never_started


@dataclass
class ClaimTransaction:
    """One such transaction. It changes `batch`, which the caller is to write before the commit."""

    db: Connection
    process: UUID
    batch: BatchRow
    clock_offset: float  # the database's time less this process's
    progress: list[BatchProgress] = field(default_factory=list)  # after each outcome that it has recorded

    async def record(self, claims: list[ClusterClaim]) -> None:
        """Record outcomes and pauses, and queue again the jobs that have none.

        A claim that another process has taken over is ignored, since that process's outcome is the one to
        count.
        """
        db, batch = self.db, self.batch
        # The column `strikes` has the crash count, and `retry_afters` the number of refusals.
        still_ours = await db.fetch(
            f"""WITH changed AS (
                UPDATE keys SET refresh_at = '-infinity',
                    succeeded_at = CASE WHEN entrypoint = ANY($15) THEN $16 ELSE succeeded_at END
                WHERE entrypoint = ANY($14)
            )
            UPDATE jobs SET (state, value, traceback, attempts, failures, retry_afters, excused, blamed_at,
                strikes) = (new.state, new.value, new.traceback, new.attempts, new.failures, new.retry_afters,
                new.excused, new.blamed_at, new.strikes),
                started = CASE WHEN NOT new.has_never_started THEN started END
            FROM unnest($2::bigint[], $3::bigint[], $4::int[], $5::text[], $6::text[], $7::int[], $8::int[],
                $9::int[], $10::int[], $11::float8[], $12::int[], $13::bool[]) AS new (queued, job, state,
                value, traceback, attempts, failures, retry_afters, excused, blamed_at, strikes,
                has_never_started)
            WHERE number = ANY($3) AND number = job AND {owner_of("queued")} = $1
            RETURNING queued, run""",
            self.process,
            *zip(*(claim.columns(self.clock_offset) for claim in claims), strict=True),
            list({claim.queue_row.entrypoint for claim in claims}),
            [claim.queue_row.entrypoint for claim in claims if claim.outcome and claim.outcome.state == DONE],
            batch.now,
        )
        run_of, ended = dict(still_ours), []
        for claim in (claim for claim in claims if claim.queue_row.id in run_of):
            if claim.outcome is None:
                if claim.new_key is not None:
                    await upsert_keys(db, batch, [claim.new_key])
                new_entrypoint = claim.new_key and batch.entrypoint(claim.new_key)
                await db.queue.retry(claim.queue_row, claim.delay, new_entrypoint)
                continue
            ended.append(claim.queue_row)
            if claim.outcome.added:
                await add_jobs(db, batch, claim.outcome.added)
            if run_of[claim.queue_row.id] == batch.run:  # otherwise a later call has left the job out
                batch.completed += claim.outcome.state == DONE
                batch.failed += claim.outcome.state != DONE
                batch.stop_reason = batch.stop_reason or claim.stop_reason
                self.progress.append(batch.progress)
        await self._complete(ended)
        for pause in (pause for claim in claims for pause in claim.pauses):
            await self._write_pause(*pause)

    async def _complete(self, rows: list[QueueRow]) -> None:
        """Remove rows from the queue, and open the next tier if they were the last."""
        if rows:
            await self.db.queue.complete(rows)
            self.batch.outstanding -= len(rows)
            if not self.batch.outstanding and self.batch.rank is not None:
                await open_tier(self.db, self.batch)

    async def count_never_failed(self, key: str, most: int, before: float) -> tuple[int, bool]:
        """Count up to `most` pending jobs, of a key and the keys inside it, that had not failed by `before`.

        A failure is left out only if a success has followed it, since another process may have met the same
        trouble a little earlier. This also returns whether any of those keys has had a success in this call.
        """
        db, batch = self.db, self.batch
        succeeded_at = await db.fetchval(
            """SELECT coalesce(max(succeeded_at), 0) FROM keys
            WHERE batch = $1 AND $2 = ANY(outers || entrypoint)""",
            *(batch.number, batch.entrypoint(key)),
        )
        # The last jobs are the most likely to be pending.
        count = await db.fetchval(
            f"""SELECT count(*) FROM (SELECT FROM unnest($5::text[], $6::text[]) AS _ (low, high), LATERAL (
                SELECT FROM jobs WHERE batch = $1 AND run = $2 AND state = {PENDING} AND NOT has_failed
                    AND (failures + excused = 0 OR blamed_at >= $3)
                    AND {INDEXED_KEY} BETWEEN left(low, 500) AND left(high, 500)
                ORDER BY {INDEXED_KEY} DESC LIMIT $4
            ) AS its_jobs LIMIT $4) AS counted""",
            *(batch.number, batch.run, min(before + self.clock_offset, succeeded_at), most),
            *zip(*key_ranges(key), strict=True),
        )
        return count, succeeded_at > 0

    async def _write_pause(self, key: str, seconds: float, is_refusal: bool, reason: str) -> None:
        """Leave word for the batch's other processes that a key's service has asked for a wait."""
        await upsert_keys(self.db, self.batch, [key])
        self.batch.pauses += 1
        column = "refused_until" if is_refusal else "paused_until"
        await self.db.execute(
            f"""UPDATE keys SET {column} = greatest({column}, $2), pause_number = $3, reason = $4
            WHERE entrypoint = $1""",
            *(self.batch.entrypoint(key), self.batch.now + seconds, self.batch.pauses, reason),
        )

    async def read_pauses(self, after: int) -> list[tuple[str, float, float, str]]:
        """The pauses after the first so many: each key, what is left of its pause and refusal, and why."""
        sql = """SELECT key, paused_until - $3, refused_until - $3, reason FROM keys
            WHERE batch = $1 AND pause_number > $2 AND pause_number > 0"""
        batch = self.batch
        return list(await self.db.fetch(sql, batch.number, after, batch.now)) if batch.pauses > after else []

    async def requeue_stale(self, stale_after: float | None, own: list[ClusterClaim]) -> list[Any]:
        """Queue again the jobs that have had no heartbeat for so many seconds, except this process's `own`.

        Returns the rows that are still claimed, by any process.
        """
        queue, own_ids = self.db.queue, {claim.queue_row.id for claim in own}
        picked = await queue.refresh(self.batch.number, stale_after)
        if not (stale := [row["entrypoint"] for row in picked if row["is_stale"]]):
            return picked
        # Each of these entrypoints has one claimed row already, so this claims only stale rows.
        for row in await queue.claim(self.process, len(stale), dict.fromkeys(stale, 1), stale_after):
            if row.id not in own_ids:
                await queue.retry(row, 0, None)
        await self.db.execute(f"{_OUTDATE_SUMMARIES} ANY($1)", stale)
        return await queue.refresh(self.batch.number, None)

    async def claim(
        self, offered: list[Any], chosen: list[Any], picked: list[Any], samples: Mapping[str, int]
    ) -> list[ClusterClaim]:
        """Claim the chosen ones among the most urgent rows. `picked` has the rows that are claimed already.

        `samples` says for some entrypoints how many of their chosen rows are to be replaced by random ones.
        A claim that comes with an outcome is not to run, but only to be recorded.
        """
        batch, keys = self.batch, {row["entrypoint"]: row["key"] for row in chosen}
        # The queue gives its most urgent rows, so it needs a bound only where some of those were not chosen.
        left = Counter(row["entrypoint"] for row in offered) - Counter(row["entrypoint"] for row in chosen)
        counts = Counter(row["entrypoint"] for row in (*picked, *chosen))
        most_picked = {
            entrypoint: counts[entrypoint] if entrypoint in left or samples else NO_BOUND
            for entrypoint in keys
        }
        async with self.db.queue.random_rows_first(samples):
            rows = await self.db.queue.claim(self.process, len(chosen), most_picked, None)
        found = await self.db.fetch(
            f"""WITH changed AS ({_OUTDATE_SUMMARIES} ANY($5))
            UPDATE jobs SET started = coalesce(started, $2 + place),
                strikes = strikes + (strikes < {CRASHES_TO_RUN_ALONE})::int
            FROM unnest($1::bigint[]) WITH ORDINALITY AS new (job, place)
            WHERE number = ANY($1) AND number = job AND run = $3 AND rank = coalesce($4, rank)
            RETURNING number, id, data, key, rank, named, position, cost, attempts, failures, retry_afters,
                excused, blamed_at - $6 AS blamed_at, CASE WHEN started > $2 THEN started END AS start_number,
                (SELECT strikes FROM jobs AS old WHERE old.number = jobs.number) AS crashes""",
            *([job_number(row) for row in rows], batch.starts, batch.run, batch.rank, list(keys)),
            self.clock_offset,
        )
        batch.starts += len(rows)
        jobs = {job["number"]: job for job in found}
        # A job is missing if it is no longer in the batch's open tier.
        await self._complete([row for row in rows if job_number(row) not in jobs])
        return [_claim_of(row, job, keys) for row in rows if (job := jobs.get(job_number(row)))]

    async def note_start_alone(self, claim: ClusterClaim) -> bool:
        """Raise the crash count of a job that is about to run alone. False if it has been taken over."""
        sql = f"""UPDATE jobs SET strikes = strikes + 1
            WHERE number = $1 AND {owner_of("$2")} = $3 RETURNING true"""
        return bool(await self.db.fetchval(sql, claim.number, claim.queue_row.id, self.process))


def _claim_of(row: QueueRow, job: Any, keys: Mapping[str, str]) -> ClusterClaim:
    """`keys` has the key of each entrypoint."""
    key, crashes = keys[row.entrypoint], job["crashes"]
    claim = ClusterClaim(job["number"], Row(*job[1:8]), key, queue_row=row, crash_count=crashes)
    claim.history = job["failures"], job["retry_afters"], job["excused"], job["blamed_at"]
    claim.earlier_attempts, claim.start_number = job["attempts"], job["start_number"]
    if claim.crash_count >= CRASHES_TO_FAIL:
        claim.outcome, claim.earlier_attempts = CRASHED, claim.earlier_attempts + claim.crash_count
    return claim
