"""Services that throttle or go down, with nothing configured: 16 workers, and each client's usual retries."""

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import github
import requests
import urllib3
from requests.adapters import HTTPAdapter

from priosched import RequestScheduler, Scheduler
from tests.nginx import nginx
from tests.sdks.clients import SLOW_DOWN, with_boto3, with_openai, with_pygithub
from tests.server import AnnouncedQuota, Arrival

from .harness import Report
from .servers import hosts

WORKERS, TIMEOUT = 16, 30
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


def our_callables(sdk: Callable[..., Any], base: str, count: int) -> Figures:
    call = sdk(base, TIMEOUT)
    with Scheduler(WORKERS, retry=3) as sched:
        return timed(lambda n: sched.schedule(call, key="api"), count)


def own_retries(sdk: Callable[..., Any], base: str, count: int, **options: Any) -> Figures:
    call = sdk(base, TIMEOUT, **options)
    with ThreadPoolExecutor(WORKERS) as pool:
        return timed(lambda n: pool.submit(call), count)


class Outage:
    """Answers in 50 ms, but with 502 for 12 s from half a second after the first request."""

    def __init__(self) -> None:
        self.first = math.inf

    def __call__(self, arrival: Arrival) -> dict[str, Any]:
        self.first = min(self.first, arrival.time)
        return {"status": 502} if 0.5 <= arrival.time - self.first < 12.5 else {"wait": 0.05}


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


def against(rule: Callable[[], Any], count: int, client: Client) -> Figures:
    with hosts([its_rule := rule()]) as servers:
        figures, log = client(servers.bases[0], count), servers.log()
    if isinstance(its_rule, Outage):
        back_at = log[0].time + 12.5
        figures["going again after"] = next((each.time - back_at for each in log if each.time >= back_at), 0)
    return figures | {"refused": sum(each.status >= 400 for each in log)}


def against_nginx(client: Client) -> Figures:
    with nginx(
        "limit_req_zone $server_port zone=all:1m rate=20r/s;", "limit_req zone=all burst=5 nodelay;"
    ) as server:
        (server.root / "file").write_text("x" * 100)
        return client(server.base, 300) | {"refused": sum(status != 200 for status, _ in server.log())}


# For each service: how to run a client against it, our client, the peer and its name, and our bounds.
CASES: dict[str, tuple[Callable[[Client], Figures], Client, Client, str, Figures]] = {
    "502 for 12 s": (
        partial(against, Outage, 800),
        our_requests,
        pool_with_retry,
        "a pool with urllib3's Retry",
        {"lost": 0, "refused": 80, "going again after": 5.5},
    ),
    "GitHub's quota": (
        partial(against, partial(AnnouncedQuota, 100, 5), 300),
        our_requests,
        partial(own_retries, with_pygithub, retry=github.GithubRetry(), pool_size=WORKERS),
        "PyGithub's retries",
        {"lost": 0, "refused": 0},
    ),
    "nginx's limit_req": (
        against_nginx,
        our_requests,
        pool_with_retry,
        "a pool with urllib3's Retry",
        {"lost": 0, "seconds": 25},
    ),
    "the openai SDK": (
        partial(against, Window, 200),
        partial(our_callables, with_openai),
        partial(own_retries, with_openai, max_retries=2),
        "its own retries",
        {"lost": 0, "refused": 60, "seconds": 13},
    ),
    "boto3 and SlowDown": (
        partial(against, Bucket, 800),
        partial(our_callables, with_boto3),
        partial(own_retries, with_boto3, retries={"mode": "adaptive"}),
        "its adaptive mode",
        {"lost": 0},
    ),
}


def run(report: Report) -> None:
    logging.disable(logging.WARNING)
    with hosts(["instant"]) as servers:
        with_openai(servers.bases[0], TIMEOUT)()  # the SDK imports much at its first call
    for name, (measure, ours, peer, peer_name, bounds) in CASES.items():
        rounds = [(measure(ours), measure(peer)) for _ in range(report.rounds)]
        mine, theirs = (
            {figure: [each[side][figure] for each in rounds] for figure in rounds[0][side]} for side in (0, 1)
        )
        report.add(name, "s", mine["seconds"], peer_name, theirs["seconds"])
        report.outcomes[name] = {"priosched": mine, peer_name: theirs}
        for who, figures in report.outcomes[name].items():
            print(
                f"  {who}:",
                "; ".join(
                    f"{k} {statistics.median(v):.3g} ({min(v):.3g} to {max(v):.3g})"
                    for k, v in figures.items()
                ),
            )
        claim = ", ".join(f"{figure} at most {bound}" for figure, bound in bounds.items())
        report.check(
            f"  in every round: {claim}", all(max(mine[figure]) <= bound for figure, bound in bounds.items())
        )
    logging.disable(logging.NOTSET)
