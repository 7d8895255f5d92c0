"""Quotas as services state them: an LLM API's two limits, many tenants, and one quota for several processes.

Whether a quota was kept, and how much of it was used, is read from the server's log.
"""

import itertools
import multiprocessing
import random
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

import openai
from pyrate_limiter import Limiter, Rate

from priosched import Limit, RequestScheduler, Scheduler
from tests.postgres import Postgres
from tests.server import Arrival
from tests.support import most_in_any_window

from .executor import WORKERS, noop
from .harness import Report
from .servers import hosts

CALLS, WINDOW, REQUESTS, TOKENS, SHARE = 2000, 5, 750, 150_000, 0.98
ENVELOPE = 70  # the most bytes that a request's body has beside its prompt
ANSWER = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "ok"}}]}

Submit = Callable[[Callable[[], Any], int, int], Future[Any]]  # it takes a call, its tokens and its priority


def tokens_of(arrival: Arrival) -> int:
    return int(arrival.headers["content-length"]) // 4


class LanguageModel:
    """Admits so many requests and tokens in any window, and answers in 50 to 150 ms."""

    def __init__(self) -> None:
        self.admitted: deque[Arrival] = deque()

    def __call__(self, arrival: Arrival) -> dict[str, Any]:
        while self.admitted and self.admitted[0].time <= arrival.time - WINDOW:
            self.admitted.popleft()
        if len(self.admitted) >= REQUESTS or sum(map(tokens_of, (*self.admitted, arrival))) > TOKENS:
            return {"status": 429, "json": {"error": {"message": "over the quota"}}}
        self.admitted.append(arrival)
        return {"json": ANSWER, "wait": 0.05 + len(self.admitted) % 11 / 100}


@contextmanager
def with_priosched() -> Iterator[Submit]:
    limits = [
        Limit(rate=REQUESTS * SHARE, per=WINDOW, burst=8),
        Limit(rate=TOKENS * SHARE, per=WINDOW, unit="tokens"),
    ]
    with Scheduler(32, limits={"llm": limits}) as sched:
        yield lambda call, tokens, priority: sched.schedule(
            call, priority, key="llm", cost={"tokens": tokens}
        )


@contextmanager
def with_pyrate_limiter() -> Iterator[Submit]:
    requests, tokens = (Limiter(Rate(int(quota * SHARE), WINDOW * 1000)) for quota in (REQUESTS, TOKENS))

    def limited(call: Callable[[], Any], weight: int) -> Any:
        requests.try_acquire("requests")
        tokens.try_acquire("tokens", weight)
        return call()

    with ThreadPoolExecutor(32) as pool:
        yield lambda call, weight, priority: pool.submit(limited, call, weight)


