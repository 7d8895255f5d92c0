"""The transaction in which one process records the jobs that have ended, and claims the next ones.

It runs under the batch's lock. So a result is on disk before its slot is used again, and only one process at
a time claims jobs or opens a tier.
"""

import math
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from ... import clock
from ...rules.cost import Charge, check_cost
from ...rules.feedback import Reaction
from ...rules.retry import CUT_SHORT, Action, Decision, RetryCounts
from ...rules.shared import Adjustment
from ...storage.format import DONE, PENDING, decode_key, encode
from ...storage.postgres.database import Database
from ...storage.postgres.queue import QueueRow, owner_of
from ..outcome import CRASH_TEXT, CRASHES_TO_FAIL, CRASHES_TO_RUN_ALONE, Outcome
from ..rows import Row
from ..store import Claim
from ..values import BatchProgress
from . import adding
from .batches import BatchRow, open_tier, upsert_keys
from .choice import Candidate, Chooser
from .services import Services

_WAIT_FOR_OLD_ATTEMPT = 0.25  # seconds


@dataclass(eq=False, slots=True, kw_only=True)
class ClusterClaim(Claim):
    """A claim together with the queue's row for it."""

    queue_row: QueueRow
    crash_count: int  # it goes up in the store at each claim, and back to 0 when an attempt is recorded
    chosen: Candidate
    has_been_learned_from: bool = False
    reaction: Reaction | None = None

    @property
    def must_run_alone(self) -> bool:
        return self.crash_count >= CRASHES_TO_RUN_ALONE and self.outcome is None

    def adjustments(self) -> list[Adjustment]:
        """The refund for a job that has not started, or the debts and refunds that `set_cost` has caused."""
        chosen = self.chosen
        if not chosen.rated_levels:
            return []
        if self.final_cost is None:
            return [] if self.was_started else [chosen.refund()]
        changes = Charge(chosen.cost, chosen.grant.not_before).replace(
            check_cost(self.final_cost), clock.now()
        )
        return [Adjustment(chosen.rated_levels, change, at) for at, change in changes]

    def columns(self) -> tuple[object, ...]:
        """The values to record: state, value, traceback, the three retry counts, and the crash count."""
        state, value, traceback = self.outcome[:3] if self.outcome else (PENDING, None, None)
        counts = self.decision.counts if self.decision else self.retry_counts
        crash_count = 0 if self.was_started else self.crash_count
        return state, value, traceback, self.earlier_attempts + self.attempts, *counts, crash_count


