"""What one process has learned about the services behind a batch's keys.

A scheduler keeps this in its keys. Here jobs wait in the database instead, so the store keeps it, and applies
the same rules. A pause is also written to the database, for the other processes.
"""

import math
from collections.abc import Hashable

from ... import clock
from ...keys import path_of
from ...redaction import logger
from ...rules.feedback import Attempt, Notice, Reaction, react
from ...rules.outage import BACKLOG
from ...rules.pace import IDLE
from ...rules.retry import Decision
from ...rules.service import Service
from ...rules.verdict import Kind
from ...storage.format import encode
from ...storage.postgres.database import Database
from .batches import BatchRow


class Services:
    """A `Service` for each key that has been used lately. Its times are those of `clock.now`."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Service] = {}
        self._used: set[Hashable] = set()  # since the last sweep
        self._troubled: set[Hashable] = set()  # the keys that may have to wait
        self._began = self._swept_at = clock.now()

    def path(self, key: Hashable) -> list[Service]:
        keys = [] if key is None else path_of(key)
        self._used.update(keys)
        return [self._by_key.get(each) or self._by_key.setdefault(each, Service()) for each in keys]

    def waiting_keys(self, at: float) -> list[Hashable]:
        """The keys whose jobs are not to be claimed in the usual order, even at this time."""
        return [
            key for key in self._troubled if self._by_key[key].ready_at() > at or self._is_probed(key, at)
        ]

    def keys_to_probe(self, at: float) -> list[Hashable]:
        return [
            key for key in self._troubled if self._by_key[key].ready_at() <= at and self._is_probed(key, at)
        ]

    def wants_second_attempt(self, key: Hashable) -> bool:
        return self._by_key[key].wants_second_attempt()

    def _is_probed(self, key: Hashable, at: float) -> bool:
        return self._by_key[key].needs_probes(at)

    def next_ready_at(self, after: float) -> float:
        return min(
            (at for key in self._troubled if (at := self._by_key[key].ready_at()) > after), default=math.inf
        )

    def sweep(self, now: float) -> None:
        if now > self._swept_at + IDLE:
            every = self._by_key.items()
            self._by_key = {
                key: its
                for key, its in every
                if key in self._used or its.forgettable_at() > now or its.is_down
            }
            self._troubled &= self._by_key.keys()
            self._used, self._swept_at = set(), now

    async def react(
        self,
        db: Database,
        batch: BatchRow,
        key: Hashable,
        job: int,
        started_at: float,
        failures: int,
        decision: Decision | None,
    ) -> Reaction:
        """Learn from an attempt that has ended. `failures` is how often the job had failed before."""
        throttled_key = key if decision is None or decision.paused_key is None else decision.paused_key
        if throttled_key is None:
            return Reaction(decision)
        key, verdict = throttled_key if key is None else key, decision and decision.verdict
        outermost = path_of(key)[-1]

        async def count(key: Hashable, most: int | None) -> int:
            return await db.queue.count_under(batch.number, batch.entrypoint(encode(key)), most)

        unfinished = (
            await count(outermost, BACKLOG)
            if verdict and verdict.kind in (Kind.UNAVAILABLE, Kind.THROTTLED)
            else 0
        )
        attempt, throttled = Attempt(job, self._began, started_at, failures), self.path(throttled_key)[0]
        reaction = react(
            self.path(key),
            throttled,
            attempt,
            decision,
            batch.config.patience,
            lambda: unfinished,
            clock.now(),
        )
        if verdict is not None:
            self._troubled |= {outermost, path_of(throttled_key)[0]}
        for template, subject in (
            (reaction.pause_warning, throttled_key),
            (reaction.outage_warning, outermost),
        ):
            if template is not None:
                logger.warning("%s", Notice(template, subject, await count(subject, None)))
        return reaction
