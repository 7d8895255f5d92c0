"""Reading and changing a stored batch, on any store."""

import json
import os
import time

import pytest
import requests
from click.testing import CliRunner

from priosched import FailedJob, Job, Retry, StoreError, batch_status, open_batch
from priosched.cli.commands import priosched

from ..support import fail
from .test_contract import failing, jobs, never


def command(*words):
    return CliRunner().invoke(priosched, list(map(str, words)))


def test_results_come_a_page_at_a_time_and_only_for_completed_jobs(run, store, monkeypatch):
    monkeypatch.setattr("priosched.stores.admin.PAGE_BYTES", 20)
    run(lambda job: "other", jobs(1), name="other")
    failing(run, lambda job: {"n": 1 / job.id} if job.id < 9 else None, jobs(*range(10)), retry=0)
    assert list(open_batch(store, "test").results()) == [*((n, {"n": 1 / n}) for n in range(1, 9)), (9, None)]


def test_without_load_results_everything_else_is_there(run):
    result = failing(run, lambda job: 1 / job.id, jobs(0, 1), retry=0, load_results=False).result
    assert (result.results, result.completed, list(result.errors)) == (None, 1, [0])


def test_a_handler_may_read_the_results_of_an_earlier_tier(run, store):
    def handler(job):
        batch = open_batch(store, "test")
        return [batch.result("first"), list(batch.results())] if job.id == "second" else 7

    assert run(handler, [Job("first", priority="high"), Job("second")]).results["second"] == [
        7,
        [["first", 7]],
    ]


@pytest.mark.parametrize("id", [0, "1", "typo"])
def test_a_job_with_no_result_is_a_key_error(run, store, id):
    failing(run, lambda job: 1 / job.id, jobs(0, 1), retry=0)
    with pytest.raises(KeyError):
        open_batch(store, "test").result(id)


def test_a_failure_has_its_traceback_and_attempts_and_no_secret(run, store, server):
    def download(job):
        try:
            requests.get(
                server.url(status=500, token="SECRET").replace("//", "//me:SECRET@")
            ).raise_for_status()
        except requests.HTTPError as error:
            raise OSError("no luck") from error

    failing(run, lambda job: download(job), jobs("a"))
    (failure,) = open_batch(store, "test").failures()
    assert failure == FailedJob("a", "OSError: no luck", failure.traceback, 4)
    assert ("in download" in failure.traceback, "HTTPError: 500" in failure.traceback) == (True, True)
    assert (
        "handler.py" in failure.traceback,
        "me:SECRET" in failure.traceback,
        "token=SECRET" in failure.traceback,
    ) == (False,) * 3


def test_a_job_that_succeeds_later_is_no_failure_any_more(run, store):
    failing(run, lambda job: fail(OSError()), jobs("a"), retry=0)
    run(lambda job: 1, jobs("a"))
    assert list(open_batch(store, "test").failures()) == []


def test_running_names_the_jobs_and_their_process(run, store, make, gate):
    began = time.monotonic()
    running = make(1).submit(
        run, lambda job: job.id == "quick" or gate(), jobs("quick", "slow", "waiting"), concurrency=1
    )
    gate.reached()
    (job,) = open_batch(store, "test").running()
    assert (job.id, job.worker.endswith(f":{os.getpid()}")) == ("slow", True)
    assert 0 <= job.seconds <= time.monotonic() - began
    assert f"on {job.worker}: slow" in command("status", store).output
    with pytest.raises(StoreError, match="already running"):
        open_batch(store, "test").delete()
    gate.open()
    running.result()
    assert open_batch(store, "test").running() == []


def test_delete_removes_one_batch_so_that_its_name_starts_afresh(run, store):
    for name in ("kept", "test"):
        failing(run, lambda job: 1 / job.id, jobs(0, 1, key="k"), retry=0, name=name)
    (batch := open_batch(store, "test")).delete()
    assert [each.name for each in batch_status(store)] == ["kept"]
    with pytest.raises(StoreError, match="no batch named 'test'"):
        list(batch.results())
    assert run(lambda job: "new", jobs(1, data="other")).results == {1: "new"}
    assert run(never, jobs(1, key="k"), name="kept").results == {1: 1}


def test_the_commands_show_results_and_failures_and_delete(run, store):
    failing(run, lambda job: "é" if job.id else fail(OSError("\x1b[2J")), jobs(0, "a"), retry=0)
    assert [json.loads(line) for line in command("results", store, "--name", "test").output.splitlines()] == [
        {"id": "a", "result": "é"}
    ]
    shown = command("failures", store, "--name", "test").output
    assert shown.startswith("0 failed after 1 attempt: OSError: \\x1b[2J\n    Traceback")
    assert json.loads(command("failures", store, "--name", "test", "--json").output)["attempts"] == 1
    assert [command("delete", store, "--name", "test").exit_code for _ in range(2)] == [0, 1]


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def test_values_up_to_the_limit_on_nesting_are_kept_and_deeper_ones_are_refused(run):
    assert run(lambda job: job.data, [Job("a", nested(200))]).results["a"] == nested(200)
    with pytest.raises(ValueError, match="nested more than 200 levels"):
        run(never, [Job("b", nested(201))])
    assert (
        "nested more than 200 levels"
        in failing(run, lambda job: [job.data], [Job("c", nested(200))]).result.errors["c"]
    )


def test_a_value_that_is_too_large_is_refused(run, monkeypatch):
    monkeypatch.setattr("priosched.stores.format.MOST_BYTES", 100)
    with pytest.raises(ValueError, match="102 bytes as JSON, and the most is 100"):
        run(never, [Job("a", "x" * 100)])
    assert "save it to a file" in failing(run, lambda job: "x" * 100, jobs("b")).result.errors["b"]


def test_an_error_that_cannot_be_inspected_still_fails_its_job(run, store):
    class Strange(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    result = failing(
        run, lambda job: fail(Strange()), [Job("backup", priority="high"), Job("delete")], retry=0
    ).result
    assert (result.errors, result.skipped) == ({"backup": "Strange"}, ["delete"])


def test_the_log_of_a_broken_retry_predicate_does_not_quote_the_jobs_url(run, caplog):
    def handler(job):
        raise OSError(f"https://api.example.com/?token={job.data}")

    failing(run, handler, [Job("a", "s3cr3t")], retry=Retry(on=lambda error: error.no_such_field))
    assert "a retry predicate raised" in caplog.text
    assert "s3cr3t" not in caplog.text
