"""Choosing the jobs that a process claims next, and spending their permits.

SQL finds the most urgent jobs of the keys that are not known to be waiting. Each of those then has to pass
its caps, and the same rules for shared rates as a task of a `Scheduler(limit_store=...)`. A key that refuses
a job is marked as waiting, so that the next search looks past it.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from ... import clock
from ...policy import Level
from ...rules.cost import Cost, check_cost, check_cost_fits, negated
from ...rules.feedback import RefusedTooLong
from ...rules.limiter import cap_of
from ...rules.rate import LONG_AGO
from ...rules.retry import refusal
from ...rules.shared import Adjustment, Ask, Exchange, Grant, Refusal, with_rates
from ...storage.format import decode, decode_key, encode
from ...storage.postgres import limits
from ...storage.postgres.database import Database
from ..outcome import Outcome
from .batches import BatchRow
from .services import Services

_ANY_TIME = Grant(LONG_AGO, math.inf, 0)


@dataclass
class Candidate:
    """A row of the queue that is among the most urgent."""

    queue_id: int
    entrypoint: str
    key: str
    levels: list[Level]
    cost: Cost
    failure: Outcome | None  # if it is to be claimed only in order to be failed
    # These are readings of `clock.now`.
    grant: Grant = _ANY_TIME
    chosen_at: float = LONG_AGO

    @property
    def rated_levels(self) -> list[Level]:
        return [] if self.failure else with_rates(self.levels)

    def refund(self) -> Adjustment:
        return Adjustment(self.rated_levels, negated(self.cost), self.grant.not_before)


class Chooser:
    """Serves one `ClaimTransaction`. Call `write` after the other methods."""

    def __init__(self, db: Database, batch: BatchRow, services: Services, margin: float, now: float) -> None:
        self._db, self._batch, self._margin, self._now = db, batch, margin, now
        self._services = services
        self._limits = batch.config.limits
        self._running = Counter[Hashable]()  # by key; it is known only if a key that is named has a cap
        self._exchange: Exchange | None = None
        self._waiting_keys: dict[str, float] = {}  # by entrypoint: when its own jobs may be tried again
        self._paused_keys: dict[str, float] = {}  # the same, for the keys inside it too
        self.may_have_missed_jobs = False  # whether a search that skips the refused keys could find more

    async def choose(self, most: int) -> list[Candidate]:
        queue, batch, soon = self._db.queue, self._batch, clock.now() + self._margin / 2
        rows = []
        for key in self._services.keys_to_probe(soon)[:most]:
            # A probe must not spend a job's last retry.
            attempts = 1 if self._services.wants_second_attempt(key) and batch.config.retry.retries > 1 else 0
            rows += await queue.probe(batch.number, batch.entrypoint(encode(key)), self._now, attempts)
        skipped = [
            batch.entrypoint(encode(key))
            for key in (*await self._full_keys(), *self._services.waiting_keys(soon))
        ]
        rows += await queue.candidates(batch.number, self._now, most - len(rows), skipped)
        candidates = [self._candidate(row) for row in rows]
        await self._begin_exchange([self._ask(each) for each in candidates if each.rated_levels])
        chosen = [each for each in candidates if each.failure or self._admit(each, soon)]
        self.may_have_missed_jobs = len(chosen) < len(rows) == most and bool(chosen or self._waiting_keys)
        return chosen

    def _ask(self, candidate: Candidate) -> Ask:
        """A job is claimed just before its permits are due, so that the commit does not lower the rate."""
        return Ask(candidate.rated_levels, candidate.cost, horizon=self._margin)

    async def _begin_exchange(self, items: list[Ask] | list[Adjustment]) -> None:
        if items:
            await self._db.connection.lock(limits.LOCK, self._batch.takeover)
            self._exchange = await limits.begin_exchange(
                self._db, f"batch {self._batch.number}", self._margin, items
            )

    async def _full_keys(self) -> list[Hashable]:
        """The named keys whose caps are filled, by their own jobs and those inside them."""
        caps = {key: cap for key, its in self._limits.limits.items() if (cap := cap_of(its)) < math.inf}
        for key, count in await self._db.queue.count_running(self._batch.number) if caps else ():
            for level in self._limits.levels(decode_key(key)):
                self._running[level.key] += count
        return [key for key, count in self._running.items() if count >= caps.get(key, math.inf)]

    def _candidate(self, row: Any) -> Candidate:
        levels, cost, failure = (
            self._limits.levels(decode_key(row["key"])),
            check_cost(decode(row["cost"])),
            None,
        )
        try:
            check_cost_fits(cost, levels)  # `Requeue` may have given it another key
        except ValueError as error:
            failure = Outcome.of_error(error.with_traceback(None))
        if row["refused_until"] == math.inf:
            failure = Outcome.of_error(RefusedTooLong(self._batch.config.patience.max_pause))
        elif row["refused_until"] > self._now:
            failure = Outcome.of_error(refusal(row["refused_until"], self._now))
        return Candidate(row["id"], row["entrypoint"], row["key"], levels, cost, failure)

    def _admit(self, candidate: Candidate, soon: float) -> bool:
        services = self._services.path(decode_key(candidate.key))
        open_at = max((service.ready_at() for service in services), default=LONG_AGO)
        if open_at > soon or any(
            self._running[level.key] >= cap_of(level.limits) for level in candidate.levels
        ):
            return False
        if self._exchange is not None and candidate.rated_levels:
            reply = self._exchange.ask(self._ask(candidate))
            if not isinstance(reply, Grant):
                self._note_refusal(candidate, reply, self._exchange.on_store_clock(reply.ask_again_at))
                return False
            candidate.grant = reply
        candidate.grant = candidate.grant._replace(not_before=max(candidate.grant.not_before, open_at))
        candidate.chosen_at = clock.now()
        for service in services:
            service.reserve(candidate.chosen_at)
        self._running.update(level.key for level in candidate.levels)
        return True

    def _note_refusal(self, candidate: Candidate, reply: Refusal, until: float) -> None:
        self._waiting_keys[candidate.entrypoint] = until
        if reply.key is not None and self._limits.covers_inner_keys(reply.key):
            self._paused_keys[self._batch.entrypoint(encode(reply.key))] = until

    def refund(self, candidate: Candidate) -> None:
        """A job that was chosen is not going to start after all."""
        if self._exchange is not None:
            self._exchange.adjust(candidate.refund())

    async def adjust(self, adjustments: list[Adjustment]) -> None:
        """Record the debts and refunds of `set_cost`, in place of choosing jobs."""
        await self._begin_exchange(adjustments)
        for adjustment in adjustments:
            assert self._exchange is not None
            self._exchange.adjust(adjustment)

    async def write(self) -> None:
        if self._exchange is not None:
            await limits.write_exchange(self._db, self._exchange)
        for column, times in (("token_at", self._waiting_keys), ("paused_until", self._paused_keys)):
            if times:
                await self._db.connection.execute(
                    f"""UPDATE keys SET {column} = greatest({column}, until)
                    FROM unnest($1::text[], $2::float8[]) AS new (name, until)
                    WHERE entrypoint = ANY($1) AND entrypoint = name""",
                    list(times),
                    list(times.values()),
                )
