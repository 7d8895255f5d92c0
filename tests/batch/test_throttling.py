"""A batch rides out throttling and outages as a scheduler does, on any store."""

import itertools
import math
import os
import signal
import threading
from collections import Counter
from functools import partial

import pytest
import requests

from priosched import Job, Retry, RetryAfter, add_jobs, batch_status, current_task

from ..server import Quota
from ..support import until
from .test_contract import failing, jobs


def getter(server):
    return lambda job: requests.get(server.url(f"/{job.id}")).raise_for_status()


def test_an_unknown_limit_is_learned_and_spends_no_retry(run, serve):
    server = serve(rule=Quota(30))
    assert run(getter(server), jobs(*range(70), key="api"), retry=1).completed == 70
    assert sum(arrival.status == 429 for arrival in server.log) <= 20


def test_the_jobs_wait_out_an_outage_and_other_keys_go_on(run, serve, caplog):
    other_has_run, back_at = threading.Event(), math.inf

    def rule(arrival):
        """The outage goes on for a second after it has been noticed and the other key has had its turn."""
        nonlocal back_at
        if "'api' is down" in caplog.text and other_has_run.is_set():
            back_at = min(back_at, arrival.time + 1)
        return {"status": 502} if arrival.time < back_at else {}

    def handler(job):
        return other_has_run.set() if job.key == "other" else getter(server)(job)

    server = serve(rule=rule)
    batch = [*(Job(n, priority=1, key=("api", n % 3)) for n in range(70)), Job("other", key="other")]
    result = run(handler, batch, strict=False, retry=Retry(1, base=0.3, jitter=0))
    assert result.order.index("other") < 40
    assert sum(arrival.status == 502 for arrival in server.log) <= 70
    assert [message.split()[2] for message in caplog.messages if message.startswith("'api'")] == [
        "down",
        "back",
    ]


def test_broken_jobs_at_the_head_do_not_keep_a_healthy_host_down(run, serve):
    server = serve(rule=lambda arrival: {"status": 502} if int(arrival.path[1:]) < 15 else {})
    retry = Retry(1, base=0.02)  # if a broken job is first tried last, it is waited for as an outage would be
    result = failing(run, getter(server), jobs(*range(80), key="api"), retry=retry, concurrency=2).result
    assert set(result.errors) == set(range(15))


def test_a_service_that_fails_each_first_attempt_does_not_stay_down(run):
    tried = set()

    def handler(job):
        if job.id not in tried:
            tried.add(job.id)
            raise ConnectionRefusedError
        return len(tried)

    result = run(handler, jobs(*range(55), key="api"), retry=Retry(base=0.1), max_outage=36_000)
    assert result.completed == 55
    assert min(result.results.values()) < 50  # it did not take a probe of every job to find out


def test_after_max_outage_each_job_gets_one_attempt(run):
    ran = Counter()

    def handler(job):
        ran[job.id] += 1
        raise ConnectionRefusedError

    result = failing(run, handler, jobs(*range(80), key="api"), retry=3, max_outage=2).result
    assert len(result.errors) == len(ran) == 80
    assert ran.total() < 120


def test_after_max_pause_all_of_the_keys_jobs_fail(run, serve, monkeypatch):
    monkeypatch.setattr("priosched.batch.single.WINDOW", 20)
    server = serve(rule=lambda _: {"status": 429})
    result = failing(
        run,
        getter(server),
        jobs(*range(200), key="api"),
        retry=Retry(base=0.05),
        max_pause=0.3,
        concurrency=2,
    ).result
    assert len(result.errors) == 200
    assert len(server.log) < 30


def test_statuses_adds_to_what_is_retried(run, server):
    def handler(job):
        requests.get(server.url(status=423, times=1)).raise_for_status()
        return current_task().attempt

    assert run(handler, jobs("a"), retry=Retry(base=0, statuses={423})).results == {"a": 2}


def test_a_job_that_is_always_refused_fails_alone(run, serve):
    server = serve(
        rule=lambda arrival: {"status": 429, "h": "retry-after-ms:50"} if arrival.path == "/0" else {}
    )
    result = failing(run, getter(server), jobs(*range(8), key="api"), max_pause=0.1, concurrency=1).result
    assert set(result.errors) == {0}


def test_one_job_that_is_twice_told_to_wait_long_does_not_pause_its_key(run, store, serve):
    """The second wait is over `max_pause`, so if it held for the key, the healthy job would fail too."""
    waits = iter(["retry-after-ms:5050", "retry-after:9000"])
    server = serve(rule=lambda arrival: {"status": 429, "h": next(waits)} if arrival.path == "/0" else {})

    def handler(job):
        if job.id != "parent":
            return getter(server)(job)
        until(lambda: batch_status(store)[0].errors)
        add_jobs(jobs("healthy", key="api"))

    assert set(failing(run, handler, [Job(0, key="api"), Job("parent")]).result.errors) == {0}


def test_probes_spend_no_jobs_last_retry(run):
    attempts = itertools.count()

    def handler(job):
        if next(attempts) < 30:
            raise ConnectionRefusedError

    retry = Retry(1, base=0.1, jitter=0)
    assert run(handler, jobs(*range(70), key="api"), retry=retry, max_outage=36_000).completed == 70


@pytest.mark.parametrize(
    "key_of", [str, lambda n: ("api", n), lambda n: (n, "model")], ids=["flat", "in", "out"]
)
def test_many_paused_keys_do_not_hold_up_a_healthy_one(run, request, monkeypatch, key_of):
    monkeypatch.setattr("priosched.batch.single.WINDOW", 100)
    paused = [Job(f"{n}-{each}", key=key_of(n)) for n in range(150) for each in range(8)]
    healthy = [Job(n, key=("api", "healthy")) for n in range(50)]
    asked, done = Counter(), []

    def handler(job):
        if isinstance(job.id, str):
            asked[job.key] += 1
            raise RetryAfter(3600)
        done.append(job.id)
        if len(done) == len(healthy):
            os.kill(os.getpid(), signal.SIGUSR1)

    request.addfinalizer(partial(signal.signal, signal.SIGUSR1, signal.getsignal(signal.SIGUSR1)))
    signal.signal(signal.SIGUSR1, signal.default_int_handler)  # the test runner may ignore SIGINT
    with pytest.raises(KeyboardInterrupt):
        run(handler, [*paused, *healthy], concurrency=2)
    assert sorted(done) == list(range(50))
    assert max(asked.values()) <= 2  # the two jobs that had started before the pause
