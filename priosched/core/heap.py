"""A heap that any item can leave in constant amortised time."""

from collections import deque
from heapq import heapify, heappop, heappush, heapreplace
from itertools import islice
from typing import Any

Entry = tuple[float, int, Any]  # rank, tie-break, node

_MOST_RUNS = 64
_WORTH_A_RUN = 8  # a smaller heap is quick as it is


class Node:
    """Something that stands in at most one heap. An entry that is not its node's `entry` is blank."""

    __slots__ = ("entry",)
    entry: Entry | None

    def __lt__(self, other: object) -> bool:
        return False  # reached only when entries tie, and then either order is right


class Heap:
    """Sifting a large heap costs more than all the rest of a task, and most ranks are ties. So entries
    of one rank that arrive in order form a run, of which only the first stands in the heap itself.
    """

    __slots__ = ("blanks", "entries", "length", "runs")

    def __init__(self) -> None:
        self.entries: list[Entry] = []  # the first is never blank, nor are most
        self.runs: dict[float, deque[Entry]] = {}  # by rank
        self.length = 0  # runs and blanks included
        self.blanks = 0

    def push(self, rank: float, tie: int, node: Node) -> None:
        """Add `node`. If it stood in a heap, tell that one next, with `count_blank`."""
        node.entry = entry = (rank, tie, node)
        self.length += 1
        run = self.runs.get(rank)
        if run is not None and tie > run[-1][1]:
            run.append(entry)
            return
        heappush(self.entries, entry)
        if run is None and self.length > _WORTH_A_RUN and type(rank) is int and len(self.runs) < _MOST_RUNS:
            self.runs[rank] = deque((entry,))

    def remove(self, node: Node) -> None:
        entry, node.entry = node.entry, None
        if entry is not self.entries[0]:
            return self.count_blank()
        self._pop()
        if self.blanks:
            self._skip_blanks()

    def count_blank(self) -> None:
        """Take note that one entry has become blank."""
        self.blanks += 1
        if self.blanks * 2 > self.length:
            self.replace([entry for entry in self.every_entry() if entry[2].entry is entry])
        else:
            self._skip_blanks()

    def every_entry(self) -> list[Entry]:
        """Blank or not, in no order."""
        return self.entries + [entry for run in self.runs.values() for entry in islice(run, 1, None)]

    def replace(self, entries: list[Entry]) -> None:
        heapify(entries)
        self.entries, self.runs, self.length, self.blanks = entries, {}, len(entries), 0

    def _pop(self) -> None:
        entries = self.entries
        self.length -= 1
        run = self.runs.get(entries[0][0])
        if run is None or run[0] is not entries[0]:
            heappop(entries)
        elif len(run) > 1:
            heapreplace(entries, run[1])
            run.popleft()
        else:
            del self.runs[heappop(entries)[0]]

    def _skip_blanks(self) -> None:
        entries = self.entries
        while entries and entries[0][2].entry is not entries[0]:
            self._pop()
            self.blanks -= 1

    def due(self, now: float) -> Any:
        """In a heap of times, the first node if its time has come."""
        return self.entries[0][2] if self.entries and self.entries[0][0] <= now else None


def discard(table: dict[Any, Any], key: object) -> None:
    """Delete a key. A dict keeps the memory of its largest size until it is cleared."""
    table.pop(key, None)
    if not table:
        table.clear()
