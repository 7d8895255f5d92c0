"""The exceptions that the scheduler raises, and those that a task raises to ask to be run again."""

from collections.abc import Hashable

from . import checks
from .keys import check_key


class QueueFull(Exception):
    """A task was refused because `max_size` tasks are already waiting and `on_full` is "raise"."""


class SchedulerClosed(RuntimeError):
    """A task was refused because its scheduler has been shut down."""


class DeadlockError(RuntimeError):
    """A task began a wait that can never end, for example by calling `join` on its own scheduler."""


class TaskTimeout(Exception):
    """A task exceeded its `attempt_timeout` or its `total_timeout`.

    This is not a subclass of `TimeoutError`, because `Future.result(timeout)` raises that to say that the
    task has not finished yet. Only the one that `slot` raises is both.
    """


class SlotTimeout(TaskTimeout, TimeoutError):
    """`slot` could not be entered within its `timeout`."""


class StoreError(Exception):
    """A store has refused a batch, or could not be read or written."""


class LimitStoreFailed(StoreError):
    """The error of a waiting task whose rates are in a store that has failed for too long."""


class RetryAfter(Exception):
    """Raise this in a task to pause the task's key, and to run the task again after the pause.

    One such error is enough to pause the key. If that keeps happening, the key also learns the rate
    that the service accepts. If the task has no key, only the task waits. The whole function runs again, up
    to 10 times, and that uses none of its retries.

    Args:
        seconds: How long to pause. A negative number counts as 0. If it is over `max_pause`, the key's tasks
            fail at once with `RetryAfter` instead of waiting, until the time has passed or the key is
            resumed.
        key: The key to pause in place of the task's own, such as an outer key that the task's key is inside.
    """

    key: Hashable = None
    reason = ""  # what the service has answered, if the scheduler has made this error for a waiting task

    def __init__(self, seconds: float, *, key: Hashable = None) -> None:
        self.seconds = max(0, checks.number("seconds", seconds))
        self.key = check_key("key", key)
        self.args = (seconds,)

    def __str__(self) -> str:
        return f"retry after {self.seconds:g} s" + (f" ({self.reason})" if self.reason else "")


class Requeue(Exception):
    """Raise this in a task to run the task again under another key.

    The task keeps its future, id and time limits. Requeuing uses none of its retries, and a task may be
    requeued any number of times.

    Args:
        key: The key under which the task runs next.
    """

    def __init__(self, key: Hashable) -> None:
        self.key = check_key("key", key)
        self.args = (key,)


class Provisional(Exception):
    """Raise this in a task to ask for a retry, and to give a result to fall back on.

    The scheduler retries the task as it would after any other error. If no retry follows, the future succeeds
    with `result`.

    Args:
        result: The value that the future gets if the task is not retried.
    """

    result: object = None

    def __init__(self, result: object) -> None:
        self.result = result


def well_formed(error: BaseException) -> BaseException:
    """Return `error` if its fields are valid, and otherwise the exception that checking them raised.

    A user's subclass of `RetryAfter` or `Requeue` may skip the base `__init__`, and so leave `seconds` or
    `key` unset or invalid.
    """
    try:
        if isinstance(error, RetryAfter):
            error.seconds = max(0, checks.number("RetryAfter.seconds", error.seconds))
            check_key("RetryAfter.key", error.key)
        if isinstance(error, Requeue):
            check_key("Requeue.key", error.key)
    except Exception as fault:
        return fault
    return error
