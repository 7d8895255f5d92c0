"""Reading a batch's jobs a window at a time, so that a million need no more memory than ten thousand.

One scan goes through the jobs in order. Each key has a share of the window, since a throttled key's jobs
would otherwise fill it and hold up all the others. When a key has used its share, the scan skips its jobs,
and they are read separately as its earlier jobs finish.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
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
        self._first_rank = first_rank
        self._scanned_to: SortKey = (first_rank, -1)
        self._has_reached_end = False
        self._handed: set[int] = set()  # the numbers of the jobs that the runner has, in backoff too
        self._skipped_from: dict[str, SortKey] = {}  # for each key that the scan skips
        self._in_window: Counter[str] = Counter()  # by key
        self._total_in_window = 0
        self._vacated: deque[str] = deque()  # the keys of jobs that have left, and are not yet replaced
        self._released: list[int] = []
        self._added: deque[Sequence[int]] = deque()  # the numbers of new jobs that have not been looked at
        self._lock = threading.RLock()
        self._is_filling = False

    def fill(
        self, vacated_key: str | None = None, released: int | None = None, added: Sequence[int] = ()
    ) -> None:
        """Fill the window. `hand_over` may itself call this.

        Args:
            vacated_key: The key of a job that has just left the window.
            released: The number of a job that the runner has just finished with.
            added: The numbers of the jobs that that one has added.
        """
        with self._lock:
            if released is not None:
                self._released.append(released)
            if vacated_key is not None:
                self._vacated.append(vacated_key)
            self._added += (added[start : start + _PAGE] for start in range(0, len(added), _PAGE))
            if self._is_filling:
                return
            self._is_filling = True
            try:
                self._scan()
                while self._vacated or self._added:
                    if self._vacated:
                        self._refill_key(self._vacated.popleft())
                    if self._added:
                        self._take_in(self._added.popleft())
                    self._scan()
                # This is put off until now, as a page that was read earlier may still have shown them as
                # pending.
                self._handed.difference_update(self._released)
                self._released.clear()
            finally:
                self._is_filling = False

    def _scan(self) -> None:
        while not self._has_reached_end and self._total_in_window < self._window:
            rows = self._tables.pending(self._scanned_to, self._last_rank, _PAGE)
            for number, row in rows:
                self._offer(number, row, self._share_of(row.key))
                self._scanned_to = (row.rank, row.position)
            self._has_reached_end = len(rows) < _PAGE

    def _take_in(self, added: Sequence[int]) -> None:
        """The scan finds a new job by itself, unless it is so urgent that the scan has passed its place."""
        for number, row in self._tables.pending_among(added):
            if not self._first_rank <= row.rank <= self._last_rank:
                continue
            if (row.rank, row.position) <= self._scanned_to and self._total_in_window < 2 * self._window:
                self._offer(number, row, 2 * self._share_of(row.key))
            else:
                self._scanned_to, self._has_reached_end = (
                    min(self._scanned_to, (row.rank, row.position - 1)),
                    False,
                )

    def _offer(self, number: int, row: Row, share: int) -> None:
        before, skipped_from = (row.rank, row.position - 1), self._skipped_from.get(row.key)
        if number in self._handed or (skipped_from is not None and skipped_from <= before):
            return
        if self._in_window[row.key] < share:
            self._add(number, row)
        else:
            self._skipped_from[row.key] = before

    def _refill_key(self, key: str) -> None:
        self._total_in_window -= 1
        self._in_window[key] -= 1
        share = self._share_of(key)
        # Waiting until half the share is free makes one query serve many jobs.
        while key in self._skipped_from and (room := share - self._in_window[key]) >= min(
            _PAGE, (share + 1) // 2
        ):
            self._catch_up(key, room)
        if not self._in_window[key]:
            del self._in_window[key]

    def _catch_up(self, key: str, room: int) -> None:
        """Read jobs that the scan has skipped. When none is left, the key goes back to the scan."""
        rows = self._tables.pending(self._skipped_from[key], self._last_rank, room, key)
        rows = [(number, row) for number, row in rows if (row.rank, row.position) <= self._scanned_to]
        for number, row in rows:
            self._skipped_from[key] = (row.rank, row.position)
            if number not in self._handed:
                self._add(number, row)
        if len(rows) < room:
            del self._skipped_from[key]

    def _add(self, number: int, row: Row) -> None:
        self._handed.add(number)
        self._in_window[row.key] += 1
        self._total_in_window += 1
        self._hand_over(number, row)
