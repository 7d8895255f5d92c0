import gc
import sys
import threading
import time

import pytest

from priosched import DeadlockError, Limit, Retry, TaskTimeout, current_task

from ..support import PATIENCE, Flaky, Gate, until, workers_of


def test_a_task_lends_its_slot_but_not_its_thread_local_state(make):
    local = threading.local()
    sched = make(1, initializer=lambda: setattr(local, "transaction", []))

    def child():
        local.transaction.append("child")
        return local.transaction, sched.pending, current_task().id

    def parent():
        local.transaction.append("parent")
        return sched.schedule(child, id="c").result(), local.transaction, current_task().id

    assert sched.schedule(parent, id="p").result(PATIENCE) == ((["child"], 1, "c"), ["parent"], "p")


def test_extra_threads_are_reused_and_end_when_idle(make, clock):
    sched = make(1, "nesting")
    threads = sched.submit(lambda: {sched.submit(threading.current_thread).result() for _ in range(50)})
    assert len(threads.result(PATIENCE)) == 1
    clock.start()
    until(lambda: len(workers_of("nesting")) == 1)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_an_awaited_task_that_can_get_no_thread_fails_with_the_systems_error(make, thread_limit, concurrency):
    sched = make(concurrency)
    thread_limit(2)
    assert "new thread" in str(sched.submit(lambda: sched.submit(int).exception()).result(PATIENCE))


@pytest.mark.parametrize("limit", ["attempt_timeout", "total_timeout"])
def test_a_time_limit_on_the_awaited_task_frees_its_waiter(make, gate, clock, limit):
    sched = make(1)
    parent = sched.submit(lambda: sched.schedule(gate, **{limit: 0.2}).exception())
    gate.reached()
    clock.start()
    assert isinstance(parent.result(PATIENCE / 2), TaskTimeout)
    assert sched.pending == 1  # the abandoned task now has the slot


def test_a_thousand_callbacks_may_each_wait_for_a_follow_up(make):
    sched, got = make(2, "following"), []
    sched.pause()
    for n in range(1000):
        future = sched.submit(int, n)
        future.add_done_callback(lambda done: got.append(sched.submit(str, done.result()).result()))
    sched.resume()
    assert sched.join(PATIENCE)
    assert sorted(got, key=int) == list(map(str, range(1000)))
    assert len(workers_of("following")) <= 4


def test_so_may_a_thousand_callbacks_of_time_limits(make):
    sched, got = make(2), []
    for _ in range(1000):
        future = sched.schedule(int, delay=100, total_timeout=0.2)
        future.add_done_callback(lambda done: done.exception() and got.append(sched.submit(int).result()))
    assert sched.join(PATIENCE)
    assert got == [0] * 1000


def test_lowering_concurrency_strands_no_task_that_a_waiter_depends_on(make, gate):
    for _ in range(30):
        sched = make(2, limits={"k": Limit(concurrency=1)})
        for future in [sched.submit(time.sleep, 0.001) for _ in range(2)]:  # so that both workers exist
            future.result()
        parent = sched.submit(lambda sched=sched: sched.schedule(int, key="k").result())
        sched.schedule(int, key="k")
        sched.configure(concurrency=1)
        assert parent.result(PATIENCE) == 0


def test_a_finalizer_on_an_idle_worker_may_wait_for_a_task(make, gate):
    sched, got = make(1), []

    class Finalized:
        def __del__(self):
            got.append(sched.submit(str).result())

    sched.submit(lambda argument: gate(), Finalized())
    gate.open()
    until(lambda: gc.collect() >= 0 and got == [""])


def test_divide_and_conquer_ends_on_few_workers(make, racy):
    sched = make(3)

    def fib(n):
        return n if n < 2 else sum(sched.map(fib, (n - 1, n - 2)))

    assert sched.submit(fib, 14).result(PATIENCE) == 377


def test_the_borrower_keeps_to_its_delay_rate_and_backoff(make):
    sched, flaky = make(1, limits={"k": Limit(rate=20)}), Flaky(OSError(), OSError())
    started = time.monotonic()
    child = lambda: sched.schedule(flaky, key="k", delay=0.05, retry=Retry(base=0.001)).result()  # noqa: E731
    assert sched.submit(child).result(PATIENCE) == "ok"
    assert all(at - started >= 0.05 * n for n, at in enumerate(flaky.times, 1))


