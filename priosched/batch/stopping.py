"""Stopping a batch's schedulers at any exception, and not only at Ctrl-C."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..scheduler import Scheduler


@contextmanager
def stopping_on_error(sched: Scheduler) -> Iterator[None]:
    """Like `with sched`, except that any exception stops the scheduler as Ctrl-C does."""
    with sched:
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException:
            sched.interrupt()
            raise
