"""Running a handler over a batch, tier by tier."""

import itertools
import math
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from ...policy import Limit, Operation, Retry
from ...scheduler import Scheduler
from ..attempt import Outcome, call, is_retried, outcome_of_error, outcome_of_result
from ..intake import Intake
from ..plan import Handler, OnProgress, Plan, log_cut_short, stopping_on_error, warn_if_complete
from ..rows import UNSTORABLE, Row, decode, decode_key
from ..values import BatchResult, JobId
from .driver import Driver
from .store import Records


def run(
    place: str, plan: Plan, jobs: Intake, handler: Handler, on_progress: OnProgress | None
) -> tuple[BatchResult, str | None]:
    with Records(place, plan.name) as records:
        records.enter(jobs)
        sched = Scheduler(1, "batch", limits=plan.limits, default_limit=plan.default_limit, retry=plan.retry)
        runner = _Runner(plan, handler, records, sched, jobs.count, on_progress)
        warn_if_complete(plan, runner.completed, jobs.count)
        unstorable = records.unstorable_ranks()
        runner.failed, last_rank = len(unstorable), min(unstorable, default=math.inf)
        tiers: list[float | None] = [None]
        if plan.strict:
            tiers = [rank for rank in sorted(jobs.ranks) if rank <= last_rank]
        try:
            with stopping_on_error(sched):
                for rank in tiers:
                    if runner.failed == len(unstorable) and not runner.stopped:
                        runner.run(rank)
        finally:
            log_cut_short(plan.name, runner.cut_short)
        started = next(runner.starts) - runner.last_start - 1
        return replace(records.result(), started=started), runner.complaint


class _Attempt(Operation):
    def __init__(self, runner: "_Runner") -> None:
        self.runner = runner

    def __call__(self, number: int, row: Row) -> object:
        return self.runner.attempt(number, row)

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        return retry if retry is not None and is_retried(retry, error) else None


class _Runner(Driver):
    def __init__(self, plan: Plan, handler: Handler, *args: Any) -> None:
        super().__init__(*args)
        self.plan, self.handler = plan, handler
        self.starts = itertools.count(self.last_start + 1)
        self.started: dict[int, int] = {}  # by job number, until its outcome is recorded
        self.complaint: str | None = None
        self.cut_short: list[JobId] = []

    def run(self, rank: float | None = None) -> None:
        self.slots = self.plan.slots(rank)
        self.sched.configure(concurrency=self.slots)
        super().run(rank)

    def at_once(self, key: Hashable) -> int:
        limit = self.plan.limits.get(key, self.plan.default_limit) or Limit()
        return min(self.slots, limit.concurrency or self.slots, limit.burst if limit.rate else self.slots)

    def schedule(self, number: int, row: Row) -> Future[Any]:
        return self.sched.schedule(
            _Attempt(self), -row.rank, args=(number, row), id=decode(row.id), key=decode_key(row.key)
        )

    def attempt(self, number: int, row: Row) -> object:
        """The result is recorded in here, so that it is on disk before the slot is free."""
        with self.guard:
            row = self.records.whole(number, row)
        if self.stopped:
            return None
        if number not in self.started:
            self.started[number] = next(self.starts)
        return call(
            self.handler, row, self.plan, partial(self.record, number, row), partial(self.drop, number, row)
        )

    def drop(self, number: int, row: Row) -> None:
        self.cut_short.append(decode(row.id))
        del self.started[number]

    def record(self, number: int, row: Row, outcome: Outcome) -> None:
        if outcome.state == UNSTORABLE:
            self.complaint = self.complaint or f"job {decode(row.id)!r}: {decode(outcome.value)}"
            self.stop()
        with self.guard:
            self.records.record((number, outcome.state, self.started.pop(number, None), outcome.value))
            self.count(outcome.state)

    def settled(self, number: int, row: Row, future: Future[Any]) -> None:
        if (error := future.exception()) is not None:
            self.record(number, row, outcome_of_error(error))
        elif number in self.started and not self.stopped:  # it settled for a `Provisional` result
            self.record(number, row, outcome_of_result(future.result(), self.plan))
