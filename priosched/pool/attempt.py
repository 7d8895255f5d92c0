"""Running one attempt outside the lock, what it can know about itself, and what follows its error."""

from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import Context
from types import CoroutineType
from typing import Any

from .. import checks
from ..core.task import ABANDONED, Task
from ..errors import Requeue, RetryAfter
from ..limits.cost import Cost, CostArgument, as_argument, corrected
from ..policy import Operation, Settings, check_retry
from ..redaction import log_error
from ..throttle.responses import FailedResponse
from ..throttle.retry import FailedAttempt, ServiceCall, ServiceRefusal
from ..throttle.verdict import TIMED_OUT_HERE, UNKNOWN
from . import arguments, parking
from .perform import call_and_log
from .thread import calling_thread

_DEFAULT_RULES = ServiceCall()  # for a task that has none of its own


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
        self._callbacks.append(checks.function("callback", callback))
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
    return None if thread is None else thread.attempt_handle()


def execute(task: Task, base: Context | None) -> Any:
    """Call the task's function in its submitter's context, laid over `base`, and return its result."""
    if task.state is ABANDONED:  # a `sent` hook, or another thread, has cancelled it just now
        return None
    if base is None:
        context = Context() if task.context is None else task.context.copy()
    else:
        context = base.copy()
        for variable, value in (task.context or {}).items():
            context.run(variable.set, value)
    marks = None
    if (options := task.options) is not None:
        marks = options.marks = arguments.prepare(task, options.marks)
    try:
        if task.kwargs is None:
            result = context.run(task.fn, *task.args)
        else:
            result = context.run(task.fn, *task.args, **task.kwargs)
        if type(result) is CoroutineType and task.runs_coroutine:
            return context.run(_run_coroutine, result)
        return result
    finally:
        if marks:
            for mark in marks:
                mark.release()


def _run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    import asyncio  # it is slow to import, and few programs need it

    attempt = current_task()

    async def cancellable() -> Any:
        loop, inner = asyncio.get_running_loop(), asyncio.ensure_future(coroutine)

        def cancel() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(inner.cancel)

        attempt.on_cancel(cancel)
        return await inner

    try:
        return asyncio.run(cancellable())
    except asyncio.CancelledError:
        if attempt.cancelled:
            raise CancelledError from None
        raise


def needs_user_code(task: Task, settings: Settings) -> bool:
    """Whether `assess` would call user code for this task."""
    retry = task.retry_under(settings)
    has_files = task.options is not None and task.options.marks != []
    return isinstance(task.fn, Operation) or has_files or (retry is not None and retry.has_predicate)


def assess(task: Task, error: BaseException, settings: Settings, may_retry: bool = True) -> FailedAttempt:
    """Say what an error means, and which retry policy applies. Without `may_retry`, none does."""
    policy = verdict = None
    rules = task.fn if isinstance(task.fn, ServiceCall) else _DEFAULT_RULES
    if isinstance(error, Requeue):
        verdict = None if rules.was_answered else UNKNOWN
        is_last = not rules.is_repeatable or not _can_be_repeated(task, error)
        return FailedAttempt(verdict, key=error.key, is_move=True, is_last=is_last)
    try:
        if may_retry:
            choose = (task.fn if isinstance(task.fn, Operation) else rules).retry_policy
            policy = check_retry("a retry policy", choose(task.retry_under(settings), error))
    except BaseException as fault:
        log_error("a retry predicate raised", fault)
    try:
        verdict = rules.verdict_on(error, policy)
    except Exception as fault:
        log_error("an error's HTTP status could not be read", fault)
    may_run_again = policy is not None and (policy.retries > 0 or isinstance(error, RetryAfter))
    is_last = not rules.is_repeatable or (may_run_again and not _can_be_repeated(task, error))
    if verdict is not None and isinstance(error, RetryAfter) and not isinstance(error, ServiceRefusal):
        return FailedAttempt(verdict, policy, error.key, is_demanded=True, is_last=is_last)
    failed = FailedAttempt(verdict, policy, has_advanced=rules.is_retry_free(), is_last=is_last)
    is_spent = policy is None or task.history.failures >= policy.retries
    if may_retry and is_spent and not (policy and (failed.is_throttled or failed.has_advanced)):
        rules.on_giving_up()
    return failed


def assess_timeout(task: Task, error: BaseException, settings: Settings) -> FailedAttempt:
    """The same for an attempt that has passed its time limit. Its key's own load may have made it slow."""
    failed = assess(task, error, settings)
    is_telling = failed.verdict == UNKNOWN and failed.policy and failed.policy.retries
    return failed._replace(verdict=TIMED_OUT_HERE) if is_telling else failed


def _can_be_repeated(task: Task, error: BaseException) -> bool:
    if isinstance(task.fn, Operation) and not task.args:  # it has its own rules
        return True
    if (why := arguments.why_used_up(task, error)) is not None:
        error.add_note(f"The task was not retried, because {why}.")
        return False
    return not isinstance(error, FailedResponse) or error.may_send_again()
