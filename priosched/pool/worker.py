"""The worker threads: starting and waking them, their loop, and what they do while a task waits."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any

from ..core.lending import Loan
from ..core.task import ABANDONED, Caller, Task
from ..errors import DeadlockError
from .attempt import local
from .effects import has_user_code, perform
from .log import report
from .running import Outcome, run
from .thread import OwnThread

if TYPE_CHECKING:
    from .pool import Pool

_STACK_RESERVE = 60  # frames that the scheduler's own code may need


def _need_stack(frames: int) -> None:
    """Raise RecursionError here, rather than in the middle of a transition."""
    if frames:
        _need_stack(frames - 1)


class Crew:
    """The workers of one pool. Use it under the lock.

    Idle workers are woken one at a time, each waking the next if a task is still untaken. Waking one
    for every task would spend the time on context switches.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.workers: dict[Worker, None] = {}
        self.bell: SimpleQueue[None] = SimpleQueue()  # idle workers wait on it; a ring too many is harmless
        self.ringing = False
        self.idle = 0
        self.fresh = 0  # started, and not yet asking for work
        self.hired = 0

    def staff(self) -> None:
        """See that a thread comes for each task in `starting`."""
        pool = self.pool
        if self.idle and not self.ringing:
            self.ringing = True
            self.bell.put(None)
        while (
            len(self.workers) < pool.settings.concurrency and len(pool.core.starting) > self.idle + self.fresh
        ):
            worker = Worker(pool, f"{pool.name}_{self.hired}")
            self.hired += 1
            self.workers[worker] = None
            self.fresh += 1
            try:
                worker.thread.start()
            except RuntimeError as error:  # the system has no thread to give
                del self.workers[worker]
                self.fresh -= 1
                if not self.workers:
                    pool.fail_all(error, monotonic())
                return
            worker.started = True

    def ring_all(self) -> None:
        for _ in range(self.idle):
            self.bell.put(None)

    def repair(self) -> None:
        """After Ctrl-C. A worker whose start was cut short is struck off, and leaves if it does run."""
        self.workers = {worker: None for worker in self.workers if worker.started}
        self.fresh = sum(worker.fresh for worker in self.workers)
        self.ringing = False


class Worker:
    def __init__(self, pool: Pool, name: str) -> None:
        self.pool = pool
        self.thread = OwnThread(self._main, name)
        self.name = name
        self.started = False
        self.fresh = True
        self.task: Task | None = None  # the innermost, if it has lent its slot
        self.base: Context | None = None  # what the initializer set

    def is_stuck(self) -> bool:
        return self.task is not None and self.task.state == ABANDONED

    def _main(self) -> None:
        pool = self.pool
        with pool.lock:
            if self not in pool.crew.workers:
                return
        local.pool = pool
        if pool.initializer is not None:
            try:
                pool.initializer()
            except BaseException as error:
                report("the initializer raised", error)
                pool.call(pool.break_down, error)
            self.base = copy_context() or None
        local.worker = self
        self._serve()

    def _serve(self) -> None:
        """Take the lock once a task: to report the last one, and to get the next."""
        pool, settings = self.pool, self.pool.settings
        core, crew, lock, starting = pool.core, pool.crew, pool.lock, pool.core.starting
        last = task = value = error = backoff = None
        idle = occupied = leaving = False
        while True:
            if not lock.acquire(idle):  # one that was just woken finds its waker still there, briefly
                pool.acquire_politely()
            try:
                pool.busy = True
                if pool.torn:
                    pool.repair()
                now = monotonic()
                if idle:
                    crew.idle -= 1
                    crew.ringing = idle = False
                else:
                    if task is not None:
                        core.finish(task, value, error, backoff, now)
                        last, task = task, None
                    elif occupied:
                        core.occupied -= 1
                    else:
                        crew.fresh -= 1
                        self.fresh = False
                    pool.advance(now)
                # Callbacks may be slow, so the next task is left for whoever is free first.
                occupied = core.effects is not None and has_user_code(core.effects)
                occupied = occupied or pool.timer.stand_in_after(now) == 0
                if occupied:
                    core.occupied += 1
                    if core.loans:
                        core.dispatch(now)  # a lender may take it
                elif starting:
                    task = starting.popleft()
                    core.begin(task, now, self.name)
                elif pool.finished or len(crew.workers) > settings.concurrency:
                    leaving = True
                    if not pool.finished:
                        del crew.workers[self]
                else:
                    crew.idle += 1
                    idle = True
                self.task = task
                pool.notify(now)
                effects, core.effects = core.effects, None
            finally:
                pool.busy = False
                lock.release()
            last = value = error = None  # noqa: F841 (it kept the task until the lock was released)
            if effects is not None:
                perform(effects, pool.hooks)
                effects = None
            if pool.deferred:
                pool.run_deferred()
            if task is not None:
                value, error, backoff = run(task, self.base, settings)
                if pool.core is not core:
                    return  # the task forked, and this is the child
            elif occupied:
                pool.timer.stand_in()
            elif idle:
                with suppress(Empty):
                    crew.bell.get(timeout=pool.timer.stand_in_after(monotonic()))
            elif leaving:
                return

    def help(self, caller: Caller) -> None:
        """Wait for a task of this pool, and lend it this thread whenever it could use one."""
        if self.pool.reentered():
            raise DeadlockError("a finalizer cannot wait for the scheduler that it interrupted")
        _need_stack(_STACK_RESERVE)
        while caller._task is not None:
            if self.task is None:
                self._help_from_callback(caller)
            else:
                self._lend(self.task, caller)

    def _lend(self, lender: Task, caller: Caller) -> None:
        pool, core = self.pool, self.pool.core
        loan: Loan = pool.call(lambda _, now: core.lend(lender, caller))

        def take(_: None, now: float) -> Task | None:
            if loan.borrower is None:
                del core.loans[lender]
            return loan.borrower

        self._wait_until(loan.answered)
        self._run_inline(take, lambda: core.loans.pop(lender))
        if loan.doomed:
            raise DeadlockError("this task waits for one that cannot run until this one ends")

    def _help_from_callback(self, caller: Caller) -> None:
        """A callback holds no slot to lend, so its thread serves the line as any worker does."""
        pool, core = self.pool, self.pool.core

        def offer(change: int, now: float) -> None:
            core.occupied -= change
            pool.helpers += change

        def take(_: None, now: float) -> Task | None:
            return core.starting.popleft() if core.starting else None

        pool.call(offer, 1)
        self._wait_until(lambda: caller._task is None or bool(core.starting))
        if caller._task is not None:
            self._run_inline(take, lambda: None)
        pool.call(offer, -1)

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        while not self.pool.wait_until(ready, None if self.pool.timer.thread else 0.02):
            self.pool.timer.stand_in()

    def _run_inline(self, take: Callable[[None, float], Task | None], done: Callable[[], Any]) -> None:
        pool, outer = self.pool, self.task

        def begin(_: None, now: float) -> Task | None:
            task = take(None, now)
            if task is not None:
                pool.core.begin(task, now, self.name)
                self.task = task
            return task

        def finish(outcome: Outcome, now: float) -> None:
            pool.core.finish(task, *outcome, now)
            self.task = outer
            done()

        task = pool.call(begin)
        if task is not None:
            pool.call(finish, run(task, self.base, pool.settings))
