"""Order, the Executor interface, and bad arguments."""

import asyncio
import contextvars
import itertools
import math
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from concurrent.futures.thread import BrokenThreadPool

import pytest

from priosched import Limit, Retry, RetryAfter, Scheduler

from .support import Gate, fail, threads_of


def test_urgent_work_overtakes_and_ties_keep_their_order(make):
    sched = make(1)
    for _ in range(1000):
        ran, gate = [], Gate()
        sched.schedule(lambda ran=ran, gate=gate: (ran.append("render"), gate()))
        for name, priority in (("A", 0), ("profile", 10), ("B", 0)):
            sched.schedule(ran.append, priority, args=(name,))
        assert (sched.pending, sched.size) == (1, 3)
        gate.open()
        sched.join()
        assert ran == ["render", "profile", "A", "B"]


def test_a_long_line_is_sorted_stably(blocked, gate):
    sched, ran = blocked(), []
    tasks = [(priority, n) for n, priority in enumerate([0, -3, 2.5, 7, math.inf, 0.0, -math.inf, 7] * 200)]
    for task in tasks:
        sched.schedule(ran.append, task[0], args=(task,))
    gate.open()
    sched.join()
    assert ran == sorted(tasks, key=lambda task: -task[0])


def test_a_free_slot_is_taken_before_schedule_returns(make):
    sched = make(1)
    for _ in range(300):
        gate = Gate()
        first = sched.schedule(gate, -5)
        assert (sched.pending, sched.size, first.running(), first.cancel()) == (1, 0, True, False)
        urgent = sched.schedule(first.done, 100)
        gate.open()
        assert urgent.result() is True
        assert sched.pending == 0


def test_at_most_concurrency_tasks_run_on_a_fixed_set_of_threads(make, gate):
    sched = make(3, "fixed")
    futures = [sched.schedule(lambda: (gate(), threading.current_thread().name)[1]) for _ in range(30)]
    gate.reached(3)
    assert (sched.pending, sched.size) == (3, 27)
    gate.open()
    assert {future.result() for future in futures} == {"fixed_0", "fixed_1", "fixed_2"}
    sched.shutdown()
    assert threads_of("fixed") == []


def test_the_default_concurrency_is_that_of_thread_pool_executor(make, gate):
    sched = make()
    for _ in range(40):
        sched.submit(gate)
    assert sched.pending == ThreadPoolExecutor()._max_workers


def test_join_times_out_and_leaves_the_scheduler_open(blocked, gate):
    sched = blocked()
    assert sched.join(0.01) is False
    gate.open()
    assert sched.join(1e18) is True
    assert sched.submit(int).result(1e18) == 0


def test_join_waits_for_callbacks_and_what_they_schedule(blocked, gate):
    sched, ran = blocked(), []
    sched.submit(int).add_done_callback(lambda _: sched.submit(ran.append, 1))
    gate.open()
    sched.join()
    assert ran == [1]


def test_arguments_reach_the_task(make):
    sched = make(max_workers=1)
    assert isinstance(sched, Executor)
    assert sched.schedule(int, args=["11"], kwargs={"base": 2}).result() == 3
    assert sched.submit(dict, priority=1, fn=2, self=3).result() == {"priority": 1, "fn": 2, "self": 3}


def test_the_initializer_runs_once_in_each_thread_and_its_context_stays(make, gate):
    seen, mine, theirs = [], contextvars.ContextVar("mine"), contextvars.ContextVar("theirs")
    sched = make(2, "init", lambda x: (seen.append(threading.current_thread().name), mine.set(x)), ("set",))
    theirs.set("too")
    futures = [sched.submit(lambda: (gate(), mine.get(), theirs.get())[1:]) for _ in range(4)]
    gate.reached(2)
    gate.open()
    assert [future.result() for future in futures] == [("set", "too")] * 4
    assert sorted(seen) == ["init_0", "init_1"]


def test_a_failing_initializer_breaks_the_pool(make, gate, caplog):
    sched = make(2, initializer=lambda: (gate(), 1 / 0))
    futures = [sched.submit(int) for _ in range(5)] + [sched.schedule(int, delay=100)]
    gate.open()
    for future in futures:
        assert isinstance(future.exception(), BrokenThreadPool)
    with pytest.raises(BrokenThreadPool):
        sched.submit(int)
    assert "ZeroDivisionError" in caplog.text


def test_a_system_out_of_threads_fails_the_task_and_not_the_scheduler(make, monkeypatch):
    sched = make(2)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", lambda _: fail(RuntimeError("can't start new thread")))
        assert "new thread" in str(sched.submit(int).exception())
    assert sched.submit(int).result() == 0


def test_it_serves_as_an_asyncio_executor(make):
    sched = make(2)

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(sched)
        return await loop.run_in_executor(None, pow, 2, 3), await asyncio.wrap_future(sched.schedule(int))

    assert asyncio.run(main()) == (8, 0)


