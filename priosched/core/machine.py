"""Every transition of a task.

    add -> SLEEPING -> QUEUED -> STARTING -> RUNNING -> GONE
              ^           ^                   |  |  |
              +-----------+---- retry --------+  |  +-> ABANDONED -> GONE
              +-----------+---- OVERDUE <--------+

SLEEPING and QUEUED tasks count in `size`. From STARTING on a task holds a slot and a place in its
lane's cap, until its function returns. STARTING means that it has been picked, and no thread has
taken it yet. OVERDUE means that its attempt has timed out and a retry may follow. ABANDONED means
that nobody wants the outcome. A task whose last caller leaves is ABANDONED if it runs, else GONE.

Time is an argument. Call `dispatch` after any change, and then collect `effects`.
"""

import math
from collections import deque
from collections.abc import Callable, Container, Hashable, Mapping
from concurrent.futures import CancelledError
from types import MappingProxyType
from typing import Any

from ..errors import Provisional, Requeue, RetryAfter, TaskTimeout
from ..metrics import BATCH, KeyMetrics, Metrics
from ..policy import LONGEST_RETRY_AFTER, MOST_RETRY_AFTERS, Operation, Settings
from .cache import Cache
from .heap import discard
from .lane import Lane
from .ledger import Ledger
from .lending import Loan, doom_deadlocks
from .line import Line
from .task import (
    ABANDONED,
    CANCELLED,
    DONE,
    FAILED,
    GONE,
    OVERDUE,
    QUEUED,
    RUNNING,
    SLEEPING,
    STARTING,
    Caller,
    Extra,
    Failure,
    Task,
)  # fmt: skip

GRACE = 1.0  # how long a signalled attempt has to return, at least


