"""What a batch promises, on any store."""

import asyncio
import pickle
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from priosched import (
    BatchError,
    BatchProgress,
    BatchStatus,
    Job,
    Limit,
    Provisional,
    Requeue,
    Retry,
    RetryAfter,
    StoreError,
    TierStatus,
    batch_status,
    current_task,
)  # fmt: skip

from ..support import PATIENCE, fail, until


def jobs(*ids, **options):
    return [Job(id, **options) for id in ids]


def never(job):
    pytest.fail(f"{job.id} ran")


def failing(run, *args, **options):
    with pytest.raises(BatchError) as caught:
        run(*args, **options)
    return caught.value


class Meter:
    """A handler that notes how many jobs of each priority ran at once, at most."""

    def __init__(self, handler):
        self.handler, self.now, self.most, self.lock = handler, Counter(), Counter(), threading.Lock()

    def __call__(self, job):
        with self.lock:
            self.now[job.priority] += 1
            self.most |= self.now
        self.handler(job)
        with self.lock:
            self.now[job.priority] -= 1


def test_tiers_run_in_order_and_ties_as_listed(run):
    batch = [
        Job("l", priority="low"),
        Job("n1"),
        Job("c", priority="critical"),
        Job(5, priority=2.5),
        Job("n2", priority=0),
    ]
    for strict in (True, False):
        result = run(lambda job: job.priority, iter(batch), concurrency=1, strict=strict, name=str(strict))
        assert result.order == ["c", 5, "n1", "n2", "l"] and (result.total, result.completed) == (5, 5)
        assert result.results == {job.id: job.priority for job in batch}
        assert (result.errors, result.skipped) == ({}, [])


@pytest.mark.parametrize("strict", [True, False])
def test_priorities_of_any_size_and_closeness_keep_their_order(run, strict):
    priorities = [-1e300, -1 - 2**-52, -1, -5e-324, 0, 5e-324, 1, 1 + 2**-52, 2**53 - 1, 2**53, 1e300]
    batch = [Job(n, priority=priority, key=n % 3) for n, priority in enumerate(priorities)]
    assert run(lambda job: None, batch, concurrency=1, strict=strict).order == list(range(10, -1, -1))


def test_strict_holds_a_tier_until_the_higher_one_is_recorded(run, store):
    def handler(job):
        time.sleep(0.05 * (job.id == "slow"))
        return batch_status(store)[0].tiers[0].done

    assert run(handler, [*jobs("slow", "quick", priority="high"), Job("next")]).results["next"] == 2


def test_without_strict_tiers_run_together(run):
    together = threading.Barrier(2, timeout=PATIENCE)
    assert (
        run(lambda job: together.wait(), [Job("a", priority="high"), Job("b")], strict=False).completed == 2
    )


def test_concurrency_may_differ_by_tier(run):
    trio = threading.Barrier(3, timeout=PATIENCE)
    meter = Meter(lambda job: trio.wait() if job.priority == "low" else time.sleep(0.005))
    run(meter, jobs(*"abc", priority="high") + jobs(*range(9), priority="low"), concurrency={10: 1, "low": 3})
    assert meter.most == {"high": 1, "low": 3}


def test_a_slow_job_holds_one_slot_and_not_its_neighbours(run):
    last = threading.Event()
    result = run(
        lambda job: last.wait(PATIENCE) if job.id == 0 else job.id == 9 and last.set(),
        jobs(*range(10)),
        concurrency=2,
    )
    assert result.results[0] is True


def test_a_job_that_throws_is_retried_alone(run):
    ran = []

    def handler(job):
        ran.append((current_task().id, current_task().attempt, job.data.pop()))
        if job.id == "b" and current_task().attempt < 3:
            raise OSError

    assert run(handler, jobs(*"abc", data=[1]), concurrency=1).order == ["a", "b", "c"]
    assert sorted(ran) == [("a", 1, 1), ("b", 1, 1), ("b", 2, 1), ("b", 3, 1), ("c", 1, 1)]


