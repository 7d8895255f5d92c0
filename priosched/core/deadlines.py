"""Times at which something is to happen, such as the time limits that are running."""

from typing import Any

from .heap import Heap, HeapItem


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
