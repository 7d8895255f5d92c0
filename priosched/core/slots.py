"""Who holds the scheduler's slots.

A slot is held by a task from its assignment until its function returns, and then by the same worker for as
long as that runs the task's callbacks. There are two exceptions. A task that a worker waits for may borrow
that worker's slot. And with `max_abandoned`, a task that ignores its signal to stop gives its slot up.
"""

import math
from collections import Counter, deque
from collections.abc import Container
from typing import Any

from ..events import task_name
from ..policy import is_urgent
from .ready_queue import ReadyQueue
from .store_gate import StoreGate
from .task import ABANDONED, ASSIGNED, DELAYED, INACTIVE, ON_A_THREAD, QUEUED, RUNNING, Subscriber, Task

_MAX_NAMED = 5  # the most tasks that a warning names


class NestedWait:
    """A worker that is blocked on a future, and offers its slot to that future's task."""

    def __init__(self, waiter: Task | None, awaited: Subscriber, latch: Any) -> None:
        self.waiter = waiter  # None if the worker is in a callback
        self.awaited = awaited
        self.latch = latch  # what the pool needs to wake the worker
        self.borrower: Task | None = None  # the awaited task, while it has the slot
        self.is_deadlocked = False


class Slots:
    """Gives free slots to the most urgent tasks that may start, and takes them back."""

    def __init__(self, ready: ReadyQueue, gate: StoreGate | None) -> None:
        self._settings, self._sink, self._ready, self._gate = ready.settings, ready.sink, ready, gate
        self.next_loan_at = math.inf  # when the limits of an awaited task will let it borrow a slot
        self.tasks: dict[Task, None] = {}  # every task that is ASSIGNED or on a thread
        self.assigned: deque[Task] = deque()  # the ASSIGNED ones, in the order in which threads take them
        self._in_use = 0
        self._held_for_callbacks = 0
        self.waits: dict[NestedWait, None] = {}  # oldest first
        self._lent: dict[Task, NestedWait] = {}  # by borrower
        self._may_be_deadlocked = False
        self._unresponsive: dict[Task, None] = {}  # tasks that have ignored their signal and keep their slot
        self._evicted: dict[Task, None] = {}  # such tasks that have had to give it up
        self._has_warned = False

    def fill(self, now: float) -> int:
        """Assign every task that may start now, and return how many have yet to be taken by a thread."""
        if self._unresponsive:
            self._evict(now)
        if self.waits:
            self._lend(now, outranked_too=False)
        ready, settings = self._ready, self._settings
        while ready.size and self._in_use < settings.concurrency:
            free = settings.concurrency - self._in_use
            if (gate := self._gate) is not None and (free := free - gate.kept_slots) <= 0:
                break
            if (task := ready.peek(now, free <= settings.reserve)) is None:
                break
            if gate is not None and gate.is_needed(task):
                gate.ask(task, True, now)
            else:
                self._assign(task, now)
        if self.waits:
            self._lend(now, outranked_too=True)
            if self._may_be_deadlocked:
                self._break_deadlocks()
        return len(self.assigned)

    def assign_paid(self, now: float, task: Task, has_kept_slot: bool) -> bool:
        """Assign a task whose permits the store has granted. False if it cannot have a slot after all."""
        offers = (wait for wait in self.waits if wait.awaited._task is task and self._offers_a_slot(wait))
        if has_kept_slot and self._in_use < self._settings.concurrency:
            self._assign(task, now)
        elif (lender := next(offers, None)) is not None:
            self._assign(task, now, lender)
        return task.state is ASSIGNED

    def _assign(self, task: Task, now: float, lender: NestedWait | None = None) -> None:
        self.tasks[task] = None
        task.queue.active += 1
        if task.state is QUEUED:
            self._ready.admit(task, now)
        else:  # it was set aside, and has been admitted
            self._ready.remove(task, now)
        task.state = ASSIGNED
        if lender is None:
            self._in_use += 1
            self.assigned.append(task)
        else:
            task.ensure_attempt()
            lender.borrower, self._lent[task] = task, lender
            self.assigned.appendleft(task)

    def assign_if_free(self, task: Task) -> bool:
        """Give a new plain task a slot without queueing it first, if that is where `fill` would put it."""
        settings = self._settings
        if self._in_use + settings.reserve >= settings.concurrency or not self._ready.can_be_bypassed():
            return False
        self.tasks[task] = None
        task.state = ASSIGNED
        task.queue.active += 1
        self._in_use += 1
        self.assigned.append(task)
        return True

    def vacate(self, task: Task) -> None:
        """Take back a task's slot and its place in its key's cap. The caller is to `reindex` the key."""
        del self.tasks[task]
        if self.waits:  # a generator that is inside `slot` may outlive the task that has entered it
            for wait in [wait for wait in self.waits if wait.waiter is task]:
                self._remove_wait(wait)
        queue = task.queue
        is_in_cap = not queue.is_bypassed
        queue.active -= 1
        # A task that has borrowed a slot or been signalled always has an attempt state.
        if task.attempt is None or self._holds_own_slot(task):
            self._in_use -= 1
        elif task in self._lent:
            self._lent.pop(task).borrower = None
        else:
            del self._evicted[task]
            is_in_cap = False
        if self._unresponsive:
            self._unresponsive.pop(task, None)
        if task.state is ASSIGNED:
            self.assigned.remove(task)
            if is_in_cap:
                queue.withdraw(task.cost, task.starts)
        elif is_in_cap:
            queue.release(task.starts)
        task.state = INACTIVE

    def _holds_own_slot(self, task: Task) -> bool:
        return task not in self._lent and task not in self._evicted

    def hold_for_callbacks(self) -> None:
        self._held_for_callbacks += 1
        self._in_use += 1

    def release_from_callbacks(self) -> None:
        self._held_for_callbacks -= 1
        self._in_use -= 1

    def count_running(self) -> int:
        """How many slots tasks are using. A waiter and the task that has borrowed its slot count as one."""
        lent_by_callbacks = sum(wait.waiter is None for wait in self._lent.values())
        return self._in_use - self._held_for_callbacks + lent_by_callbacks

    def are_idle(self) -> bool:
        """Whether nothing runs that anybody would wait for."""
        return not self._held_for_callbacks and all(task.state is ABANDONED for task in self.tasks)

    def are_all_waiting(self) -> bool:
        """Whether every task and callback that anybody would wait for is itself blocked on a future."""
        waiters = [wait.waiter for wait in self.waits if wait.awaited._task is not None]
        if waiters.count(None) < self._held_for_callbacks:
            return False
        return {task for task in self.tasks if task.state is not ABANDONED} <= set(waiters)

    def has_idle_slot(self) -> bool:
        return self._in_use + (self._gate.kept_slots if self._gate else 0) < self._settings.concurrency

    def running_subscribers(self) -> list[Subscriber]:
        running = (task for task in self.tasks if task.state in (ASSIGNED, RUNNING))
        return [subscriber for task in running for subscriber in task.subscribers()]

    def counted_in_caps(self) -> list[Task]:
        """The tasks that count against their keys' caps."""
        return [task for task in self.tasks if task not in self._evicted]

    # Nested waits

    def begin_wait(self, wait: NestedWait, now: float) -> None:
        self.waits[wait] = None
        self._may_be_deadlocked = True
        self._count_in_flight(wait.waiter, False, now)

    def _count_in_flight(self, task: Task | None, is_in_flight: bool, now: float) -> None:
        """A task that waits for another is no load on its service, and must leave room for that other."""
        if task is not None and task.starts and task not in self._evicted:
            for start in task.starts:
                in_flight = start.controller.in_flight
                (in_flight.add if is_in_flight else in_flight.discard)(start)
            self._ready.keys.reindex(task.queue, now)

    def end_wait(self, wait: NestedWait, now: float) -> None:
        if wait in self.waits:
            self._remove_wait(wait)
            self._count_in_flight(wait.waiter, True, now)

    def _remove_wait(self, wait: NestedWait) -> None:
        del self.waits[wait]
        self.next_loan_at = math.inf
        if wait.borrower is not None:
            self._end_loan(wait)

    def _end_loan(self, wait: NestedWait) -> None:
        """End a loan while the borrower still runs. The borrower then counts as having its own slot."""
        assert wait.borrower is not None
        del self._lent[wait.borrower]
        self._in_use += 1
        wait.borrower = None

    def request_deadlock_check(self) -> None:
        """Have the next `fill` look for deadlocks, after a change that may have caused one."""
        self._may_be_deadlocked = bool(self.waits)

    def awaited_beyond(self, free_threads: int) -> list[Task]:
        """The awaited, assigned tasks that none of so many free threads is going to take."""
        awaited = {wait.awaited._task for wait in self.waits}
        return [task for task in list(self.assigned)[free_threads:] if task in awaited] if awaited else []

    def _lend(self, now: float, outranked_too: bool) -> None:
        """Start the awaited tasks that may start.

        `fill` calls this twice. A task that would take a permit from a more urgent one is left for the second
        call, by which time the more urgent one has had the chance of a free slot.
        """
        self._ready.promote_due(now)
        self.next_loan_at = math.inf
        offers = [wait for wait in reversed(self.waits) if self._offers_a_slot(wait)]
        # More slots than `concurrency` can be in use: a waiter goes on while its borrower still runs, or runs
        # its callbacks. Then no slot is lent until the number of tasks and callbacks at work is below it
        # again.
        at_work = self._in_use - len(offers)
        for wait in offers:
            task, gate = wait.awaited._task, self._gate
            if at_work >= self._settings.concurrency or task is None or task.state is not QUEUED:
                continue
            if (at := math.inf if self._ready.is_paused else self._ready.keys.start_time(task)) > now:
                self.next_loan_at = min(self.next_loan_at, at)
            elif not outranked_too and self._ready.keys.is_outranked(task):
                continue
            elif gate is not None and gate.is_needed(task):
                gate.ask(task, False, now)
            else:
                self._assign(task, now, wait)
                at_work += 1

    def _offers_a_slot(self, wait: NestedWait) -> bool:
        is_over = wait.is_deadlocked or wait.awaited._task is None
        return not is_over and wait.borrower is None and wait.waiter not in self._evicted

    def _break_deadlocks(self) -> None:
        for wait in _find_deadlocks(list(self.waits), self._evicted):
            self._sink.effects().deadlocked.append(wait)
            wait.is_deadlocked = True
        self._may_be_deadlocked = False

    # Tasks that ignore their signal

    def note_unresponsive(self, task: Task) -> None:
        self._unresponsive[task] = None

    def _evict(self, now: float) -> None:
        while self._unresponsive and len(self._evicted) < self._settings.max_abandoned:
            task = next(iter(self._unresponsive))
            for wait in [wait for wait in self._lent.values() if task in (wait.borrower, wait.waiter)]:
                self._end_loan(wait)
            self._evicted[task] = None
            del self._unresponsive[task]
            self._in_use -= 1
            if not task.queue.is_bypassed:
                task.queue.release(task.starts)
                self._ready.keys.reindex(task.queue, now)
        is_blocked = self._ready.size and len(self._unresponsive) >= self._settings.concurrency
        if is_blocked and not self._has_warned:
            self._warn_of_blocked_slots()

    def _warn_of_blocked_slots(self) -> None:
        names = list(dict.fromkeys(task_name(task.fn) for task in self._unresponsive))
        self._sink.effects().warnings.append(
            f"every slot is held by a task that has ignored its cancel or time limit "
            f"({', '.join(names[:_MAX_NAMED])}), so no other task can start. Give those calls a timeout of "
            f"their own, or raise max_abandoned (now {self._settings.max_abandoned}) to have them replaced."
        )
        self._has_warned = True

    def recover(self) -> None:
        """Keep the tasks that are on a thread, and count their slots again. The others are queued again."""
        self.tasks = {task: None for task in self.tasks if task.state in ON_A_THREAD}
        self.assigned.clear()
        for wait in self.waits:
            if wait.borrower not in self.tasks or wait.borrower in self._evicted:
                wait.borrower = None
        self._lent = {wait.borrower: wait for wait in self.waits if wait.borrower is not None}
        self._unresponsive = {task: None for task in self._unresponsive if task not in self._evicted}
        for task in self.tasks:
            task.queue.active += 1
        for task in self.tasks.keys() - self._evicted - {wait.waiter for wait in self.waits}:
            for start in task.starts:
                start.controller.in_flight.add(start)
        self._in_use = self._held_for_callbacks + sum(map(self._holds_own_slot, self.tasks))
        self.request_deadlock_check()


