"""Runs tasks under a limit of 500 a second, with the clock and the waits of Python 3.12 on Windows.

It prints the shortest tenth of the gaps between two starts, in ticks of the system's clock.
"""

import itertools
import math
import sys
import threading
import time
from unittest import mock

TICK = 1 / 64
exact, wait = time.monotonic, threading.Condition.wait


def wait_until_a_tick(condition, timeout=None):
    return wait(condition, timeout and math.ceil((exact() + timeout) / TICK) * TICK - exact())


def main():
    time.monotonic = lambda: exact() // TICK * TICK
    threading.Condition.wait = wait_until_a_tick
    with mock.patch.object(sys, "platform", "win32"):
        from priosched import Limit, Scheduler
    with Scheduler(4, limits={"k": Limit(rate=500)}) as sched:
        futures = [sched.schedule(exact, key="k") for _ in range(200)]
    starts = sorted(future.result() for future in futures)
    print(sorted(later - earlier for earlier, later in itertools.pairwise(starts))[20] / TICK)
