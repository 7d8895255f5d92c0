"""Services that throttle or go down, with nothing configured but each client's usual retries.

A client has 16 workers, or 32 against the queue. Only Inspect chooses its own concurrency.
"""

import logging
import math
import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import github
import openai
import requests
import tenacity
import urllib3
from requests.adapters import HTTPAdapter

from priosched import RequestScheduler, Scheduler
from tests.nginx import nginx
from tests.sdks.clients import SLOW_DOWN, with_boto3, with_openai, with_pygithub
from tests.server import AnnouncedQuota, Arrival

from .harness import Report
from .inspect_peer import inspect_adaptive
from .servers import hosts

WORKERS, TIMEOUT = 16, 30
SLOTS, LATENCY = 4, 0.2  # a model server works on so many requests at once, each for so many seconds
CHOICE = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "hello"}}
COMPLETION = {"wait": LATENCY, "json": {"id": "1", "model": "m", "choices": [CHOICE]}}
Figures = dict[str, float]
Client = Callable[[str, int], Figures]  # it is given a base URL and a number of calls


def timed(submit: Callable[[int], Future[Any]], count: int) -> Figures:
    began = time.monotonic()
    futures = [submit(n) for n in range(count)]
    wait(futures)
    lost = sum(
        future.exception() is not None or getattr(future.result(), "ok", True) is False for future in futures
    )
    return {"lost": lost, "seconds": time.monotonic() - began}


def our_requests(base: str, count: int) -> Figures:
    with RequestScheduler(WORKERS) as http:
        return timed(lambda n: http.get(f"{base}/file?{n}"), count)


def pool_with_retry(base: str, count: int) -> Figures:
    retry = urllib3.Retry(
        3, backoff_factor=0.5, status_forcelist=[429, 500, 502, 503, 504], raise_on_status=False
    )
    with ThreadPoolExecutor(WORKERS) as pool, requests.Session() as session:
        session.mount("http://", HTTPAdapter(pool_maxsize=WORKERS, max_retries=retry))
        return timed(lambda n: pool.submit(session.get, f"{base}/file?{n}"), count)


def our_callables(
    sdk: Callable[..., Any], base: str, count: int, workers: int = WORKERS, timeout: float = TIMEOUT
) -> Figures:
    call = sdk(base, timeout)
    with Scheduler(workers, retry=3) as sched:
        return timed(lambda n: sched.schedule(call, key="api"), count)


def pool_with_tenacity(base: str, count: int, workers: int, timeout: float) -> Figures:
    """The waits and the number of attempts are those that OpenAI's cookbook suggests."""
    retry = tenacity.retry(
        retry=tenacity.retry_if_exception_type(openai.APIError),
        wait=tenacity.wait_random_exponential(min=1, max=60),
        stop=tenacity.stop_after_attempt(6),
    )
    call = retry(with_openai(base, timeout))
    with ThreadPoolExecutor(workers) as pool:
        return timed(lambda n: pool.submit(call), count)


def own_retries(sdk: Callable[..., Any], base: str, count: int, **options: Any) -> Figures:
    call = sdk(base, TIMEOUT, **options)
    with ThreadPoolExecutor(WORKERS) as pool:
        return timed(lambda n: pool.submit(call), count)


class Outage:
    """Answers with `status` for so many seconds, from half a second after the first request."""

    def __init__(self, status: int, seconds: float, healthy: dict[str, Any]) -> None:
        self.status, self.end, self.healthy = status, 0.5 + seconds, healthy
        self.first = math.inf

    def __call__(self, arrival: Arrival) -> dict[str, Any]:
        self.first = min(self.first, arrival.time)
        return {"status": self.status} if 0.5 <= arrival.time - self.first < self.end else self.healthy

    def recovery(self, log: list[Arrival]) -> Figures:
        """The seconds from the end of the outage to the next request, and to full speed.

        A client is at full speed once the past second has had 90% of the requests that 16 workers can send
        to the healthy service. The figure is infinite if the client's calls run out before that.
        """
        back_at = log[0].time + self.end
        times = [each.time - back_at for each in log if each.time >= back_at]
        enough = math.ceil(0.9 * WORKERS / self.healthy["wait"])
        spans = zip(times, times[enough - 1 :], strict=False)
        return {
            "going again after": min(times, default=0),
            "full speed after": next((last for first, last in spans if last - first < 1), math.inf),
        }


