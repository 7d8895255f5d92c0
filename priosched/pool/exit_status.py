"""Ending the process as Ctrl-C does, once Python has already chosen another exit status."""

import gc
import os
import signal
import sys


class _InterruptWhenFreed:
    """Sends SIGINT to the process from its finalizer.

    The modules are empty by then, so it keeps its own references to all that it needs.
    """

    def __init__(self) -> None:
        self._pid, self._getpid = os.getpid(), os.getpid
        self._steps = (
            (gc.collect, ()),  # which flushes files that were never closed
            *((stream.flush, ()) for stream in (sys.stdout, sys.stderr) if stream is not None),
            (signal.raise_signal, (int(signal.SIGINT),)),
            (os._exit, (128 + signal.SIGINT,)),  # the signal cannot end the first process of a container
        )
        self._errors = (OSError, ValueError)

    def __del__(self) -> None:
        for step, args in self._steps if self._getpid() == self._pid else ():
            try:  # noqa: SIM105 (contextlib is gone)
                step(*args)
            except self._errors:
                pass


def exit_as_interrupted() -> None:
    """Have the process die of SIGINT at its very end, after every exit handler and finalizer has run."""
    if "priosched_exit_status" not in vars(sys):
        vars(sys)["priosched_exit_status"] = _InterruptWhenFreed()  # `sys` is the last module to be cleared
