"""What becomes of tasks and jobs that call a service through its real client library."""

import pytest

from priosched import BatchError, Job, Retry, run_batch

from ..refusals import GOOGLE_LIMIT, NO_CREDIT, SECONDARY_LIMIT, TOO_LARGE, at_first, error, skip_waits
from ..support import PATIENCE
from .clients import CLIENTS, success_for, with_google_client, with_openai, with_pygithub, with_stripe

ONE_RETRY = Retry(1, base=0.001)


@pytest.fixture
def batch(tmp_path):
    """Runs a batch in which each job makes the call, and returns the result even if jobs have failed."""

    def batch(call, count=1):
        def handler(job):
            call()

        jobs = [Job(number, key="api") for number in range(count)]
        try:
            return run_batch(handler, jobs, store=tmp_path / "jobs.db", name="calls", retry=ONE_RETRY)
        except BatchError as failure:
            return failure.result

    return batch


@pytest.mark.parametrize("client", CLIENTS)
def test_a_backlog_loses_nothing_to_429s(make, serve, client):
    # If these four refusals spent retries, one of the three tasks would fail.
    server = serve(rule=at_first(4, error(429, message="No."), success_for(client)))
    sched, call = make(1, retry=ONE_RETRY), client(server.base, PATIENCE)
    futures = [sched.schedule(call, key="api") for _ in range(3)]
    assert [future.exception(PATIENCE) for future in futures] == [None] * 3
    assert len(server.log) == 7


@pytest.mark.parametrize("plan", [NO_CREDIT, TOO_LARGE])
def test_a_permanent_429_fails_a_task_at_once_with_the_services_error(make, serve, plan):
    server = serve(rule=at_first(1, plan | {"h": "Retry-After:500"}))
    sched, call = make(1, retry=3), with_openai(server.base, PATIENCE)
    assert sched.schedule(call, key="api").exception(PATIENCE).body == plan["json"]["error"]
    assert sched.schedule(call, key="api").exception(PATIENCE) is None


def test_a_job_with_no_credit_is_sent_once_and_fails_with_the_reason(batch, serve):
    server = serve(rule=lambda _: NO_CREDIT)
    result = batch(with_openai(server.base, PATIENCE), count=3)
    assert len(server.log) == 3
    assert ["exceeded your current quota" in text for text in result.errors.values()] == [True] * 3


def test_a_payment_that_stripe_forbids_to_retry_is_sent_once(batch, serve):
    server = serve(rule=lambda _: error(500, type="api_error") | {"h": "Stripe-Should-Retry:false"})
    assert len(batch(with_stripe(server.base, PATIENCE)).errors) == 1
    assert len(server.log) == 1


def test_a_batch_loses_nothing_to_googles_403(batch, serve):
    server = serve(rule=at_first(3, GOOGLE_LIMIT))
    assert len(batch(with_google_client(server.base, PATIENCE), count=2).results) == 2


def test_githubs_secondary_limit_is_waited_out(clock, make, serve):
    server = serve(rule=at_first(2, SECONDARY_LIMIT))
    sched = make(1, retry=Retry(1, base=0))
    future = sched.schedule(with_pygithub(server.base, PATIENCE), key="github")
    skip_waits(clock, sched, future)
    assert future.exception() is None
