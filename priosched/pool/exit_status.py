"""Changing the exit status after the script's last line, when Python has already chosen it."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from functools import partial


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
