"""The transaction in which one process records the jobs that have ended, and claims the next ones.

It runs under the batch's lock. So a result is on disk before its slot is used again, and only one process at
a time spends tokens or opens a tier.
"""

from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from ...rules.limiter import TokenBucket
from ...rules.retry import LONGEST_PAUSE, Action, Decision, RetryCounts, refusal
from ...storage.format import DONE, PENDING, decode_key, encode
from ...storage.postgres.database import Database
from ...storage.postgres.queue import QueueRow, job_number, owner_of
from ..rows import Row
from ..store import Claim, Outcome
from ..values import BatchProgress
from .batches import BatchRow, open_tier, upsert_keys

# A job's crash count goes up when it is claimed, and back to 0 when an attempt is recorded. After two crashes
# the job runs with no other job in its process, to find out whether it is the cause. After three, it fails.
CRASHES_TO_RUN_ALONE = 2
CRASHES_TO_FAIL = 3
_WAIT_FOR_OLD_ATTEMPT = 0.25  # seconds
_ROUNDING = 1e-5  # seconds


@dataclass(eq=False, slots=True, kw_only=True)
class ClusterClaim(Claim):
    """A claim together with the queue's row for it."""

    queue_row: QueueRow
    crash_count: int

    @property
    def must_run_alone(self) -> bool:
        return self.crash_count >= CRASHES_TO_RUN_ALONE and self.outcome is None

    def columns(self) -> tuple[object, ...]:
        """Return the values to record: state, value, the three retry counts, and the crash count."""
        state, value = self.outcome or (PENDING, None)
        counts = self.decision.counts if self.decision else self.retry_counts
        crash_count = 0 if self.was_started else self.crash_count
        return state, value, self.earlier_attempts + self.was_started, *counts, crash_count


@dataclass
class _Key:
    """A row of `keys` whose jobs this transaction may claim."""

    text: str
    running: int
    cap: int | None
    bucket: TokenBucket | None
    refused_until: float

    def cap_for_this_claim(self, now: float) -> int:
        """The cap, lowered to what the key's tokens allow. 0 is no cap."""
        if self.bucket is None or self.refused_until > now:
            return self.cap or 0
        by_tokens = self.running + max(1, int(self.bucket.tokens(now)))
        return int(min(by_tokens, self.cap or by_tokens))

    def spend(self, now: float) -> bool:
        """Take a token, or return False. Jobs that are taken over bypass the cap, so they may find none."""
        if self.bucket is not None:
            if self.bucket.ready_at() > now + _ROUNDING:
                return False
            self.bucket.spend(now)
        return True


