"""The lock around the core. Every change is decided under it, and acted on after it."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.thread import BrokenThreadPool
from time import monotonic, sleep
from typing import Any, TypeVar

from ..core.ledger import Effects
from ..core.machine import Machine
from ..core.repair import repair
from ..core.task import CANCELLED, FAILED, RUNNING, Caller, Task
from ..errors import DeadlockError
from ..metrics import Metrics
from ..policy import Operation, Settings
from .attempt import local
from .effects import Hooks, perform
from .future import TaskFuture
from .lobby import Lobby, Ticket
from .log import LoggedFailure
from .timer import Courier, Timer
from .worker import Crew

T = TypeVar("T")
Action = Callable[[Any, float], Any]  # runs under the lock, on a subject and the time
REENTERED = object()
_NAPS = (1e-5, 1e-5, 1e-4, 1e-4, 2e-4, 4e-4, 1e-3, 2e-3)


class Pool:
    def __init__(self, settings: Settings, name: str, initializer: Callable[[], object] | None) -> None:
        self.settings = settings
        self.name = name
        self.initializer = initializer
        self.hooks = Hooks()
        self.reset()

    def reset(self) -> None:
        """Start with no task and no thread."""
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.busy = False  # a transition is under way
        self.torn = False  # one was cut short, and so was the repair
        self.deferred: deque[tuple[Action, Any]] = deque()  # calls that interrupted one
        self.core = Machine(self.settings, self.hooks.by_event, LoggedFailure)
        self.crew, self.timer, self.courier, self.lobby = Crew(self), Timer(self), Courier(self), Lobby(self)
        self.admit = self.lobby.admit
        self.waiting: dict[object, Callable[[], bool]] = {}  # what the threads in `changed` wait for
        self.helpers = 0  # workers that wait in a callback
        self.closed = False  # only its own threads may add tasks
        self.draining = False  # nobody outside is going to resume a pause
        self.failing = False  # so cancel its tasks, rather than lift it
        self.finished = False  # closed and drained, so the threads leave
        self.broken: str | None = None
        self.hooks.delivering.clear()

    # The lock

    def acquire_politely(self) -> None:
        """Take a busy lock, napping before blocking. Not for the main thread, where Ctrl-C could leak it.

        A thread that blocks gets the lock while it has no GIL, so the next one blocks too, and from
        then on every task costs a context switch.
        """
        for nap in _NAPS:
            sleep(nap)
            if self.lock.acquire(False):
                return
        self.lock.acquire()

    def _give_way(self) -> None:
        """The same, as far as it is safe on any thread: nap while a transition is under way."""
        for nap in _NAPS:
            sleep(nap)
            if not self.busy:
                return

    def reentered(self) -> bool:
        """Whether this is a signal handler or a finalizer that interrupted a transition."""
        return self.holding(lambda: self.busy)

    def holding(self, function: Callable[[], T]) -> T:
        """Call `function` under the lock, on any thread."""
        entered = False
        try:
            with self.lock:
                entered = True
                return function()
        finally:
            if not entered:
                self._release_if_leaked()

    def _release_if_leaked(self) -> None:
        """From Python 3.14, Ctrl-C can land between `__enter__` and its block, and `__exit__` is skipped."""
        if self.lock._is_owned():  # type: ignore[attr-defined]
            self.lock.release()

    def call(self, action: Action, subject: Any = None, relay: bool = False) -> Any:
        """Run one transition and its effects. With `relay`, the callback thread gets the effects."""
        if self.busy:
            self._give_way()
        core, effects, entered = self.core, None, False
        try:
            with self.lock:
                entered = True
                if self.busy:
                    return REENTERED
                try:
                    self.busy = True
                    if self.torn:
                        self.repair()
                    now = monotonic()
                    answer = action(subject, now)
                    self.advance(now)
                    if relay and core.effects is not None:
                        self.courier.relay(core.effects, now)
                        core.effects = None
                    self.notify(now)
                    effects, core.effects = core.effects, None
                except BaseException:
                    self.torn = True
                    self.repair()
                    raise
                finally:
                    self.busy = False
            if effects is not None:
                perform(effects, self.hooks)
            return answer
        except BaseException:
            if not entered:
                self._release_if_leaked()
            if effects is not None:
                self.post(self.courier.relay, effects)
            raise
        finally:
            if self.deferred:
                self.run_deferred(relay)

    def post(self, action: Action, subject: Any = None) -> Any:
        """Like `call`; but a call that interrupted a transition runs just after it, and gets no answer."""
        answer = self.call(action, subject)
        if answer is REENTERED:
            self.deferred.append((action, subject))
            return None
        return answer

    def run_deferred(self, relay: bool = False) -> None:
        while call := self.holding(
            lambda: self.deferred.popleft() if self.deferred and not self.busy else None
        ):
            self.call(*call, relay)

    def advance(self, now: float) -> None:
        """Start what may start."""
        core = self.core
        if core.pending < self.settings.concurrency or core.loans:
            core.dispatch(now)
        if self.lobby.tickets.entries:
            self.lobby.let_in(now)
        if self.draining and (core.line.held or core.line.held_lanes) and self._stalled():
            self._end_holds(now)

    def notify(self, now: float) -> None:
        """Wake the threads that have something to do."""
        core, crew = self.core, self.crew
        if (
            core.starting
            and not crew.ringing
            and (crew.idle or len(crew.workers) < self.settings.concurrency)
        ):
            crew.staff()
        if (core.line.wakeups.entries or core.deadlines.entries) and not self.finished:
            at = core.next_alarm()
            if at < self.timer.wakes_at:
                self.timer.set(at, now)
        if core.size and not (core.loans or self.helpers):
            return
        if self.closed and not self.finished and self.idle():
            self.finished = True
            self._dismiss()
        for ready in self.waiting.values():
            if ready():
                self.changed.notify_all()
                break

    def _dismiss(self) -> None:
        self.crew.ring_all()
        self.timer.inbox.put(None)
        self.courier.inbox.put(None)

    def repair(self) -> None:
        now = monotonic()
        repair(self.core, now)
        self.crew.repair()
        self.lobby.repair()
        self.timer.wakes_at = math.inf
        self.advance(now)
        effects, self.core.effects = self.core.effects, None
        if effects is not None:
            self.courier.relay(effects, now)
        self.notify(now)
        if self.finished:
            self._dismiss()
        self.torn = False

    def wait_until(self, ready: Callable[[], bool], timeout: float | None = None) -> bool:
        """Wait for something that changes only in a transition."""

        # A signal handler can make the change just as the main thread begins to wait, so it looks again.
        on_main_thread = threading.current_thread() is threading.main_thread()
        longest = 0.25 if on_main_thread else threading.TIMEOUT_MAX / 2
        deadline, token = math.inf if timeout is None else monotonic() + timeout, object()

        def wait() -> bool:
            try:
                self.waiting[token] = ready
                while not ready():
                    if (left := deadline - monotonic()) <= 0:
                        return False
                    self.changed.wait(min(left, longest))
                return True
            finally:
                self.waiting.pop(token, None)

        return self.holding(wait)

    # Tasks

    def add(self, task: Task) -> None:
        answer = self.call(self.admit, task)
        if answer is not None:
            self._not_admitted(task, answer)

    def _not_admitted(self, task: Task, answer: Any) -> None:
        if answer is REENTERED:
            self.deferred.append((self._admit_late, task))
            return
        if isinstance(answer, Ticket):
            try:
                if not answer.wait():
                    self.call(self.lobby.answer, answer)  # to fail as any task does that is out of time
            except BaseException:
                self.call(self.lobby.withdraw, answer)
                raise
            answer = answer.refusal
        if answer is not None:
            task.caller = None
            raise answer

    def _admit_late(self, task: Task, now: float) -> None:
        """Admit a task whose caller has gone, and so can be neither blocked nor told."""
        answer = self.admit(task, now)
        if isinstance(answer, Ticket):
            self.lobby.answer(answer, now)
        elif answer is not None:
            self.core.scheduled += 1
            task.born, task.serial = now, 0
            task.callers()[0]._terms = None
            self.core.end(task, FAILED, self.core.failure(task, answer), now)

    def find(self, id_or_future: Any) -> Caller | None:
        if not isinstance(id_or_future, Future):
            return self.core.ids.get(id_or_future)
        return id_or_future if isinstance(id_or_future, TaskFuture) and id_or_future._pool is self else None

    def cancel(self, id_or_future: Any, running_too: bool) -> bool:
        def cancel(_: None, now: float) -> bool:
            caller = self.find(id_or_future)
            return caller is not None and self.core.cancel(caller, running_too, now)

        return bool(self.post(cancel))

    def metrics(self) -> Metrics:
        metrics: Metrics = self.call(lambda _, now: self.core.metrics(now))
        return self.core.metrics(monotonic()) if metrics is REENTERED else metrics

    def is_held(self) -> bool:
        return self.core.line.held or bool(self.core.line.held_lanes)

    def fail_all(self, error: BaseException, now: float) -> None:
        for task in [*self.core.starting, *self.core.line.tasks()]:
            self.core.end(task, FAILED, self.core.failure(task, error), now)

    def break_down(self, cause: BaseException, now: float) -> None:
        self.broken = "A thread initializer failed, the thread pool is not usable anymore"
        self.closed = self.core.stopping = True
        error = BrokenThreadPool(self.broken)
        error.__cause__ = cause
        self.fail_all(error, now)

    # The end

    def idle(self) -> bool:
        return self.core.idle() and not (self.core.occupied or self.helpers or self.courier.owed)

    def join(self, timeout: float | None) -> bool:
        if local.pool is self or self.reentered():
            raise DeadlockError("a task or a callback cannot wait for its own scheduler to be idle")
        return self.wait_until(self.idle, timeout)

    def drain(self, failing: bool, now: float) -> None:
        """See that what was accepted comes to an end with no more help from outside."""
        if not self.draining or failing:
            self.draining, self.failing = True, failing or self.failing
            self._end_holds(now)

    def _stalled(self) -> bool:
        """Whether a pause with no end holds tasks back, and no task is left to resume it."""
        core, line = self.core, self.core.line
        if not core.size or core.stopping or core.occupied or self.courier.owed:
            return False
        moving = (task for task in core.running if task not in core.loans and task.callers())
        return not any(moving) and (line.held or any(lane.size for lane in line.held_lanes))

    def _end_holds(self, now: float) -> None:
        line = self.core.line
        if not self.failing:
            line.lift_holds(now)
        elif line.held or line.held_lanes:
            self.core.cancel_waiting(now, only_held=True)
        self.core.dispatch(now)

    def close(self, *, failing: bool = False, cancel: bool = False) -> None:
        def close(_: None, now: float) -> None:
            self.closed = True
            if cancel:
                self.core.stopping = True
                self.core.cancel_waiting(now)
                self._spare_wait(now)
            self.drain(failing, now)

        self.post(close)

    def _spare_wait(self, now: float) -> None:
        """Leave the futures in `wait()` to the callback thread: this may be a signal handler inside it."""
        effects, theirs = self.core.effects, Effects()
        if effects is not None:
            theirs.settled = [future for future in effects.settled if future._seen_by_wait is not None]
            if theirs.settled:
                self.courier.relay(theirs, now)
                effects.settled = [future for future in effects.settled if future._seen_by_wait is None]

    def interrupt(self, abandon: bool) -> None:
        """Ctrl-C: signal what runs and cancel what waits. With `abandon`, wait for nothing any more."""

        def signal(_: None, now: float) -> None:
            core = self.core
            self.closed = core.stopping = True
            core.line.pause(None, None, now)  # nothing starts before `close` has cancelled it
            for task in list(core.running):
                hopeless = abandon or (isinstance(task.fn, Operation) and task.fn.abandon_on_interrupt)
                if task.state < RUNNING or (hopeless and task.callers()):
                    core.end(task, CANCELLED, None, now)
                else:
                    core.signal(task, now)

        self.post(signal)
        self.close(cancel=True)

    def wait_for_threads(self) -> None:
        """After `close`: wait for the work, and for every thread that is not in an abandoned task."""
        if local.pool is self:
            raise DeadlockError("a task or a callback cannot wait for its own scheduler to shut down")
        if self.reentered():
            return  # the transition that this handler interrupted cannot go on until it returns
        self.wait_until(lambda: self.finished)
        for thread in self.holding(self._threads):
            thread.join()

    def _threads(self) -> list[threading.Thread]:
        workers = [worker.thread for worker in self.crew.workers if not worker.is_stuck()]
        return [thread for thread in (*workers, self.timer.thread, self.courier.thread) if thread is not None]
