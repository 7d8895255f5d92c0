"""Jobs that pass their time limit, on any store."""

import asyncio
import threading

import pytest

from priosched import Job, TaskTimeout, add_jobs, batch_status, current_task, open_batch
from priosched.pool.thread import calling_thread

from ..support import PATIENCE, fail, until
from .test_contract import failing, jobs

LIMIT = 600  # seconds, so only `pass_the_limit` makes an attempt time out


def pass_the_limit():
    """Bring the calling attempt's deadline forward to now. A short limit could pass at any point of a job."""
    worker = calling_thread()
    task, deadlines = worker.task, worker._pool.dispatcher._deadlines
    assert task.attempt and task.attempt.deadline, "the attempt has no time limit"

    def bring_forward(_, now):
        deadlines.cancel(task.attempt.deadline)
        task.attempt.deadline = deadlines.add(task, now)

    worker.monitor.transact(bring_forward)


@pytest.fixture
def long_grace(monkeypatch):
    """A job that returns when it is signalled is not taken for hanging, however late its thread is."""
    for name in ("batch.handler.GRACE", "core.dispatcher.GRACE"):
        monkeypatch.setattr(f"priosched.{name}", PATIENCE)


def test_a_job_that_returns_when_it_is_signalled_is_retried_and_its_result_is_dropped(
    run, caplog, long_grace
):
    def handler(job):
        add_jobs(jobs(current_task().attempt) if job.id == "a" else [])
        if job.id == "a" and current_task().attempt == 1:
            current_task().on_cancel((signalled := threading.Event()).set)
            pass_the_limit()
            return signalled.wait(PATIENCE) and "partial"
        return "whole"

    assert run(handler, jobs("a"), attempt_timeout=LIMIT).results == {"a": "whole", 2: "whole"}
    assert caplog.text == ""


def test_a_job_that_always_passes_its_limit_fails_after_its_retries(run, store, long_grace):
    async def handler(job):
        await asyncio.sleep(PATIENCE)

    error = failing(run, handler, jobs("a"), attempt_timeout=0.05).result.errors["a"]
    assert error.startswith("TaskTimeout: attempt") and error.endswith("its limit of 0.05 s")
    (failure,) = open_batch(store, "test").failures()
    assert failure.attempts == 4


def test_a_job_that_hangs_is_left_behind_and_its_slot_goes_to_the_next(run, store, gate):
    def hang():
        pass_the_limit()
        gate()

    batch = jobs("hangs", "next")
    result = failing(
        run, lambda job: job.id == "next" or hang(), batch, attempt_timeout=LIMIT, concurrency=1
    ).result
    (failure,) = open_batch(store, "test").failures()
    assert (result.results, failure.attempts) == ({"next": True}, 1)
    assert failure.error.endswith("and did not return, so it was not retried")
    assert ", in hang\n" in failure.traceback
    assert open_batch(store, "test").running() == []
    gate.open()
    assert run(lambda job: "again", jobs("hangs", "next")).results == {"hangs": "again", "next": True}


@pytest.mark.parametrize(("hanging", "is_stopped"), [(100, False), (101, True)])
def test_the_101st_job_that_hangs_stops_the_batch(run, store, gate, hanging, is_stopped):
    def handler(job):
        if job.id == 100:  # the stop would cancel a job whose failure is still on its way to the store
            until(lambda: len(batch_status(store)[0].errors) == 100)
        pass_the_limit()
        gate()

    batch = [Job(n) for n in range(hanging)]
    error = failing(run, handler, batch, attempt_timeout=LIMIT, concurrency=51)
    assert ("so the batch was stopped" in str(error), len(error.result.errors)) == (is_stopped, hanging)


def test_a_task_timeout_that_the_handler_raises_is_an_ordinary_error(run):
    error = failing(run, lambda job: fail(TaskTimeout("theirs")), jobs("a"), attempt_timeout=PATIENCE)
    assert error.result.errors == {"a": "TaskTimeout: theirs"}
