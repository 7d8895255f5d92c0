"""The `Store` for SQLite: it goes through the tiers, and keeps a window of their jobs with the runner."""

import itertools
import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

from ..config import BatchConfig
from ..rows import DONE, Row, decode_key
from ..spool import JobSpool
from ..store import Claim, Consumer
from ..values import BatchProgress, BatchResult, JobId
from .prefetch import Prefetcher
from .tables import BatchTables

WINDOW = 10_000  # about how many jobs the runner has at once
_LARGEST_SHARE = 500  # a larger share of the window gives a key nothing, and the garbage collector more to do


class SqliteStore:
    """One batch in a SQLite file. Entering it takes the batch's lock, and makes `jobs` the batch's jobs."""

    is_shared = False

    def __init__(self, path: str, config: BatchConfig, jobs: JobSpool, window: int | None = None) -> None:
        self._tables = BatchTables(path, config.name)
        self._config = config
        self._jobs = jobs
        self._window = window or WINDOW
        self._start_numbers: dict[int, int] = {}  # by job number, from the first attempt to the outcome
        self._in_window: dict[JobId, Claim] = {}
        self._in_backoff: set[JobId] = set()  # jobs that have given their place in the window to others
        self._counting = threading.Lock()
        self._stop_reason: str | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._tables).enter(self._jobs)
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._close()

    def forget(self, is_void: Callable[[Any], bool]) -> None:
        self._tables.forget(is_void)

    def count(self) -> BatchProgress:
        """What the store has recorded of this call's jobs."""
        return BatchProgress(
            self._jobs.count, self._tables.count_done(), len(self._tables.unstorable_ranks())
        )

    def serve(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._progress = earlier = self.count()
        self._next_start = itertools.count(self._tables.last_start_number() + 1)
        consumer.entered(earlier)
        if self._jobs.count > self._window:
            consumer.on_retry(self._make_room)
        if not self._config.strict:
            return self._serve_tier(None)
        # A job that waits for a reset has failed, and so holds back the tiers after its own.
        last_rank = min(self._tables.unstorable_ranks(), default=math.inf)
        for rank in sorted(self._jobs.ranks):
            if rank > last_rank or self._progress.failed > earlier.failed or consumer.is_stopped:
                break
            self._serve_tier(rank)

    def _serve_tier(self, rank: float | None) -> None:
        """Run the jobs of one tier, or with None those of all tiers."""
        slots = self._config.slots(rank)
        self._consumer.configure(self._config, slots)
        first, last = (-math.inf, math.inf) if rank is None else (rank, rank)
        self._prefetcher = Prefetcher(
            self._tables, first, last, 2 * self._window, self._shares(slots), self._hand_over
        )
        with self._consumer.paused():  # so that the first jobs are chosen from the whole window
            self._prefetcher.fill()
        self._consumer.join()

    def _shares(self, slots: int) -> Callable[[str], int]:
        """A function that gives each key's share of the window."""
        if self._jobs.count <= self._window:
            return lambda key: self._jobs.count
        equal_share = min(self._window // self._key_count, _LARGEST_SHARE)

        def share(key: str) -> int:
            limit = self._config.limit(decode_key(key))
            at_once = min(slots, limit.concurrency or slots, limit.burst if limit.rate else slots)
            return max(4 * at_once, equal_share)

        return share

    @cached_property
    def _key_count(self) -> int:
        return self._tables.count_keys()

    def _hand_over(self, number: int, row: Row) -> None:
        claim = Claim(number, row, row.key)
        self._in_window[claim.id] = claim
        self._consumer.start(claim)

    def _make_room(self, id: JobId) -> None:
        """A job in backoff gives its place in the window to the next, unless very many have done so."""
        if len(self._in_backoff) < self._window and (claim := self._in_window.pop(id, None)):
            self._in_backoff.add(id)
            self._prefetcher.fill(vacated_key=claim.key)

    def begin(self, claim: Claim) -> Row:
        row = self._tables.with_data(claim.number, claim.row)
        if not claim.was_started:
            self._start_numbers[claim.number] = next(self._next_start)
        return row

    def record(self, claim: Claim) -> None:
        assert claim.outcome is not None
        if claim.stop_reason is not None:
            self._stop_reason = self._stop_reason or claim.stop_reason
            self._consumer.stop()
        state, value = claim.outcome
        self._tables.record((claim.number, state, self._start_numbers.pop(claim.number, None), value))

    def release(self, claim: Claim) -> None:
        if claim.outcome is not None:
            self._count(is_done=claim.outcome.state == DONE)
        self._in_backoff.discard(id := claim.id)
        if self._in_window.pop(id, None) and not self._consumer.is_stopped:
            self._prefetcher.fill(vacated_key=claim.key)

    def _count(self, is_done: bool) -> None:
        with self._counting:
            old = self._progress
            self._progress = BatchProgress(old.total, old.completed + is_done, old.failed + (not is_done))
            self._consumer.report(self._progress)

    def read(self) -> tuple[BatchResult, str | None]:
        return self._tables.result(), self._stop_reason
