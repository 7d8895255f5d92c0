"""Heaps from which any item can be removed in constant amortised time, and a heap of deadlines.

Removing an item leaves its entry in place as a tombstone. Tombstones are skipped when they reach the top,
and the heap is rebuilt when they are the majority.
"""

from collections import deque
from collections.abc import Iterator
from heapq import heapify, heappop, heappush, heapreplace
from itertools import chain, islice
from typing import Any

Entry = tuple[float, int, Any]  # the rank, a number that breaks ties, and the item

_MAX_RUNS = 64
_SMALLEST_HEAP_WITH_RUNS = 8  # a smaller heap is quick without them


class HeapItem:
    """Something that is in at most one heap. An entry that is not its item's `entry` is a tombstone."""

    __slots__ = ("entry",)
    entry: Any

    def __lt__(self, other: object) -> bool:
        return False  # items are compared only when their entries tie, and then either order is right


class Heap:
    """A min-heap of `HeapItem`s."""

    __slots__ = ("_length", "_tombstones", "entries")

    def __init__(self) -> None:
        self.entries: list[Entry] = []  # others may read the first, which is never a tombstone
        self._length = 0  # tombstones included
        self._tombstones = 0

    def count(self) -> int:
        return self._length - self._tombstones

    def push(self, rank: float, tie_break: int, item: Any) -> None:
        """Add an item. If it was in a heap already, call `note_tombstone` on that heap next."""
        self._length += 1
        item.entry = entry = (rank, tie_break, item)
        heappush(self.entries, entry)

    def place(self, position: tuple[float, int], item: Any) -> None:
        """Add an item to a plain `Heap`, or move it there."""
        old, (rank, tie_break) = item.entry, position
        if old is None:
            self.push(rank, tie_break, item)
        elif old[1] == tie_break and old[0] == rank:
            pass
        elif old is self.entries[0]:
            item.entry = (rank, tie_break, item)
            heapreplace(self.entries, item.entry)
            if self._tombstones:
                self._skip_tombstones()
        else:
            self.push(rank, tie_break, item)
            self.note_tombstone()

    def remove(self, item: HeapItem) -> None:
        entry, item.entry = item.entry, None
        if entry is not self.entries[0]:
            return self.note_tombstone()
        self._pop()
        if self._tombstones:
            self._skip_tombstones()

    def note_tombstone(self) -> None:
        """Take note that one of the entries has become a tombstone."""
        self._tombstones += 1
        if self._tombstones * 2 > self._length:
            self.rebuild(self._live_entries())
        else:
            self._skip_tombstones()

    def due(self, now: float) -> Any:
        """In a heap that is ranked by time, the first item if its time has come, and else None."""
        return self.entries[0][2] if self.entries and self.entries[0][0] <= now else None

    def items(self, removed_too: bool = False) -> Iterator[Any]:
        return (entry[2] for entry in self.entries if removed_too or entry[2].entry is entry)

    def pick(self, fraction: float) -> Any:
        """The item that is stored so far along, or None if there is only a tombstone or nothing."""
        entry = self.entries[int(fraction * len(self.entries))] if self.entries else None
        return entry[2] if entry and entry[2].entry is entry else None

    def rebuild(self, entries: list[Entry]) -> None:
        """Replace the heap's contents with these entries, none of which may be a tombstone."""
        heapify(entries)
        self.entries, self._length, self._tombstones = entries, len(entries), 0

    def _pop(self) -> None:
        self._length -= 1
        heappop(self.entries)

    def _skip_tombstones(self) -> None:
        entries = self.entries
        while entries and entries[0][2].entry is not entries[0]:
            self._pop()
            self._tombstones -= 1

    def _live_entries(self) -> list[Entry]:
        return [entry for entry in self.entries if entry[2].entry is entry]


class TaskHeap(Heap):
    """A heap of tasks, whose ties are broken by their `serial`.

    Sifting a large heap costs more than all the rest of a task, and most tasks have one of a few ranks. So
    tasks of one rank that arrive in order are kept in a deque, called a run. Only a run's first task has an
    entry in the heap. For the others, `entry` is the run itself.
    """

    __slots__ = ("_runs",)

    def __init__(self) -> None:
        super().__init__()
        self._runs: dict[float, deque[Any]] = {}  # by rank

    def push(self, rank: float, tie_break: int, item: Any) -> None:
        self._length += 1
        run = self._runs.get(rank)
        if run is not None and tie_break > run[-1].serial:
            item.entry = run
            run.append(item)
            return
        item.entry = entry = (rank, tie_break, item)
        heappush(self.entries, entry)
        # With aging, ranks have fractions and no two are equal, so a run would never grow.
        is_large = self._length > _SMALLEST_HEAP_WITH_RUNS
        if run is None and is_large and rank % 1 == 0 and len(self._runs) < _MAX_RUNS:
            self._runs[rank] = deque((item,))

    def items(self, removed_too: bool = False) -> Iterator[Any]:
        followers = (
            task
            for run in self._runs.values()
            for task in islice(run, 1, None)
            if removed_too or task.entry is run
        )
        return chain(super().items(removed_too), followers)

    def pick(self, fraction: float) -> Any:
        place = fraction * self._length
        for run in self._runs.values():
            if place < len(run):
                return task if (task := run[int(place)]).entry is run else None
            place -= len(run)
        # Fractions that come here are all near 1, so their later digits are used in place of them.
        return super().pick(fraction * 64 % 1)

    def rebuild(self, entries: list[Entry]) -> None:
        super().rebuild(entries)
        self._runs = {}

    def _pop(self) -> None:
        rank, _, first = self.entries[0]
        self._length -= 1
        run = self._runs.get(rank)
        if run is None or run[0] is not first:
            heappop(self.entries)
        elif len(run) > 1:
            follower = run[1]
            entry = (rank, follower.serial, follower)
            if follower.entry is run:  # otherwise it has been removed, and the new entry is a tombstone
                follower.entry = entry
            heapreplace(self.entries, entry)
            run.popleft()
        else:
            heappop(self.entries)
            del self._runs[rank]

    def _live_entries(self) -> list[Entry]:
        entries = super()._live_entries()
        for rank, run in self._runs.items():
            for task in run:
                if task.entry is run:
                    task.entry = (rank, task.serial, task)
                    entries.append(task.entry)
        return entries


class Deadline(HeapItem):
    """A time at which something is to happen to `subject`, such as a task, a subscriber or a key."""

    __slots__ = ("subject",)

    def __init__(self, subject: object) -> None:
        self.subject: Any = subject  # None once it is cancelled, so that a tombstone keeps nothing alive


class Deadlines(Heap):
    """The deadlines, the earliest first."""

    __slots__ = ()

    def add(self, subject: object, at: float) -> Deadline:
        deadline = Deadline(subject)
        self.push(at, 0, deadline)
        return deadline

    def cancel(self, deadline: Deadline | None) -> None:
        """Remove a deadline, unless it is None or has been removed already."""
        if deadline is not None and deadline.subject is not None:
            deadline.subject = None
            self.remove(deadline)

    def subjects_until(self, at: float) -> list[Any]:
        """The subjects of the deadlines up to a time. This looks only at the top of the heap."""
        entries, subjects, places = self.entries, [], [0]
        for place in places:
            if place < len(entries) and entries[place][0] <= at:
                subjects.append(entries[place][2].subject)
                places += (2 * place + 1, 2 * place + 2)
        return subjects


def discard(table: dict[Any, Any], key: object) -> None:
    """Delete a key if it is there. An emptied dict is cleared, so that its memory is freed."""
    table.pop(key, None)
    if not table:
        table.clear()
