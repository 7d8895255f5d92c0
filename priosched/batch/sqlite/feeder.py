"""A window on the line of jobs, so that a million need no more memory than ten thousand.

Each key has a share of the window. Else a throttled key's jobs would fill it, and hold up the rest.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable
from functools import lru_cache

from ..rows import Row
from .store import Place, Records

_PAGE = 500


class Feeder:
    """Passes the jobs of a span of ranks to `submit`, in order within each key, as others finish."""

    def __init__(
        self,
        records: Records,
        ranks: tuple[float, float],
        most: int,
        share: Callable[[str], int],
        submit: Callable[[int, Row], None],
    ) -> None:
        self._records, self._last, self._most, self._submit = records, ranks[1], most, submit
        self._share = lru_cache(most)(share)
        self._scanned: Place | None = (ranks[0], -1)  # None once the scan has reached the end
        self._behind: dict[str, Place] = {}  # the keys that the scan passes over, and since where
        self._live: Counter[str] = Counter()
        self._total = 0
        self._finished: deque[str] = deque()
        self._lock = threading.RLock()
        self._feeding = False

    def feed(self, finished: Row | None = None) -> None:
        """Fill the window, in which `finished` has left a place. It may be called from `submit`."""
        with self._lock:
            if finished is not None:
                self._finished.append(finished.key)
            if self._feeding:
                return
            self._feeding = True
            try:
                self._scan()
                while self._finished:
                    self._count_off(self._finished.popleft())
                    self._scan()
            finally:
                self._feeding = False

    def _count_off(self, key: str) -> None:
        self._total -= 1
        self._live[key] -= 1
        room = self._share(key) - self._live[key]
        if key in self._behind and room >= min(_PAGE, (self._share(key) + 1) // 2):
            rows = self._records.line(self._behind[key], self._last, room, key)
            if self._scanned is not None:
                rows = [(number, row) for number, row in rows if (row.rank, row.position) <= self._scanned]
            for number, row in rows:
                self._behind[key] = (row.rank, row.position)
                self._pass_on(number, row)
            if len(rows) < room:
                del self._behind[key]
        if not self._live[key]:
            del self._live[key]

    def _scan(self) -> None:
        while self._scanned is not None and self._total < self._most:
            rows = self._records.line(self._scanned, self._last, _PAGE)
            for number, row in rows:
                if row.key in self._behind:
                    continue
                if self._live[row.key] < self._share(row.key):
                    self._pass_on(number, row)
                else:
                    self._behind[row.key] = (row.rank, row.position - 1)
            self._scanned = (rows[-1][1].rank, rows[-1][1].position) if len(rows) == _PAGE else None

    def _pass_on(self, number: int, row: Row) -> None:
        self._live[row.key] += 1
        self._total += 1
        self._submit(number, row)
