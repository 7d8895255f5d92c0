"""The exceptions that the scheduler raises, and those that steer it."""

from collections.abc import Hashable

from . import checks


class QueueFull(Exception):
    """`max_size` tasks already wait, and `on_full` is "raise"."""


class DeadlockError(RuntimeError):
    """A task began a wait that can never end."""


class TaskTimeout(Exception):
    """A time limit passed. Not a `TimeoutError`, which from `result(timeout)` means "not yet"."""


class RetryAfter(Exception):
    """Raise it in a task to pause the task's key for `seconds`, and then run the task again."""

    def __init__(self, seconds: float) -> None:
        self.seconds = max(0, checks.number("seconds", seconds))
        self.args = (seconds,)

    def __str__(self) -> str:
        return f"retry after {self.seconds:g} s"


class Requeue(Exception):
    """Raise it in a task to run the task again under another key."""

    def __init__(self, key: Hashable) -> None:
        self.key = checks.hashable("key", key)
        self.args = (key,)


class Provisional(Exception):
    """A poor result: retried like a failure, but if no retry follows, the future gets `result`."""

    result: object = None

    def __init__(self, result: object) -> None:
        self.result = result


def well_formed(error: BaseException) -> BaseException:
    """Return `error`, or else what is wrong with it: a subclass of ours may have left its field unset."""
    try:
        if isinstance(error, RetryAfter):
            error.seconds = max(0, checks.number("RetryAfter.seconds", error.seconds))
        if isinstance(error, Requeue):
            checks.hashable("Requeue.key", error.key)
    except Exception as fault:
        return fault
    return error
