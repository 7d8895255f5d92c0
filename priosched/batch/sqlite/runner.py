"""Running a handler over a batch, tier by tier."""

import itertools
from collections.abc import Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any

from ...policy import Limit
from ...scheduler import Scheduler
from ..intake import Intake
from ..plan import Handler, OnProgress, Plan, as_json, call
from ..rows import DONE, FAILED, Row, decode, decode_key, encode, error_text
from ..values import BatchResult
from .driver import Driver
from .store import Records


def run(
    place: str, plan: Plan, jobs: Intake, handler: Handler, on_progress: OnProgress | None
) -> tuple[BatchResult, str | None]:
    with Records(place, plan.name) as records:
        records.enter(jobs)
        with Scheduler(
            1, "batch", limits=plan.limits, default_limit=plan.default_limit, retry=plan.retry
        ) as sched:
            runner = _Runner(plan, handler, records, sched, jobs.count, on_progress)
            tiers: list[float | None] = [*sorted(jobs.ranks)] if plan.strict else [None]
            for rank in tiers:
                if not (runner.failed or runner.stopped):
                    runner.run(rank)
        return records.result(), runner.complaint


class _Runner(Driver):
    def __init__(self, plan: Plan, handler: Handler, *args: Any) -> None:
        super().__init__(*args)
        self.plan, self.handler = plan, handler
        self.starts = itertools.count(self.last_start + 1)
        self.started: dict[int, int] = {}  # by job number, until its outcome is recorded
        self.complaint: str | None = None

    def run(self, rank: float | None = None) -> None:
        self.slots = self.plan.slots(rank)
        self.sched.configure(concurrency=self.slots)
        super().run(rank)

    def at_once(self, key: Hashable) -> int:
        limit = self.plan.limits.get(key, self.plan.default_limit) or Limit()
        return min(self.slots, limit.concurrency or self.slots, limit.burst if limit.rate else self.slots)

    def schedule(self, number: int, row: Row) -> Future[Any]:
        return self.sched.schedule(
            self.attempt, -row.rank, args=(number, row), id=decode(row.id), key=decode_key(row.key)
        )

    def attempt(self, number: int, row: Row) -> object:
        """The result is recorded in here, so that it is on disk before the slot is free."""
        with self.guard:
            row = self.records.whole(number, row)
        if self.stopped:
            return None
        if number not in self.started:
            self.started[number] = next(self.starts)
        return call(self.handler, row, partial(self.record, number, DONE))

    def record(self, number: int, state: int, value: str, complaint: str | None = None) -> None:
        if complaint is not None:
            self.complaint = self.complaint or complaint
            self.stop()
        with self.guard:
            self.records.record((number, state, self.started.pop(number, None), value))
            self.count(state)

    def settled(self, number: int, row: Row, future: Future[Any]) -> None:
        if (error := future.exception()) is not None:
            self.record(number, FAILED, encode(error_text(error)))
        elif number in self.started and not self.stopped:  # it settled for a `Provisional` result
            self.record(number, DONE, *as_json(row, future.result()))
