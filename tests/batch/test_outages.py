"""Batches against overloaded, restarting and broken services, over real sockets and on any store."""

import threading

import pytest

from priosched import BatchError, Job, Retry, add_jobs, run_batch
from priosched.throttle.records import Outage

from ..postgres import query
from ..support import PATIENCE, Child, until
from ..throttle.test_real_services import QUICK, Cap, Downtime, call

PAGES = 12


def get(job):
    call(job.data)


def export(job):
    """Get one page, and add the job for the next."""
    call(f"{job.data}/{job.id}")
    if job.id + 1 < PAGES:
        add_jobs([Job(job.id + 1, job.data, key="api")])


def jobs(server, count, key="api"):
    return [Job(n, server.url(f"/{n}"), key=key) for n in range(count)]


def first_page(server):
    return [Job(0, server.base, key="api")]


def broken_below(count, status):
    return lambda arrival: {"status": status} if int(arrival.path[1:]) < count else {}


def result_of(run, *args, **options):
    try:
        return run(*args, **options)
    except BatchError as error:
        return error.result


def test_a_concurrency_cap_that_answers_503_loses_no_job(run, serve):
    assert run(get, jobs(serve(rule=Cap(4)), 150), concurrency=16, retry=QUICK).completed == 150


@pytest.mark.parametrize("key", ["api", ("api", "tenant")], ids=["flat", "inner"])
def test_a_backlog_outlasts_a_service_that_answers_500(run, serve, key):
    server = serve(rule=Downtime(1.2, after=20, status=500))
    assert run(get, jobs(server, 100, key), retry=QUICK).completed == 100


@pytest.mark.parametrize("max_outage", [None, 3600])
def test_a_paginated_export_outlasts_an_outage(run, serve, max_outage):
    server = serve(rule=Downtime(1.5, after=4, status=503))
    assert run(export, first_page(server), retry=Retry(base=0.1), max_outage=max_outage).completed == PAGES


def test_a_paginated_export_keeps_its_last_retry_until_after_an_outage_of_500s(run, serve):
    server = serve(rule=Downtime(1, after=4, status=500))
    assert run(export, first_page(server), retry=Retry(base=0.02)).completed == PAGES


@pytest.fixture
def worker(database):
    """A second process that is connected, and waits for the batch."""
    words = ("worker", f"{__name__}:export", "--name", "test")
    child = Child("from priosched.cli import main; main()", *words, env={"PRIOSCHED_STORE": database})
    sql = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND query = 'COMMIT'"
    try:
        until(lambda: query(database, sql))
        yield child
    finally:
        child.kill()
        child.finish()


def test_a_paginated_export_outlasts_an_outage_with_a_second_process_at_work(database, worker, serve):
    server = serve(rule=Downtime(2, after=4, status=503))
    result = run_batch(export, first_page(server), store=database, name="test", retry=Retry(base=0.1))
    assert result.completed == PAGES
    assert worker.poll() is None


@pytest.mark.parametrize("status", [500, 502])
def test_a_run_of_broken_jobs_at_the_head_fails_alone(run, serve, status):
    server = serve(rule=broken_below(12, status))
    assert set(result_of(run, get, jobs(server, 100), retry=QUICK).errors) == set(range(12))


@pytest.mark.parametrize("status", [500, 502])
def test_a_second_run_of_broken_jobs_waits_for_no_outage(run, serve, caplog, status):
    """They are so many that they would be waited for if they had not failed before."""
    plans = [{"status": 404}]
    server = serve(rule=lambda arrival: plans[-1] if int(arrival.path[1:]) < 55 else {})
    result_of(run, get, jobs(server, 60))
    plans.append({"status": status})
    assert len(result_of(run, get, jobs(server, 60), retry=Retry(1, base=0.02)).errors) == 55
    assert "is down" not in caplog.text


def test_the_jobs_that_are_still_in_the_store_count_as_at_stake(run, serve, monkeypatch):
    """With only the scheduled jobs at stake, a key that has never succeeded would not be waited for."""
    monkeypatch.setattr("priosched.batch.single.WINDOW", 10)
    server = serve(rule=Downtime(1.2, after=0, status=503))
    assert run(get, jobs(server, 70), concurrency=2, retry=QUICK).completed == 70


@pytest.fixture
def stated_wait(run, caplog, monkeypatch):
    """Runs a batch whose key "api" is down until that is logged, and returns how long it would wait."""
    waits, longest_wait = [], Outage.longest_wait
    monkeypatch.setattr(Outage, "longest_wait", lambda *args: waits.append(longest_wait(*args)) or waits[-1])

    def stated_wait(batch, before=lambda job: False, **options):
        """`before` returns true for an attempt that is to succeed all the same."""

        def handler(job):
            if not before(job) and job.key != "other" and "is down" not in caplog.text:
                raise ConnectionRefusedError

        result_of(run, handler, batch, **{"retry": QUICK, **options})
        return waits[-1] if "is down" in caplog.text else 0

    return stated_wait


@pytest.mark.parametrize("key", ["api", ("api",), ("api", "tenant")], ids=["same", "tuple", "inner"])
def test_the_jobs_of_later_tiers_count_as_at_stake(stated_wait, key):
    batch = [Job("first", priority="high", key="api"), *(Job(n, key=key) for n in range(60))]
    assert stated_wait(batch) == 120


def test_the_jobs_of_a_key_that_only_begins_alike_do_not_count_as_at_stake(stated_wait):
    batch = [Job("first", priority="high", key=1), *(Job(n, key=(10, n)) for n in range(60))]
    assert stated_wait(batch) == 0


def test_jobs_that_failed_earlier_in_this_call_do_not_count_as_at_stake(stated_wait):
    """Sixty jobs keep failing, one succeeds, and the service is then down for the last three as well."""
    has_succeeded = threading.Event()

    def until_the_success(job):
        if job.id == 60:
            return has_succeeded.set() or True
        if not has_succeeded.is_set():
            raise ValueError

    batch, retry = [Job(n, key="api") for n in range(64)], Retry(100, base=0.5, jitter=0)
    assert stated_wait(batch, until_the_success, retry=retry, concurrency=1) == 120 * retry.base


def test_another_keys_success_does_not_lengthen_the_wait(stated_wait):
    batch = [Job("healthy", priority="high", key="other"), *(Job(n, key="api") for n in range(60))]
    assert stated_wait(batch) == 120


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_a_success_in_another_process_does(run, stated_wait, make, gate, caplog):
    """The first call has the key's one success, and is then busy until the second has seen the outage."""
    first = [Job("good", priority=2, key=("api", "tenant")), Job("slow", priority=1, key="other")]
    batch, options = [*first, Job("last", key="api")], {"strict": False, "concurrency": 1}

    def handler(job):  # a second call must have a handler of the same name
        return job.id == "slow" and gate()

    def release_first_call(job):
        if "is down" in caplog.text:
            gate.open()

    other_call = make(1).submit(run, handler, batch, **options)
    gate.reached()
    assert stated_wait(batch, release_first_call, **options) == 120 * QUICK.base
    assert other_call.result(PATIENCE).completed == 3
