"""No-op tasks beside other pools, and at other numbers of workers. Nothing is bounded here."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import futurist
import pebble

from priosched import Scheduler

from .executor import noop, submit, throughput
from .harness import Report


def to_pebble(pool: Any, count: int) -> list[Any]:
    return [pool.schedule(noop) for _ in range(count)]


def run(report: Report) -> None:
    peers = {
        "futurist": partial(throughput, futurist.ThreadPoolExecutor, submit),
        "Pebble": partial(throughput, pebble.ThreadPool, to_pebble),
    }
    report.compare("no-op tasks, 8 workers", "a second", partial(throughput, Scheduler, submit), peers)
    for workers in (1, 8, 64, 512):
        ours, theirs = (
            partial(throughput, kind, submit, workers) for kind in (Scheduler, ThreadPoolExecutor)
        )
        report.compare(f"no-op tasks, {workers} workers", "a second", ours, {"ThreadPoolExecutor": theirs})
