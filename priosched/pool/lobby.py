"""Admission: which new tasks are refused, and which callers wait for room."""

from __future__ import annotations

import threading
from concurrent.futures.thread import BrokenThreadPool
from time import monotonic
from typing import TYPE_CHECKING

from ..core.heap import Heap, Node
from ..core.task import Task
from ..errors import QueueFull
from .attempt import local

if TYPE_CHECKING:
    from .pool import Pool


class Ticket(Node):
    """A caller that is blocked in `schedule`."""

    def __init__(self, task: Task) -> None:
        self.task: Task | None = task  # None once it is answered
        self.terms = task.callers()[0]._terms
        self.refusal: Exception | None = None
        self.gate = threading.Lock()
        self.gate.acquire()

    def wait(self) -> bool:
        """False if the caller's `total_timeout` passed first."""
        if self.terms is None or self.terms.timeout is None:
            return self.gate.acquire()
        left = self.terms.born + self.terms.timeout - monotonic()
        while not self.gate.acquire(timeout=min(max(left, 0), threading.TIMEOUT_MAX)):
            left = self.terms.born + self.terms.timeout - monotonic()
            if left <= 0:
                return False
        return True


class Lobby:
    """Use it under the lock."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.tickets = Heap()
        self.issued = 0

    def admit(self, task: Task, now: float) -> Exception | Ticket | None:
        """Add the task, or return the error for its caller, or a ticket to wait on."""
        pool = self.pool
        core, extra = pool.core, task.extra
        if pool.closed or extra is not None:
            refusal = self._refusal(task, own=local.pool is pool)
            if refusal is not None:
                return refusal
        if core.size >= pool.settings.max_size and not self._joins(task, now):
            if pool.settings.on_full == "raise":
                return QueueFull(f"{core.size} tasks wait, and max_size is {pool.settings.max_size}")
            if local.pool is not pool:
                ticket = Ticket(task)
                self.issued += 1
                self.tickets.push(-task.priority, self.issued, ticket)
                return ticket
        core.add(task, now)
        return None

    def _joins(self, task: Task, now: float) -> bool:
        core, key = self.pool.core, task.extra.dedupe_key if task.extra else None
        return key is not None and (key in core.shared or core.cache.holds(key, now))

    def _refusal(self, task: Task, own: bool) -> Exception | None:
        pool = self.pool
        if pool.broken:
            return BrokenThreadPool(pool.broken)
        if pool.closed and (pool.finished or pool.core.stopping or not own):
            return RuntimeError("cannot schedule new futures after shutdown")
        if task.extra is not None and task.extra.id in pool.core.ids:
            return ValueError(f"id {task.extra.id!r} belongs to a task that has not settled")
        return None

    def let_in(self, now: float) -> None:
        """Answer blocked callers, the most urgent first, while there is room or no more hope of it."""
        pool = self.pool
        while self.tickets.entries and (pool.closed or pool.core.size < pool.settings.max_size):
            self.answer(self.tickets.entries[0][2], now)
            pool.core.dispatch(now)

    def answer(self, ticket: Ticket, now: float) -> None:
        task = ticket.task
        if task is not None:
            ticket.refusal = self._refusal(task, own=False)
            if ticket.refusal is None and not hasattr(task, "lane"):  # it has one if Ctrl-C cut in here
                self.pool.core.add(task, now)
            self.withdraw(ticket, now)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        if ticket.task is not None:
            ticket.task = None
            ticket.gate.release()
            self.tickets.remove(ticket)

    def repair(self) -> None:
        self.tickets.replace([e for e in self.tickets.entries if e[2].task is not None])