def llm_job(setup: Callable[[], Any], seed: int) -> dict[str, float]:
    rng = random.Random(seed)
    with hosts([LanguageModel(), LanguageModel()]) as servers:
        client = openai.OpenAI(base_url=servers.bases[0], api_key="made-up", max_retries=0)

        def ask(prompt: str, through: openai.OpenAI = client, **options: Any) -> Any:
            return through.chat.completions.create(
                model="m", messages=[{"role": "user", "content": prompt}], **options
            )

        ask("", client.with_options(base_url=servers.bases[1]))  # the SDK imports much at its first call
        with setup() as submit:
            sizes = [rng.randint(200, 2100) for _ in range(CALLS)]
            futures = [submit(partial(ask, "x" * size), (size + ENVELOPE) // 4, 0) for size in sizes]
            time.sleep(WINDOW * 1.5)
            asked_at = time.monotonic()
            futures.append(submit(partial(ask, "x" * 1000, extra_headers={"urgent": "1"}), 270, 10))
            wait(futures)
        log = [each for each in servers.log() if each.host == "127.0.0.1"]
    # The last window is left out, since a limiter that sends in bursts finishes early in it.
    span = (log[-1].time - log[0].time) // WINDOW * WINDOW
    used = sum(tokens_of(each) for each in log if each.status == 200 and each.time < log[0].time + span)
    return {
        "429s": sum(each.status == 429 for each in log),
        "used": used / (TOKENS * span / WINDOW),
        "urgent": next(each.time for each in log if "urgent" in each.headers) - asked_at,
        "took": log[-1].time - log[0].time,
    }


def llm(report: Report) -> None:
    ours, theirs = (
        [llm_job(setup, seed) for seed in range(report.rounds)]
        for setup in (with_priosched, with_pyrate_limiter)
    )
    peer = "pyrate-limiter with ThreadPoolExecutor"

    def column(rounds: list[dict[str, float]], name: str) -> list[float]:
        return [each[name] for each in rounds]

    report.add("LLM calls, all sent", "s", column(ours, "took"), peer, column(theirs, "took"))
    report.add("LLM calls, an urgent one", "s", column(ours, "urgent"), peer, column(theirs, "urgent"))
    report.add("LLM calls, tokens", "of the quota", column(ours, "used"), peer, column(theirs, "used"))
    refused, used, urgent = sum(column(ours, "429s")), min(column(ours, "used")), max(column(ours, "urgent"))
    report.check(f"  in all rounds: {refused} 429s; the peer had {sum(column(theirs, '429s'))}", not refused)
    report.check(f"  at least {used:.1%} of the quota used", used >= 0.93)
    report.check(f"  an urgent call arrived within {urgent:.3f} s", urgent <= 0.2)


SHARED_QUOTA, SHARED_SECONDS = 40, 12


def spend_shared(store: str, bases: list[str], role: str, began: float) -> None:
    """One of four processes. It has a backlog, or sends a request now and then."""
    http = RequestScheduler(
        8, limits={"127.0.0.1": Limit(rate=SHARED_QUOTA)}, limit_store=store, dedupe=False
    )
    base = bases[0]
    http.get(bases[1]).result()  # a process's first request takes longer to arrive than the others
    time.sleep(max(0, began - time.monotonic()))
    if role == "backlog":
        for n in range(5000):
            http.get(f"{base}/backlog/{n}")
    for n in itertools.count():
        if time.monotonic() > began + SHARED_SECONDS:
            return http.shutdown(cancel_futures=True)
        if role != "backlog":
            http.get(f"{base}/{role}/{time.monotonic()}", priority=10 * (role == "urgent"))
        time.sleep(0.23 + n % 7 / 100 if role == "urgent" else 0.05)


def shared(report: Report, name: str, store: str) -> None:
    """Half-way through, one of the two processes with a steady stream of requests is killed."""
    context = multiprocessing.get_context("spawn")
    with hosts(["instant", "instant"]) as servers:
        began = time.monotonic() + 8
        roles = ("backlog", "urgent", "steady", "steady")
        children = [
            context.Process(target=spend_shared, args=(store, servers.bases, role, began)) for role in roles
        ]
        for child in children:
            child.start()
        time.sleep(began + SHARED_SECONDS / 2 - time.monotonic())
        children[-1].kill()
        for child in children:
            child.join()
        log = [each for each in servers.log() if each.host == "127.0.0.1"]
    most = most_in_any_window([each.time for each in log], 1)
    report.check(f"4 processes on {name}: at most {most} arrivals in any second", most <= SHARED_QUOTA)
    for half, start in (("before", began + 1), ("after", began + SHARED_SECONDS / 2)):
        part = [each for each in log if start <= each.time < start + SHARED_SECONDS / 2 - 1]
        used = len(part) / (SHARED_QUOTA * (SHARED_SECONDS / 2 - 1))
        urgent = max(each.time - float(each.path.split("/")[2]) for each in part if "urgent" in each.path)
        report.check(
            f"  {half} the kill: {used:.1%} used, urgent within {urgent:.3f} s", used >= 0.9 and urgent <= 0.3
        )


def rate_alone(store: str | None, rate: int = 1000, count: int = 4001) -> float:
    key = f"alone {time.time()}"
    with Scheduler(WORKERS, limits={key: Limit(rate=rate)}, limit_store=store) as sched:
        starts = [sched.schedule(time.monotonic, key=key) for _ in range(count)]
    return (count - 1) / (max(start.result() for start in starts) - starts[0].result())


def cost_among(tenants: int, count: int = 100_000) -> float:
    """Microseconds a task, to queue them all and then run them all."""
    with Scheduler(WORKERS, limits={"api": Limit(rate=1e9, burst=WORKERS)}, fair=True) as sched:
        sched.pause()
        started = time.perf_counter()
        for n in range(count):
            sched.schedule(noop, key=("api", n % tenants))
        sched.resume()
        sched.join()
        return (time.perf_counter() - started) / count * 1e6


def starts_for_a_small_tenant() -> int:
    order: list[str] = []
    with Scheduler(1, limits={"api": Limit(rate=1e9)}, fair=True) as sched:
        sched.pause()
        for tenant in ["large"] * 100_000 + ["small"] * 10:
            sched.schedule(order.append, args=[tenant], key=("api", tenant))
        sched.resume()
    return len(order) - order[::-1].index("small")


def run(report: Report) -> None:
    llm(report)
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        for name, store in (("SQLite", f"{folder}/quota.db"), ("PostgreSQL", postgres.url)):
            shared(report, name, store)
            peers = {"its limit": lambda: 1000.0, "no store": partial(rate_alone, None)}
            report.compare(
                f"one process on {name}", "a second", partial(rate_alone, store), peers, at_least=0.9
            )
    few = {"10 tenants": partial(cost_among, 10)}
    report.compare("a task among 10,000 tenants", "us", partial(cost_among, 10_000), few, at_most=3)
    starts = starts_for_a_small_tenant()
    report.check(f"a tenant's 10 tasks beside another's 100,000: done after {starts} starts", starts <= 21)