@dataclass
class ClaimTransaction:
    """One such transaction. It changes `batch`, which the caller is to write before the commit."""

    db: Database
    process: UUID
    batch: BatchRow
    now: float  # on the database's clock
    progress: list[BatchProgress] = field(default_factory=list)  # after each outcome that it has recorded
    _changed_entrypoints: set[str] = field(default_factory=set)

    async def record(self, claims: list[ClusterClaim]) -> None:
        """Record outcomes, and queue again the jobs that have none.

        A claim that another process has taken over is ignored, since that process's outcome is the one to
        count.
        """
        batch = self.batch
        values = [(claim.queue_row.id, claim.number, *claim.columns()) for claim in claims]
        still_ours = await self.db.connection.fetch(
            f"""UPDATE jobs SET (state, value, attempts, failures, retry_afters, strikes) =
                (new.state, new.value, new.attempts, new.failures, new.retry_afters, new.strikes)
            FROM unnest($2::bigint[], $3::bigint[], $4::int[], $5::text[], $6::int[], $7::int[], $8::int[],
                $9::int[]) AS new (queued, job, state, value, attempts, failures, retry_afters, strikes)
            WHERE number = ANY($3) AND number = job AND {owner_of("queued")} = $1
            RETURNING queued, run""",
            self.process,
            *zip(*values, strict=True),
        )
        run_of, ended = dict(still_ours), []
        for claim in claims:
            if claim.queue_row.id not in run_of:
                continue
            self._changed_entrypoints.add(claim.queue_row.entrypoint)
            if claim.decision is not None and claim.decision.pause is not None:
                await self._pause_key(claim.queue_row.entrypoint, claim.decision.pause)
            if claim.outcome is None:
                await self._put_back(claim)
                continue
            ended.append(claim.queue_row)
            if run_of[claim.queue_row.id] == batch.run:  # otherwise a later call has left the job out
                batch.completed += claim.outcome.state == DONE
                batch.failed += claim.outcome.state != DONE
                batch.stop_reason = batch.stop_reason or claim.stop_reason
                self.progress.append(batch.progress)
        await self._remove(ended)

    async def _pause_key(self, entrypoint: str, seconds: float) -> None:
        column = "paused_until" if seconds <= LONGEST_PAUSE else "refused_until"
        sql = f"UPDATE keys SET {column} = greatest({column}, $2) WHERE entrypoint = $1"
        await self.db.connection.execute(sql, entrypoint, self.now + seconds)

    async def _put_back(self, claim: ClusterClaim) -> None:
        decision, new_entrypoint = claim.decision, None
        if decision is not None and decision.action is Action.MOVE:
            await upsert_keys(self.db, self.batch, [new_key := encode(decision.new_key)])
            new_entrypoint = self.batch.entrypoint(new_key)
        await self.db.queue.put_back(claim.queue_row, decision.delay if decision else 0, new_entrypoint)

    async def _remove(self, rows: list[QueueRow]) -> None:
        """Remove rows from the queue, and open the next tier if they were the last."""
        db, batch = self.db, self.batch
        if not rows:
            return
        await db.queue.remove(rows)
        batch.outstanding -= len(rows)
        if not batch.outstanding and batch.rank is not None:
            await open_tier(db, batch)
        if not batch.outstanding:
            await db.queue.clear_log(batch.number)

    async def refresh_keys(self) -> None:
        await self.db.queue.refresh_keys(self.batch.number, self._changed_entrypoints)

    async def claim(
        self, most: int, stale_after: float, running_here: list[ClusterClaim]
    ) -> list[ClusterClaim]:
        """Claim up to `most` jobs. One that comes with an outcome is not to run, but only to be recorded.

        `running_here` are this process's own claims, which it must not take over from itself.
        """
        db = self.db
        rows = await db.queue.candidate_keys(self.batch.number, self.now, most, stale_after)
        if not (keys := {row["entrypoint"]: self._key(row) for row in rows}):
            return []
        caps = {entrypoint: key.cap_for_this_claim(self.now) for entrypoint, key in keys.items()}
        claimed = await db.queue.claim(self.process, most, caps, stale_after)
        own_rows, own_jobs = (
            {each.queue_row.id for each in running_here},
            {each.number for each in running_here},
        )
        if not (claimed := [row for row in claimed if row.id not in own_rows]):
            return []
        jobs = await self._note_starts(claimed, keys)
        claims: list[ClusterClaim] = []
        surplus: list[ClusterClaim] = []  # for another process, or for a later token
        for row in claimed:
            if (job := jobs.get(job_number(row))) is not None:
                claim = self._new_claim(row, job, keys[row.entrypoint])
                is_second_isolated = claim.must_run_alone and any(other.must_run_alone for other in claims)
                if claim.outcome is not None:
                    claims.append(claim)
                elif claim.number in own_jobs:  # it has been given new data, and still runs here on the old
                    claim.decision = Decision(Action.RETRY, claim.retry_counts, _WAIT_FOR_OLD_ATTEMPT)
                    surplus.append(claim)
                elif is_second_isolated or not keys[row.entrypoint].spend(self.now):
                    surplus.append(claim)
                else:
                    claims.append(claim)
        await self._write_tokens({row.entrypoint: keys[row.entrypoint] for row in claimed})
        if surplus:
            await self.record(surplus)
        await self._remove([row for row in claimed if job_number(row) not in jobs])
        return claims

    def _key(self, row: Any) -> _Key:
        limit = self.batch.config.limit(decode_key(row["key"]))
        bucket = TokenBucket(limit, row["full_at"]) if limit.rate else None
        return _Key(row["key"], row["picked"], limit.concurrency, bucket, row["refused_until"])

    async def _note_starts(self, claimed: list[QueueRow], keys: dict[str, _Key]) -> dict[int, Any]:
        """Return the rows of `jobs` by number. One is missing if it is no longer in the batch's open tier."""
        batch = self.batch
        jobs = await self.db.connection.fetch(
            f"""UPDATE jobs SET started = coalesce(started, CASE WHEN will_run THEN $3 + place END),
                strikes = strikes + (strikes < {CRASHES_TO_RUN_ALONE})::int
            FROM unnest($1::bigint[], $2::bool[]) WITH ORDINALITY AS new (job, will_run, place)
            WHERE number = ANY($1) AND number = job AND run = $4 AND rank = coalesce($5, rank)
            RETURNING number, id, data, key, rank, named, position, attempts, failures, retry_afters,
                (SELECT strikes FROM jobs AS old WHERE old.number = jobs.number) AS crash_count""",
            [job_number(row) for row in claimed],
            [keys[row.entrypoint].refused_until <= self.now for row in claimed],
            batch.starts,
            batch.run,
            batch.rank,
        )
        batch.starts += len(claimed)
        return {job["number"]: job for job in jobs}

    def _new_claim(self, row: QueueRow, job: Any, key: _Key) -> ClusterClaim:
        counts = RetryCounts(job["failures"], job["retry_afters"])
        claim = ClusterClaim(
            job["number"],
            Row(*(job[name] for name in Row._fields)),
            key.text,
            job["attempts"],
            counts,
            queue_row=row,
            crash_count=job["crash_count"],
        )
        if key.refused_until > self.now:
            claim.outcome = Outcome.of_error(refusal(key.refused_until, self.now))
        elif claim.crash_count >= CRASHES_TO_FAIL:
            why = f"the process that ran it died or froze, {claim.crash_count} times in a row"
            claim.outcome = Outcome.of_error(RuntimeError(why))
        return claim

    async def _write_tokens(self, keys: dict[str, _Key]) -> None:
        buckets = [key.bucket for key in keys.values()]
        await self.db.connection.execute(
            """UPDATE keys SET refresh_at = '-infinity',
                full_at = coalesce(new.full_at, keys.full_at),
                token_at = coalesce(new.token_at, keys.token_at)
            FROM unnest($1::text[], $2::float8[], $3::float8[]) AS new (name, full_at, token_at)
            WHERE entrypoint = ANY($1) AND entrypoint = name""",
            list(keys),
            [bucket and bucket.full_at for bucket in buckets],
            [bucket and bucket.ready_at() for bucket in buckets],
        )

    async def note_start_alone(self, claim: ClusterClaim) -> bool:
        """Raise the crash count of a job that is about to run alone. False if it has been taken over."""
        sql = f"""UPDATE jobs SET strikes = strikes + 1
            WHERE number = $1 AND {owner_of("$2")} = $3 RETURNING true"""
        return bool(await self.db.connection.fetchval(sql, claim.number, claim.queue_row.id, self.process))

    async def time_to_next_token(self) -> float | None:
        """The seconds until a key that waits for a token gets one."""
        sql = "SELECT min(token_at) - $2 FROM keys WHERE batch = $1 AND head_id IS NOT NULL AND token_at > $2"
        seconds: float | None = await self.db.connection.fetchval(sql, self.batch.number, self.now)
        return seconds
