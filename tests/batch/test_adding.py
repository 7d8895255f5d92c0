"""Jobs that add jobs, on any store."""

import random

import pytest

from priosched import BatchProgress, Job, Limit, add_jobs, current_task, open_batch

from ..support import fail
from .test_contract import failing, jobs, never


def page(job, last=5):
    if job.data < last:
        add_jobs([Job(f"page-{job.data + 1}", job.data + 1)])
    return job.data


FIRST = [Job("page-0", 0)]


def test_a_chain_of_pages_runs_to_its_end_and_the_total_grows(run):
    told = []
    result = run(page, FIRST, on_progress=told.append)
    assert (result.results, result.total, result.started) == ({f"page-{n}": n for n in range(6)}, 6, 6)
    assert (told[0], told[-1]) == (BatchProgress(2, 1, 0), BatchProgress(6, 6, 0))


def test_added_jobs_belong_to_every_later_call(run, store):
    failing(run, lambda job: fail(OSError()) if job.data == 3 else page(job), FIRST, retry=0)
    assert run(page, [*FIRST, Job("extra", 9)]).started == 4
    open_batch(store, "test").reset(["page-2"])
    result = run(page, [])
    assert (result.started, set(result.results)) == (1, {f"page-{n}" for n in range(1, 6)})


def test_an_attempt_that_fails_adds_nothing(run):
    def handler(job):
        if job.id == "parent":
            add_jobs(jobs(f"from attempt {current_task().attempt}"))
            assert current_task().attempt == 2

    assert set(run(handler, jobs("parent")).results) == {"parent", "from attempt 2"}


def test_an_id_that_the_batch_has_is_ignored(run):
    def handler(job):
        add_jobs([Job("a", "again"), Job("new", "first"), Job("new", "second")])
        return job.data

    assert run(handler, jobs("a", "b", data="given")).results == {"a": "given", "b": "given", "new": "first"}


@pytest.mark.parametrize(
    ("strict", "order"), [(True, ["sibling", "urgent", "later"]), (False, ["urgent", "sibling", "later"])]
)
def test_a_more_urgent_job_runs_in_its_parents_tier_if_the_batch_is_strict(run, strict, order):
    def handler(job):
        add_jobs([Job("later", priority=-5), Job("urgent", priority=9)])
        return job.priority

    result = run(handler, jobs("parent", "sibling"), strict=strict, concurrency=1)
    assert (result.order[1:], result.results["urgent"]) == (order, "normal" if strict else 9)


def test_added_jobs_with_any_priorities_run_in_order(run):
    rng = random.Random(0)
    priorities = [rng.choice([rng.random(), rng.randrange(-3, 4), 1 + 2**-n]) for n in range(60)]
    batch = [Job("parent", priority=9), Job("one", priority=1), Job("two", priority=2)]

    def handler(job):
        if job.id == "parent":
            add_jobs(Job(n, priority=priority) for n, priority in enumerate(priorities))

    order = run(handler, batch, strict=False, concurrency=1).order[1:]
    ranked = [{"one": 1, "two": 2}.get(id) or priorities[id] for id in order]
    assert ranked == sorted([*priorities, 1, 2], reverse=True)


def test_added_jobs_run_side_by_side(run, make, gate):
    running = make(1).submit(
        run, lambda job: gate() if job.data else add_jobs(jobs(*range(4), data=1)), jobs("parent")
    )
    gate.reached(4)
    gate.open()
    assert running.result().completed == 5


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("text", "must be a Job"),
        (Job("b", {1.5j}), "not JSON"),
        (Job("b", key="k", cost=9), "never fit"),
        (Job("b", priority=-1), "no number for the tier"),
    ],
)
def test_a_bad_job_is_an_error_in_the_handler(run, job, message):
    options = {"retry": 0, "concurrency": {"normal": 1}, "limits": {"k": Limit(rate=1)}}
    result = failing(run, lambda _: add_jobs([Job("good"), job]), jobs("a", key="k"), **options).result
    assert (message in result.errors["a"], result.total) == (True, 1)


def test_outside_a_handler_it_is_an_error(run):
    with pytest.raises(RuntimeError, match="only inside the handler"):
        add_jobs(jobs("a"))
    assert run(never, []).total == 0


def test_a_job_that_only_an_earlier_call_listed_runs_when_it_is_added(run):
    failing(run, lambda job: 1 / job.data, [Job("failed", 0), Job("done", 1)], retry=0)
    result = run(lambda job: add_jobs(jobs("failed", "done", data="new")) or job.data, jobs("parent"))
    assert result.results == {"parent": None, "failed": "new"}
