"""A batch has the limits of a scheduler, on any store."""

import threading
import time

import pytest

from priosched import Job, Limit, Requeue, RetryAfter, Scheduler, current_task

from ..pool.test_limit_store import is_held_back
from ..pool.test_quotas import hourly
from ..support import PATIENCE, fail, most_in_any_window, until
from .test_contract import Meter, failing, jobs, never


def now(job):
    return time.monotonic()


def test_every_limit_of_a_key_and_its_outer_key_holds(run):
    limits = {
        "api": [Limit(rate=1000), Limit(rate=60, per=0.5, burst=60, unit="tokens")],
        ("api", 0): Limit(rate=3, per=0.5, burst=3),
    }
    batch = [Job(n, key=("api", n % 3), cost={"tokens": 10}) for n in range(18)]
    began, times = time.monotonic(), run(now, batch, limits=limits, concurrency=3).results
    assert all(at >= began + n // 6 * 0.5 for n, at in enumerate(sorted(times.values())))
    assert all(at >= began + n // 3 * 0.5 for n, at in enumerate(sorted(times[n] for n in range(0, 18, 3))))
    # Six jobs start in a window, and the three that were running before it may read the clock late.
    assert most_in_any_window(times.values(), 0.25) <= 6 + 3


def test_an_outer_cap_counts_the_jobs_inside_it_and_delays_no_others(run):
    other_has_run = threading.Event()

    def handler(job):
        if job.key == "other":
            until(lambda: meter.now[1] >= 2)
            other_has_run.set()
        assert other_has_run.wait(PATIENCE)

    meter = Meter(handler)
    batch = [*(Job(n, priority=1, key=("api", n)) for n in range(30)), Job("last", key="other")]
    result = run(meter, batch, strict=False, concurrency=4, limits={"api": Limit(concurrency=2)})
    assert meter.most[1] == 2
    assert result.order.index("last") <= 2


def test_priority_holds_across_the_keys_under_one_limit(run):
    batch = [Job(n, priority=n, key=("api", n % 3), cost=1 + n % 2 * 4) for n in range(9)]
    # The cap keeps a job from overtaking one whose thread is late.
    result = run(now, batch, strict=False, limits={"api": [Limit(rate=100, burst=5), Limit(concurrency=1)]})
    assert result.order == list(range(8, -1, -1))


def test_a_handler_gets_its_job_with_the_cost(run):
    result = run(
        lambda job: [job.cost, current_task().cost], [Job("a", cost={"tokens": 5}), Job("b", cost=2)]
    )
    assert result.results == {"a": [{"tokens": 5}] * 2, "b": [2, 2]}


def test_a_resumed_batch_gets_no_fresh_quota(run):
    limits, began = {"k": Limit(rate=3, per=1.5, burst=3)}, time.monotonic()
    run(now, jobs(1, 2, 3, key="k"), limits=limits)
    assert run(now, jobs(1, 2, 3, 4, key="k"), limits=limits).results[4] >= began + 1.5


@pytest.mark.parametrize(("real", "room"), [(5, 5), (2, 8), (9, 1)])
def test_a_scheduler_shares_the_quota_of_the_batches_in_its_store(run, store, real, room):
    run(lambda job: current_task().set_cost(real), jobs("a", key="k", cost=5), limits={"k": hourly(10)})
    with Scheduler(1, limits={"k": hourly(10)}, limit_store=store) as sched:
        assert is_held_back(sched, key="k", cost=room + 1)
        assert sched.schedule(int, key="k", cost=room).result(PATIENCE) == 0


def test_retry_after_may_pause_an_outer_key(run):
    def handler(job):
        if job.id == 0 and current_task().attempt == 1:
            raise RetryAfter(0.4, key="api")
        return now(job)

    began = time.monotonic()
    times = run(handler, [Job(n, key=("api", n)) for n in range(3)], concurrency=1).results
    assert min(times.values()) >= began + 0.4


def test_a_cost_that_can_never_fit_is_refused_before_any_job_runs(run):
    with pytest.raises(ValueError, match="job 'large': a cost of 11 can never fit"):
        run(never, [Job("small", key="k"), Job("large", key=("k", 1), cost=11)], limits={"k": hourly(10)})


def test_requeue_to_a_key_that_has_no_room_for_the_cost_fails_the_job(run):
    error = failing(
        run, lambda job: fail(Requeue("small")), jobs("a", cost=11, key="k"), limits={"small": hourly(10)}
    )
    assert "never fit" in error.result.errors["a"]


def test_a_limit_that_matches_no_job_is_warned_of(run, caplog):
    run(now, jobs("a", key=("github", "search")), limits={"github": hourly(5), "gihub": hourly(5)})
    assert caplog.messages == [
        "batch 'test': no job has the key 'gihub', so its limit applies to none of them"
    ]


def test_a_costly_job_is_not_overtaken_by_another_keys_cheap_ones_during_a_long_wait(run, monkeypatch):
    monkeypatch.setattr("priosched.batch.choice._LONG_WAIT", 0.1)
    costly = [Job(id, key=("api", "large"), cost=50, priority=1) for id in ("first", "second")]
    limits = {"api": Limit(rate=500, per=10, burst=50)}
    result = run(now, [*costly, *jobs(*range(20), key=("api", "small"))], limits=limits, strict=False)
    assert result.order[:2] == ["first", "second"]


def test_a_batch_gets_turns_at_a_slow_rate_that_a_scheduler_also_wants(run, store, make):
    limits, order = {"k": Limit(rate=1, per=1.5)}, []
    sched = make(1, limits=limits, limit_store=store)
    for _ in range(20):
        sched.schedule(lambda: order.append("task"), key="k")
    until(lambda: order)
    run(lambda job: order.append("job"), jobs(1, 2, 3, key="k"), limits=limits)
    assert order.count("task") <= 6  # it is 3 if the batch is never late for a turn
    sched.shutdown(cancel_futures=True)
