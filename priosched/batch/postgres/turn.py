"""One turn of one process: record what has ended, open the next tier if it is due, and claim.

A turn is one transaction under the batch's lock. So a result is on disk before its slot is used again,
and tiers and rates are decided by one process at a time.
"""

from collections.abc import Container
from datetime import timedelta
from typing import Any

from pgqueuer.queries import EntrypointExecutionParameter

from ...errors import RetryAfter
from ...rules.retry import LONGEST_PAUSE
from ..attempt import outcome_of_error
from ..rows import DONE, FAILED, PENDING, Row
from .claim import GUILTY, SUSPECT, Claim
from .database import Database
from .tiers import AT_ONCE, Batch, open_tier, touch_keys

# The `+ '0 s'` keeps the planner to the index that has the order.
_REFRESH = """
UPDATE keys SET
    picked = (SELECT count(*) FROM queue WHERE entrypoint = keys.entrypoint AND status = 'picked'),
    (head_priority, head_id) = (SELECT priority, id FROM queue WHERE entrypoint = keys.entrypoint
        AND status = 'queued' AND execute_after + '0 s' < now() ORDER BY priority DESC, id LIMIT 1),
    refresh_at = (SELECT min(execute_after) FROM queue WHERE entrypoint = keys.entrypoint
        AND status = 'queued' AND execute_after >= now())
WHERE entrypoint = ANY($2::text[] || ARRAY(
    SELECT entrypoint FROM keys WHERE batch = $1 AND refresh_at <= now()))
"""
_OPEN = "batch = $1 AND (greatest(token_at, paused_until) <= $2 OR refused_until > $2)"
# The best n jobs are among the n keys with the best heads; a dead worker's jobs may be under any key.
_CANDIDATES = f"""
(SELECT * FROM keys WHERE {_OPEN} AND head_id IS NOT NULL AND picked < coalesce(cap, picked + 1)
    ORDER BY head_priority DESC, head_id LIMIT $3)
UNION
SELECT * FROM keys WHERE entrypoint = ANY(ARRAY(
    SELECT entrypoint FROM queue WHERE status = 'picked' AND heartbeat < now() - $4::interval)) AND {_OPEN}
"""


def _job_number(queued: Any) -> int:
    return int(queued.payload)


