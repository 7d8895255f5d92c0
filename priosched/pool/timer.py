"""The timer thread, which runs no user code, and the callback thread, which runs it for the timer."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any

from ..core.ledger import Effects
from ..core.task import Task
from .attempt import local
from .effects import perform, wake
from .running import backoff_after, judged_by_user_code
from .thread import OwnThread

if TYPE_CHECKING:
    from .pool import Pool


class _Helper:
    """A thread that is started, under the lock, on first need."""

    role: str

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.thread: threading.Thread | None = None
        self.inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    def start(self) -> None:
        """Raises RuntimeError if the system has no thread to give."""
        if self.thread is None:
            thread = OwnThread(self._main, f"{self.pool.name}_{self.role}")
            thread.start()
            self.thread = thread

    def _main(self) -> None:
        with self.pool.lock:
            if self.thread is not threading.current_thread():
                return  # Ctrl-C cut its start short
        local.pool = self.pool
        self._serve()

    def _serve(self) -> None:
        raise NotImplementedError


class Timer(_Helper):
    role = "timer"
    wakes_at = math.inf

    def set(self, at: float, now: float) -> None:
        try:
            self.start()
        except RuntimeError as error:
            if not self.pool.crew.workers:
                return self.pool.fail_all(error, now)
            self.pool.crew.ring_all()  # the workers keep the time instead
        else:
            self.inbox.put(None)
        self.wakes_at = at

    def stand_in_after(self, now: float) -> float | None:
        """The seconds until a worker must do the work of a thread that could not be started, if ever."""
        courier = self.pool.courier
        if courier.thread is None and not courier.inbox.empty():
            return 0
        if self.thread is None and self.wakes_at < math.inf:
            return min(max(self.wakes_at - now, 0), threading.TIMEOUT_MAX / 2)
        return None

    def stand_in(self) -> None:
        """On a worker: do what is due of the timer's and the callback thread's work."""
        if self.thread is None and self.wakes_at <= monotonic():
            self._run_once()
        self.pool.courier.stand_in()

    def _run_once(self) -> None:
        pool = self.pool
        effects = pool.call(self._tick, relay=True)
        if effects is not None:
            wake(effects)
            pool.courier.inbox.put(partial(pool.courier.perform, effects))

    def _serve(self) -> None:
        pool = self.pool
        while not pool.finished:
            self._run_once()
            if pool.courier.owed and pool.courier.thread is None:
                pool.holding(pool.crew.ring_all)
            with suppress(Empty):
                self.inbox.get(timeout=min(max(self.wakes_at - monotonic(), 0), threading.TIMEOUT_MAX / 2))

    def _tick(self, _: None, now: float) -> Effects | None:
        pool, core = self.pool, self.pool.core
        for task, error in core.expire(now):
            if judged_by_user_code(task, pool.settings):
                pool.courier.send(partial(self._judge, task, error))
            else:
                core.rule(task, error, backoff_after(task, error, pool.settings), now)
        core.dispatch(now)
        pool.advance(now)
        self.wakes_at = core.next_alarm()
        effects, core.effects = core.effects, None
        if effects is not None or pool.courier.owed:
            pool.courier.expect(effects is not None)
        return effects

    def _judge(self, task: Task, error: BaseException) -> None:
        backoff = backoff_after(task, error, self.pool.settings)
        self.pool.call(lambda _, now: self.pool.core.rule(task, error, backoff, now))


class Courier(_Helper):
    role = "callbacks"
    owed = 0  # jobs expected or begun, and not yet done

    def expect(self, jobs: int = 1) -> None:
        try:
            self.start()
        except RuntimeError:
            self.pool.crew.ring_all()  # the workers stand in
        self.owed += jobs

    def send(self, job: Callable[[], object]) -> None:
        self.expect()
        self.inbox.put(job)

    def relay(self, effects: Effects, now: float) -> None:
        self.send(partial(self.perform, effects))

    def perform(self, effects: Effects) -> None:
        perform(effects, self.pool.hooks)
        for references in (effects.garbage, effects.settled, effects.handles, effects.copies):
            references.clear()  # here, as the timer may still hold `effects`

    def help(self, future: Future[Any]) -> None:
        """Serve on while a callback waits, as what it waits for may need this thread."""
        if threading.current_thread() is self.thread:
            future.add_done_callback(lambda _: self.inbox.put(None))
            while not future.done():
                self._serve_one()

    def stand_in(self) -> None:
        with suppress(Empty):
            while self.thread is None:
                if (job := self.inbox.get_nowait()) is not None:
                    job()
                    self.pool.call(self._count, True)

    def _serve(self) -> None:
        while not self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """True when it is time to leave."""
        job = self.inbox.get()
        if job is not None:
            job()
        done, job = job is not None, None
        return bool(self.pool.call(self._count, done))

    def _count(self, done: bool, now: float) -> bool:
        self.owed -= done
        if self.pool.finished and not self.owed:
            self.thread = None
        return self.thread is None