@pytest.mark.parametrize(("strict", "skipped"), [(True, ["delete"]), (False, [])])
def test_a_job_that_fails_for_good_stops_lower_tiers_only_under_strict(run, store, strict, skipped):
    ran, batch = [], [*jobs("backup", "other", priority="high"), Job("delete")]

    def handler(job):
        ran.append(job.id)
        return fail(OSError("disk\0")) if job.id == "backup" else 1

    error = failing(run, handler, batch, strict=strict, concurrency=1)
    result = pickle.loads(pickle.dumps(error)).result
    assert "'backup': OSError: disk" in str(error) and ran.count("backup") == 4
    assert (result.errors, result.skipped, result.completed) == (
        {"backup": "OSError: disk\0"},
        skipped,
        2 - strict,
    )
    tiers = [TierStatus(10, 1, 1, 0), TierStatus(0, 1 - strict, 0, strict)]
    assert batch_status(store) == [BatchStatus("test", tiers, result.errors)]

    ran.clear()
    result = run(
        lambda job: ran.append(job.id), [*batch, Job("new", priority="low")], strict=strict, concurrency=1
    )
    assert ran == ["backup", *skipped, "new"] and result.results["other"] == 1
    assert result.order == ["backup", "other", "delete", "new"]


def test_retry_on_and_base_exceptions_are_not_retried(run):
    ran, errors = [], {"a": KeyError("a"), "b": SystemExit(), "c": StoreError("the job's own")}
    handler = lambda job: (ran.append(job.id), fail(errors[job.id]))  # noqa: E731
    result = failing(run, handler, jobs(*errors), retry=Retry(1, base=0, on=KeyError)).result
    assert sorted(ran) == ["a", "a", "b", "c"] and result.errors["b"] == "SystemExit"


def test_a_recorded_job_never_runs_again_even_after_being_left_out(run):
    run(lambda job: job.id, jobs("a", "b"))
    assert run(never, jobs("b")).results == {"b": "b"} and run(never, []).total == 0
    assert run(never, jobs("a", "b", priority="low")).completed == 2
    assert run(lambda job: "again", jobs("a"), name="other").results == {"a": "again"}


def test_a_failed_job_may_be_mended_or_left_out(run):
    handler, rest = lambda job: 1 / job.data, [Job("later", 1, priority="low")]
    failing(run, handler, jobs("mended", "dropped", data=0) + rest, retry=0)
    assert run(handler, [Job("mended", 2), *rest]).results == {"mended": 0.5, "later": 1}


def test_data_and_results_come_back_as_json_decodes_them(run):
    odd = ["'; DROP TABLE jobs; --", "\0\ud800é", "1", 1, 10**30, "x" * 10_000]
    batch = [Job(id, {"b": (1, 2), 3: id}, key=("k", id)) for id in odd]
    for handler in (lambda job: (job.data, list(job.data), job.key == ("k", job.id)), never):
        results = run(handler, batch, name="\0'%_").results
        assert results == {id: [{"b": [1, 2], "3": id}, ["b", "3"], True] for id in odd}


def test_an_async_handler_is_awaited(run):
    assert run(lambda job: asyncio.sleep(0, job.id), jobs("a")).results == {"a": "a"}


