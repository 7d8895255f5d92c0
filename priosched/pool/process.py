"""A pool in the life of its process: Ctrl-C, exit and fork.

Workers are daemon threads, so that an abandoned task cannot hold the process, and accepted work is
waited for here.
"""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from ..core.task import CANCELLED
from .attempt import local
from .log import unread_failures
from .pool import Pool

_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
_inherited: list[object] = []  # a parent's tasks: their finalizers are not for the child to run
_SECOND = "_priosched_leave_at_once"  # marks a second KeyboardInterrupt, for the schedulers further out
_leaving = False


def register(pool: Pool) -> None:
    _pools[id(pool)] = pool


def _live_pools() -> list[Pool]:
    return [pool for ref in _pools.valuerefs() if (pool := ref()) is not None and not pool.finished]


def _ctrl_c(error: BaseException | None) -> BaseException | None:
    """The KeyboardInterrupt that `error` is, or that it exits for."""
    if isinstance(error, SystemExit):
        error = error.__context__
    return error if isinstance(error, KeyboardInterrupt) else None


def leaves_at_once(error: BaseException | None) -> bool:
    return hasattr(_ctrl_c(error), _SECOND)


def _is_failure(error: BaseException | None) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def _finish(pools: list[Pool], error: BaseException | None, finish: Callable[[Pool], object]) -> None:
    """Call `finish` on each pool, unless `error` is a Ctrl-C or one comes meanwhile."""
    interrupt = _ctrl_c(error)
    if interrupt is not None:
        return _stop(pools, leaves_at_once(error))
    try:
        for pool in pools:
            finish(pool)
    except KeyboardInterrupt:
        _stop(pools, False)
        raise


def _stop(pools: list[Pool], at_once: bool) -> None:
    try:
        for pool in pools:
            pool.interrupt(abandon=at_once)
        for pool in pools:
            if not at_once and local.pool is not pool:
                pool.wait_for_threads()
    except KeyboardInterrupt as second:
        setattr(second, _SECOND, True)
        for pool in pools:
            pool.interrupt(abandon=True)
        raise


def shut_down(pool: Pool, wait: bool, cancel: bool, error: BaseException | None = None) -> None:
    """`error` is what ended the `with` block."""

    def finish(pool: Pool) -> None:
        pool.close(failing=_is_failure(error), cancel=cancel)
        if wait:
            pool.wait_for_threads()

    _finish([pool], error, finish)


def _at_exit(last: bool) -> None:
    """Runs when the main thread ends, and again as an `atexit` handler.

    The first time comes before other handlers clean up what tasks use, and is the only one in a
    `multiprocessing` child. It leaves the pools open, as other threads may still add work.
    """
    global _leaving
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    interrupt = _ctrl_c(error)

    def finish(pool: Pool) -> None:
        pool.post(pool.drain, _is_failure(error))
        pool.join(None)

    try:
        while not _leaving:
            _finish(_live_pools(), error, finish)
            if interrupt is not None or all(pool.join(0) for pool in _live_pools()):
                break  # else one pool's tasks have fed another
    except KeyboardInterrupt:
        _leaving = True
        raise
    finally:
        if last or ("multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process()):
            for failure in unread_failures():
                failure.log()


def _after_fork() -> None:
    local.pool = local.worker = None
    for failure in unread_failures():
        failure.unread_from = None
    for pool in _live_pools():
        core = pool.core
        for task in [*core.line.tasks(), *core.running]:
            for caller in task.callers():
                _inherited.append(caller._watch)
                caller._status, caller._task, caller._watch = CANCELLED, None, None
        _inherited.append(vars(pool).copy())
        pool.reset()


atexit.register(_at_exit, True)
with suppress(RuntimeError):  # imported after the main thread ended
    threading._register_atexit(_at_exit, False)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
