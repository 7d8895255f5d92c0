"""The core's output: what it has decided under the lock, and others are to do once the lock is released."""

from collections.abc import MutableSequence
from typing import Any

from ..events import Event
from ..policy import Operation


class Effects:
    """What one transaction has left to be done."""

    __slots__ = ("copies", "deadlocked", "garbage", "outboxes", "settled", "signalled", "warnings")

    def __init__(self) -> None:
        self.settled: list[Any] = []  # subscribers that have callbacks, or are in a call of `wait()`
        self.signalled: list[Any] = []  # the handles of attempts that are to stop
        self.deadlocked: list[Any] = []  # nested waits that can never end
        self.copies: list[tuple[Any, Operation, object]] = []  # subscribers who are owed a copy of a result
        self.outboxes: list[MutableSequence[Event]] = []  # those that have new events
        self.warnings: list[object] = []  # each becomes text when it is logged
        self.garbage: list[object] = []  # perhaps the last references to objects with finalizers


class EffectSink:
    """Collects the effects of the transaction that is under way. The pool empties it at the end of each."""

    __slots__ = ("pending", "to_wake")

    def __init__(self) -> None:
        self.pending: Effects | None = None  # most transactions have none
        # Settled subscribers that a thread is blocked on. This is the commonest effect, so it needs no
        # `Effects`.
        self.to_wake: list[Any] = []

    def effects(self) -> Effects:
        if self.pending is None:
            self.pending = Effects()
        return self.pending

    def drop_after_unlock(self, reference: object) -> None:
        """Keep a user's object alive for now, so that its finalizer does not run under the lock."""
        self.effects().garbage.append(reference)
