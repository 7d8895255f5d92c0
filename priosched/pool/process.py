"""What becomes of a pool at Ctrl-C, at the end of the program, and at a fork.

Workers are daemon threads, so that an abandoned task cannot keep the process alive. So Python does not wait
for the accepted work at exit, and this file does.
"""

import atexit
import gc
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..core.dispatcher import Dispatcher
from ..redaction import log_error
from .admission import PausedTaskPolicy
from .perform import unread_failures
from .pool import Pool
from .thread import calling_thread

_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
_inherited: list[object] = []  # in a forked child, the parent's tasks, whose finalizers must not run here
_SECOND_CTRL_C = "_priosched_second_ctrl_c"  # it marks the exception, for the `with` blocks further out
_exit_has_run = False  # whether nothing would wait for a new pool's work any more


def register(pool: Pool) -> None:
    _pools[id(pool)] = pool
    if _exit_has_run:
        pool.close()


def _live_pools() -> list[Pool]:
    return [pool for ref in _pools.valuerefs() if (pool := ref()) is not None and not pool.is_finished]


# Ctrl-C and shutdown


def _as_ctrl_c(error: BaseException | None) -> BaseException | None:
    """The exception that stands for a Ctrl-C, if `error` is one or is an exit because of one."""
    if isinstance(error, SystemExit):
        error = error.__context__
    elif type(error).__module__ == "asyncio.exceptions":  # asyncio.run() turns Ctrl-C into a cancel
        runner = getattr(getattr(signal.getsignal(signal.SIGINT), "func", None), "__self__", None)
        return error if getattr(runner, "_interrupt_count", 0) else None
    return error if isinstance(error, KeyboardInterrupt) else None


def is_second_ctrl_c(error: BaseException | None) -> bool:
    return hasattr(_as_ctrl_c(error), _SECOND_CTRL_C)


def _policy_after(error: BaseException | None) -> PausedTaskPolicy:
    has_failed = bool(error.code) if isinstance(error, SystemExit) else error is not None
    return PausedTaskPolicy.CANCEL if has_failed else PausedTaskPolicy.RUN


def interrupt(pools: list[Pool], at_once: bool = False) -> None:
    """Stop the pools as Ctrl-C does, and wait for their running tasks unless `at_once`."""
    try:
        for pool in pools:
            pool.interrupt(abandon=at_once)
        for pool in pools:
            if not at_once and not pool.is_own_thread():
                pool.wait_for_threads()
    except KeyboardInterrupt as second:
        setattr(second, _SECOND_CTRL_C, True)
        for pool in pools:
            pool.interrupt(abandon=True)
        raise


def _drain_or_interrupt(pools: list[Pool], error: BaseException | None, drain: Callable[[], object]) -> None:
    """Call `drain`. But if `error` is a Ctrl-C, or if one comes meanwhile, interrupt the pools."""
    if _as_ctrl_c(error) is not None:
        return interrupt(pools, is_second_ctrl_c(error))
    try:
        drain()
    except KeyboardInterrupt:
        interrupt(pools)
        raise


def shut_down(pool: Pool, wait: bool, cancel: bool) -> None:
    def drain() -> None:
        pool.close(cancel=cancel)
        if wait:
            pool.wait_for_threads()

    _drain_or_interrupt([pool], None, drain)


def close_after_error(pool: Pool, error: BaseException) -> None:
    """Begin the shutdown at the end of a `with` block that `error` is leaving."""

    def close() -> None:
        pool.close(_policy_after(error))
        # Python shows the error only when the block has been left, which may take hours.
        is_failure = _policy_after(error) is PausedTaskPolicy.CANCEL and not isinstance(error, GeneratorExit)
        if is_failure and (count := pool.read(Dispatcher.count_unfinished)):
            tasks = "1 task is" if count == 1 else f"{count:,} tasks are"
            message = f"an exception is leaving a scheduler's with block, but first {tasks} still to run"
            log_error(message, error)

    _drain_or_interrupt([pool], error, close)


# The end of the program


