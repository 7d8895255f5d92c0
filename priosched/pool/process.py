"""A pool in the life of its process: Ctrl-C, exit and fork.

Workers are daemon threads, so that an abandoned task cannot hold the process, and accepted work is
waited for here.
"""

import atexit
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from .attempt import local
from .exit_status import exit_as_interrupted
from .future import TaskFuture
from .log import unread_failures
from .pool import Pool

_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
_inherited: list[object] = []  # a parent's tasks: their finalizers are not for the child to run
_SECOND = "_priosched_leave_at_once"  # marks a second KeyboardInterrupt, for the schedulers further out
_leaving = False


def register(pool: Pool) -> None:
    _pools[id(pool)] = pool
    if _leaving:
        pool.close()  # nothing would wait for its work


def _live_pools() -> list[Pool]:
    return [pool for ref in _pools.valuerefs() if (pool := ref()) is not None and not pool.finished]


def _ctrl_c(error: BaseException | None) -> BaseException | None:
    """The exception that stands for a Ctrl-C, if `error` is one or exits for one."""
    if isinstance(error, SystemExit):
        error = error.__context__
    elif type(error).__module__ == "asyncio.exceptions":  # asyncio.run() turns Ctrl-C into a cancel
        runner = getattr(getattr(signal.getsignal(signal.SIGINT), "func", None), "__self__", None)
        return error if getattr(runner, "_interrupt_count", 0) else None
    return error if isinstance(error, KeyboardInterrupt) else None


def leaves_at_once(error: BaseException | None) -> bool:
    return hasattr(_ctrl_c(error), _SECOND)


def _is_failure(error: BaseException | None) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def _finish(pools: list[Pool], error: BaseException | None, finish: Callable[[], object]) -> None:
    """Call `finish`; but stop the pools if `error` is a Ctrl-C, or one comes meanwhile."""
    interrupt = _ctrl_c(error)
    if interrupt is not None:
        return _stop(pools, leaves_at_once(error))
    try:
        finish()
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


def interrupt(pool: Pool) -> None:
    """Stop as for Ctrl-C, and wait for the running tasks unless this is one of the pool's own threads."""
    _stop([pool], at_once=False)


def shut_down(pool: Pool, wait: bool, cancel: bool, error: BaseException | None = None) -> None:
    """`error` is what ended the `with` block."""

    def finish() -> None:
        pool.close(failing=_is_failure(error), cancel=cancel)
        if wait:
            pool.wait_for_threads()

    _finish([pool], error, finish)


def _at_exit(last: bool) -> None:
    """Runs when the main thread ends, and again as an `atexit` handler.

    The first time comes before other handlers clean up what tasks use, and is the only one in a
    `multiprocessing` child. It leaves the pools open, as other threads may still add work or resume.
    """
    global _leaving
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    others = any(
        not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()
    )
    if last and others:
        error = KeyboardInterrupt()  # only that ends Python's wait for them
        if not all(pool.join(0) for pool in _live_pools()):
            exit_as_interrupted()

    def finish(pool: Pool) -> bool:
        if not others:
            pool.post(pool.drain, _is_failure(error))
        return pool.join(0.1) or (others and pool.is_held())

    def finish_all() -> None:
        seen = None
        while seen != (seen := [pool.core.scheduled for pool in _live_pools()]):  # one may feed another
            while sum(not finish(pool) for pool in _live_pools()):
                pass

    try:
        if not _leaving:
            _finish(_live_pools(), error, finish_all)
    except KeyboardInterrupt:
        _leaving = True
        exit_as_interrupted()
        raise
    finally:
        if last:
            _leaving = True
            for pool in _live_pools():
                pool.close()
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
                assert isinstance(caller, TaskFuture)
                _inherited.append(caller._disown())
        _inherited.append(vars(pool).copy())
        pool.reset()


atexit.register(_at_exit, True)
with suppress(RuntimeError):  # imported after the main thread ended
    threading._register_atexit(_at_exit, False)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