@dataclass
class ClaimTransaction:
    """One such transaction. It changes `batch`, which the caller is to write before the commit."""

    db: Database
    process: UUID
    batch: BatchRow
    services: Services
    margin: float  # the seconds within which a job must start after its permits are due
    now: float  # on the database's clock
    progress: list[BatchProgress] = field(default_factory=list)  # after each outcome that it has recorded
    may_claim_more: bool = False  # whether another transaction could find jobs at once
    _changed_entrypoints: set[str] = field(default_factory=set)

    async def record(self, claims: list[ClusterClaim]) -> None:
        """Record outcomes, and queue again the jobs that have none.

        A claim that another process has taken over is ignored, since that process's outcome is the one to
        count.
        """
        batch = self.batch
        for claim in claims:
            if not claim.has_been_learned_from:  # an earlier transaction may have failed after this step
                await self._learn_from(claim)
                claim.has_been_learned_from = True
        values = [(claim.queue_row.id, claim.number, *claim.columns()) for claim in claims]
        still_ours = await self.db.connection.fetch(
            f"""UPDATE jobs SET (state, value, traceback, attempts, failures, retry_afters, strikes) = (
                new.state, new.value, new.traceback, new.attempts, new.failures, new.retry_afters,
                new.strikes)
            FROM unnest($2::bigint[], $3::bigint[], $4::int[], $5::text[], $6::text[], $7::int[], $8::int[],
                $9::int[], $10::int[])
                AS new (queued, job, state, value, traceback, attempts, failures, retry_afters, strikes)
            WHERE number = ANY($3) AND number = job AND {owner_of("queued")} = $1
            RETURNING queued, run""",
            self.process,
            *zip(*values, strict=True),
        )
        run_of, ended, adjustments = dict(still_ours), [], []
        for claim in claims:
            if claim.queue_row.id not in run_of:
                continue
            self._changed_entrypoints.add(claim.queue_row.entrypoint)
            adjustments += claim.adjustments()
            if claim.reaction is not None:
                await self._pause_key(claim.reaction)
            if claim.outcome is None:
                await self._put_back(claim)
                continue
            ended.append(claim.queue_row)
            if claim.outcome.added:
                await adding.add(self.db, batch, claim.outcome.added)
            if run_of[claim.queue_row.id] == batch.run:  # otherwise a later call has left the job out
                batch.completed += claim.outcome.state == DONE
                batch.failed += claim.outcome.state != DONE
                batch.stop_reason = batch.stop_reason or claim.stop_reason
                self.progress.append(batch.progress)
        await self._remove(ended)
        if adjustments:
            chooser = Chooser(self.db, batch, self.services, self.margin, self.now)
            await chooser.adjust(adjustments)
            await chooser.write()

    async def _learn_from(self, claim: ClusterClaim) -> None:
        """Tell the key's service how the attempt has ended, and settle what becomes of the job."""
        key = decode_key(claim.key)
        if not claim.was_started:
            for service in self.services.path(key) if claim.chosen.failure is None else ():
                service.unreserve()
            return
        started_at, failures = claim.chosen.chosen_at, claim.retry_counts.failures
        decision = claim.decision or (None if claim.outcome else CUT_SHORT)
        reaction = await self.services.react(
            self.db, self.batch, key, claim.number, started_at, failures, decision
        )
        if claim.decision is not None and reaction.decision is not None:
            claim.reaction, claim.decision = reaction, reaction.decision
            if claim.decision.action is Action.GIVE_UP:
                claim.outcome = claim.if_given_up

    async def _pause_key(self, reaction: Reaction) -> None:
        """A key that has been refused for too long stays so, until the next call of `run_batch`."""
        if (
            reaction.decision is None
            or (seconds := math.inf if reaction.refused_for else reaction.pause) is None
        ):
            return
        column = "refused_until" if reaction.is_refusing or reaction.refused_for else "paused_until"
        await upsert_keys(self.db, self.batch, [key := encode(reaction.decision.paused_key)])
        sql = f"UPDATE keys SET {column} = greatest({column}, $2) WHERE entrypoint = $1"
        await self.db.connection.execute(sql, self.batch.entrypoint(key), self.now + seconds)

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

    async def take_over(self, stale_after: float, running_here: list[ClusterClaim]) -> None:
        """Queue again the jobs of other processes that have sent no heartbeat for `stale_after` seconds."""
        own = [claim.queue_row for claim in running_here]
        if released := await self.db.queue.release_stale(self.batch.number, self.now, stale_after, own):
            await self.db.queue.refresh_keys(self.batch.number, released)

    async def claim(self, most: int, running_here: list[ClusterClaim]) -> list[ClusterClaim]:
        """Claim up to `most` jobs. One that comes with an outcome is not to run, but only to be recorded."""
        chooser = Chooser(self.db, self.batch, self.services, self.margin, self.now)
        chosen = {each.queue_id: each for each in await chooser.choose(most)}
        rows = await self.db.queue.claim(self.process, list(chosen)) if chosen else []
        jobs = await self._note_starts(rows, chosen) if rows else {}
        own_jobs = {claim.number for claim in running_here}
        claims: list[ClusterClaim] = []
        surplus: list[ClusterClaim] = []  # for another process, or for later
        for row in rows:
            if (job := jobs.get(row.job)) is not None:
                claim = self._new_claim(row, job, chosen[row.id])
                if claim.outcome is None and claim.number in own_jobs:
                    # It has been given new data, and still runs here on the old.
                    claim.decision = Decision(Action.RETRY, claim.retry_counts, _WAIT_FOR_OLD_ATTEMPT)
                is_second_isolated = claim.must_run_alone and any(other.must_run_alone for other in claims)
                (surplus if claim.decision or is_second_isolated else claims).append(claim)
        for id in chosen.keys() - {claim.queue_row.id for claim in (*claims, *surplus)}:
            chooser.refund(chosen[id])
        await chooser.write()
        self.may_claim_more = chooser.may_have_missed_jobs
        if surplus:
            await self.record(surplus)
        await self._remove([row for row in rows if row.job not in jobs])
        return claims

    async def _note_starts(self, claimed: list[QueueRow], chosen: dict[int, Candidate]) -> dict[int, Any]:
        """Return the rows of `jobs` by number. One is missing if it is no longer in the batch's open tier."""
        batch = self.batch
        jobs = await self.db.connection.fetch(
            f"""UPDATE jobs SET started = coalesce(started, CASE WHEN will_run THEN $3 + place END),
                strikes = strikes + (strikes < {CRASHES_TO_RUN_ALONE})::int
            FROM unnest($1::bigint[], $2::bool[]) WITH ORDINALITY AS new (job, will_run, place)
            WHERE number = ANY($1) AND number = job AND run = $4 AND rank = coalesce($5, rank)
            RETURNING number, id, data, key, rank, named, position, cost, attempts, failures, retry_afters,
                (SELECT strikes FROM jobs AS old WHERE old.number = jobs.number) AS crash_count""",
            [row.job for row in claimed],
            [chosen[row.id].failure is None for row in claimed],
            batch.starts,
            batch.run,
            batch.rank,
        )
        batch.starts += len(claimed)
        return {job["number"]: job for job in jobs}

    def _new_claim(self, row: QueueRow, job: Any, chosen: Candidate) -> ClusterClaim:
        claim = ClusterClaim(
            job["number"],
            Row(*(job[name] for name in Row._fields)),
            chosen.key,
            job["attempts"],
            RetryCounts(job["failures"], job["retry_afters"]),
            outcome=chosen.failure,
            queue_row=row,
            crash_count=job["crash_count"],
            chosen=chosen,
        )
        if claim.outcome is None and claim.crash_count >= CRASHES_TO_FAIL:
            claim.outcome, claim.earlier_attempts = (
                Outcome.of_error(RuntimeError(CRASH_TEXT)),
                claim.earlier_attempts + claim.crash_count,
            )
        return claim

    async def note_start_alone(self, claim: ClusterClaim) -> bool:
        """Raise the crash count of a job that is about to run alone. False if it has been taken over."""
        sql = f"""UPDATE jobs SET strikes = strikes + 1
            WHERE number = $1 AND {owner_of("$2")} = $3 RETURNING true"""
        return bool(await self.db.connection.fetchval(sql, claim.number, claim.queue_row.id, self.process))

    async def time_to_next_permit(self) -> float | None:
        """The seconds until a key that waits for its limits is to be tried again."""
        sql = """SELECT least(
            (SELECT min(token_at) FROM keys WHERE batch = $1 AND head_id IS NOT NULL AND token_at > $2),
            (SELECT min(paused_until) FROM keys WHERE batch = $1 AND paused_until > $2)) - $2"""
        seconds: float | None = await self.db.connection.fetchval(sql, self.batch.number, self.now)
        return seconds
