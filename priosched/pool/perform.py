"""Carrying out the core's effects, once the lock is released.

`perform` takes the steps in order of urgency. Each of them may be repeated after Ctrl-C has cut it short.
"""

from typing import Any

from ..core.effects import Effects
from ..core.task import DONE, FAILED
from ..redaction import logger
from . import parking
from .hooks import Hooks
from .log import LoggedFailure, raise_if_from_signal


def runs_user_code(effects: Effects) -> bool:
    """Whether carrying out these effects calls user code, other than finalizers."""
    for future in effects.settled:
        if future._has_callbacks():
            return True
    return bool(effects.outboxes or effects.signalled or effects.copies or effects.warnings)


def wake(effects: Effects, waiters_too: bool = True) -> None:
    """Wake the blocked threads. Those in `wait()` or `as_completed()` are left out without `waiters_too`."""
    if waiters_too:
        notify_waiters(effects.settled)
    for handle in effects.signalled:
        handle._signal()
    for wait in effects.deadlocked:
        parking.open_latch(wait.latch)


def notify_waiters(futures: list[Any]) -> None:
    for future in futures:
        future._notify_waiters()


def copy_results(effects: Effects) -> None:
    """Give each caller of a shared task its own copy of the result, and wake it."""
    for future, operation, result in effects.copies:
        if not future.done():
            try:
                future._publish(DONE, operation.share(result))
            except BaseException as error:
                raise_if_from_signal(error)
                future._publish(FAILED, LoggedFailure(error, operation))
        future._wake()
        future._notify_waiters()


def run_hooks_and_callbacks(effects: Effects, hooks: Hooks) -> None:
    """Log the warnings, and run the hooks and the done callbacks."""
    while effects.warnings:
        logger.warning("%s", effects.warnings.pop(0))
    for outbox in effects.outboxes:
        hooks.deliver(outbox)
    for future in effects.settled:
        future._run_callbacks()
    for future, _, _ in effects.copies:
        future._run_callbacks()


def perform(effects: Effects, hooks: Hooks, waiters_too: bool = True) -> None:
    wake(effects, waiters_too)
    if runs_user_code(effects):
        for handle in effects.signalled:
            handle._run_callbacks()
        copy_results(effects)
        run_hooks_and_callbacks(effects, hooks)
