"""What many tests need: a task that holds a worker, a wait with a bound, and child processes."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parent.parent
PATIENCE = 20  # seconds after which a test calls something a hang


class Gate:
    """A task that runs until it is opened."""

    def __init__(self, value=None):
        self.value = value
        self.entered = threading.Semaphore(0)
        self.opened = threading.Event()

    def __call__(self):
        self.entered.release()
        assert self.opened.wait(PATIENCE)
        return self.value

    def reached(self, times=1):
        for _ in range(times):
            assert self.entered.acquire(timeout=PATIENCE)

    def open(self):
        self.opened.set()


class Clock:
    """The time as schedulers read it. It stands still until it is started, however late any thread is.

    The timer still sleeps in real seconds, so it notices an `advance` only when its present sleep ends.
    """

    def __init__(self):
        self._state = (time.monotonic(), None)  # a reading, and the real time from which it has run

    def __call__(self):
        reading, since = self._state
        return reading if since is None else reading + (time.monotonic() - since)

    def advance(self, seconds):
        reading, since = self._state
        self._state = (reading + seconds, since)

    def start(self):
        reading, since = self._state
        if since is None:
            self._state = (reading, time.monotonic())


def until(condition):
    """Wait for something that no event announces."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.002)


def in_thread(function, *args, **kwargs):
    thread = threading.Thread(target=function, args=args, kwargs=kwargs, daemon=True)
    thread.start()
    return thread


def threads_of(prefix):
    return [thread for thread in threading.enumerate() if thread.name.startswith(prefix)]


def most_in_any_window(spending, seconds):
    """The largest sum in any span of so many seconds.

    `spending` has times, or pairs of a time and an amount.
    """
    pairs = sorted(each if isinstance(each, (tuple, list)) else (each, 1) for each in spending)
    most = total = first = 0
    for at, amount in pairs:
        total += amount
        while pairs[first][0] + seconds <= at:
            total, first = total - pairs[first][1], first + 1
        most = max(most, total)
    return most


def read_with_urllib(url, **options):
    """An `HTTPError` has an open response. From Python 3.13, collecting that may be reported as an error."""
    try:
        with urllib.request.urlopen(url, **options) as response:
            return response.read()
    except urllib.error.HTTPError as error:
        error.close()
        raise


def fail(error):
    raise error


class Flaky:
    """A task that raises each of `errors` in turn, and then returns "ok"."""

    def __init__(self, *errors):
        self.errors = list(errors)
        self.times = []

    def __call__(self):
        self.times.append(time.monotonic())
        if self.errors:
            raise self.errors.pop(0)
        return "ok"


PRELUDE = """\
import os, signal, sys, threading, time
from priosched import Job, Limit, Retry, Scheduler, StoreError, current_task, run_batch
signal.signal(signal.SIGINT, signal.default_int_handler)
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


class Child(subprocess.Popen):
    """A real Python process that runs `script`."""

    def __init__(self, script, *args, prelude=PRELUDE, **options):
        super().__init__(
            [sys.executable, "-X", "faulthandler", "-c", prelude + textwrap.dedent(script), *map(str, args)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})},
            **options,
        )

    def expect(self, text):
        line = self.stdout.readline().decode().strip()
        assert line == text, line or self.finish()

    def finish(self, timeout=PATIENCE * 2):
        try:
            out, err = self.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            self.send_signal(signal.SIGABRT)
            raise AssertionError(f"it hangs:\n{self.communicate()[1].decode()}") from None
        self.errors = err.decode()
        return out.decode().splitlines()


def run_script(script, *args, **options):
    """The lines that a script prints. It must succeed, with nothing on standard error."""
    child = Child(script, *args, **options)
    lines = child.finish()
    assert (child.returncode, child.errors) == (0, ""), child.errors
    return lines


def workers_of(prefix):
    return [thread for thread in threads_of(prefix) if thread.name[-1].isdigit()]