def _drain_all(error: BaseException | None, other_threads_run: bool) -> None:
    """Wait until all pools are idle at once. The tasks of one pool may add tasks to another."""
    while True:
        accepted_before = _count_accepted()
        drained = [_drain_briefly(pool, error, other_threads_run) for pool in _live_pools()]
        if all(drained) and _count_accepted() == accepted_before:
            return


def _count_accepted() -> list[int]:
    return [pool.metrics().scheduled for pool in _live_pools()]


def _drain_briefly(pool: Pool, error: BaseException | None, other_threads_run: bool) -> bool:
    """Wait a moment for one pool, and say whether there is no need to wait for it any longer."""
    pool.give_back_slots(is_last_thread=not other_threads_run)
    if other_threads_run:
        # Another thread may still call `resume`, so paused tasks are left to the second call of `_at_exit`.
        return pool.join(0.1) or pool.read(lambda core: core.ready.has_indefinite_pause())
    pool.set_paused_task_policy(_policy_after(error))
    return pool.join(0.1)


class _ExitWhenFreed:
    """Ends the process from its finalizer. The modules are empty by then, so it keeps all that it needs."""

    def __init__(self, error: KeyboardInterrupt | SystemExit) -> None:
        self._pid, self._getpid, self._harmless = os.getpid(), os.getpid, (OSError, ValueError)
        self._steps: list[Callable[[], object]] = [gc.collect]  # that flushes files which were never closed
        self._steps += [stream.flush for stream in (sys.stdout, sys.stderr) if stream is not None]
        if isinstance(error, SystemExit):
            status = error.code if isinstance(error.code, int) else int(error.code is not None)
        else:
            self._steps.append(partial(signal.raise_signal, int(signal.SIGINT)))
            status = 128 + signal.SIGINT  # for the first process of a container, which that signal cannot end
        self._steps.append(partial(os._exit, status))

    def __del__(self) -> None:
        for step in self._steps if self._getpid() == self._pid else ():
            try:  # noqa: SIM105 (contextlib is gone by now)
                step()
            except self._harmless:
                pass


def exit_as_if_raised(error: KeyboardInterrupt | SystemExit) -> None:
    """Have the process end as if `error` had ended the script, after every exit handler and finalizer."""
    if "priosched_exit_status" not in vars(sys):
        vars(sys)["priosched_exit_status"] = _ExitWhenFreed(error)  # `sys` is the last module to be cleared


def _at_exit(is_last: bool) -> None:
    """This is called twice: when the main thread ends, and again as an `atexit` handler.

    The first call comes before other exit handlers clean up what the tasks use, and it is the only one in a
    `multiprocessing` child. It leaves the pools open, as other threads may still add tasks.
    """
    global _exit_has_run
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    main = threading.main_thread()
    other_threads_run = any(not thread.daemon and thread is not main for thread in threading.enumerate())
    if is_last and other_threads_run:  # only Ctrl-C ends Python's own wait for them
        error = KeyboardInterrupt()
        if any(pool.read(Dispatcher.count_unfinished) for pool in _live_pools()):
            exit_as_if_raised(error)
    try:
        if not _exit_has_run:
            _drain_or_interrupt(_live_pools(), error, lambda: _drain_all(error, other_threads_run))
    except KeyboardInterrupt as ctrl_c:
        _exit_has_run = True
        exit_as_if_raised(ctrl_c)
        raise
    except SystemExit as exit:  # from a signal handler, which wants the program to end now
        _exit_has_run = True
        exit_as_if_raised(exit)
        interrupt(_live_pools())
    finally:
        if is_last:
            _exit_has_run = True
            for pool in _live_pools():
                pool.close()
        if is_last or ("multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process()):
            for failure in unread_failures():
                failure.log()


# A fork


def _after_fork() -> None:
    if (thread := calling_thread()) is not None:
        thread.monitor = None
    for failure in unread_failures():
        failure.unlogged_fn = None
    _inherited.extend(pool.after_fork() for pool in _live_pools())


atexit.register(_at_exit, True)
with suppress(RuntimeError):  # it is imported after the main thread has ended
    threading._register_atexit(_at_exit, False)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
