"""With `fair`: whose turn it is among the keys that have tasks of one priority."""

from .heap import discard
from .key_queue import KeyQueue


class Turns:
    """Keeps, for each priority, the keys in a line. A key goes to the back when one of its tasks starts.

    A key stands in the line of the key that it is inside. Its own tasks, taken together, stand in its own
    line beside its inner keys, and their heap represents them there.
    """

    def __init__(self) -> None:
        # For each key or heap, and each priority: its place in the line, and how many such tasks it has
        # queued.
        self._places: dict[tuple[object, float], list[int]] = {}
        self._front = self._back = 0

    def place(self, member: object, priority: float) -> int:
        return self._places[member, priority][0]

    def add(self, queue: KeyQueue, priority: float, at_front: bool) -> None:
        """A task has been queued. `at_front` gives its keys back the turn that it had used."""
        self._front, self._back = self._front - 1, self._back + 1
        for member in (queue.queued, *queue.path()):
            place = self._places.setdefault((member, priority), [self._back, 0])
            place[1] += 1
            if at_front:
                place[0] = self._front

    def remove(self, queue: KeyQueue, priority: float, uses_turn: bool) -> None:
        self._back += 1
        for member in (queue.queued, *queue.path()):
            place = self._places[member, priority]
            place[1] -= 1
            if not place[1]:
                discard(self._places, (member, priority))
            elif uses_turn:
                place[0] = self._back

    def clear(self) -> None:
        self._places.clear()
