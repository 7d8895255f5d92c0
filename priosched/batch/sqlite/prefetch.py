"""Reading a batch's jobs a window at a time, so that a million need no more memory than ten thousand.

One scan goes through the jobs in order. Each key has a share of the window, since a throttled key's jobs
would otherwise fill it and hold up all the others. When a key has used its share, the scan skips its jobs,
and they are read separately as its earlier jobs finish.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable
from functools import lru_cache

from ..rows import Row
from .tables import BatchTables, SortKey

_PAGE = 500


class Prefetcher:
    """Passes the pending jobs of a range of ranks to `hand_over`, in order within each key."""

    def __init__(
        self,
        tables: BatchTables,
        first_rank: float,
        last_rank: float,
        window: int,
        share_of: Callable[[str], int],
        hand_over: Callable[[int, Row], None],
    ) -> None:
        self._tables = tables
        self._last_rank = last_rank
        self._window = window
        self._share_of = lru_cache(window)(share_of)
        self._hand_over = hand_over
        self._scanned_to: SortKey | None = (first_rank, -1)  # None once the scan has reached the end
        self._skipped_from: dict[str, SortKey] = {}  # for each key that the scan skips
        self._in_window: Counter[str] = Counter()  # by key
        self._total_in_window = 0
        self._vacated: deque[str] = deque()  # the keys of jobs that have left, and are not yet replaced
        self._lock = threading.RLock()
        self._is_filling = False

    def fill(self, vacated_key: str | None = None) -> None:
        """Fill the window, which a job of `vacated_key` has just left. `hand_over` may itself call this."""
        with self._lock:
            if vacated_key is not None:
                self._vacated.append(vacated_key)
            if self._is_filling:
                return
            self._is_filling = True
            try:
                self._scan()
                while self._vacated:
                    self._refill_key(self._vacated.popleft())
                    self._scan()
            finally:
                self._is_filling = False

    def _scan(self) -> None:
        while self._scanned_to is not None and self._total_in_window < self._window:
            rows = self._tables.pending(self._scanned_to, self._last_rank, _PAGE)
            for number, row in rows:
                if row.key in self._skipped_from:
                    continue
                if self._in_window[row.key] < self._share_of(row.key):
                    self._add(number, row)
                else:
                    self._skipped_from[row.key] = (row.rank, row.position - 1)
            self._scanned_to = (rows[-1][1].rank, rows[-1][1].position) if len(rows) == _PAGE else None

    def _refill_key(self, key: str) -> None:
        self._total_in_window -= 1
        self._in_window[key] -= 1
        room = self._share_of(key) - self._in_window[key]
        # Waiting until half the share is free makes one query serve many jobs.
        if key in self._skipped_from and room >= min(_PAGE, (self._share_of(key) + 1) // 2):
            self._catch_up(key, room)
        if not self._in_window[key]:
            del self._in_window[key]

    def _catch_up(self, key: str, room: int) -> None:
        """Read jobs that the scan has skipped. When none is left, the key goes back to the scan."""
        rows = self._tables.pending(self._skipped_from[key], self._last_rank, room, key)
        if self._scanned_to is not None:
            rows = [(number, row) for number, row in rows if (row.rank, row.position) <= self._scanned_to]
        for number, row in rows:
            self._skipped_from[key] = (row.rank, row.position)
            self._add(number, row)
        if len(rows) < room:
            del self._skipped_from[key]

    def _add(self, number: int, row: Row) -> None:
        self._in_window[row.key] += 1
        self._total_in_window += 1
        self._hand_over(number, row)
