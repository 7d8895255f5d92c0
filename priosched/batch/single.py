"""The runner for SQLite: it goes through the tiers, and keeps a window of their jobs on the scheduler."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

from ..events import Event
from ..jobs import BatchProgress, BatchResult, JobId
from ..stores.format import DONE, decode_key, encode
from ..stores.rows import Claim, Outcome, Row
from ..stores.spool import JobSpool
from ..stores.sqlite.tables import BatchTables
from ..throttle.records import MOST_AT_STAKE, Outage
from .config import BatchConfig
from .runner import ProgressReporter, Runner
from .window import Window

WINDOW = 10_000  # the scheduler holds up to about twice this many jobs at once
_LARGEST_SHARE = 500  # a key's larger share of the window is no faster, and makes garbage collection slower
_LOOK_EVERY = 0.1  # the seconds between two looks for idle slots


@contextmanager
def open_runner(
    location: str, config: BatchConfig, jobs: JobSpool, reporter: ProgressReporter
) -> Iterator[Runner]:
    with BatchTables(location, config.name) as tables:
        tables.submit_jobs(jobs.rows())
        yield SingleRunner(tables, config, reporter, WINDOW)


class SingleRunner(Runner):
    """Runs a batch that has only this process. Order, limits and retries are all left to the scheduler."""

    def __init__(
        self, tables: BatchTables, config: BatchConfig, reporter: ProgressReporter, size: int
    ) -> None:
        super().__init__(config, reporter)
        self.tables, self._size = tables, size
        self.limit_store = tables.path if config.has_rates() else None
        self._window: Window | None = None
        self._counting = threading.Lock()
        self._stop_reason: str | None = None

    def _serve(self) -> None:
        tables = self.tables
        self._progress = tables.progress()
        self._note_initial_progress(self._progress)
        self._next_start = itertools.count(tables.last_start_number() + 1)
        self.sched.on("retry", self._on_backoff)
        self._suspects = tables.suspects()  # the jobs that must run alone
        if not self.config.strict:
            return self._serve_tier(None)
        rank = tables.open_rank(-math.inf)
        while rank is not None and not self.is_stopped:
            self._serve_tier(rank)
            following = tables.open_rank(rank)
            rank = None if following == rank else following  # a tier stays open if one of its jobs has failed

    def _serve_tier(self, rank: float | None) -> None:
        """Run the jobs of one tier, or with None those of all tiers."""
        sched, slots = self.sched, self.config.slots(rank)
        sched.configure(concurrency=slots)
        first, last = ranks = (-math.inf, math.inf) if rank is None else (rank, rank)
        self._window = None
        for number, row in self._suspects:
            if first <= row.rank <= last:
                self._start(Claim(number, row, row.key))
                self._join()
        self._window = window = Window(self.tables, ranks, 2 * self._size, self._shares(slots), self._start)
        sched.pause()  # so that the first jobs are chosen from the whole window
        window.fill()
        sched.resume()
        self._join()

    def _join(self) -> None:
        """Wait for the scheduled jobs, and meanwhile do for the scheduler what needs the store."""
        sched, window, wait = self.sched, self._window, _LOOK_EVERY
        while not sched.join(wait):
            began = time.monotonic()
            for outage, key in self._link.outages_to_count().items():
                outage.note_stored(self._count_at_stake(outage, key), False)
            needs_jobs = not self.is_stopped and self._link.has_idle_slot()
            has_made_room = needs_jobs and window and window.make_room(self._link)
            wait = 0 if has_made_room else max(_LOOK_EVERY, 10 * (time.monotonic() - began))

    def _count_at_stake(self, outage: Outage, key: Hashable) -> int | None:
        """The store does not know of the failures that are still being retried."""
        failed = {
            claim.number
            for claim in (self._window.claims() if self._window else ())
            if (decision := getattr(claim.task, "decision", None))
            and not outage.is_at_stake(decision.history)
        }
        return self.tables.count_never_failed(encode(key), MOST_AT_STAKE, failed)

    def _shares(self, slots: int) -> Callable[[str], int]:
        """A function that gives each level's share of the window."""
        total, size = self._progress.total, self._size
        # If all the jobs fit in the window, no key need wait. Jobs that are added later still have shares.
        equal = max(total, _LARGEST_SHARE) if total <= size else min(size // self._key_count, _LARGEST_SHARE)

        def share(level: str) -> int:
            if level.endswith(","):  # it stands for all the keys inside an outer key
                return max(4 * slots, size // 2)
            limits = [limit for each in self.config.levels(decode_key(level)) for limit in each.limits]
            bursts = [limit.burst for limit in limits if limit.rate and limit.unit is None]
            at_once = min([slots, *bursts, *(limit.concurrency or slots for limit in limits)])
            return max(4 * at_once, min(equal, size))

        return share

    @cached_property
    def _key_count(self) -> int:
        return self.tables.count_keys()

    def _on_backoff(self, event: Event) -> None:
        with self._guard:
            if self._window is not None:
                self._window.note_backoff(cast(JobId, event.id))

    def _note_attempt(self, claim: Claim) -> Row:
        row = self.tables.with_data(claim.number, claim.row)
        claim.start_number = claim.start_number or next(self._next_start)
        self.tables.board.add(claim.number)
        return row

    def end_attempt(self, claim: Claim) -> None:
        self.tables.board.remove(claim.number)

    def record_stop(self) -> None:
        self.tables.board.delete()

    def _save(self, claim: Claim, outcome: Outcome) -> None:
        if outcome.stops_batch:
            self.stop()
        self.tables.record(claim, outcome)

    def _release(self, claim: Claim) -> None:
        self.end_attempt(claim)
        if claim.outcome is not None:
            self._stop_reason = self._stop_reason or claim.stop_reason
            is_done = claim.outcome.state == DONE
            with self._counting:
                old, added = self._progress, len(claim.added_numbers)
                completed, failed = old.completed + is_done, old.failed + (not is_done)
                self._progress = BatchProgress(old.total + added, completed, failed)
                self.reporter.report(self._progress)
        if self._window is not None and not self.is_stopped:
            self._window.release(claim)

    def read(self) -> tuple[BatchResult[Any], str | None]:
        return self.tables.result(self.config.load_results), self._stop_reason
