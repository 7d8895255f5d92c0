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
from ..rules.error_log import log_error
from ..rules.retry import Action, Decision, ServiceCall, decide, has_listed_status
from .current import current_task

_DEFAULT_RULES = ServiceCall()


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
    fn, options, policy, verdict = task.fn, task.options, None, None
    rules = fn if isinstance(fn, ServiceCall) else _DEFAULT_RULES
    if not isinstance(error, Requeue):
        try:
            policy = _policy_for(fn, error, _retry_of(task, settings)) if may_retry else None
        except BaseException as fault:
            log_error("a retry predicate raised", fault)
        try:
            verdict = rules.verdict_on(error, policy)
        except Exception as fault:
            log_error("an error's HTTP status could not be read", fault)
    counts = rules.earlier_counts if options is None or rules.is_retried_by_owner else options.retry_counts
    decision = decide(error, verdict, policy, counts, task.key, settings.max_pause, rules.is_retry_free())
    if may_retry and decision.action is Action.GIVE_UP and decision.if_alone is None:
        rules.on_giving_up()
    return decision


def _policy_for(fn: object, error: BaseException, retry: Retry | None) -> Retry | None:
    if isinstance(fn, Operation):
        return check_retry("a retry policy", fn.retry_policy(retry, error))
    return retry if has_listed_status(error, retry) else _DEFAULT_RULES.retry_policy(retry, error)
