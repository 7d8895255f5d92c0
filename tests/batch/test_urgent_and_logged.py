"""Reserves, jobs with no key, and what a batch logs, on both stores."""

import threading
from contextlib import contextmanager

import pytest
import requests

from priosched import BatchError, Job, Limit, Retry, add_jobs

from ..server import Quota
from ..support import PATIENCE, fail, until
from ..throttle.test_real_services import Downtime


def test_an_urgent_job_takes_the_reserve_that_the_others_leave(run):
    running, most, is_urgent_done = set(), [], threading.Event()

    def handler(job):
        if job.id == "parent":
            until(lambda: len(running) == 2)
            return add_jobs([Job("urgent", priority="high", key="k")])
        if job.id == "urgent":
            return is_urgent_done.set()
        running.add(job.id)
        most.append(len(running))
        assert is_urgent_done.wait(PATIENCE)
        running.remove(job.id)

    jobs = [*(Job(n, key="k") for n in range(20)), Job("parent")]
    run(handler, jobs, strict=False, retry=0, limits={"k": Limit(concurrency=3, reserve=1)})
    assert max(most) == 2


@pytest.mark.parametrize("rule", [lambda: Quota(40), lambda: Downtime(2, after=20, status=502)])
def test_jobs_with_no_key_get_through_throttling_and_an_outage(run, serve, rule):
    url = serve(rule=rule()).url()
    result = run(
        lambda job: requests.get(url).raise_for_status(), map(Job, range(100)), retry=Retry(base=0.05)
    )
    assert result.completed == 100


def test_the_first_failed_job_is_logged_while_the_batch_still_runs(run, caplog):
    def handler(job):
        return (
            until(lambda: "wrong API key" in caplog.text) if job.id == 3 else fail(OSError("wrong API key"))
        )

    with pytest.raises(BatchError, match="1 of 4 jobs completed"):
        run(handler, map(Job, range(4)), retry=0)
    assert caplog.text.count("has failed") == 1


def test_observe_is_given_the_scheduler_for_as_long_as_the_jobs_run(run):
    counts = []

    @contextmanager
    def observe(sched):
        counts.append(sched.metrics().completed)
        yield
        counts.append(sched.metrics().completed)

    run(lambda job: None, map(Job, range(5)), observe=observe)
    assert counts == [0, 5]
