"""1,000,000 mixed tasks and 100,000 requests to 200 hosts, with faults, cancels, slots and new settings."""

import gc
import itertools
import os
import random
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from priosched import Event, Limit, RequestScheduler, Retry, RetryAfter, current_task
from priosched.events import EVENTS
from priosched.metrics import Recorder
from tests.server import Arrival, content
from tests.support import in_thread

from .harness import Report
from .servers import hosts

WAVES, TASKS, REQUESTS, HOSTS = 10, 100_000, 10_000, 200
OUTAGE_CALLS = 1000  # in each wave, to a service that goes down; none may be lost
BLOCKS, BLOCK_THREADS, BLOCK_CAP = 500, 4, 2  # in each wave, each of those threads enters so many slots
BUSY_HOSTS = 5  # they get a quarter of the requests, so that their limits bind
RATE, BURST, CAP = 40, 3, 2
JITTER = 0.25  # seconds by which a request may arrive late, and so close to the next
API_LIMITS = [Limit(concurrency=8, reserve=1), Limit(rate=200_000, burst=20_000, unit="tokens", reserve=2000)]
PRIORITIES = (0, 0, 0, 0, 0, 0, 5, 5, 5, 10)


class Timings:
    """Queue and total times by priority, from the hooks."""

    def __init__(self) -> None:
        self.queued: dict[int, float] = {}
        self.times: dict[tuple[str, float], Recorder] = defaultdict(Recorder)
        self.lock = threading.Lock()

    def __call__(self, event: Event) -> None:
        with self.lock:
            if event.name == "queued":
                self.queued.setdefault(event.serial, event.time)
            elif event.name == "sent" and event.attempt == 1:
                self.note("queue", event, self.queued.get(event.serial))
            elif event.name not in ("sent", "retry"):
                self.note("total", event, self.queued.pop(event.serial, None))

    def note(self, kind: str, event: Event, since: float | None) -> None:
        if since is not None:
            recorder = self.times[kind, event.priority]
            recorder.samples.append(event.time - since)
            if len(recorder.samples) >= 1000:
                recorder.flush()


class Outage:
    """A service that is down for a second, from its hundredth call."""

    def __init__(self) -> None:
        self.calls, self.back_at = itertools.count(), 0.0

    def __call__(self, number: int) -> int:
        if next(self.calls) == 100:
            self.back_at = time.monotonic() + 1
        if time.monotonic() < self.back_at:
            raise ConnectionRefusedError
        return number


def task(number: int, fate: float) -> int:
    if fate < 0.02 and current_task().attempt == 1:
        raise RetryAfter(0.001) if fate < 0.001 else OSError()
    if fate > 0.9998:
        current_task().sleep(0.1)
    return number


def enter_slots(http: RequestScheduler, seed: int, inside: set[int], crowded: list[int]) -> None:
    """Stream inside a slot. Some streams end, some raise, and some are dropped half-way."""

    def stream(fate: float) -> Iterator[None]:
        with http.slot(priority=10, key="streams"):
            inside.add(seed)
            try:
                crowded.extend([seed] * (len(inside) > BLOCK_CAP))
                yield
                if fate < 0.1:
                    raise ValueError
            finally:
                inside.remove(seed)

    rng = random.Random(seed)
    for _ in range(BLOCKS):
        with suppress(ValueError):
            (next if (fate := rng.random()) > 0.8 else list)(stream(fate))


