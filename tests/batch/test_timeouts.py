"""Jobs that pass their time limit, on any store."""

import asyncio
import threading

import pytest

from priosched import Job, TaskTimeout, add_jobs, current_task, open_batch

from ..support import PATIENCE, fail
from .test_contract import failing, jobs


def test_a_job_that_returns_when_it_is_signalled_is_retried_and_its_result_is_dropped(run, caplog):
    def handler(job):
        add_jobs(jobs(current_task().attempt) if job.id == "a" else [])
        if job.id == "a" and current_task().attempt == 1:
            current_task().on_cancel((signalled := threading.Event()).set)
            return signalled.wait(PATIENCE) and "partial"
        return "whole"

    assert run(handler, jobs("a"), attempt_timeout=0.3).results == {"a": "whole", 2: "whole"}
    assert caplog.text == ""


def test_a_job_that_always_passes_its_limit_fails_after_its_retries(run, store):
    async def handler(job):
        await asyncio.sleep(PATIENCE)

    assert (
        failing(run, handler, jobs("a"), attempt_timeout=0.05)
        .result.errors["a"]
        .startswith("TaskTimeout: attempt")
    )
    (failure,) = open_batch(store, "test").failures()
    assert failure.attempts == 4


def test_a_job_that_hangs_is_left_behind_and_its_slot_goes_to_the_next(run, store, gate):
    result = failing(
        run, lambda job: job.id == "next" or gate(), jobs("hangs", "next"), attempt_timeout=0.3, concurrency=1
    ).result
    (failure,) = open_batch(store, "test").failures()
    assert (result.results, failure.attempts) == ({"next": True}, 1)
    assert failure.error.endswith("and did not return")
    assert "self.opened.wait" in failure.traceback
    assert open_batch(store, "test").running() == []
    gate.open()
    assert run(lambda job: "again", jobs("hangs", "next")).results == {"hangs": "again", "next": True}


@pytest.mark.parametrize(("hanging", "is_stopped"), [(100, False), (101, True)])
def test_the_101st_job_that_hangs_stops_the_batch(run, gate, hanging, is_stopped):
    batch = [Job(n) for n in range(hanging)]
    error = failing(run, lambda job: gate(), batch, attempt_timeout=0.2, concurrency=51)
    assert ("so the batch was stopped" in str(error), len(error.result.errors)) == (is_stopped, hanging)


def test_a_task_timeout_that_the_handler_raises_is_an_ordinary_error(run):
    error = failing(run, lambda job: fail(TaskTimeout("theirs")), jobs("a"), attempt_timeout=PATIENCE)
    assert error.result.errors == {"a": "TaskTimeout: theirs"}
