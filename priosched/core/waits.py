"""Why a key's tasks wait, as `metrics()` reports it, and the warnings about waits that are long."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..limits.cost import ONE
from ..metrics import KEY_STATES, KeyMetrics, KeyState
from ..policy import Settings, is_urgent
from ..throttle.controller import Controller
from .effects import EffectSink
from .key_queue import KeyQueue

# These are seconds.
LONG_HOLD = 10.0  # by a service
LONG_PERMIT_WAIT = 60.0
_FIRST_GAP, _LONGEST_GAP = 30.0, 3600.0  # between two warnings about one key
_LOOK_EVERY = 1.0  # at the most, since each look goes through all the watched keys
_SHORT_PERIOD = 60.0  # of a rate limit


class Notice(NamedTuple):
    """A warning about a key. It becomes text when it is logged, since a key's `repr` may be user code."""

    key: Hashable
    text: str

    def __str__(self) -> str:
        return f"{'the group of tasks with no key' if self.key is None else repr(self.key)} {self.text}"


class _Wait(NamedTuple):
    """What holds back the tasks of one key."""

    state: KeyState = "ready"
    reason: str | None = None
    until: float = math.inf  # if the clock alone ends it
    service: Controller | None = None  # if it is the service that holds them


def _own_wait(queue: KeyQueue, now: float) -> _Wait:
    controller, first = queue.controller, queue.first_in_line()
    reason = controller.reason or "quota used up"  # with no failure, only an announced quota can hold a key
    ready_at = controller.ready_at()
    if controller.outage is not None and controller.outage.is_down:
        return _Wait("down", reason, ready_at, controller)
    if queue.is_paused_indefinitely or queue.paused_until > max(now, controller.paused_until):
        return _Wait("paused", "pause() was called", queue.open_at())
    if max(controller.paused_until, controller.refused_until) > now:
        return _Wait("paused", reason, max(ready_at, controller.refused_until), controller)
    if first is None:  # the key is ready, but each of its tasks may have a wait of its own
        next_due = min(queue.delayed, key=lambda each: each.ready_at, default=None)
        if next_due is None or next_due.ready_at <= now:
            return _Wait()
        if next_due.history.refusals or controller.outage:
            return _Wait("ready", reason, next_due.ready_at, controller)
        is_far_off = now + LONG_HOLD < next_due.ready_at
        return _Wait("ready", "a delay", next_due.ready_at) if is_far_off else _Wait()
    at, limit = queue.limiter.binding(first.cost, is_urgent(first.priority), now)
    if ready_at > max(now, at):
        return _Wait("limited", reason, ready_at, controller)
    if at > now:
        return _Wait("limited", str(limit), at)
    if queue.right_of_way is not None and queue.entry is None and queue.best is not None:
        return _Wait("limited", "a more urgent key goes first", queue.right_of_way.holds_until())
    return _Wait()


def _with_hidden(queue: KeyQueue) -> list[KeyQueue]:
    return [queue, *(each for each in queue.inner if each.is_hidden)]


def _worst(waits: list[_Wait]) -> _Wait:
    return max(waits, key=lambda each: (KEY_STATES.index(each.state), each.reason is not None, each.until))


def wait_of(queue: KeyQueue, now: float) -> _Wait:
    """What holds this key's tasks back, leaving out the keys that it is inside."""
    return _worst([_own_wait(each, now) for each in _with_hidden(queue)])


