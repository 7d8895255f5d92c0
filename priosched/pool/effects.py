"""Doing what the core has decided, once the lock is released.

`wake` runs no user code, and `perform` does. Either may be repeated after Ctrl-C cut it short.
"""

from collections.abc import Callable, MutableSequence

from ..core.ledger import Effects
from ..core.task import DONE, FAILED
from ..events import Event
from .log import LoggedFailure, guarded, raise_if_signal


class Hooks:
    def __init__(self) -> None:
        self.by_event: dict[str, dict[object, Callable[[Event], object]]] = {}  # no value is empty or edited
        self.delivering: dict[int, object] = {}  # the outboxes that some thread is emptying

    def set(self, event: str, token: object, callback: Callable[[Event], object] | None) -> object:
        """Add or, with None, remove a hook. Returns the old hooks, to be dropped outside the lock."""
        old = self.by_event.get(event, {})
        new = {other: hook for other, hook in old.items() if other is not token}
        if callback is not None:
            new[token] = callback
        if new:
            self.by_event[event] = new
        else:
            self.by_event.pop(event, None)
        return old

    def deliver(self, outbox: MutableSequence[Event]) -> None:
        """Empty one task's outbox in order, or leave it to the thread that is at it already."""
        turn = object()
        while outbox:
            try:
                if self.delivering.setdefault(id(outbox), turn) is not turn:
                    return
                while outbox:
                    event = outbox[0]
                    del outbox[0]
                    for hook in self.by_event.get(event.name, {}).values():
                        guarded(f"a hook for {event.name!r}", hook, event)
            finally:
                if self.delivering.get(id(outbox)) is turn:
                    del self.delivering[id(outbox)]


def has_user_code(effects: Effects) -> bool:
    for future in effects.settled:
        if future._callbacks:
            return True
    return bool(effects.outboxes or effects.handles or effects.copies)


def wake(effects: Effects) -> None:
    for handle in effects.handles:
        handle._wake()
    for future in effects.settled:
        future._wake()


def perform(effects: Effects, hooks: Hooks) -> None:
    if has_user_code(effects):
        _call_users(effects, hooks)
    else:
        wake(effects)


def _call_users(effects: Effects, hooks: Hooks) -> None:
    for future, operation, result in effects.copies:
        if not future.done():
            try:
                future._publish(DONE, operation.share(result))
            except BaseException as error:
                raise_if_signal(error)
                future._publish(FAILED, LoggedFailure(error, operation))
        effects.settled.append(future)
    wake(effects)
    for handle in effects.handles:
        handle._call_back()
    for outbox in effects.outboxes:
        hooks.deliver(outbox)
    for future in effects.settled:
        future._call_back()