class Machine(Ledger):
    def __init__(
        self,
        settings: Settings,
        hooked: Container[str] = (),
        failure: Callable[[BaseException, object], Failure] = Failure,
    ) -> None:
        super().__init__(settings, hooked, failure)
        self.line = Line(settings, self.release)
        self.cache = Cache(settings, self.line.wakeups, self.release)
        self.serial = 0
        self.size = 0
        self.pending = 0  # slots in use; a borrower has none of its own
        self.running: dict[Task, None] = {}  # STARTING and later
        self.starting: deque[Task] = deque()  # STARTING, but for borrowers
        self.abandoned = 0
        self.loans: dict[Task, Loan] = {}  # by lender, oldest first
        self.suspect = False  # a deadlock may have formed
        self.occupied = 0  # workers that hold no slot but are in a callback; the pool keeps this
        self.stopping = False  # nothing goes back into the line

    def idle(self) -> bool:
        return not self.size and len(self.running) == self.abandoned

    # Arriving

    def add(self, task: Task, now: float) -> None:
        self.scheduled += 1
        task.serial = self.serial = self.serial + 1
        task.born = task.since = now
        extra = task.extra
        if extra is None:
            task.lane = lane = self.line.keyless
            if self.hooked:
                self.emit("queued", task, now)
        elif self._register(task, extra, now):
            task.lane = lane = self.line.lane(extra.key)
        else:
            return
        self.size += 1
        lane.size += 1
        self.line.put(task, now)
        if lane.refused_until > now:
            self._refuse(task, now)

    def _register(self, task: Task, extra: Extra, now: float) -> bool:
        """Take in a task's options, and say whether the task itself has to run."""
        (caller,) = task.callers()
        terms, key = caller._terms, extra.dedupe_key
        task.since += extra.delay
        self.enrol(caller)
        first = self.shared.get(key) if key is not None else None
        if first is not None:
            self.deduped += 1
            (first.more().callers or {})[caller] = None
            caller._task, task.caller = first, None
            self.emit("queued", first, now, caller)
            if task.priority > first.priority:
                self._rerank(first, task.priority, now)
            return False
        self.emit("queued", task, now, caller, delay=extra.delay or None)
        if terms is not None and terms.timeout is not None and terms.born + terms.timeout <= now:
            self._time_out(caller, task, now)
            return False
        if key is not None:
            if self.cache.holds(key, now):
                self.deduped += 1
                self.settle(task, caller, DONE, self.cache.results[key][1], now, copy=True)
                return False
            extra.callers = {caller: None}
            task.caller = None
            self.shared[key] = task
        return True

    def _refuse(self, task: Task, now: float) -> None:
        """Fail a waiting task if it would be due while its key is refused."""
        if task.since < task.lane.refused_until:
            # Rounded, as adding and then subtracting `now` can give a little more than was asked for.
            self._give_up(task, RetryAfter(round(task.lane.refused_until - now, 6)), now)

    # Starting

    def dispatch(self, now: float) -> None:
        """Fill the free slots."""
        line = self.line
        if line.wakeups.entries:
            self._wake_up(now)
        if self.loans:
            self._lend(now, timed_too=False)
        concurrency = self.settings.concurrency
        while self.pending < concurrency and self.size and not line.paused and (task := line.first()):
            self._pick(task, now)
            self.pending += 1
            self.starting.append(task)
        if self.loans:
            self._lend(now, timed_too=True)
            if self.suspect:
                doom_deadlocks(self.loans)
                self.suspect = False

    def _wake_up(self, now: float) -> None:
        line = self.line
        while (node := line.wakeups.due(now)) is not None:
            if isinstance(node, Task):
                line.put(node, now)
            elif isinstance(node, Lane):
                line.review(node, now)
            elif node is line:
                line.review_pause(line, now)
            else:
                self.cache.trim(now)

    def _lend(self, now: float, timed_too: bool) -> None:
        """A task with a time limit borrows only as a last resort, as its lender could not leave it behind."""
        for loan in reversed(self.loans.values()):
            task = loan.caller._task
            if task is None or loan.answered() or (loan.is_timed(task) and not timed_too):
                continue
            if task.state == QUEUED and not self.line.paused and task.lane.opens_at() <= now:
                self._pick(task, now)
                loan.borrower, task.more().loan = task, loan
            elif not timed_too and self.occupied and task in self.starting:  # its thread may be slow to come
                self.starting.remove(task)
                self.pending -= 1
                loan.borrower, task.more().loan = task, loan

    def _pick(self, task: Task, now: float) -> None:
        lane = task.lane
        self.running[task] = None
        lane.queue.remove(task)
        task.state = STARTING
        self.size -= 1
        lane.size -= 1
        lane.running += 1
        lane.unbegun += 1
        if lane is not self.line.direct:
            lane.picked_at = now
            self.line.review(lane, now)

    def _unpick(self, task: Task, now: float) -> None:
        self.starting.remove(task)
        self._vacate(task)
        self._again(task, task.since, now)

    def unpick_threadless(self, now: float) -> None:
        """Put back the tasks that were picked for workers still in a callback."""
        while self.occupied and self.starting and self.pending + self.occupied > self.settings.concurrency:
            self._unpick(self.starting[-1], now)

    def begin(self, task: Task, now: float, worker: str = "") -> None:
        """A thread has taken a task from `starting`, or from its loan."""
        task.state = RUNNING
        task.attempt += 1
        self.queue_time.samples.append(now - task.since)
        task.since = now
        lane, extra = task.lane, task.extra
        lane.unbegun -= 1
        if lane.rated:
            lane.spend(now)
            self.line.review(lane, now)
        if extra is not None and extra.attempt_timeout is not None:
            extra.alarm = self.arm(task, now + extra.attempt_timeout)
        if self.hooked:
            self.emit("sent", task, now, worker=worker)

    def lend(self, lender: Task, caller: Caller) -> Loan:
        """Offer a running task's slot to the task of `caller`. The lender removes it from `loans`."""
        loan = self.loans[lender] = Loan(lender, caller)
        self.suspect = True
        return loan

    # Ending

    def finish(
        self, task: Task, value: Any, error: BaseException | None, backoff: float | None, now: float
    ) -> None:
        """A task's function has returned or raised. `backoff` is None if the error is not to be retried."""
        samples = self.run_time.samples
        samples.append(now - task.since)
        if len(samples) >= BATCH:
            self.run_time.fold()
            self.queue_time.fold()
        lane, state, extra = task.lane, task.state, task.extra
        signalled = extra is not None and extra.signalled_at is not None
        self._vacate(task)
        if error is not None and isinstance(error, RetryAfter) and lane is not self.line.keyless:
            self._throttle(lane, error.seconds, now)
        if state == ABANDONED:
            self.abandoned -= 1
            self._clear(task)
        elif state == OVERDUE:
            retry_at = task.more().retry_at
            self._again(task, math.inf if retry_at is None else max(retry_at, now), now)
        elif error is None:
            if extra is None and task.caller is not None:
                self.settle(task, task.caller, DONE, value, now)
            else:
                self._succeed(task, value, now)
        elif signalled and isinstance(error, CancelledError):
            self.end(task, CANCELLED, None, now)
        else:
            self._failed(task, error, backoff, now)
        if lane is not self.line.direct:
            self.line.review(lane, now)

    def _vacate(self, task: Task) -> None:
        """Give back what `_pick` and `begin` took."""
        del self.running[task]
        if task.state == STARTING:
            task.lane.unbegun -= 1
        task.state = GONE
        task.lane.running -= 1
        extra = task.extra
        if extra is None or extra.loan is None:
            self.pending -= 1
        else:
            extra.loan.borrower = None
        if extra is not None:
            self.disarm(extra.alarm)
            if extra.handle is not None:
                self.release(extra.handle)
            extra.loan = extra.handle = extra.signalled_at = None

    def _succeed(self, task: Task, value: object, now: float) -> None:
        key = task.more().dedupe_key
        keep = key is not None and self.settings.dedupe_ttl > 0
        if keep and (not isinstance(task.fn, Operation) or task.fn.cacheable):
            self.cache.add(key, value, now)
        self.end(task, DONE, value, now, copy=keep)

    def _throttle(self, lane: Lane, seconds: float, now: float) -> None:
        for task in [task for task in self.starting if task.lane is lane]:
            self._unpick(task, now)
        if seconds <= LONGEST_RETRY_AFTER:
            lane.paused_until = max(lane.paused_until, now + seconds)
            return
        lane.refused_until = max(lane.refused_until, now + seconds)
        for task in self.line.tasks(lane):
            self._refuse(task, now)

    def _failed(self, task: Task, error: BaseException, backoff: float | None, now: float) -> None:
        extra = task.more()
        wait = backoff
        if isinstance(error, Requeue):
            if self.stopping:
                return self.end(task, CANCELLED, None, now)
            wait = backoff = 0.0
        elif isinstance(error, RetryAfter):
            extra.retry_afters += 1
            if extra.retry_afters > MOST_RETRY_AFTERS or error.seconds > LONGEST_RETRY_AFTER:
                backoff = None
            elif backoff is not None:
                backoff = error.seconds
                wait = backoff if extra.key is None else 0.0  # a key's pause does the waiting
        else:
            extra.failures += 1
        if backoff is None or wait is None or self.stopping:
            return self._give_up(task, error, now)
        self.retried += 1
        self.emit("retry", task, now, error=error, delay=backoff)
        if isinstance(error, Requeue):
            self.release(extra.key)
            extra.key = error.key
            task.lane = self.line.lane(error.key)
        self._again(task, now + wait, now)

    def _again(self, task: Task, at: float, now: float) -> None:
        self.suspect = True
        self.size += 1
        task.lane.size += 1
        task.since = at
        self.line.put(task, now)
        if task.lane.refused_until > now:
            self._refuse(task, now)

    def _give_up(self, task: Task, error: BaseException, now: float) -> None:
        if isinstance(error, Provisional):
            self.end(task, DONE, error.result, now)
        else:
            self.end(task, FAILED, self.failure(task, error), now)

    def end(self, task: Task, status: int, value: object, now: float, copy: bool = False) -> None:
        """Give every caller of a task the same outcome, in whatever state the task is."""
        callers = task.callers()
        for caller in callers:
            self.settle(task, caller, status, value, now, copy or len(callers) > 1)
        self.release(callers)
        self._withdraw(task, now)

    def leave(self, caller: Caller, task: Task, status: int, value: object, now: float) -> None:
        """Settle one caller. The task goes on if it has another."""
        self.settle(task, caller, status, value, now)
        self.release(caller)
        if task.extra is None or not task.extra.callers:
            self._withdraw(task, now)

    def _withdraw(self, task: Task, now: float) -> None:
        """Stop a task that has no caller left."""
        extra, state = task.extra, task.state
        if extra is not None and extra.callers is not None:
            discard(self.shared, extra.dedupe_key)
        if state >= RUNNING:
            task.state = ABANDONED
            self.abandoned += 1
            self.disarm(task.more().alarm)
            return self.signal(task, now)
        if state == STARTING:
            if extra is None or extra.loan is None:
                self.starting.remove(task)
            self._vacate(task)
        elif state != GONE:
            (task.lane.queue if state == QUEUED else self.line.wakeups).remove(task)
            task.state = GONE
            self.size -= 1
            task.lane.size -= 1
        if state != GONE and task.lane is not self.line.direct:
            self.line.review(task.lane, now)
        self._clear(task)

    def _clear(self, task: Task) -> None:
        """Empty a task that is GONE, since a blank entry may keep it."""
        self.release((task.fn, task.args, task.kwargs, task.context, task.extra))
        task.fn = task.kwargs = task.context = task.extra = None
        task.args = ()

    # Time limits

    def expire(self, now: float) -> list[tuple[Task, BaseException]]:
        """Act on the time limits that have passed. Call `rule` on each timed-out attempt returned."""
        overdue: list[tuple[Task, BaseException]] = []
        while (alarm := self.deadlines.due(now)) is not None:
            subject = alarm.subject
            self.disarm(alarm)
            if isinstance(subject, Caller):
                assert subject._task is not None
                self._time_out(subject, subject._task, now)
            elif subject.state == OVERDUE:
                self._give_up(subject, subject.extra.error, now)
            else:
                extra = subject.extra
                kind = subject.fn.timeout_error if isinstance(subject.fn, Operation) else TaskTimeout
                self.release(extra.error)
                extra.error = kind.__new__(kind)
                extra.error.args = (
                    f"attempt {subject.attempt} passed its limit of {extra.attempt_timeout:g} s",
                )
                extra.retry_at = None
                subject.state = OVERDUE
                self.signal(subject, now)
                overdue.append((subject, extra.error))
        return overdue

    def _time_out(self, caller: Caller, task: Task, now: float) -> None:
        assert caller._terms is not None
        error = TaskTimeout(f"the task passed its total_timeout of {caller._terms.timeout:g} s")
        self.leave(caller, task, FAILED, self.failure(task, error), now)

    def rule(self, task: Task, error: BaseException, backoff: float | None, now: float) -> None:
        """Say whether a timed-out attempt is retried. If it has returned, it sleeps until this is said."""
        if task.state not in (OVERDUE, SLEEPING):
            return
        if backoff is None or self.stopping:
            return self._give_up(task, error, now)
        extra = task.more()
        extra.failures += 1
        self.retried += 1
        self.emit("retry", task, now, error=error, delay=backoff)
        if extra.signalled_at is None:
            task.since = now + backoff
            self.line.put(task, now)
            if task.lane.refused_until > now:
                self._refuse(task, now)
        else:
            extra.retry_at = now + backoff
            extra.alarm = self.arm(task, max(extra.retry_at, extra.signalled_at + GRACE))

    def signal(self, task: Task, now: float) -> None:
        """Ask a task that holds a slot to stop."""
        extra = task.more()
        if extra.signalled_at is None:
            extra.signalled_at = now
            if extra.handle is not None:
                self.later().handles.append(extra.handle)

    def next_alarm(self) -> float:
        """When `expire` or `dispatch` will next have something to do unasked."""
        wakeups, deadlines = self.line.wakeups.entries, self.deadlines.entries
        return min(wakeups[0][0] if wakeups else math.inf, deadlines[0][0] if deadlines else math.inf)

    # Steering

    def cancel(self, caller: Caller, running_too: bool, now: float) -> bool:
        task = caller._task
        if task is None or (not running_too and task.state in (STARTING, RUNNING)):
            return False
        self.leave(caller, task, CANCELLED, None, now)
        return True

    def cancel_waiting(self, now: float, only_held: bool = False) -> None:
        """Cancel all that waits, or what waits in a pause with no end."""
        self.unpick_threadless(now)
        overdue = [task for task in self.running if task.state == OVERDUE]
        for task in reversed(self.line.tasks() + overdue):  # leaves first: they need no sifting
            if not only_held or self.line.held or task.lane.held:
                self.end(task, CANCELLED, None, now)

    def pause(self, key: Hashable, seconds: float | None, now: float) -> None:
        self.unpick_threadless(now)
        self.line.pause(key, seconds, now)

    def reprioritize(self, caller: Caller, priority: float, now: float) -> bool:
        task = caller._task
        if task is None or task.state in (STARTING, RUNNING):
            return False
        if caller._terms is not None:
            caller._terms.priority = priority
        if priority < task.priority:
            others = (other._terms.priority for other in task.callers() if other._terms is not None)
            priority = max(others, default=priority)
        self._rerank(task, priority, now)
        return True

    def _rerank(self, task: Task, priority: float, now: float) -> None:
        task.priority = priority
        if task.state == QUEUED:
            task.more()  # so that it is cleared at its end, for its old entry may outlive it
            self.line.put(task, now)

    def configure(self, changes: Mapping[str, Any], now: float) -> None:
        self.cache.trim(now)
        self.release(self.settings.retry)
        self.settings.update(changes)
        self.line.apply_limits(None if "default_limit" in changes else iter(changes.get("limits", ())), now)
        self.cache.trim(now)
        self.suspect = True

    def metrics(self, now: float) -> Metrics:
        keys = {
            key: KeyMetrics(
                lane.size, lane.running, max(0, lane.tokens(now) - lane.unbegun) if lane.rated else None
            )
            for key, lane in self.line.lanes.items()
        }
        _, completed, failed, cancelled = self.outcomes
        return Metrics(
            self.size, self.pending, self.scheduled, completed, failed, cancelled, self.retried, self.deduped,
            self.queue_time.snapshot(), self.run_time.snapshot(), self.total_time.snapshot(),
            MappingProxyType(keys),
        )  # fmt: skip
