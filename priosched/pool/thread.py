"""The kind of thread that a pool starts."""

import threading
from collections.abc import Callable
from contextvars import Context


class OwnThread(threading.Thread):
    """A daemon to the interpreter, so that an abandoned task cannot hold the process.

    Once it runs it denies being one. Threads that its tasks start would inherit that, and die at exit.
    """

    _running = False

    def __init__(self, target: Callable[[], object], name: str) -> None:
        super().__init__(target=Context().run, args=(target,), name=name, daemon=True)

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        return not (self._running and threading.current_thread() is self)

    def run(self) -> None:
        self._running = True
        super().run()