class Window:
    """Admits 20 requests in any second, and answers them in 50 ms.

    A refusal says exactly how long to wait.
    """

    def __init__(self) -> None:
        self.admitted: deque[float] = deque(maxlen=20)

    def __call__(self, arrival: Arrival) -> dict[str, Any]:
        if (
            len(self.admitted) == self.admitted.maxlen
            and (seconds := self.admitted[0] + 1 - arrival.time) > 0
        ):
            return {"status": 429, "h": f"retry-after-ms:{math.ceil(seconds * 1000)}", "json": {}}
        self.admitted.append(arrival.time)
        return {"wait": 0.05, "json": {}}


class Bucket:
    """Admits 100 requests a second, and as many at once, and answers them in 50 ms. It refuses as S3 does."""

    def __init__(self) -> None:
        self.full_at = 0.0

    def __call__(self, arrival: Arrival) -> dict[str, Any]:
        if self.full_at - arrival.time > 0.99:
            return SLOW_DOWN
        self.full_at = max(self.full_at, arrival.time) + 0.01
        return {"wait": 0.05, "text": ""}


class Cap:
    """Takes 4 requests at once, and answers 503 beyond that."""

    def __init__(self) -> None:
        self.ends = deque([0.0] * SLOTS, maxlen=SLOTS)

    def __call__(self, arrival: Arrival) -> dict[str, Any]:
        if self.ends[0] > arrival.time:
            return {"status": 503, "json": {}}
        self.ends.append(arrival.time + LATENCY)
        return COMPLETION


class Queue:
    """Works on 4 requests at once, and queues the rest. It still works for a client that has timed out."""

    def __init__(self) -> None:
        self.ends = deque([0.0] * SLOTS, maxlen=SLOTS)

    def __call__(self, arrival: Arrival) -> dict[str, Any]:
        self.ends.append(max(self.ends[0], arrival.time) + LATENCY)
        return COMPLETION | {"wait": self.ends[-1] - arrival.time}


class RandomRefusals:
    """Answers 30% of the requests with 529, whatever the load."""

    def __init__(self) -> None:
        self.rng = random.Random(0)

    def __call__(self, arrival: Arrival) -> dict[str, Any]:
        return {"status": 529, "json": {}} if self.rng.random() < 0.3 else COMPLETION


def against(rule: Callable[[], Any], count: int, client: Client) -> Figures:
    with hosts([its_rule := rule()]) as servers:
        figures, log = client(servers.bases[0], count), servers.log()
    if isinstance(its_rule, Outage):
        figures |= its_rule.recovery(log)
    # A request whose client timed out has no status, and it counts as refused.
    return figures | {"refused": sum(each.status != 200 for each in log)}


def against_nginx(client: Client) -> Figures:
    with nginx(
        "limit_req_zone $server_port zone=all:1m rate=20r/s;", "limit_req zone=all burst=5 nodelay;"
    ) as server:
        (server.root / "file").write_text("x" * 100)
        return client(server.base, 300) | {"refused": sum(status != 200 for status, _ in server.log())}


class Case(NamedTuple):
    """One row of the results."""

    measure: Callable[[Client], Figures]  # it runs a client against the service
    ours: Client
    peers: dict[str, Client]
    bounds: Figures  # the most that each of our figures may be


def model_clients(workers: int = WORKERS, timeout: float = TIMEOUT) -> tuple[Client, dict[str, Client]]:
    """Our client of a model server, and its peers. They all call it through the openai SDK."""
    peers = {"a pool with tenacity": partial(pool_with_tenacity, workers=workers, timeout=timeout)}
    if find_spec("inspect_ai"):
        peers["Inspect's adaptive mode"] = partial(inspect_adaptive, timeout=timeout)
    return partial(our_callables, with_openai, workers=workers, timeout=timeout), peers


