"""The hooks that `Scheduler.on` adds, and the delivery of events to them."""

from collections.abc import Callable, MutableSequence

from ..events import Event
from .log import call_and_log

Hook = Callable[[Event], object]


class Hooks:
    """One scheduler's hooks. They outlast a fork."""

    def __init__(self) -> None:
        # No inner dict is ever empty or changed, so that they can be read without the lock.
        self.by_event: dict[str, dict[object, Hook]] = {}
        self._deliverers: dict[int, object] = {}  # for each outbox that is being emptied, who is doing it

    def set(self, event: str, token: object, hook: Hook | None) -> object:
        """Under the lock: add a hook, or with None remove it. Returns the old ones, to be dropped later."""
        old = self.by_event.get(event, {})
        new = {other: each for other, each in old.items() if other is not token}
        if hook is not None:
            new[token] = hook
        if new:
            self.by_event[event] = new
        else:
            self.by_event.pop(event, None)
        return old

    def deliver(self, outbox: MutableSequence[Event]) -> None:
        """Give one task's events to the hooks in order, unless another thread is doing so already."""
        me = object()
        while outbox:  # an event may arrive just as the last deliverer leaves
            try:
                if self._deliverers.setdefault(id(outbox), me) is not me:
                    return
                while outbox:
                    event = outbox[0]
                    del outbox[0]
                    for hook in self.by_event.get(event.name, {}).values():
                        call_and_log(f"a hook for {event.name!r}", hook, event)
            finally:
                if self._deliverers.get(id(outbox)) is me:
                    del self._deliverers[id(outbox)]

    def after_fork(self) -> None:
        self._deliverers.clear()
