"""A lane's heap of tasks.

Sifting a large heap costs more than all the rest of a task, and most ranks are ties. So tasks of one rank
that arrive in order form a run. Only its first stands in the heap; the others' `entry` is the run itself.
"""

from collections import deque
from heapq import heappop, heappush, heapreplace
from itertools import islice
from typing import Any

from .heap import Entry, Heap

_MOST_RUNS = 64
_WORTH_A_RUN = 8  # a smaller heap is quick as it is


class Queue(Heap):
    """Its nodes are tasks, and their tie-break is `serial`."""

    __slots__ = ("runs",)

    def __init__(self) -> None:
        super().__init__()
        self.runs: dict[float, deque[Any]] = {}  # by rank

    def push(self, rank: float, tie: int, node: Any) -> None:
        self.length += 1
        run = self.runs.get(rank)
        if run is not None and tie > run[-1].serial:
            node.entry = run
            run.append(node)
            return
        node.entry = entry = (rank, tie, node)
        heappush(self.entries, entry)
        if run is None and self.length > _WORTH_A_RUN and rank % 1 == 0 and len(self.runs) < _MOST_RUNS:
            self.runs[rank] = deque((node,))

    def pop(self) -> None:
        rank, _, first = self.entries[0]
        self.length -= 1
        run = self.runs.get(rank)
        if run is None or run[0] is not first:
            heappop(self.entries)
        elif len(run) > 1:
            task = run[1]
            entry = (rank, task.serial, task)
            if task.entry is run:  # else it is blank, and so is its entry
                task.entry = entry
            heapreplace(self.entries, entry)
            run.popleft()
        else:
            heappop(self.entries)
            del self.runs[rank]

    def nodes(self, blank_too: bool = False) -> list[Any]:
        members = (
            t for run in self.runs.values() for t in islice(run, 1, None) if blank_too or t.entry is run
        )
        return [*super().nodes(blank_too), *members]

    def live_entries(self) -> list[Entry]:
        entries = super().live_entries()
        for rank, run in self.runs.items():
            for task in run:
                if task.entry is run:
                    task.entry = (rank, task.serial, task)
                    entries.append(task.entry)
        return entries

    def replace(self, entries: list[Entry]) -> None:
        super().replace(entries)
        self.runs = {}