def key_metrics(
    queue: KeyQueue, waits: list[_Wait], pending: int, settings: Settings, now: float
) -> KeyMetrics:
    """`waits` has the `wait_of` the key, and of each key that it is inside."""
    wait, controllers = _worst(waits), [each.controller for each in _with_hidden(queue)]
    gives_up_at = wait.service.gives_up_at(settings.max_pause, now) if wait.service else math.inf
    cost = first.cost if (first := queue.first_in_line()) else ONE
    # After a refund, costs are known to be estimates. A limit with a short period then says nothing for sure.
    rates = [each for each in queue.limiter.rates if each.per > _SHORT_PERIOD or not each.has_had_refund]
    rates = rates if queue.covers_inner or not queue.inner else []
    return KeyMetrics(
        queue.size,
        pending,
        queue.limiter.permits(now),
        wait.state,
        wait.reason,
        resumes_in=_finite(max(0.0, wait.until - now)),
        learned_rate=_finite(min(each.pace.rate for each in controllers)),
        learned_concurrency=_finite(min(each.window.size for each in controllers), is_count=True),
        gives_up_in=_finite(gives_up_at - now),
        _rates=tuple((cost.get(each.unit, 0), each.available(now), each.interval) for each in rates),
    )


def _finite(number: float, is_count: bool = False) -> Any:
    return None if number == math.inf else int(number) if is_count else number


class _Watch:
    """What is known of a key that may have a long wait."""

    def __init__(self, now: float) -> None:
        self.since = self.look_at = now
        self.quiet_until, self.gap = now, _FIRST_GAP


class WaitWarnings:
    """Watches the keys that have failed or have a far-off permit, for as long as something holds them."""

    def __init__(self, settings: Settings, sink: EffectSink) -> None:
        self._settings, self._sink = settings, sink
        self._watched: dict[KeyQueue, _Watch] = {}
        self.next_look_at, self._looked_at = math.inf, -math.inf

    def watch(self, queue: KeyQueue, now: float) -> None:
        queue = queue.public
        if queue not in self._watched:
            self._watched[queue] = _Watch(now)
            self.next_look_at = min(self.next_look_at, max(now, self._looked_at + _LOOK_EVERY))

    def forget(self, queue: KeyQueue) -> None:
        self._watched.pop(queue, None)

    def note_trouble(self, queue: KeyQueue, has_failed: bool, now: float) -> None:
        """A long pause or an outage is reported at once, while the task that has found it still runs."""
        self.watch(queue, now)
        outage = queue.controller.outage
        is_long = queue.controller.paused_until >= now + LONG_HOLD or (outage and outage.is_down)
        if is_long and (has_failed or queue.size) and now >= self._watched[queue.public].quiet_until:
            self._warn_if_long(queue.public, _own_wait(queue, now), has_failed, now)

    def look(self, now: float) -> None:
        for queue, watch in list(self._watched.items()):
            if watch.look_at <= now:
                wait = wait_of(queue, now)
                if queue.size or queue.first_in_line():
                    self._warn_if_long(queue, wait, 0, now)
                if wait.service is None and not any(each.delayed for each in _with_hidden(queue)):
                    del self._watched[queue]
                watch.look_at = max(now + _LOOK_EVERY, watch.quiet_until)
        self._looked_at = now
        earliest = min((each.look_at for each in self._watched.values()), default=math.inf)
        self.next_look_at = max(earliest, now + _LOOK_EVERY)

    def _warn_if_long(self, queue: KeyQueue, wait: _Wait, running: int, now: float) -> None:
        watch, until = self._watched[queue], wait.until if wait.until < math.inf else now
        if wait.service is not None:
            is_long = wait.state == "down" or until - max(watch.since, wait.service.answered_at) >= LONG_HOLD
            if not is_long or now < watch.quiet_until:
                return
            watch.quiet_until, watch.gap = now + watch.gap, min(3 * watch.gap, _LONGEST_GAP)
        elif wait.state != "limited" or until <= now + LONG_PERMIT_WAIT or queue.has_warned_of_limit:
            return
        else:
            queue.has_warned_of_limit = True
        count = queue.size + running
        tasks = f"{count:,} tasks wait" if count != 1 else "1 task waits"
        if self._settings.is_batch:  # its scheduler may have only some of its jobs
            tasks = f"{count:,} or more jobs wait" if count else "its jobs wait"
        text = key_metrics(queue, [wait], 0, self._settings, now).describe()
        self._sink.effects().warnings.append(Notice(queue.key, f"is {text}; {tasks}"))