def test_a_wait_with_a_timeout_lends_nothing(make):
    sched = make(1)
    assert isinstance(sched.submit(lambda: sched.submit(int).result(0.01)).exception(), TimeoutError)


def test_the_lender_wakes_when_its_task_is_cancelled(make):
    sched = make(1)
    sched.pause(key="k")
    parent = sched.submit(lambda: sched.schedule(int, key="k", total_timeout=0.05).exception())
    assert "total_timeout" in str(parent.result(PATIENCE))


def test_waiting_on_a_key_that_the_waiter_fills_is_a_deadlock(make):
    sched = make(4, limits={"k": Limit(concurrency=1)})
    parent = sched.schedule(lambda: sched.schedule(int, key="k").result(), key="k")
    assert isinstance(parent.exception(PATIENCE), DeadlockError)
    assert sched.join(PATIENCE)


@pytest.mark.parametrize(
    ("limits", "pairs"),
    [({"a": 2}, ["aa", "aa"]), ({"a": 1, "b": 1}, ["ab", "ba"])],
    ids=["one key", "crosswise"],
)
def test_only_the_waiter_that_closes_a_deadlock_fails(make, limits, pairs):
    sched = make(4, limits={key: Limit(concurrency=cap) for key, cap in limits.items()})
    both = threading.Barrier(2)

    def parent(key):
        both.wait()
        return sched.schedule(int, key=key).result()

    parents = [sched.schedule(parent, args=(theirs,), key=mine) for mine, theirs in pairs]
    errors = [type(future.exception(PATIENCE)) for future in parents]
    assert set(errors) == {DeadlockError, type(None)}


def test_a_full_key_whose_holder_moves_is_no_deadlock(make, gate):
    sched = make(2, limits={"k": Limit(concurrency=1)})
    sched.schedule(gate, key="k")
    parent = sched.submit(lambda: sched.schedule(int, key="k").result())
    with pytest.raises(TimeoutError):
        parent.result(0.05)
    gate.open()
    assert parent.result(PATIENCE) == 0


def test_waiting_for_oneself_is_a_deadlock(blocked, gate):
    future = blocked().submit(lambda: future.result())
    gate.open()
    assert isinstance(future.exception(PATIENCE), DeadlockError)


def test_endless_nesting_is_a_recursion_error_and_harms_nothing(make, monkeypatch):
    monkeypatch.setattr(sys, "getrecursionlimit", lambda: 20)  # each level takes a thread, which is slow
    sched = make(1)

    def deeper():
        return sched.submit(deeper).result()

    future = sched.submit(deeper)
    assert isinstance(future.exception(PATIENCE), RecursionError)
    sched.shutdown(cancel_futures=True)
    assert (sched.size, sched.pending) == (0, 0)


def test_a_callback_may_wait_for_a_task_on_the_only_worker(blocked, gate):
    sched, got = blocked(), []
    sched.submit(int).add_done_callback(lambda _: got.append(sched.schedule(str, delay=0.01).result()))
    gate.open()
    assert sched.join(PATIENCE) and got == [""]


def test_a_coroutine_may_lend_to_a_coroutine(make):
    sched = make(1)

    async def child():
        return current_task().id

    async def parent():
        return sched.schedule(child, id="child").result()

    assert sched.schedule(parent).result(PATIENCE) == "child"


def test_a_lender_takes_a_task_whose_worker_is_still_in_a_callback(make, gate):
    sched, first = make(2), Gate()
    sched.submit(first).add_done_callback(lambda _: gate())
    first.open()
    gate.reached()
    assert sched.submit(lambda: sched.submit(int).result()).result(PATIENCE / 2) == 0


def test_the_callbacks_of_awaited_tasks_do_not_raise_the_number_that_run(make):
    sched, running, most = make(1), [], []

    def follow_up():
        running.append(None)
        most.append(len(running))
        time.sleep(0.005)
        running.pop()

    def parent():
        for _ in range(10):
            child = sched.submit(int)
            child.add_done_callback(lambda _: sched.submit(follow_up).result())
            child.result()

    sched.submit(parent)
    assert sched.join(PATIENCE)
    assert most == [1] * 10


def test_awaited_tasks_that_are_abandoned_do_not_pile_up(make, gate, clock):
    sched = make(1)
    parent = sched.submit(lambda: [sched.schedule(gate, total_timeout=0.1).exception() for _ in range(5)])
    gate.reached()
    clock.start()
    parent.result(PATIENCE)
    assert sched.pending == 1