CASES = {
    "502 for 12 s": Case(
        partial(against, partial(Outage, 502, 12, {"wait": 0.05}), 800),
        our_requests,
        {"a pool with urllib3's Retry": pool_with_retry},
        {"lost": 0, "refused": 80, "going again after": 5.5},
    ),
    "GitHub's quota": Case(
        partial(against, partial(AnnouncedQuota, 100, 5), 300),
        our_requests,
        {
            "PyGithub's retries": partial(
                own_retries, with_pygithub, retry=github.GithubRetry(), pool_size=WORKERS
            )
        },
        {"lost": 0, "refused": 0},
    ),
    "nginx's limit_req": Case(
        against_nginx,
        our_requests,
        {"a pool with urllib3's Retry": pool_with_retry},
        {"lost": 0, "seconds": 25},
    ),
    "the openai SDK": Case(
        partial(against, Window, 200),
        partial(our_callables, with_openai),
        {"its own retries": partial(own_retries, with_openai, max_retries=2)},
        {"lost": 0, "refused": 60, "seconds": 13},
    ),
    "boto3 and SlowDown": Case(
        partial(against, Bucket, 800),
        partial(our_callables, with_boto3),
        {"its adaptive mode": partial(own_retries, with_boto3, retries={"mode": "adaptive"})},
        {"lost": 0},
    ),
    # The least time is 15 s.
    "a cap of 4 at once": Case(
        partial(against, Cap, 300),
        *model_clients(),
        {"lost": 0, "seconds": 1.3 * 15},
    ),
    # The least time is 15 s. With 32 requests in the queue, an answer takes 1.6 s.
    "an overloaded queue": Case(
        partial(against, Queue, 300),
        *model_clients(workers=32, timeout=1),
        {"lost": 0, "seconds": 1.3 * 15},
    ),
    # The least time for 16 workers is 12.5 s.
    "529 for 30% at random": Case(
        partial(against, RandomRefusals, 1000),
        *model_clients(),
        {"lost": 0},
    ),
    # The least time for 16 workers is 19 s.
    "500 for 10 s": Case(
        partial(against, partial(Outage, 500, 10, COMPLETION), 720),
        *model_clients(),
        {"lost": 0, "full speed after": 7},
    ),
}


def run_case(report: Report, name: str, case: Case) -> None:
    clients = {"priosched": case.ours, **case.peers}
    rounds = [{who: case.measure(client) for who, client in clients.items()} for _ in range(report.rounds)]
    outcomes = report.outcomes[name] = {
        who: {figure: [each[who][figure] for each in rounds] for figure in rounds[0][who]} for who in clients
    }
    mine = outcomes["priosched"]
    for peer in case.peers:
        if any(outcomes[peer].get("unfinished", ())):
            print(f"{name}: {peer} did not finish")
        else:
            report.add(name, "s", mine["seconds"], peer, outcomes[peer]["seconds"])
    for who, figures in outcomes.items():
        print(
            f"  {who}:",
            "; ".join(
                f"{k} {statistics.median(v):.4g} ({min(v):.4g} to {max(v):.4g})" for k, v in figures.items()
            ),
        )
    claim = ", ".join(f"{figure} at most {bound}" for figure, bound in case.bounds.items())
    is_met = all(max(mine[figure]) <= bound for figure, bound in case.bounds.items())
    report.check(f"  in every round: {claim}", is_met)


def run(report: Report) -> None:
    logging.disable(logging.WARNING)
    ours, peers = model_clients()
    with hosts([Queue()]) as servers:
        for client in (ours, *peers.values()):
            client(servers.bases[0], 1)  # the SDK and Inspect import much at their first call
    for name, case in CASES.items():
        if not report.rows or any(text in name for text in report.rows):
            run_case(report, name, case)
    logging.disable(logging.NOTSET)