def _find_deadlocks(waits: list[NestedWait], evicted: Container[Task]) -> list[NestedWait]:
    """The waits that must fail so that the others can end. `waits` are oldest first, and the newest fail.

    A waiter is stuck if it waits for a stuck waiter, or for a task of a key whose cap stuck waiters fill.
    No task can wait for a callback, so callbacks cannot be part of a cycle.
    """
    stuck = {wait.waiter: wait for wait in reversed(waits) if wait.waiter and not wait.is_deadlocked}
    places_held = Counter(queue for task in stuck if task not in evicted for queue in task.queue.limiting)

    def can_end(task: Task | None) -> bool:
        if task is not None and task.state in (DELAYED, QUEUED):
            urgent = is_urgent(task.priority)
            return all(places_held[queue] < queue.limiter.caps[urgent] for queue in task.queue.limiting)
        return task not in stuck

    def set_free(waiter: Task) -> NestedWait:
        if waiter not in evicted:
            places_held.subtract(waiter.queue.limiting)
        return stuck.pop(waiter)

    deadlocked = []
    while stuck:
        before = len(stuck)
        for waiter, wait in list(stuck.items()):
            if can_end(wait.awaited._task):
                set_free(waiter)
        if len(stuck) == before:
            deadlocked.append(set_free(next(iter(stuck))))
    return deadlocked
