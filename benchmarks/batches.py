"""Durable jobs on SQLite."""

import multiprocessing
import random
import resource
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

from huey import SqliteHuey

from priosched import Job, run_batch

from .harness import Report

WORKERS = 8
DURATIONS = [random.Random(n).choice([0.01] * 9 + [0.2]) for n in range(200)]


def noop(job: object) -> int:
    return 1


def ours(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run_batch(noop, map(Job, range(count)), store=f"{folder}/jobs.db", name="bench", concurrency=WORKERS)
        return count / (time.perf_counter() - began)


def huey(count: int) -> float:
    """Enqueue, run and keep each result, on as many threads, without a consumer's polling."""
    with tempfile.TemporaryDirectory() as folder:
        queue = SqliteHuey(filename=f"{folder}/huey.db", fsync=True)
        task = queue.task()(noop)

        def consume() -> None:
            while (message := queue.dequeue()) is not None:
                queue.execute(message)

        began = time.perf_counter()
        for n in range(count):
            task(n)
        threads = [threading.Thread(target=consume) for _ in range(WORKERS)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        took = time.perf_counter() - began
        assert queue.result_count() == count
        return count / took


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _at_scale(count: int) -> tuple[float, float]:
    """Seconds, and the peak memory by the last job, which is before the results are loaded."""
    peak = []
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run_batch(
            lambda job: job.id == count - 1 and peak.append(_peak_megabytes()),
            map(Job, range(count)),
            store=f"{folder}/jobs.db",
            name="bench",
        )
        return time.perf_counter() - began, peak[0]


def at_scale(count: int) -> tuple[float, float]:
    # A fork server's child, since one of this process would inherit its peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as fresh:
        return fresh.submit(_at_scale, count).result()


def sliding() -> float:
    with tempfile.TemporaryDirectory() as folder:
        began, jobs = time.perf_counter(), [Job(n, seconds) for n, seconds in enumerate(DURATIONS)]
        run_batch(lambda job: time.sleep(job.data), jobs, store=f"{folder}/jobs.db", name="bench")
        return time.perf_counter() - began


def chunked() -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(WORKERS) as pool:
        for start in range(0, len(DURATIONS), WORKERS):
            list(pool.map(time.sleep, DURATIONS[start : start + WORKERS]))
    return time.perf_counter() - began


def run(report: Report) -> None:
    report.compare(
        "durable no-op jobs", "a second", partial(ours, 5000), {"huey": partial(huey, 5000)}, at_least=3
    )
    report.compare("uneven jobs", "s", sliding, {"a barrier after each chunk": chunked}, at_most=1)
    small, large = at_scale(100_000), at_scale(1_000_000)
    report.add("1,000,000 jobs, time", "s", [large[0]], "100,000", [small[0]], at_most=12)
    report.add("1,000,000 jobs, memory", "MB", [large[1]], "100,000", [small[1]], at_most=2)
