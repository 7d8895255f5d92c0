"""Running one attempt, and deciding what follows its error. Both call user code, outside the lock."""

from collections.abc import Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import Context
from types import CoroutineType
from typing import Any

from ..core.task import ABANDONED, Task
from ..errors import Requeue
from ..policy import Operation, Retry, Settings, check_retry
from ..rules.retry import Decision, RetryCounts, decide
from .current import current_task
from .log import log_error

_DEFAULT_RULES = Operation()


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
    if task.kwargs is None:
        result = context.run(task.fn, *task.args)
    else:
        result = context.run(task.fn, *task.args, **task.kwargs)
    if type(result) is CoroutineType and task.runs_coroutine:
        return context.run(_run_coroutine, result)
    return result


def _run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    import asyncio  # it is slow to import, and few programs need it

    attempt = current_task()
    assert attempt is not None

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


def _retry_of(task: Task, settings: Settings) -> Retry | None:
    options = task.options
    return (options and options.retry) or settings.retry


def needs_user_code(task: Task, settings: Settings) -> bool:
    """Whether `decide_after` would call user code for this task."""
    retry = _retry_of(task, settings)
    return isinstance(task.fn, Operation) or (retry is not None and retry.has_predicate)


def decide_after(task: Task, error: BaseException, settings: Settings, may_retry: bool = True) -> Decision:
    """Ask the task's retry policy about an error. Without `may_retry`, only decide on the key's pause."""
    fn, options, policy = task.fn, task.options, None
    if may_retry and not isinstance(error, Requeue):
        try:
            rules = fn if isinstance(fn, Operation) else _DEFAULT_RULES
            policy = check_retry("a retry policy", rules.retry_policy(_retry_of(task, settings), error))
        except BaseException as fault:
            log_error("a retry predicate raised", fault)
    return decide(error, policy, RetryCounts() if options is None else options.retry_counts, task.key)
