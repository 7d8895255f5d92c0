"""Backlogs against ordinary services, over real sockets. The waits are shortened with `Retry.base`."""

import heapq
import threading
import time
from collections import Counter

import pytest
import requests

from priosched import Retry
from priosched.fetch import fetch

from ..nginx import nginx
from ..postgres import or_skip
from ..support import PATIENCE, until

QUICK = Retry(base=0.05)  # a task's own retries last for about half a second at the most


class Cap:
    """Takes `slots` requests at once, and answers 503 beyond that."""

    def __init__(self, slots, seconds=0.05):
        self.slots, self.seconds, self.running = slots, seconds, []

    def __call__(self, arrival):
        self.running = [each for each in self.running if each.ended is None]
        if len(self.running) >= self.slots:
            return {"status": 503}
        self.running.append(arrival)
        return {"wait": self.seconds}


class ModelServer:
    """Queues what does not fit into its slots. It also does the work of a client that has gone."""

    def __init__(self, slots, seconds):
        self.free_at, self.seconds = [0] * slots, seconds

    def __call__(self, arrival):
        done_at = max(self.free_at[0], arrival.time) + self.seconds
        heapq.heapreplace(self.free_at, done_at)
        return {"wait": done_at - arrival.time}


class Downtime:
    """Answers `after` requests, then fails all of them as `plan` says for `seconds`, and then is back."""

    def __init__(self, seconds, after, **plan):
        self.seconds, self.after, self.plan = seconds, after, plan
        self.back_at, self.failed = None, 0

    def __call__(self, arrival):
        if self.after:
            self.after -= 1
            return {}
        self.back_at = self.back_at or arrival.time + self.seconds
        if arrival.time >= self.back_at:
            return {}
        self.failed += 1
        return self.plan


def call(url, timeout=PATIENCE):
    response = requests.get(url, timeout=timeout)
    response.raise_for_status()
    return response


def urls(server, count):
    return [f"{server.base}/{n}" for n in range(count)]


def outcomes(futures):
    """How many have ended with each status, or with each type of error."""
    return Counter(
        type(error).__name__ if (error := future.exception(PATIENCE)) else future.result().status_code
        for future in futures
    )


def answers(server, status):
    return sum(arrival.status == status for arrival in server.log)


@pytest.fixture(params=["requests", "callables", "the obvious code", "fetch"])
def lost(request, client, make, tmp_path):
    """Gets some URLs in one of four ways, and counts the failures of each kind."""

    def lost(urls, concurrency, retry=QUICK, timeout=PATIENCE):
        if request.param == "fetch":
            options = {"concurrency": concurrency, "per_host": concurrency, "timeout": timeout}
            return Counter(fetch(urls, tmp_path, retry=retry, **options).errors.values())
        sched = (client if request.param == "requests" else make)(concurrency, retry=retry)
        sched.pause()
        if request.param == "requests":
            futures = [sched.get(url, timeout=timeout) for url in urls]
        elif request.param == "callables":
            futures = [sched.schedule(lambda url=url: call(url, timeout), key="api") for url in urls]
        else:
            futures = [sched.schedule(lambda url=url: requests.get(url, timeout=timeout)) for url in urls]
        sched.resume()
        return outcomes(futures) - Counter({200: len(urls)})

    return lost


# Load


def test_a_concurrency_cap_that_answers_503_loses_no_call(lost, serve):
    assert lost(urls(serve(rule=Cap(4)), 150), 16) == {}


def test_a_concurrency_cap_is_learned(client, serve):
    server, http = serve(rule=Cap(4)), client(16, retry=QUICK)
    outcomes([http.get(url) for url in urls(server, 200)])
    assert answers(server, 503) <= 100


def test_a_queue_that_makes_calls_time_out_loses_none(lost, serve):
    server = serve(rule=ModelServer(4, seconds=0.2))  # the last of 32 calls would wait for 1.6 s
    assert lost(urls(server, 64), 32, timeout=1) == {}


def test_nginx_with_a_rate_limit_loses_none_of_a_few_urls(lost):
    zone = "limit_req_zone $binary_remote_addr zone=all:1m rate=20r/s;"
    with or_skip(nginx(zone, "limit_req zone=all;")) as server:
        for n in range(45):
            (server.root / str(n)).write_text("content")
        assert lost(urls(server, 45), 6, retry=Retry(base=0.125)) == {}


def test_tasks_that_wait_for_tasks_of_the_same_key_finish_under_a_concurrency_cap(make, serve):
    server, sched = serve(rule=Cap(2, seconds=0.02)), make(12)

    def outer(url):
        call(url)
        return sched.schedule(lambda: call(f"{url}/inner"), key="api", retry=QUICK).result()

    futures = [sched.schedule(lambda url=url: outer(url), key="api", retry=QUICK) for url in urls(server, 60)]
    assert outcomes(futures) == {200: 60}


