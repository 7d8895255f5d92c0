"""Running one attempt, and judging its error. All of this is user code, and runs outside the lock."""

import random
from collections.abc import Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from types import CoroutineType
from typing import Any

from .. import checks
from ..core.task import ABANDONED, RUNNING, Task
from ..errors import Requeue, RetryAfter
from ..policy import Operation, Retry, Settings, check_retry
from .attempt import current_task, local
from .log import report
from .thread import OwnThread

Outcome = tuple[Any, BaseException | None, float | None]  # the value, the error, and the wait before a retry

_DEFAULT_RULES = Operation()
_random = random.SystemRandom()  # neither disturbs a user's seeded generator nor repeats after a fork


def run(task: Task, base: Context | None, settings: Settings) -> Outcome:
    """Call the task in its submitter's context, laid over `base`."""
    try:
        if task.state == ABANDONED:
            return None, None, None
        if base is None:
            context = Context() if task.context is None else task.context.copy()
        else:
            context = base.copy()
            for variable, setting in (task.context or {}).items():
                context.run(variable.set, setting)
        if task.kwargs is None:
            value = context.run(task.fn, *task.args)
        else:
            value = context.run(task.fn, *task.args, **task.kwargs)
        if type(value) is CoroutineType and task.awaits:
            value = context.run(_complete, value)
        return value, None, None
    except BaseException as error:
        error = _well_formed(error)
        return None, error, backoff_after(task, error, settings)


def _well_formed(error: BaseException) -> BaseException:
    """The core reads these fields under the lock, and a user's subclass may not have set them."""
    try:
        if isinstance(error, RetryAfter):
            error.seconds = max(0, checks.number("RetryAfter.seconds", error.seconds))
        if isinstance(error, Requeue):
            checks.hashable("Requeue.key", error.key)
    except Exception as fault:
        return fault
    return error


def _complete(coroutine: Coroutine[Any, Any, Any]) -> Any:
    import asyncio  # slow to import, and few need it

    attempt = current_task()
    assert attempt is not None

    async def cancellable() -> Any:
        loop, inner = asyncio.get_running_loop(), asyncio.ensure_future(coroutine)

        def cancel() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(inner.cancel)

        attempt.on_cancel(cancel)
        return await inner

    def aside(outcome: Future[Any], context: Context, identity: dict[str, Any]) -> None:
        vars(local).update(identity)
        try:
            outcome.set_result(context.run(asyncio.run, cancellable()))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        if asyncio._get_running_loop() is None:
            return asyncio.run(cancellable())
        # A coroutine has lent its slot, and one thread cannot run two loops.
        outcome: Future[Any] = Future()
        OwnThread(partial(aside, outcome, copy_context(), vars(local)), "priosched-loop").start()
        return outcome.result()
    except asyncio.CancelledError:
        if attempt.cancelled:
            raise CancelledError from None
        raise


def retry_of(task: Task, settings: Settings) -> Retry | None:
    extra = task.extra
    return (extra and extra.retry) or settings.retry


def judged_by_user_code(task: Task, settings: Settings) -> bool:
    retry = retry_of(task, settings)
    return isinstance(task.fn, Operation) or (retry is not None and retry.has_predicate)


def backoff_after(task: Task, error: BaseException, settings: Settings) -> float | None:
    """How long to wait before the task runs again, or None if it is not to."""
    fn, extra = task.fn, task.extra
    if isinstance(error, Requeue) or (task.state > RUNNING and extra and error is not extra.error):
        return None  # the core needs no ruling
    try:
        rules = fn if isinstance(fn, Operation) else _DEFAULT_RULES
        retry = check_retry("a retry policy", rules.retry_policy(retry_of(task, settings), error))
    except BaseException as fault:
        report("a retry predicate raised", fault)
        return None
    if retry is not None and isinstance(error, RetryAfter):
        return error.seconds
    spent = extra.failures if extra else 0
    return retry.backoff(spent, _random.random()) if retry and spent < retry.retries else None
