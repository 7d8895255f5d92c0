"""Reading a SQLite batch a window at a time, so that a million jobs need no more memory than ten thousand.

One scan goes through the jobs in order. A job counts towards several *levels*: its own key, each key that
this is inside, and the window as a whole. Each level has a share, since a throttled key's jobs would
otherwise fill the window and hold up all the others. When a level has used its share, the scan skips its
jobs, and they are read separately as its earlier jobs finish.

Very many keys may all have to wait. So when slots are idle, the jobs that a key holds back stop counting
towards the levels around that key, and the scan goes on.
"""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import lru_cache

from ..jobs import JobId
from ..keys import path_of
from ..scheduler import BatchLink
from ..stores.format import decode, encode
from ..stores.rows import Claim, Row, demand_of
from ..stores.sqlite.tables import BatchTables, SortKey

_PAGE = 500
_WHOLE = ""  # the level of the whole window


def _levels_of(key: str) -> tuple[str, ...]:
    """The innermost first. An outer key's level is the text with which the keys inside it begin."""
    parts = decode(key) if key.startswith("[") else ()
    return (key, *(f"{encode(parts[:n])[:-1]}," for n in reversed(range(1, len(parts)))), _WHOLE)


class Window:
    """Passes the pending jobs of a range of ranks to `hand_over`, in order within each key."""

    def __init__(
        self,
        tables: BatchTables,
        ranks: tuple[float, float],
        size: int,
        share_of: Callable[[str], int],
        hand_over: Callable[[Claim], object],
    ) -> None:
        self._tables, self._size, self._hand_over = tables, size, hand_over
        self._first_rank, self._last_rank = ranks
        self._share_of, self._levels_of = lru_cache(size)(share_of), lru_cache(size)(_levels_of)
        self._scanned_to: SortKey = (self._first_rank, -1)
        self._has_reached_end = False
        self._handed: dict[int, Claim] = {}  # the jobs that the runner has, by number
        # Those of them that have a place in the window, each with the levels that it counts towards.
        self._counted: dict[JobId, tuple[Row, Sequence[str]]] = {}
        self._counts: Counter[str] = Counter()
        self._skipped: dict[str, tuple[SortKey, SortKey]] = {}  # for a level: after where, and up to where
        self._vacated: deque[str] = deque()  # the levels that jobs have left, and that are not yet refilled
        self._released: list[int] = []
        self._added: deque[Sequence[int]] = deque()  # the numbers of new jobs that have not been looked at
        self._lock = threading.RLock()
        self._is_filling = False

    def release(self, claim: Claim) -> None:
        """The runner has finished with a job, which may have added others."""
        with self._lock:
            self._released.append(claim.number)
            for start in range(0, len(claim.added_numbers), _PAGE):
                self._added.append(claim.added_numbers[start : start + _PAGE])
            self._vacate(claim.id)

    def note_backoff(self, id: JobId) -> None:
        """A job in backoff gives its place to the next, unless too many jobs have done so already."""
        with self._lock:
            if len(self._handed) - len(self._counted) < self._size // 2:
                self._vacate(id)

    def _vacate(self, id: JobId) -> None:
        if (counted := self._counted.pop(id, None)) is not None:
            self._vacated += counted[1]
        self.fill()

    def claims(self) -> list[Claim]:
        """The jobs that the runner has."""
        with self._lock:
            return list(self._handed.values())

    def make_room(self, link: BatchLink) -> bool:
        """Look past the jobs that their keys hold back. Returns whether there were any."""
        with self._lock:
            if self._has_reached_end and not any(level.endswith(",") for level in self._skipped):
                return False
            jobs = {id: counted for id, counted in self._counted.items() if len(counted[1]) > 1}
            firsts = {row.key: row for row, _ in reversed(jobs.values())}
            tasks = [demand_of(row.key, row.cost, row.rank) for row in firsts.values()]
            depths = {
                text: path_of(task.key).index(hold.key) + 1
                for text, task, hold in zip(firsts, tasks, link.forecast(tasks), strict=True)
                if hold is not None
            }
            for id, (row, levels) in jobs.items():
                depth = depths.get(row.key, len(levels))
                self._counted[id] = row, levels[:depth]
                self._vacated += levels[depth:]
            has_made_room = bool(self._vacated)
            self.fill()
            return has_made_room

    def fill(self) -> None:
        """Hand over jobs until the window is full. A call from within `hand_over` leaves that to this one."""
        with self._lock:
            if self._is_filling:
                return
            self._is_filling = True
            try:
                self._scan()
                while self._vacated or self._added:
                    while self._vacated:
                        self._refill(self._vacated.popleft())
                    if self._added:
                        self._take_in(self._added.popleft())
                    self._scan()
                # This is put off until now, as a page that was read earlier may have shown them as pending.
                while self._released:
                    self._handed.pop(self._released.pop(), None)
            finally:
                self._is_filling = False

    def _scan(self) -> None:
        while not self._has_reached_end and self._counts[_WHOLE] < self._size:
            rows = self._tables.pending(self._scanned_to, (self._last_rank, math.inf), _PAGE)
            for number, row in rows:
                self._offer(number, row, _WHOLE)
                self._scanned_to = (row.rank, row.position)
            self._has_reached_end = len(rows) < _PAGE

    def _take_in(self, added: Sequence[int]) -> None:
        """The scan finds a new job by itself, unless it is so urgent that the scan has passed its place."""
        for number, row in self._tables.pending_among(added):
            if not self._first_rank <= row.rank <= self._last_rank:
                continue
            if (row.rank, row.position) <= self._scanned_to and self._counts[_WHOLE] < 2 * self._size:
                self._offer(number, row, _WHOLE, shares=2)
            else:
                self._scanned_to = min(self._scanned_to, (row.rank, row.position - 1))
                self._has_reached_end = False

    def _offer(self, number: int, row: Row, admitted_by: str, shares: int = 1) -> None:
        """Hand a job over, unless one of the levels inside `admitted_by` has to skip it."""
        if number in self._handed:
            return
        levels = self._levels_of(row.key)
        before, place = (row.rank, row.position - 1), (row.rank, row.position)
        for level in reversed(levels[: levels.index(admitted_by)]):
            after, up_to = self._skipped.get(level, (place, place))
            if after <= before or self._counts[level] >= shares * self._share_of(level):
                self._skipped[level] = min(after, before), max(up_to, place)
                return
        self._handed[number] = claim = Claim(number, row, row.key)
        self._counted[claim.id] = row, levels
        for level in levels:
            self._counts[level] += 1
        self._hand_over(claim)

    def _refill(self, level: str) -> None:
        self._counts[level] -= 1
        while level in self._skipped:
            share, (after, up_to) = self._share_of(level), self._skipped[level]
            # Waiting until half the share is free makes one query serve many jobs.
            if (room := share - self._counts[level]) < min(_PAGE, (share + 1) // 2):
                break
            rows = self._tables.pending(after, up_to, room, level)
            if len(rows) < room:
                del self._skipped[level]  # its jobs go back to the scan
            else:
                self._skipped[level] = (rows[-1][1].rank, rows[-1][1].position), up_to
            for number, row in rows:
                self._offer(number, row, level)
        if not self._counts[level]:
            del self._counts[level]
