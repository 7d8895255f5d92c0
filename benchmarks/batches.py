"""Durable jobs on SQLite."""

import itertools
import multiprocessing
import random
import resource
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from huey import SqliteHuey

from priosched import BatchError, Job, add_jobs, open_batch, run_batch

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


def _at_scale(count: int) -> tuple[float, ...]:
    """Seconds, and the peak memory by the last job and at the end, when the result lists every id."""
    peak = []
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run_batch(
            lambda job: job.id == count - 1 and peak.append(_peak_megabytes()),
            map(Job, range(count)),
            store=f"{folder}/jobs.db",
            name="bench",
            load_results=False,
        )
        return time.perf_counter() - began, peak[0], _peak_megabytes()


def _backfill(count: int = 100_000) -> tuple[float, ...]:
    """The seconds to run, to retry 20 failures and to read every result, and then the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {
            "store": f"{folder}/jobs.db",
            "name": "bench",
            "retry": 0,
            "load_results": False,
        }
        times = [time.perf_counter()]
        with suppress(BatchError):
            run_batch(
                lambda job: "x" * 5000 if job.id % (count // 20) else 1 / 0, map(Job, range(count)), **options
            )
        times.append(time.perf_counter())
        assert run_batch(lambda job: "x" * 5000, map(Job, range(count)), **options).started == 20
        times.append(time.perf_counter())
        assert (
            sum(len(result) for _, result in open_batch(options["store"], "bench").results()) == count * 5000
        )
        times.append(time.perf_counter())
    return *(later - earlier for earlier, later in itertools.pairwise(times)), _peak_megabytes()


def in_new_process(measure: Callable[..., tuple[float, ...]], *args: object) -> tuple[float, ...]:
    # A fork server's child, since one of this process would inherit its peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as fresh:
        return fresh.submit(measure, *args).result()


def chain(pages: int = 1000) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        result = run_batch(
            lambda job: add_jobs([Job(min(job.id + 1, pages - 1))]),
            [Job(0)],
            store=f"{folder}/jobs.db",
            name="bench",
        )
        assert result.completed == pages
        return time.perf_counter() - began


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
    small, large = in_new_process(_at_scale, 100_000), in_new_process(_at_scale, 1_000_000)
    report.add("1,000,000 jobs, time", "s", [large[0]], "100,000", [small[0]], at_most=12)
    report.add("1,000,000 jobs, memory", "MB", [large[1]], "100,000", [small[1]], at_most=2)
    report.add("1,000,000 jobs, memory at the end", "MB", [large[2]], "100,000", [small[2]], at_most=10)
    ran, retried, streamed, peak = in_new_process(_backfill)
    report.check(
        f"100,000 results of 5 kB: run in {ran:.0f} s, streamed in {streamed:.1f} s, {peak:.0f} MB",
        peak < 150,
    )
    report.check(f"  20 failures among them retried in {retried:.1f} s", retried < 5)
    report.check(f"a chain of 1,000 pages: {(seconds := chain()):.1f} s", seconds < 10)