def test_tasks_that_wait_for_requests_to_their_own_host_finish_under_a_concurrency_cap(client, serve):
    server, http = serve(rule=Cap(2, seconds=0.02)), client(12, retry=Retry())
    futures = [
        http.schedule(lambda url=url: http.get(url).result(), key=server.host) for url in urls(server, 60)
    ]
    assert outcomes(futures) == {200: 60}


# Outages


def test_a_backlog_outlasts_a_service_that_answers_500(lost, serve):
    assert lost(urls(serve(rule=Downtime(1.2, after=20, status=500)), 120), 8) == {}


def test_a_service_that_answers_500_is_logged_as_down_and_as_back(client, serve, caplog):
    server = serve(rule=lambda _: {} if "is down" in caplog.text else {"status": 500})
    http = client(8, retry=QUICK)
    outcomes([http.get(url) for url in urls(server, 100)])
    until(lambda: "is back" in caplog.text)
    assert [message.split()[2] for message in caplog.messages] == ["down", "back"]


@pytest.mark.parametrize("lost", ["fetch"], indirect=True)
def test_a_backlog_outlasts_a_service_that_has_never_answered(lost, serve):
    assert lost(urls(serve(rule=Downtime(1.2, after=0, status=503)), 60), 8) == {}


def test_a_backlog_outlasts_an_outage_that_earlier_requests_have_failed_in(client, serve):
    downtime = Downtime(PATIENCE, after=1, fault="reset")
    server, http = serve(rule=downtime), client(8, retry=QUICK)
    http.get(server.url("/before")).result(PATIENCE)
    outcomes([http.get(server.url(f"/early/{n}")) for n in range(3)])
    http.pause()
    futures = [http.get(url) for url in urls(server, 60)]
    downtime.back_at = time.monotonic() + 1.2
    http.resume()
    assert outcomes(futures) == {200: 60}


def test_a_fetch_of_a_few_urls_outlasts_an_outage(serve, tmp_path):
    server = serve(rule=Downtime(1.5, after=5, status=503))
    assert fetch(urls(server, 12), tmp_path, per_host=2, retry=Retry(base=0.1)).errors == {}


def test_an_untried_urgent_request_is_the_next_probe_in_an_outage(client, serve, caplog):
    server = serve(rule=lambda arrival: {} if arrival.path == "/urgent" else {"status": 503})
    http = client(8, retry=QUICK)
    for url in urls(server, 100):
        http.get(url)
    until(lambda: "is down" in caplog.text)
    http.pause()
    until(lambda: not http.pending)
    sent, urgent = len(server.log), http.get(server.url("/urgent"), priority="high")
    http.resume()
    urgent.result(PATIENCE)
    assert server.log[sent].path == "/urgent"


# Failures of one request or one tenant. The clock stands still, so nothing that had to wait would finish.


@pytest.mark.parametrize("token", ["same", "other"])
def test_a_request_that_is_told_to_wait_a_day_fails_alone(client, server, clock, token):
    http = client(8)
    http.pause()
    refused = http.get(server.url(status=429, h="Retry-After:86400"), headers={"Authorization": "same"})
    others = [http.get(url, headers={"Authorization": token}) for url in urls(server, 100)]
    http.resume()
    assert outcomes([refused, *others]) == {429: 1, 200: 100}


@pytest.mark.parametrize("status", [429, 503])
def test_a_few_broken_urls_that_ask_for_a_long_wait_hold_up_no_healthy_one(client, server, clock, status):
    http, healthy = client(2), []
    http.pause()
    for n, url in enumerate(urls(server, 200)):
        if n % 40 == 10:
            http.get(url, params={"status": status, "h": "Retry-After:30"})
        else:
            healthy.append(http.get(url))
    http.resume()
    assert outcomes(healthy) == {200: 195}


def test_a_tenant_that_answers_502_holds_up_no_critical_call_of_another(make, server, clock):
    sched, has_failed = make(8), threading.Event()
    sched.on("retry", lambda _: has_failed.set())
    for n in range(100):
        sched.schedule(lambda n=n: call(server.url(f"/{n}", status=502)), key=("api", "broken"), retry=3)
    assert has_failed.wait(PATIENCE)
    until(lambda: not sched.pending)
    critical = sched.schedule(lambda: call(server.url()), "critical", key=("api", "healthy"), retry=3)
    assert critical.result(PATIENCE).ok