@pytest.mark.parametrize(
    ("more", "options", "error", "named"),
    [
        ([Job("x", {1})], {}, ValueError, "'x' is not JSON"),
        ([Job("x", {1: "a", "1": "b"})], {}, ValueError, "'x' is not JSON"),
        (jobs("x", "x"), {}, ValueError, "'x' is used twice"),
        ([Job("done", {"a": True, "b": 2})], {}, StoreError, "'done' is recorded with other data"),
        (["x"], {}, TypeError, "a Job"),
        (jobs("x", priority="low"), {"concurrency": {"normal": 1}}, ValueError, "priority -10"),
        ([], {"concurrency": {"normal": 1}, "strict": False}, ValueError, "strict"),
        ([], {"concurrency": 0}, ValueError, "concurrency"),
        ([], {"store": "mysql://u:p@h/db"}, ValueError, "store"),
        ([], {"name": None}, TypeError, "name"),
        ([], {"limits": {"k": 1}}, TypeError, "limits"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(run, store, path, more, options, error, named):
    run(lambda job: 1, [Job("done", {"a": 1, "b": 2})])
    snapshot = lambda: (batch_status(store), {file: file.read_bytes() for file in path.parent.iterdir()})  # noqa: E731
    before = snapshot()
    with pytest.raises(error, match=named):
        run(never, [Job("new"), *more], **options)
    assert snapshot() == before
    assert run(never, [Job("done", {"b": 2, "a": 1})]).completed == 1


@pytest.mark.parametrize("options", [{"id": None}, {"priority": "urgent"}, {"key": 1.5}], ids=str)
def test_a_bad_job_is_refused_where_it_is_made(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Job(**{"id": 1, **options})


def test_limits_hold_for_each_key_and_delay_no_other(run):
    meter, free_has_run, began = Meter(lambda job: time.sleep(0.01)), threading.Event(), time.monotonic()
    limits = {
        "spent": Limit(rate=1, per=3600),
        ("slow", 1): Limit(rate=3),
        "capped": Limit(concurrency=2),
    }
    batch = (
        jobs("x", "y", key="spent", priority=3)
        + jobs(*range(4), key=("slow", 1), priority=2)
        + jobs(*"abcdef", key="capped", priority=1)
        + jobs("free")
    )

    def handler(job):
        at = time.monotonic()
        meter(job)
        if job.id == "free":
            free_has_run.set()
        elif job.key == "spent":  # the key's other job waits for this refund
            assert free_has_run.wait(PATIENCE)
            current_task().set_cost(0)
        return at

    times = run(handler, batch, limits=limits, strict=False, concurrency=4, retry=0).results
    assert all(at - began >= n / 3 for n, at in enumerate(sorted(times[n] for n in range(4))))
    assert meter.most[1] <= 2 and times["free"] < max(times["x"], times["y"])


def test_retry_after_pauses_the_key_and_requeue_changes_it(run):
    times = []

    def handler(job):
        times.append(time.monotonic())
        if job.id == "a" and current_task().attempt < 3:
            raise RetryAfter(0.2) if current_task().attempt == 1 else Requeue("other")
        return current_task().key

    assert run(handler, jobs("a", "b", key="k"), concurrency=1, retry=0).results == {"a": "other", "b": "k"}
    assert times[1] - times[0] >= 0.2


def test_a_long_retry_after_fails_the_keys_jobs_without_running_them(run):
    ran = []
    handler = lambda job: (ran.append(job.id), job.key and fail(RetryAfter(7201)))  # noqa: E731
    result = failing(run, handler, jobs(*"abc", key="k") + jobs("free"), concurrency=1).result
    assert ran == ["a", "free"] and set(result.errors) == set("abc") and "RetryAfter" in result.errors["c"]
    assert run(lambda job: 1, jobs(*"abc", key="k")).completed == 3


def test_progress_is_told_after_each_job_and_cannot_stop_the_batch(run, caplog):
    run(lambda job: 1, [Job("old", 1)])
    told = []
    batch = [Job("old", 1), Job("good", 1), Job("bad", 0)]
    failing(
        run,
        lambda job: 1 / job.data,
        batch,
        concurrency=1,
        on_progress=lambda p: (told.append(p), fail(SystemExit("oops"))),
    )
    assert told == [BatchProgress(3, 2, 0), BatchProgress(3, 2, 1)] and "oops" in caplog.text


def test_status_covers_the_jobs_that_the_last_call_left_out(run, store):
    failing(
        run, lambda job: 1 / job.data, [Job("bad", 0), Job("good", 1), Job("left", priority="low")], retry=0
    )
    run(never, [Job("good", 1)])
    tiers = [TierStatus(0, 1, 1, 0), TierStatus(-10, 0, 0, 1)]
    assert batch_status(store) == [BatchStatus("test", tiers, {"bad": "ZeroDivisionError: division by zero"})]


def test_started_counts_each_job_that_this_call_started_once(run, caplog):
    assert run(lambda job: 1 / (current_task().attempt - 1), jobs("a", "b")).started == 2
    assert run(lambda job: 1, jobs("a", "b", "c")).started == 1
    assert caplog.text == ""


def test_a_call_that_finds_the_batch_complete_says_so(run, caplog):
    run(lambda job: 1, jobs("a"))
    assert run(never, jobs("a")).started == 0
    assert "'test' was already complete" in caplog.text and "new name" in caplog.text


def test_a_slow_on_progress_holds_no_slot(run):
    last_has_run = threading.Event()
    waited = []
    run(
        lambda job: job.id == 9 and last_has_run.set(),
        jobs(*range(10)),
        concurrency=2,
        on_progress=lambda progress: waited.append(last_has_run.wait(PATIENCE)),
    )
    assert waited == [True] * 10


def test_a_retry_predicate_is_asked_once_about_each_error(run):
    asked = []
    failing(
        run, lambda job: 1 / 0, jobs("a"), retry=Retry(2, base=0, on=lambda error: not asked.append(error))
    )
    assert len(asked) == 3


def test_requeue_to_a_key_that_cannot_be_stored_fails_the_job(run):
    ran = []
    result = failing(run, lambda job: (ran.append(job.id), fail(Requeue(1.5))), jobs("a")).result
    assert result.errors["a"].startswith("TypeError: a key in a store must be")
    assert ran == ["a"]


def test_the_last_provisional_result_is_recorded(run):
    assert run(lambda job: fail(Provisional(current_task().attempt)), jobs("a")).results == {"a": 4}


def test_a_batch_that_cannot_get_a_worker_says_so_and_fails_no_job(run, store, thread_limit):
    run(never, [])
    thread_limit(0 if isinstance(store, Path) else 1)
    with pytest.raises(StoreError, match="can't start new thread"):
        run(never, jobs("a", "b"))
    thread_limit(100)
    assert batch_status(store)[0].tiers == [TierStatus(0, 0, 0, 2)]


def test_at_the_thread_limit_a_handlers_requests_get_a_thread_too(run, http, server, thread_limit):
    def handler(job):
        time.sleep(0.05)
        return http.get(server.url(f"/{job.id}")).result().status_code

    thread_limit(8, of="batch|priosched")
    assert run(handler, jobs(*range(40)), concurrency=32, retry=Retry(base=0.1)).completed == 40


def test_after_a_stop_a_job_keeps_its_last_outcome_only_if_no_retry_was_due(run, store):
    errors = {"provisional": Provisional("poor"), "final": KeyError(), "to be retried": OSError()}
    together = threading.Barrier(4, timeout=PATIENCE)

    def handler(job):
        together.wait()
        if job.id == "unstorable":
            return object()
        until(lambda: batch_status(store)[0].errors)
        raise errors[job.id]

    result = failing(run, handler, jobs("unstorable", *errors), retry=Retry(on=OSError)).result
    assert result.results == {"provisional": "poor"}
    assert (set(result.errors), result.skipped) == ({"unstorable", "final"}, ["to be retried"])


def test_a_slow_on_progress_skips_old_reports_and_gets_the_last(run, monkeypatch):
    monkeypatch.setattr("priosched.batch.runner.MAX_BACKLOG", 5)
    all_have_run, told = threading.Event(), []

    def on_progress(progress):
        all_have_run.wait(PATIENCE)
        told.append(progress.completed)

    run(
        lambda job: job.id == 49 and all_have_run.set(),
        jobs(*range(50)),
        concurrency=1,
        on_progress=on_progress,
    )
    assert len(told) <= 8
    assert told[-1] == 50
