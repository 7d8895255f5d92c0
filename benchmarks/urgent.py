"""How long an urgent call waits to start, with a reserve and without one."""

import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import wait
from typing import Any

from priosched import Limit, Scheduler

from .harness import Report

WORKERS, CALL_SECONDS = 16, 3
RATE, PER, BURST = 5000, 3600, 500


def wait_to_start(sched: Scheduler, **options: Any) -> float:
    began = time.perf_counter()
    return sched.schedule(time.perf_counter, priority="high", **options).result() - began


def behind_slow_calls(reserve: int) -> float:
    with Scheduler(WORKERS, reserve=reserve) as sched:
        for _ in range(100):
            sched.submit(time.sleep, CALL_SECONDS)
        time.sleep(0.5)
        waited = wait_to_start(sched)
        sched.shutdown(cancel_futures=True)
    return waited


def sharing(store: str, reserve: int) -> Scheduler:
    limit = Limit(rate=RATE, per=PER, burst=BURST, reserve=reserve)
    return Scheduler(WORKERS, limits={"api": limit}, limit_store=store)


def drain(store: str, reserve: int, is_drained: threading.Event, is_over: threading.Event) -> None:
    with sharing(store, reserve) as sched:
        backlog = [sched.schedule(int, key="api") for _ in range(RATE)]
        wait(backlog[: BURST - reserve + 1])
        is_drained.set()
        is_over.wait()
        sched.shutdown(cancel_futures=True)


def behind_another_process(reserve: int) -> float:
    context = multiprocessing.get_context("spawn")
    is_drained, is_over = context.Event(), context.Event()
    with tempfile.TemporaryDirectory() as folder, sharing(f"{folder}/quota.db", reserve) as sched:
        backfill = context.Process(target=drain, args=(f"{folder}/quota.db", reserve, is_drained, is_over))
        backfill.start()
        is_drained.wait()
        waited = max(wait_to_start(sched, key="api") for _ in range(3))
        is_over.set()
        backfill.join()
    return waited


def run(report: Report) -> None:
    for work, measure, reserve, bound in (
        (f"{WORKERS} workers full of {CALL_SECONDS} s calls", behind_slow_calls, 2, 0.02),
        ("an hourly quota that another process has drained", behind_another_process, 100, 0.1),
    ):
        ours, without = ([measure(each) for _ in range(report.rounds)] for each in (reserve, 0))
        report.add(f"{work}, reserve={reserve}", "s", ours, "no reserve", without)
        report.check(f"  the longest wait with the reserve: {max(ours) * 1000:.1f} ms", max(ours) <= bound)