def test_map_keeps_order_and_raises_in_place(make):
    results = make(4).map(divmod, [7, 8, 9, 1], [2, 3, 0])
    assert [next(results), next(results)] == [(3, 1), (2, 2)]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_has_a_priority(blocked, gate):
    sched, ran = blocked(), []
    sched.submit(ran.append, "plain")
    sched.map(ran.append, "ab", priority=1)
    gate.open()
    sched.join()
    assert ran == ["a", "b", "plain"]


def test_map_times_out_and_cancels_the_rest(blocked):
    sched = blocked()
    with pytest.raises(TimeoutError):
        list(sched.map(str, range(5), timeout=0.01))
    assert sched.size == 0


def test_map_with_a_buffersize_reads_only_so_far_ahead(make):
    read = []
    results = make(2).map(str, (read.append(n) or n for n in itertools.count()), buffersize=3)
    assert len(read) == 3
    for taken in range(1, 20):
        assert next(results) == str(taken - 1)
        assert len(read) <= taken + 3


def test_shutdown_refuses_new_work_in_the_standard_words(make):
    sched = make(1)
    sched.shutdown()
    sched.shutdown()
    with pytest.raises(RuntimeError, match="cannot schedule new futures after shutdown"):
        sched.submit(int)


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda s: s.schedule(Future()), TypeError, "task.*scheduled already"),
        (lambda s: s.schedule(object()), TypeError, "task.*do not call it"),
        (lambda s: s.submit(None), TypeError, "fn"),
        (lambda s: s.map(3, []), TypeError, "fn"),
        (lambda s: s.map(str, [1], buffersize=0), ValueError, "buffersize"),
        (lambda s: s.map(str, [1], priority=None), TypeError, "priority"),
        (lambda s: s.schedule(int, math.nan), ValueError, "priority"),
        (lambda s: s.schedule(int, "5"), ValueError, "priority"),
        (lambda s: s.schedule(int, 10**400), ValueError, "priority"),
        (lambda s: s.schedule(int, args="12"), TypeError, "args"),
        (lambda s: s.schedule(int, args=12), TypeError, "args"),
        (lambda s: s.schedule(int, kwargs=[1]), TypeError, "kwargs"),
        (lambda s: s.schedule(int, id=[]), TypeError, "id"),
        (lambda s: s.schedule(int, key=([],)), TypeError, "key"),
        (lambda s: s.schedule(int, dedupe_key={}), TypeError, "dedupe_key"),
        (lambda s: s.schedule(int, retry=-1), ValueError, "retry"),
        (lambda s: s.schedule(int, retry=True), TypeError, "retry"),
        (lambda s: s.schedule(int, delay=-1), ValueError, "delay"),
        (lambda s: s.schedule(int, delay=None), TypeError, "delay"),
        (lambda s: s.schedule(int, attempt_timeout=0), ValueError, "attempt_timeout"),
        (lambda s: s.schedule(int, total_timeout="1"), TypeError, "total_timeout"),
        (lambda s: s.reprioritize("x", math.nan), ValueError, "priority"),
        (lambda s: s.pause(seconds=-1), ValueError, "seconds"),
        (lambda s: s.on("finished", print), ValueError, "event 'finished'"),
        (lambda s: s.on("done", None), TypeError, "callback"),
        (lambda s: s.configure(concurrency=5, speed=1), TypeError, "speed"),
        (lambda s: s.configure(concurrency=5, limits={"a": 10}), TypeError, "limits"),
        (lambda s: s.configure(concurrency=0), ValueError, "concurrency"),
        (lambda s: Scheduler(0), ValueError, "concurrency"),
        (lambda s: Scheduler(max_workers=0), ValueError, "max_workers must be greater than 0"),
        (lambda s: Scheduler(1, max_workers=1), TypeError, "max_workers"),
        (lambda s: Scheduler(1.5), TypeError, "concurrency"),
        (lambda s: Scheduler(initializer=1), TypeError, "initializer"),
        (lambda s: Scheduler(on_full="drop"), ValueError, "on_full"),
        (lambda s: Scheduler(max_size=0), ValueError, "max_size"),
        (lambda s: Scheduler(aging=-1), ValueError, "aging"),
        (lambda s: Scheduler(default_limit=3), TypeError, "default_limit"),
        (lambda s: Limit(rate=0), ValueError, "rate"),
        (lambda s: Limit(burst=0), ValueError, "burst"),
        (lambda s: Retry(jitter=2), ValueError, "jitter"),
        (lambda s: Retry(on=[OSError]), TypeError, "on"),
        (lambda s: Retry(on=int), TypeError, "on"),
        (lambda s: RetryAfter("soon"), TypeError, "seconds"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(blocked, call, error, named):
    sched = blocked()
    sched.submit(int)
    before = sched.metrics()
    with pytest.raises(error, match=named):
        call(sched)
    assert sched.metrics() == before
