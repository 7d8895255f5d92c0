"""Empty tasks, beside ThreadPoolExecutor. Metrics are on, as they always are."""

import random
import sys
import threading
import tracemalloc
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import perf_counter, sleep
from typing import Any

import tenacity

from priosched import Limit, Scheduler

from .harness import Report

TASKS, WORKERS = 100_000, 8
PRIORITIES = random.Random(0).choices(range(10), k=TASKS)

Queue = Callable[[Any, int], list[Future[None]]]


def noop() -> None:
    pass


def submit(pool: Any, count: int) -> list[Future[None]]:
    return [pool.submit(noop) for _ in range(count)]


def schedule(sched: Scheduler, count: int) -> list[Future[None]]:
    return [sched.schedule(noop, priority) for priority in PRIORITIES[:count]]


def throughput(kind: Any, queue: Queue, workers: int = WORKERS) -> float:
    with kind(workers) as pool:
        started = perf_counter()
        for future in queue(pool, TASKS):
            future.result()
        return TASKS / (perf_counter() - started)


def memory(kind: Any, queue: Queue, count: int = 20_000) -> float:
    with kind(WORKERS) as pool:
        gate = threading.Event()
        for _ in range(WORKERS):
            pool.submit(gate.wait)
        tracemalloc.start()
        futures = queue(pool, count)
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        gate.set()
        return used / len(futures)


def round_trips(kind: Any, queue: Queue, count: int = 20_000) -> float:
    with kind(WORKERS) as pool:
        started = perf_counter()
        for _ in range(count):
            queue(pool, 1)[0].result()
        return count / (perf_counter() - started)


def short_tasks(kind: Any, count: int = 30_000) -> float:
    with kind(64) as pool:
        started = perf_counter()
        for future in [pool.submit(sleep, 0.001) for _ in range(count)]:
            future.result()
        return count / (perf_counter() - started)


def mapped(results_of: Callable[[Scheduler, range], Iterable[int]], count: int = 100_000) -> float:
    with Scheduler(8) as sched:
        began = perf_counter()
        assert sum(results_of(sched, range(count))) == sum(range(count))
        return (perf_counter() - began) / count * 1e6


def keyed(sched: Scheduler, items: range, key: str | None = "api") -> Iterable[int]:
    return (each.result() for each in [sched.schedule(abs, args=(n,), key=key, retry=3) for n in items])


def keyed_as_completed(sched: Scheduler, items: range) -> Iterable[int]:
    return (each.result() for _, each in sched.with_options(key="api", retry=3).map_as_completed(abs, items))


def with_retries(results_of: Callable[[Scheduler, range], Iterable[int]], limits: Any = None) -> float:
    with Scheduler(WORKERS, limits=limits) as sched:
        started = perf_counter()
        assert sum(results_of(sched, range(TASKS))) == sum(range(TASKS))
        return TASKS / (perf_counter() - started)


def with_tenacity() -> float:
    call = tenacity.retry(stop=tenacity.stop_after_attempt(4), wait=tenacity.wait_exponential_jitter())(abs)
    with ThreadPoolExecutor(WORKERS) as pool:
        started = perf_counter()
        assert sum(each.result() for each in [pool.submit(call, n) for n in range(TASKS)]) == sum(
            range(TASKS)
        )
        return TASKS / (perf_counter() - started)


def run(report: Report) -> None:
    # The standard pool has become faster with each Python, so the bounds depend on the version.
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        least = {submit: 0.9, schedule: 0.9}
    elif sys.version_info >= (3, 12):
        least = {submit: 1.2, schedule: 1.2}
    else:
        least = {submit: 1.8, schedule: 1.6}
    for queue in (submit, schedule):
        for work, unit, measure, bound in (
            ("no-op tasks", "a second", throughput, {"at_least": least[queue]}),
            ("memory per waiting task", "bytes", memory, {"at_most": 1 / 4}),
            ("round trips", "a second", round_trips, {"at_least": 0.9}),
        ):
            peer = {"ThreadPoolExecutor": partial(measure, ThreadPoolExecutor, submit)}
            report.compare(
                f"{work}, {queue.__name__}", unit, partial(measure, Scheduler, queue), peer, **bound
            )
    in_order = {"map": partial(mapped, lambda sched, items: sched.map(abs, items, buffersize=1000))}
    as_completed = partial(
        mapped, lambda sched, items: (f.result() for _, f in sched.map_as_completed(abs, items))
    )
    report.compare("a task of map_as_completed", "us", as_completed, in_order, at_most=1.5)
    peer = {"ThreadPoolExecutor": partial(short_tasks, ThreadPoolExecutor)}
    report.compare(
        "1 ms tasks on 64 workers", "a second", partial(short_tasks, Scheduler), peer, at_least=0.9
    )
    tenacious = {"ThreadPoolExecutor with tenacity": with_tenacity}
    for work, results_of, limits, bound in (
        ("tasks with a key and retries", keyed, None, 2),
        ("the same with a rate limit", keyed, {"api": Limit(rate=1e9, burst=100)}, None),
        ("the same through map_as_completed", keyed_as_completed, None, 1.5),
        ("tasks with retries and no key", partial(keyed, key=None), None, None),
    ):
        report.compare(work, "a second", partial(with_retries, results_of, limits), tenacious, at_least=bound)
