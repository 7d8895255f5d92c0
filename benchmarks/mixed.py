"""The mixed job: 600 URLs (450 distinct) on 6 hosts, of which three misbehave, and 20 urgent requests."""

import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests_futures.sessions import FuturesSession
from requests_ratelimiter import LimiterAdapter

from priosched import Limit, RequestScheduler

from .harness import Report
from .servers import Hosts, hosts

KINDS = ["quota", "failing", "stalling", "healthy", "healthy", "healthy"]
WORKERS, PER_HOST, RATE, ROUND_TRIP = 16, 75, 9.5, 0.1
TIMEOUT, MAX_TIME = 1, 2  # idle, and on the wall clock where a client has that
SIZE = 80  # bytes, so that a drip takes 2 s
URGENT, URGENT_FROM, URGENT_EVERY = 20, 0.5, 0.05
FLOOR = (PER_HOST - 1) / RATE + ROUND_TRIP

Get = Callable[[str, int], Future[requests.Response]]
Client = Callable[[Hosts], tuple[AbstractContextManager[object], Get]]


def job(servers: Hosts, order: str, seed: int) -> tuple[list[str], list[str]]:
    urls = [f"{base}/{n % PER_HOST}?size={SIZE}" for base in servers.bases for n in range(100)]
    if order == "shuffled":
        random.Random(seed).shuffle(urls)
    return urls, [f"{servers.bases[3 + n % 3]}/urgent{n}?size={SIZE}" for n in range(URGENT)]


def ours(servers: Hosts) -> tuple[RequestScheduler, Get]:
    http = RequestScheduler(WORKERS, limits={"127.0.0.1": Limit(rate=RATE)})
    return http, lambda url, priority: http.get(
        url, priority=priority, timeout=TIMEOUT, attempt_timeout=MAX_TIME
    )


def adapter_options() -> dict[str, object]:
    retry = urllib3.Retry(3, backoff_factor=0.5, status_forcelist=[429, 503], raise_on_status=False)
    return {"pool_maxsize": WORKERS, "max_retries": retry}


def plain_pool(servers: Hosts) -> tuple[ThreadPoolExecutor, Get]:
    pool, session = ThreadPoolExecutor(WORKERS), requests.Session()
    session.mount("http://", HTTPAdapter(**adapter_options()))
    return pool, lambda url, priority: pool.submit(session.get, url, timeout=TIMEOUT)


def limited_pool(servers: Hosts) -> tuple[FuturesSession, Get]:
    session = FuturesSession(max_workers=WORKERS, adapter_kwargs=adapter_options())
    session.mount(servers.bases[0], LimiterAdapter(per_second=int(RATE), **adapter_options()))
    return session, lambda url, priority: session.get(url, timeout=TIMEOUT)


def drive(client: Client, servers: Hosts, urls: list[str], urgent: list[str]) -> dict[str, float]:
    """How long each URL took: from the start or, for an urgent one, from its own call."""
    scope, get = client(servers)
    took, futures = {}, []

    def send(url: str, priority: int, since: float) -> None:
        futures.append(get(url, priority))
        futures[-1].add_done_callback(lambda _: took.update({url: time.monotonic() - since}))

    with scope:
        began = time.monotonic()
        for url in urls:
            send(url, 0, began)
        for n, url in enumerate(urgent):
            time.sleep(max(0, began + URGENT_FROM + n * URGENT_EVERY - time.monotonic()))
            send(url, 10, time.monotonic())
        wait(futures)
    return took


def scrapy(servers: Hosts, urls: list[str], urgent: list[str]) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.spider"]
    return json.loads(subprocess.check_output(command, input=json.dumps([urls, urgent]).encode()))


def measure(driver: Callable[..., dict[str, float]], order: str, seed: int) -> dict[str, float]:
    with hosts(KINDS, seed) as servers:
        urls, urgent = job(servers, order, seed)
        took, log = driver(servers, urls, urgent), servers.log()
    fetched = Counter((each.host, each.path) for each in log if each.whole and each.status == 200)
    return {
        "all done": max(took[url] for url in urls),
        "healthy hosts done": max(took[url] for url in urls if url.startswith(tuple(servers.bases[3:]))),
        "slowest urgent": max(took[url] for url in urgent),
        "429s": sum(each.status == 429 for each in log),
        "fetched twice": fetched.total() - len(fetched),
    }


def unlimited(report: Report) -> None:
    times, refusals, failures = [], [], 0
    for seed in range(report.rounds):
        with hosts(["quota"], seed) as servers, RequestScheduler(WORKERS) as http:
            began = time.monotonic()
            futures = [http.get(f"{servers.bases[0]}/{n}") for n in range(100)]
            failures += sum(not future.result().ok for future in futures)
            times.append(time.monotonic() - began)
            refusals.append(sum(each.status == 429 for each in servers.log()))
    floor = [9 + ROUND_TRIP] * len(times)  # ten at once, and ten more each second
    report.add("100 requests, no limit configured", "s", times, "the floor", floor, at_most=1.4)
    report.check(
        f"  {failures} failed, at most {max(refusals)} refusals", not failures and max(refusals) <= 25
    )


def run(report: Report) -> None:
    drivers = {
        "priosched": partial(drive, ours),
        "ThreadPoolExecutor": partial(drive, plain_pool),
        "requests-futures with requests-ratelimiter": partial(drive, limited_pool),
        **({"Scrapy": scrapy} if find_spec("scrapy") else {}),
    }
    for order in ("shuffled", "sorted"):
        taken: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for seed in range(report.rounds):
            for name, driver in drivers.items():
                for figure, value in measure(driver, order, seed).items():
                    taken[name][figure].append(value)
        for name, figures in taken.items():
            print(
                f"{order}, {name}:", "; ".join(f"{k} {statistics.median(v):.3g}" for k, v in figures.items())
            )
        mine, pool, rounds = taken["priosched"], taken["ThreadPoolExecutor"], report.rounds
        for figure, peer, theirs, bound in (
            ("all done", "the rate's floor", [FLOOR] * rounds, 1.05),
            ("healthy hosts done", "ThreadPoolExecutor", pool["healthy hosts done"], 0.4),
            ("slowest urgent", "a round trip", [ROUND_TRIP] * rounds, 4),
        ):
            report.add(f"{order}, {figure}", "s", mine[figure], peer, theirs, at_most=bound)
        refused, twice = sum(mine["429s"]), sum(mine["fetched twice"])
        report.check(f"{order}, in all rounds: {refused} 429s, {twice} fetched twice", not refused + twice)
    unlimited(report)
