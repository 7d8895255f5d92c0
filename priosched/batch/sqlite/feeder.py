"""A window on the line of jobs, so that a million need no more memory than ten thousand.

Each key has a share of the window. Else a throttled key's jobs would fill it, and hold up the rest.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable

from ..rows import Row
from .store import Place, Records

WINDOW = 10_000
_PAGE = 500


class Feeder:
    """Passes the jobs of ranks `first` to `last` to `submit`, in order within each key, as others finish."""

    def __init__(
        self, records: Records, first: float, last: float, share: int, submit: Callable[[int, Row], None]
    ) -> None:
        self._records, self._last, self._share, self._submit = records, last, share, submit
        self._scanned: Place | None = (first, -1)  # None once the scan has reached the end
        self._behind: dict[str, Place] = {}  # the keys that the scan passes over, and since where
        self._live: Counter[str] = Counter()
        self._total = 0
        self._finished: deque[str] = deque()
        self._lock = threading.Lock()

    @staticmethod
    def share(jobs: int, keys: int, concurrency: int) -> int:
        return jobs if jobs <= WINDOW else max(4 * concurrency, WINDOW // keys)

    def start(self) -> None:
        with self._lock:
            self._scan()
        self._catch_up()

    def finished(self, row: Row) -> None:
        """It never waits for another thread, and may be called from `submit`."""
        self._finished.append(row.key)
        self._catch_up()

    def _catch_up(self) -> None:
        while self._finished and self._lock.acquire(False):
            try:
                while self._finished:
                    self._count_off(self._finished.popleft())
                self._scan()
            finally:
                self._lock.release()

    def _count_off(self, key: str) -> None:
        self._total -= 1
        self._live[key] -= 1
        room = self._share - self._live[key]
        if key in self._behind and room >= min(_PAGE, (self._share + 1) // 2):
            rows = self._records.line(self._behind[key], self._last, room, key)
            if self._scanned is not None:
                rows = [(number, row) for number, row in rows if (row.rank, row.position) <= self._scanned]
            for number, row in rows:
                self._behind[key] = (row.rank, row.position)
                self._feed(number, row)
            if len(rows) < room:
                del self._behind[key]
        if not self._live[key]:
            del self._live[key]

    def _scan(self) -> None:
        while self._scanned is not None and self._total < 2 * max(WINDOW, self._share):
            rows = self._records.line(self._scanned, self._last, _PAGE)
            for number, row in rows:
                if row.key in self._behind:
                    continue
                if self._live[row.key] < self._share:
                    self._feed(number, row)
                else:
                    self._behind[row.key] = (row.rank, row.position - 1)
            self._scanned = (rows[-1][1].rank, rows[-1][1].position) if len(rows) == _PAGE else None

    def _feed(self, number: int, row: Row) -> None:
        self._live[row.key] += 1
        self._total += 1
        self._submit(number, row)
