"""What a running task can know about itself."""

from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError
from typing import Any

from .. import checks
from ..rules.cost import Cost, CostArgument, as_argument, corrected
from . import parking
from .log import call_and_log
from .thread import calling_thread


class CurrentTask:
    """One attempt of a task, as `current_task()` gives it to the task's own code.

    Attributes:
        id: The `id` that the task was scheduled with, or None.
        key: The key under which this attempt runs, or None.
        attempt: Which attempt this is, counting from 1.

    Args:
        cost: What the attempt has been charged. Only the scheduler makes these objects.
        recharge: The function with which `set_cost` tells the scheduler how the cost has changed.
    """

    __slots__ = (
        "_callbacks",
        "_cancelled",
        "_cost",
        "_latch",
        "_recharge",
        "_saw_cancel",
        "attempt",
        "id",
        "key",
    )

    def __init__(
        self, id: Hashable, key: Hashable, attempt: int, cost: Cost, recharge: Callable[[Cost], object]
    ) -> None:
        self.id = id
        self.key = key
        self.attempt = attempt
        self._cost = cost
        self._recharge = recharge
        self._cancelled = self._saw_cancel = False
        self._callbacks: list[Callable[[], object]] = []
        self._latch = parking.new_latch()

    @property
    def cancelled(self) -> bool:
        """Whether this attempt has been signalled to stop, by `cancel`, a time limit or Ctrl-C."""
        if self._cancelled:
            self._saw_cancel = True
            return True
        return False

    @property
    def saw_cancel(self) -> bool:
        """Whether the task has learned of the signal, and so may have cut its work short.

        It has if `cancelled` was read as true, `sleep` raised, or an `on_cancel` callback was called.
        """
        return self._saw_cancel

    @property
    def cost(self) -> CostArgument:
        """What this attempt is charged: the task's `cost`, unless `set_cost` has replaced it."""
        return as_argument(self._cost)

    def set_cost(self, cost: CostArgument) -> None:
        """Replace what this attempt is charged, when the real cost is known only from the answer.

        If it is lower, the difference is refunded. If it is higher, later tasks wait until the difference has
        been paid off. A retry is charged the task's original `cost`.

        Args:
            cost: A number, or an amount for each unit. A unit that is left out stays as it was.

        Raises:
            ValueError: The task's cost is in units, and `cost` names none of them.
        """
        before, self._cost = self._cost, corrected(self._cost, cost)
        self._recharge({unit: amount - before.get(unit, 0) for unit, amount in self._cost.items()})

    def sleep(self, seconds: float) -> None:
        """Sleep, but stop as soon as this attempt is signalled.

        Args:
            seconds: How long to sleep.

        Raises:
            concurrent.futures.CancelledError: The attempt has been signalled.
        """
        if parking.wait_on(self._latch, checks.number("seconds", seconds)):
            parking.open_latch(self._latch)  # for the next sleeper
        if self.cancelled:
            raise CancelledError

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Have a function called when this attempt is signalled, for instance to close what it is blocked on.

        Args:
            callback: It is called once, with no arguments, on any thread. If the attempt has been signalled
                already, it is called at once. An exception from it is logged.
        """
        if not callable(callback):
            raise checks.not_callable("callback", callback)
        self._callbacks.append(callback)
        if self._cancelled:
            self._run_callbacks()

    def _signal(self) -> None:
        """This runs no user code, and may be repeated."""
        self._cancelled = True
        parking.open_latch(self._latch)

    def _run_callbacks(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            self._saw_cancel = True
            call_and_log("an on_cancel callback", callback)


def current_task() -> CurrentTask | Any:
    """Return the attempt that runs on the calling thread, or None outside a task.

    The annotation has `Any` in place of None, so that a task's code need not test for None to type-check.
    """
    thread = calling_thread()
    handle: CurrentTask | None = thread.attempt_handle() if thread is not None else None
    return handle
