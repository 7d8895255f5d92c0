"""A heap that any item can leave in constant amortised time."""

from heapq import heapify, heappop, heappush
from typing import Any

Entry = tuple[float, int, Any]  # rank, tie-break, node


class Node:
    """Something that stands in at most one heap. An entry that is not its node's `entry` is blank."""

    __slots__ = ("entry",)
    entry: Entry | None

    def __lt__(self, other: object) -> bool:
        return False  # reached only when entries tie, and then either order is right


class Heap:
    __slots__ = ("blanks", "entries", "length")

    def __init__(self) -> None:
        self.entries: list[Entry] = []  # the first is never blank, nor are most
        self.length = 0  # blanks included
        self.blanks = 0

    def push(self, rank: float, tie: int, node: Node) -> None:
        """Add `node`. If it stood in a heap, tell that one next, with `count_blank`."""
        self.length += 1
        node.entry = entry = (rank, tie, node)
        heappush(self.entries, entry)

    def pop(self) -> None:
        self.length -= 1
        heappop(self.entries)

    def remove(self, node: Node) -> None:
        entry, node.entry = node.entry, None
        if entry is not self.entries[0]:
            return self.count_blank()
        self.pop()
        if self.blanks:
            self._skip_blanks()

    def count_blank(self) -> None:
        """Take note that one entry has become blank."""
        self.blanks += 1
        if self.blanks * 2 > self.length:
            self.replace(self.live_entries())
        else:
            self._skip_blanks()

    def _skip_blanks(self) -> None:
        entries = self.entries
        while entries and entries[0][2].entry is not entries[0]:
            self.pop()
            self.blanks -= 1

    def nodes(self, blank_too: bool = False) -> list[Any]:
        return [entry[2] for entry in self.entries if blank_too or entry[2].entry is entry]

    def live_entries(self) -> list[Entry]:
        return [entry for entry in self.entries if entry[2].entry is entry]

    def replace(self, entries: list[Entry]) -> None:
        heapify(entries)
        self.entries, self.length, self.blanks = entries, len(entries), 0

    def due(self, now: float) -> Any:
        """In a heap of times, the first node if its time has come."""
        return self.entries[0][2] if self.entries and self.entries[0][0] <= now else None


def discard(table: dict[Any, Any], key: object) -> None:
    """Delete a key. A dict keeps the memory of its largest size until it is cleared."""
    table.pop(key, None)
    if not table:
        table.clear()
