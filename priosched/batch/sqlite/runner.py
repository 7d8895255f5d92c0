"""Running a batch on a `Scheduler`, tier by tier."""

import itertools
import math
import threading
from concurrent.futures import Future
from functools import partial

from ...scheduler import Scheduler
from ..intake import Intake
from ..plan import Handler, OnProgress, Plan, call, tell
from ..rows import DONE, FAILED, Row, decode, decode_key, encode, error_text
from ..values import BatchResult, StoreError
from .feeder import Feeder
from .store import Records


def run(
    place: str, plan: Plan, jobs: Intake, handler: Handler, on_progress: OnProgress | None
) -> tuple[BatchResult, str | None]:
    with Records(place, plan.name) as records:
        records.enter(jobs)
        runner = _Runner(records, plan, jobs.count, handler, on_progress)
        with runner.sched:
            spans = [(rank, rank) for rank in sorted(jobs.ranks)] if plan.strict else [(-math.inf, math.inf)]
            for first, last in spans:
                if not (runner.failed or runner.stopped):
                    runner.run_tiers(first, last)
        if runner.fault is not None:
            raise runner.fault
        return records.result(), runner.complaint


class _Runner:
    def __init__(
        self, records: Records, plan: Plan, total: int, handler: Handler, on_progress: OnProgress | None
    ) -> None:
        self.records, self.plan, self.total = records, plan, total
        self.handler, self.on_progress = handler, on_progress
        self.completed, self.keys, last_start = records.counts()
        self.failed = 0
        self.counting = threading.Lock()
        self.starts = itertools.count(last_start + 1)
        self.started: dict[int, int] = {}  # by job number, until its outcome is recorded
        self.stopped = False
        self.fault: StoreError | None = None
        self.complaint: str | None = None
        self.sched = Scheduler(
            1, "batch", limits=plan.limits, default_limit=plan.default_limit, retry=plan.retry
        )

    def run_tiers(self, first: float, last: float) -> None:
        slots = self.plan.slots(first)
        self.feeder = Feeder(
            self.records, first, last, Feeder.share(self.total, self.keys, slots), self.submit
        )
        self.sched.configure(concurrency=slots)
        self.sched.pause()  # so that the first picks see the whole window
        try:
            self.feeder.start()
        except StoreError as error:
            self.stop(error)
        self.sched.resume()
        self.sched.join()

    def submit(self, number: int, row: Row) -> None:
        try:
            future = self.sched.schedule(
                self.attempt, -row.rank, args=(number, row), id=decode(row.id), key=decode_key(row.key)
            )
        except RuntimeError:
            return  # it has been stopped
        future.add_done_callback(partial(self.settled, number, row))

    def attempt(self, number: int, row: Row) -> object:
        """The result is recorded in here, so that it is on disk before the slot is free."""
        if self.stopped:
            return None
        try:
            row = self.records.whole(number, row)
        except StoreError as error:
            self.stop(error)
            return None
        if number not in self.started:
            self.started[number] = next(self.starts)
        return call(self.handler, row, partial(self.record, number, DONE))

    def record(self, number: int, state: int, value: str, complaint: str | None = None) -> None:
        if complaint is not None:
            self.complaint = self.complaint or complaint
            self.stop()
        try:
            self.records.record((number, state, self.started.pop(number, None), value))
        except StoreError as error:
            return self.stop(error)
        with self.counting:
            self.completed += state == DONE
            self.failed += state == FAILED
            tell(self.on_progress, self.total, self.completed, self.failed)

    def settled(self, number: int, row: Row, future: Future[object]) -> None:
        if future.cancelled():
            return
        if (error := future.exception()) is not None:
            self.record(number, FAILED, encode(error_text(error)))
        try:
            if not self.stopped:
                self.feeder.finished(row)
        except StoreError as error:
            self.stop(error)

    def stop(self, fault: StoreError | None = None) -> None:
        """Start no more jobs. A store's fault is kept from the scheduler, which would retry the job."""
        self.stopped, self.fault = True, self.fault or fault
        self.sched.shutdown(wait=False, cancel_futures=True)