class Turn:
    def __init__(self, db: Database, me: Any, batch: Batch, now: float) -> None:
        self.db, self.me, self.batch, self.now = db, me, batch, now
        self.counts: list[tuple[int, int]] = []  # completed and failed, after each outcome
        self._touched: set[str] = set()

    async def record(self, claims: list[Claim]) -> None:
        """A claim that another process has taken over is void: what that one reports stands."""
        db, batch = self.db, self.batch
        facts = [
            (claim.queued.id, claim.number, claim.state, claim.value, *claim.counts()) for claim in claims
        ]
        held = await db.sql.fetch(
            """UPDATE jobs SET (state, value, attempts, failures, retry_afters, strikes) =
                (new.state, new.value, new.attempts, new.failures, new.retry_afters, new.strikes)
            FROM unnest($2::bigint[], $3::bigint[], $4::int[], $5::text[], $6::int[], $7::int[], $8::int[],
                $9::int[]) AS new (queued, job, state, value, attempts, failures, retry_afters, strikes)
            WHERE number = ANY($3) AND number = job
                AND (SELECT queue_manager_id FROM queue WHERE id = queued) = $1
            RETURNING queued, run""",
            *(self.me, *zip(*facts, strict=True)),
        )
        runs, ended = dict(held), []
        for claim in claims:
            if claim.queued.id not in runs:
                continue
            self._touched.add(claim.queued.entrypoint)
            if claim.pause is not None:
                column = "paused_until" if claim.pause <= LONGEST_PAUSE else "refused_until"
                sql = f"UPDATE keys SET {column} = greatest({column}, $2) WHERE entrypoint = $1"
                await db.sql.execute(sql, claim.queued.entrypoint, self.now + claim.pause)
            if claim.state == PENDING:
                await self._put_back(claim)
                continue
            ended.append(claim.queued)
            if runs[claim.queued.id] == batch.run:
                batch.completed += claim.state == DONE
                batch.failed += claim.state >= FAILED
                batch.complaint = batch.complaint or claim.complaint
                self.counts.append((batch.completed, batch.failed))
        await self._remove(ended)

    async def _put_back(self, claim: Claim) -> None:
        delay = timedelta(seconds=claim.delay) if claim.delay else AT_ONCE
        await self.db.queue.retry_job(claim.queued, delay, None)
        if claim.new_key is not None:
            await touch_keys(self.db, self.batch, [claim.new_key])
            sql = "UPDATE queue SET entrypoint = $2 WHERE id = $1"
            await self.db.sql.execute(sql, claim.queued.id, self.batch.entrypoint(claim.new_key))

    async def _remove(self, queued: list[Any]) -> None:
        """Take rows from the queue, and go on to the next tier if they were the last."""
        db, batch = self.db, self.batch
        if not queued:
            return
        await db.queue.log_jobs([(each, "successful", None) for each in queued])
        batch.outstanding -= len(queued)
        if not batch.outstanding and batch.rank is not None:
            await open_tier(db, batch)
        if not batch.outstanding:
            await db.sql.execute("DELETE FROM queue_log WHERE entrypoint LIKE $1", f"{batch.number}:%")

    async def refresh(self) -> None:
        await self.db.sql.execute(_REFRESH, self.batch.number, list(self._touched))

    async def claim(self, most: int, stale_after: float, mine: Container[int]) -> list[Claim]:
        db, batch, timeout = self.db, self.batch, timedelta(seconds=stale_after)
        keys = {
            row["entrypoint"]: dict(row)
            for row in await db.sql.fetch(_CANDIDATES, batch.number, self.now, most, timeout)
        }
        if not keys:
            return []
        allowed: Any = {
            name: EntrypointExecutionParameter(self._allowance(key)) for name, key in keys.items()
        }
        picked = await db.queue.dequeue(most, allowed, self.me, None, timeout)
        picked = [queued for queued in picked if queued.id not in mine]  # taken over from ourselves
        if not picked:
            return []
        claims: list[Claim] = []
        strays, surplus = [], []
        rows = await self._start(picked, keys)
        for queued in picked:
            if (row := rows.get(_job_number(queued))) is None:
                strays.append(queued)  # the batch has changed since it was queued
                continue
            key = keys[queued.entrypoint]
            claim = Claim(queued, row[0], Row(*row[1:7]), key["key"], *row[7:])
            if key["refused_until"] > self.now:
                claim.end(outcome_of_error(RetryAfter(key["refused_until"] - self.now)))
            elif claim.strikes >= GUILTY:
                why = f"the process that ran it died or froze, {claim.strikes} times in a row"
                claim.end(outcome_of_error(RuntimeError(why)))
            elif (claim.is_suspect and any(other.is_suspect for other in claims)) or not self._spend(key):
                surplus.append(claim)  # for another process, or another token
                continue
            claims.append(claim)
        used = [keys[name] for name in {queued.entrypoint for queued in picked}]
        await db.sql.execute(
            """UPDATE keys SET (full_at, token_at, refresh_at) = (new.full_at, new.token_at, '-infinity')
            FROM unnest($1::text[], $2::float8[], $3::float8[]) AS new (name, full_at, token_at)
            WHERE entrypoint = ANY($1) AND entrypoint = name""",
            *([key[name] for key in used] for name in ("entrypoint", "full_at", "token_at")),
        )
        if surplus:
            await self.record(surplus)
        await self._remove(strays)
        return claims

    async def _start(self, picked: list[Any], keys: dict[str, dict[str, Any]]) -> dict[int, Any]:
        batch = self.batch
        rows = await self.db.sql.fetch(
            f"""UPDATE jobs SET started = coalesce(started, CASE WHEN runs THEN $3 + place END),
                strikes = strikes + (strikes < {SUSPECT})::int
            FROM unnest($1::bigint[], $2::bool[]) WITH ORDINALITY AS new (job, runs, place)
            WHERE number = ANY($1) AND number = job AND run = $4 AND rank = coalesce($5, rank)
            RETURNING number, id, data, key, rank, named, position, attempts, failures, retry_afters,
                (SELECT strikes FROM jobs AS old WHERE old.number = jobs.number)""",
            [_job_number(queued) for queued in picked],
            [keys[queued.entrypoint]["refused_until"] <= self.now for queued in picked],
            *(batch.starts, batch.run, batch.rank),
        )
        batch.starts += len(picked)
        return {row[0]: row for row in rows}

    def _allowance(self, key: dict[str, Any]) -> int:
        """A cap for this one claim, which the key's tokens bound too. 0 is no cap."""
        limit = self.batch.limit(key["key"])
        if not limit.rate or key["refused_until"] > self.now:
            return limit.concurrency or 0
        tokens = max(1, int(limit.burst - max(0, key["full_at"] - self.now) * limit.rate / limit.per))
        return int(min(key["picked"] + tokens, limit.concurrency or key["picked"] + tokens))

    def _spend(self, key: dict[str, Any]) -> bool:
        """False if there is no token, as for jobs that were taken over together."""
        limit = self.batch.limit(key["key"])
        if limit.rate:
            interval = limit.per / limit.rate
            if key["token_at"] > self.now + 1e-5:  # more than rounding
                return False
            key["full_at"] = max(key["full_at"], self.now) + interval
            key["token_at"] = key["full_at"] - (limit.burst - 1) * interval
        return True

    async def strike(self, claim: Claim) -> bool:
        """A suspect is about to run. False if it has been taken over meanwhile."""
        sql = """UPDATE jobs SET strikes = strikes + 1
            WHERE number = $1 AND (SELECT queue_manager_id FROM queue WHERE id = $2) = $3 RETURNING true"""
        return bool(await self.db.sql.fetchval(sql, claim.number, claim.queued.id, self.me))

    async def next_token(self) -> float | None:
        """The seconds until a key that waits for a token gets one."""
        sql = "SELECT min(token_at) - $2 FROM keys WHERE batch = $1 AND head_id IS NOT NULL AND token_at > $2"
        wait: float | None = await self.db.sql.fetchval(sql, self.batch.number, self.now)
        return wait