def wave(http: RequestScheduler, bases: list[str], number: int, cancelled: set[str]) -> int:
    """Returns how many futures are unsettled, have another's result, or were lost in the outage.

    Each block that has exceeded its cap counts too.
    """
    rng, calls = random.Random(number), []
    outage = Outage()
    through_outage = [http.schedule(outage, args=(n,), key=f"down {number}") for n in range(OUTAGE_CALLS)]
    inside: set[int] = set()
    crowded: list[int] = []
    threads = [in_thread(enter_slots, http, number * 100 + n, inside, crowded) for n in range(BLOCK_THREADS)]
    for n in range(TASKS):
        options = rng.choice(
            [
                {},
                {},
                {},
                {"key": n % 1000},
                {"key": ("api", n % 50), "cost": {"tokens": n % 100}},
                {"dedupe_key": n // 8},
                {"id": n, "total_timeout": 600},
                {"delay": 0.01},
            ]
        )
        expected: Any = n // 8 if "dedupe_key" in options else n
        fate = rng.random()
        limit = {"attempt_timeout": 0.01} if fate > 0.9999 else {}
        future: Future[Any] = http.schedule(
            task, rng.choice(PRIORITIES), args=(expected, fate), **options, **limit
        )
        calls.append((future, expected))
        if n % (TASKS // REQUESTS) == 0:
            base, path = rng.choice(bases[: BUSY_HOSTS if rng.random() < 0.25 else HOSTS]), f"/{number}/{n}"
            url = f"{base}{path}?size=200&wait=0.005"
            calls.append((http.get(url, priority=rng.choice(PRIORITIES), attempt_timeout=2), path))
        if rng.random() < 0.02:
            future, expected = rng.choice(calls[-200:])
            if http.cancel(future) and isinstance(expected, str):
                cancelled.add(expected)
        if n % 5000 == 0:
            limit = Limit(rate=rng.choice([RATE * 0.75, RATE]), burst=rng.randint(1, BURST), concurrency=CAP)
            http.configure(
                concurrency=rng.randint(16, 32), reserve=rng.randint(0, 4), limits=host_limits(limit)
            )
    http.configure(concurrency=16)
    for thread in threads:
        thread.join()
    http.join()
    wrong = len(wait([future for future, _ in calls], 0).not_done) + len(crowded)
    wrong += sum(
        future.exception() is not None or future.result() != n for n, future in enumerate(through_outage)
    )
    for future, expected in calls:
        if future.done() and not future.cancelled() and future.exception() is None:
            result = future.result()
            if isinstance(expected, str):
                wrong += result.ok and result.content != content(expected, 200)
            else:
                wrong += result != expected
    return wrong


def host_limits(limit: Limit) -> dict[str, Any]:
    return {f"127.0.0.{n}": limit for n in range(1, HOSTS + 1)} | {
        "api": API_LIMITS,
        "streams": Limit(concurrency=BLOCK_CAP),
    }


def snapshot() -> tuple[int, int, int]:
    time.sleep(0.5)  # for idle keys and surplus workers to go
    gc.collect()
    return sys.getallocatedblocks(), threading.active_count(), len(os.listdir("/dev/fd"))


def check_log(report: Report, log: list[Arrival], cancelled: set[str]) -> None:
    by_host = defaultdict(list)
    for arrival in sorted(log, key=lambda arrival: arrival.time):
        by_host[arrival.host].append(arrival)
    most_at_once, most_ahead = 0, 0.0
    for arrivals in by_host.values():
        due, ends = 0.0, []
        for arrival in arrivals:
            due = max(due, arrival.time) + 1 / RATE
            most_ahead = max(most_ahead, due - arrival.time - BURST / RATE)
            if (
                arrival.whole and arrival.path not in cancelled
            ):  # the server learns late of a client that went
                ends = [end for end in ends if end > arrival.time] + [arrival.ended]
                most_at_once = max(most_at_once, len(ends))
    report.check(f"{len(log):,} arrivals, at most {most_at_once} at once on a host", most_at_once <= CAP)
    report.check(f"no arrival over {most_ahead * 1000:.0f} ms ahead of its host's rate", most_ahead <= JITTER)


def run(report: Report) -> None:
    timings, cancelled, snapshots, wrong = Timings(), set(), [], 0
    with hosts(["faulty"] * HOSTS) as servers:
        before, began = snapshot(), time.monotonic()
        limits = host_limits(Limit(rate=RATE, concurrency=CAP))
        with RequestScheduler(16, limits=limits, retry=Retry(base=0.01), max_size=20_000) as http:
            for name in EVENTS:
                http.on(name, timings)
            for number in range(WAVES):
                wrong += wave(http, servers.bases, number, cancelled)
                snapshots.append(snapshot())
        m, after, took = http.metrics(), snapshot(), time.monotonic() - began
        log = servers.log()
    print(f"{m.scheduled:,} calls in {took:.0f} s:", end=" ")
    print(f"{m.failed:,} failed, {m.cancelled:,} cancelled, {m.retried:,} retries")
    for (kind, priority), recorder in sorted(timings.times.items()):
        times = recorder.snapshot()
        percentiles = ", ".join(
            f"{name} {getattr(times, name) * 1000:,.1f}" for name in ("p50", "p95", "p99")
        )
        print(f"{kind} time at priority {priority}: {percentiles} ms")
    settled = (
        m.scheduled
        == m.completed + m.failed + m.cancelled
        == WAVES * (TASKS + REQUESTS + OUTAGE_CALLS + BLOCKS * BLOCK_THREADS)
    )
    report.check(
        "every future settled, none with another's result, none lost in an outage, no slot beyond its cap",
        settled and not wrong,
    )
    check_log(report, log, cancelled)
    for name, series in zip(
        ("heap blocks", "threads", "descriptors"), zip(*snapshots, strict=True), strict=True
    ):
        flat = max(series[WAVES // 2 :]) <= 1.1 * max(series[: WAVES // 2])
        report.check(f"{name} after each wave: {min(series):,} to {max(series):,}", flat)
    report.check("threads and descriptors are back at the end", after[1:] == before[1:])
