"""What limits and a long line cost, and what an idle scheduler keeps."""

import gc
import threading
import time
import tracemalloc
from functools import partial

from priosched import Limit, Scheduler

from .executor import PRIORITIES, WORKERS, noop
from .harness import Report


def achieved_rate(rate: int = 100, count: int = 301) -> float:
    with Scheduler(WORKERS, limits={"k": Limit(rate=rate)}) as sched:
        starts = [sched.schedule(time.monotonic, key="k") for _ in range(count)]
    return (count - 1) / (starts[-1].result() - starts[0].result())


def sleeping_rate(rate: int = 100, count: int = 300) -> float:
    """What the machine's timers allow, to one who never starts early."""
    began = time.monotonic()
    for _ in range(count):
        time.sleep(1 / rate)
    return count / (time.monotonic() - began)


def cost(count: int, keys: int = 0) -> float:
    """Microseconds a task, to queue them all and then run them all."""
    with Scheduler(WORKERS, default_limit=Limit(concurrency=2) if keys else None) as sched:
        sched.pause()
        started = time.perf_counter()
        for n in range(count):
            sched.schedule(noop, PRIORITIES[n % len(PRIORITIES)], key=n % keys if keys else None)
        sched.resume()
        sched.join()
        return (time.perf_counter() - started) / count * 1e6


def churn(sched: Scheduler, count: int) -> int:
    """Use every table, and return the most threads seen."""
    most = 0
    sched.pause()
    for n in range(count):
        sched.schedule(noop, id=n, key=n, dedupe_key=n, attempt_timeout=3600, total_timeout=3600)
    for n in range(0, count, 3):
        sched.cancel(n)
    sched.resume()
    while not sched.join(0.01) or sched.metrics().keys:
        most = max(most, threading.active_count())
    return most


def leftovers(report: Report) -> None:
    others = threading.active_count()
    with Scheduler(WORKERS, default_limit=Limit(rate=100, concurrency=1)) as sched:
        churn(sched, 100)
        tracemalloc.start()
        threads = churn(sched, 100_000) - others
        gc.collect()
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        report.check(
            f"after 100,000 tasks: {kept / 1e3:.0f} kB kept of {peak / 1e6:.0f} MB", kept < peak / 1000
        )
        report.check(f"{threads} threads at most, for {WORKERS} workers", threads <= WORKERS + 2)
        sched.schedule(noop, id="far", delay=3600)
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(2)
        used = time.process_time() - before
        report.check(f"{used * 1000:.2f} ms of CPU in 2 idle seconds", used < 0.001)
        sched.cancel("far")


def run(report: Report) -> None:
    peers = {"its limit": lambda: 100.0, "a loop that sleeps": sleeping_rate}
    report.compare("a key's rate", "a second", achieved_rate, peers, at_least=0.97, at_most=1)
    few = {"10 keys": partial(cost, 100_000, 10)}
    report.compare("a task on 10,000 capped keys", "us", partial(cost, 100_000, 10_000), few, at_most=2)
    short = {"100,000": partial(cost, 100_000)}
    report.compare("a task with 1,000,000 waiting", "us", partial(cost, 1_000_000), short, at_most=2)
    leftovers(report)
