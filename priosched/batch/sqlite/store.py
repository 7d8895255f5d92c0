"""The `Store` for SQLite: it goes through the tiers, and keeps a window of their jobs with the runner."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

from ...storage.format import DONE, decode_key
from ..config import BatchConfig
from ..outcome import Outcome
from ..rows import Row
from ..spool import JobSpool
from ..store import Claim, Runner
from ..values import BatchProgress, BatchResult, JobId
from .prefetch import Prefetcher
from .tables import BatchTables, Entry, Numbered

WINDOW = 10_000  # about how many jobs the runner has at once
_LARGEST_SHARE = 500  # a larger share of the window is no faster, and makes garbage collection slower


class SqliteStore:
    """One batch in a SQLite file. Entering it takes the batch's lock, and makes `jobs` the batch's jobs."""

    is_shared = False
    # These are set by `serve`.
    _runner: Runner
    _progress: BatchProgress
    _next_start: Iterator[int]
    _suspects: Numbered  # the jobs that must run alone

    def __init__(
        self,
        path: str,
        config: BatchConfig,
        jobs: JobSpool,
        window: int | None = None,
        counts_crashes: bool = True,
    ) -> None:
        self.tables = BatchTables(path, config.name)
        self._config = config
        self._jobs = jobs
        self._window = window or WINDOW
        self._counts_crashes = counts_crashes
        self._prefetcher: Prefetcher | None = None
        # The numbers of the jobs that a job has added, until it is released.
        self._added: dict[int, Sequence[int]] = {}
        self._start_numbers: dict[int, int] = {}  # by job number, from the first attempt to the outcome
        self._in_window: dict[JobId, Claim] = {}
        self._in_backoff: set[JobId] = set()  # jobs that have given their place in the window to others
        self._counting = threading.Lock()
        self._stop_reason: str | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.tables).submit_jobs(self._jobs, self._counts_crashes)
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._close()

    def stored_progress(self) -> BatchProgress:
        """What the store has recorded of this call's jobs."""
        return BatchProgress(
            self.tables.count_jobs(), self.tables.count_done(), len(self.tables.ranks_needing_reset())
        )

    def serve(self, runner: Runner) -> None:
        self._runner = runner
        self._progress = earlier = self.stored_progress()
        self._next_start = itertools.count(self.tables.last_start_number() + 1)
        runner.on_submitted(earlier)
        runner.add_retry_listener(self._on_backoff)
        self._suspects = self.tables.suspects()
        if not self._config.strict:
            return self._serve_tier(None)
        # A job that waits for a reset has failed, and so holds back the tiers after its own.
        rank, last_rank = None, min(self.tables.ranks_needing_reset(), default=math.inf)
        while (rank := self.tables.next_rank(after=rank)) is not None:
            if rank > last_rank or self._progress.failed > earlier.failed or runner.is_stopped:
                break
            self._serve_tier(rank)

    def _serve_tier(self, rank: float | None) -> None:
        """Run the jobs of one tier, or with None those of all tiers."""
        slots = self._config.slots(rank)
        self._runner.configure(self._config, slots)
        first, last = (-math.inf, math.inf) if rank is None else (rank, rank)
        self._prefetcher = None
        for number, row in self._suspects:
            if first <= row.rank <= last:
                self._runner.start(Claim(number, row, row.key))
                self._runner.join()
        self._prefetcher = Prefetcher(
            self.tables, first, last, 2 * self._window, self._shares(slots), self._hand_over
        )
        with self._runner.paused():  # so that the first jobs are chosen from the whole window
            self._prefetcher.fill()
        self._runner.join()

    def _shares(self, slots: int) -> Callable[[str], int]:
        """A function that gives each key's share of the window."""
        total = self._progress.total
        # If all the jobs fit in the window, no key need wait. Jobs that are added later still have their
        # shares.
        equal_share = (
            max(total, _LARGEST_SHARE)
            if total <= self._window
            else min(self._window // self._key_count, _LARGEST_SHARE)
        )
        equal_share = min(equal_share, self._window)

        def share(key: str) -> int:
            limits = [
                limit for level in self._config.limits.levels(decode_key(key)) for limit in level.limits
            ]
            bursts = [limit.burst for limit in limits if limit.rate and limit.unit is None]
            at_once = min([slots, *bursts, *(limit.concurrency or slots for limit in limits)])
            return max(4 * at_once, equal_share)

        return share

    @cached_property
    def _key_count(self) -> int:
        return self.tables.count_keys()

    def _hand_over(self, number: int, row: Row) -> None:
        claim = Claim(number, row, row.key)
        self._in_window[claim.id] = claim
        self._runner.start(claim)

    def _on_backoff(self, id: JobId) -> None:
        """A job in backoff gives its place in the window to the next, unless a whole window is in backoff."""
        if (
            self._prefetcher
            and len(self._in_backoff) < self._window
            and (claim := self._in_window.pop(id, None))
        ):
            self._in_backoff.add(id)
            self._prefetcher.fill(vacated_key=claim.key)

    def begin(self, claim: Claim) -> Row:
        row = self.tables.with_data(claim.number, claim.row)
        if not claim.was_started:
            self._start_numbers[claim.number] = next(self._next_start)
        self.tables.board.add(claim.number)
        return row

    def end_attempt(self, claim: Claim) -> None:
        self.tables.board.remove(claim.number)

    def record(self, claim: Claim, outcome: Outcome) -> None:
        entry = Entry(claim.number, outcome, self._start_numbers.pop(claim.number, None), claim.attempts)
        self.tables.record(entry)
        if entry.added_numbers:
            self._added[claim.number] = entry.added_numbers

    def release(self, claim: Claim) -> None:
        self.end_attempt(claim)
        added = self._added.pop(claim.number, ())
        if claim.outcome is not None:
            self._stop_reason = self._stop_reason or claim.stop_reason
            self._add_to_progress(claim.outcome.state == DONE, len(added))
        self._in_backoff.discard(id := claim.id)
        vacated_key = claim.key if self._in_window.pop(id, None) else None
        if self._prefetcher is not None and not self._runner.is_stopped:
            self._prefetcher.fill(vacated_key, claim.number, added)

    def _add_to_progress(self, is_done: bool, added: int) -> None:
        with self._counting:
            old = self._progress
            self._progress = BatchProgress(
                old.total + added, old.completed + is_done, old.failed + (not is_done)
            )
            self._runner.report(self._progress)

    def read(self) -> tuple[BatchResult[Any], str | None]:
        return self.tables.result(self._config.load_results), self._stop_reason
