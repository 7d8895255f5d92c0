"""`with_options`, `map_as_completed`, and names for priorities."""

import gc
import itertools
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import Executor

import pytest

from priosched import Limit, QueueFull, current_task

from .support import PATIENCE, Child, Flaky, Gate, until


def seen(*args, **kwargs):
    return current_task().key, current_task().cost


def test_the_options_apply_to_every_way_of_calling(make):
    api = make(2).with_options(key="api", cost=3)
    assert isinstance(api, Executor)
    assert [
        api.submit(seen, key="an argument").result(),
        *api.map(seen, "a"),
        *(future.result() for _, future in api.map_as_completed(seen, "a")),
        api.wrap(seen)(),
    ] == [("api", 3)] * 4
    assert api.with_options(cost=5).submit(seen).result() == ("api", 5)
    assert api.with_options(retry=3).submit(Flaky(OSError())).exception() is None


def test_an_option_may_be_a_function_of_the_arguments(blocked, gate):
    sched, ran = blocked(), []
    api = sched.with_options(key=lambda text, n: ("api", text), cost=lambda text, n: n)
    future = api.submit(seen, "ada", n=2)
    ranked = sched.with_options(priority=lambda name: name, dedupe_key=str)
    for name in ("low", "normal", "critical", "low", "high"):
        ranked.submit(ran.append, name)
    gate.open()
    sched.join()
    assert (future.result(), ran) == ((("api", "ada"), 2), ["critical", "high", "normal", "low"])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"id": 1}, TypeError),
        ({"retry": "3"}, TypeError),
        ({"priority": "top"}, ValueError),
        ({"delay": abs}, TypeError),
    ],
)
def test_a_bad_option_is_refused_at_once(make, options, error):
    with pytest.raises(error, match=next(iter(options))):
        make(1).with_options(**options)


def test_a_priority_has_its_names_everywhere(client, server):
    http, priorities = client(1), []
    http.on("sent", lambda event: priorities.append(event.priority))
    http.schedule(int, "critical").result()
    list(http.map(abs, [1], priority="high"))
    http.get(server.url(), priority="low").result()
    http.as_session("high").get(server.url())
    http.pause()
    assert http.reprioritize(http.submit(int), "low")
    http.resume()
    http.join()
    assert priorities == [20, 10, -10, 10, -10]


def test_shutdown_waits_for_its_own_tasks_and_leaves_the_scheduler_running(make, gate):
    sched, inner = make(2), []
    other = sched.submit(gate)
    with sched.with_options(delay=0.01) as api:
        api.submit(lambda: inner.append(api.submit(int)))
        derived = api.with_options(delay=0.05).submit(int)
    assert (inner[0].done(), derived.done(), other.done()) == (True, True, False)
    with pytest.raises(RuntimeError, match="after shutdown"):
        api.submit(int)
    assert sched.submit(int).result() == 0


def test_shutdown_waits_for_a_task_that_was_added_just_as_its_parent_ended(make, gate):
    class Stalling(dict):
        def copy(self):  # the closing thread stalls just after it has listed the tasks
            tasks = dict(self)
            gate.open()
            parent.result()
            return tasks

    api = make(2).with_options()
    api._unsettled = Stalling()
    parent = api.submit(lambda: gate() or api.with_options(delay=0.2).submit(int))
    api.shutdown()
    assert parent.result().done()


def test_shutdown_does_not_keep_the_futures_that_it_has_waited_for(make):
    api, futures, kept = make(1).with_options(delay=0.001), [], []

    def add_next():
        if len(futures) < 25:
            futures.append(weakref.ref(api.submit(add_next)))
        else:
            kept.extend(ref for ref in futures if ref() is not None)

    api.submit(add_next)
    api.shutdown()
    assert 1 <= len(kept) < 10


def test_cancel_futures_cancels_only_its_own(blocked):
    api = (sched := blocked()).with_options()
    own, other = api.submit(int), sched.submit(int)
    api.shutdown(cancel_futures=True)
    assert (own.cancelled(), other.cancelled()) == (True, False)


@pytest.mark.parametrize(
    "wait", ["pass", "api.wrap(time.sleep)(0)", "list(api.map_as_completed(abs, range(10**9)))"]
)
def test_ctrl_c_does_not_wait_for_the_backlog(wait):
    child = Child(f"""
        with Scheduler(1) as sched, sched.with_options(key="k") as api:
            for _ in range(100):
                api.submit(lambda: current_task().sleep(1000))
            say("waiting")
            {wait}
    """)
    child.expect("waiting")
    child.send_signal(signal.SIGINT)
    child.finish()
    assert "KeyboardInterrupt" in child.errors


@pytest.mark.parametrize("wait", ["api.wrap(work)()", "api.submit(work)", "api.submit(work).result()"])
def test_ctrl_c_waits_for_the_running_call(wait):
    child = Child(f"""
        def work():
            say("started")
            while not current_task().cancelled:
                time.sleep(0.01)
            time.sleep(0.2)
            say("ended")

        with Scheduler(1) as sched, sched.with_options(key="k") as api:
            {wait}
    """)
    child.expect("started")
    child.send_signal(signal.SIGINT)
    assert child.finish() == ["ended"]


def test_a_call_whose_options_are_being_worked_out_is_refused_after_shutdown(make):
    slow_key = Gate("k")
    api = make(1).with_options(key=slow_key)
    submitting = make(1).submit(api.submit, str)
    slow_key.reached()
    api.shutdown()
    slow_key.open()
    with pytest.raises(RuntimeError, match="after shutdown"):
        submitting.result()


def test_a_wrapped_function_keeps_its_name_raises_its_errors_and_may_call_itself(make):
    @make(1).with_options(key="k").wrap
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert (factorial.__name__, factorial(5)) == ("factorial", 120)
    with pytest.raises(TypeError):
        factorial("a")


def test_outcomes_come_as_they_settle_failures_too(make, gate):
    pairs = make(2).map_as_completed(lambda n: 1 / n if n < 2 else gate(), [2, 0, 1])
    outcomes = [(item, type(future.exception())) for item, future in itertools.islice(pairs, 2)]
    assert outcomes == [(0, ZeroDivisionError), (1, type(None))]
    gate.open()
    assert [item for item, _ in pairs] == [2]


@pytest.mark.parametrize("with_options", [False, True])
def test_an_endless_input_is_read_only_so_far_ahead_and_nothing_is_kept(make, with_options):
    class Item:
        pass

    sched, alive, read = make(4), weakref.WeakSet(), itertools.count()

    def items():
        while True:
            next(read)
            alive.add(item := Item())
            yield item

    pairs = (sched.with_options() if with_options else sched).map_as_completed(id, items(), buffersize=10)
    assert all(future.result() == id(item) for item, future in itertools.islice(pairs, 2000))
    sched.join()
    gc.collect()
    assert next(read) <= 2010 and len(alive) <= 20


def test_closing_the_iterator_cancels_what_has_not_started(make):
    sched = make(4, limits={"k": Limit(rate=1, per=3600)})
    pairs = sched.with_options(key="k").map_as_completed(lambda _: until(lambda: sched.size), range(100))
    next(pairs)
    assert sched.size
    pairs.close()
    assert sched.join(PATIENCE) and sched.metrics().completed == 1


def test_an_input_that_raises_loses_no_outcome(make):
    got = []
    with pytest.raises(ZeroDivisionError):
        got.extend(item for item, _ in make(2).map_as_completed(abs, (6 // n for n in (1, 2, 3, 0))))
    assert sorted(got) == [2, 3, 6]


def test_a_slow_input_does_not_hold_outcomes_back(make):
    sched, read = make(1), []

    def items():
        for n in range(100):
            sched.join()
            read.append(n)
            yield n

    next(sched.map_as_completed(abs, items()))
    assert len(read) <= 2


def test_a_task_may_map_on_its_own_full_scheduler(make, racy):
    sched = make(1)
    total = sched.submit(
        lambda: sum(f.result() for _, f in sched.map_as_completed(abs, range(50), buffersize=7))
    )
    assert total.result(PATIENCE) == sum(range(50))


def test_a_scheduler_that_is_stopped_ends_the_iteration(blocked):
    sched = blocked()
    stopper = threading.Thread(
        target=lambda: (until(lambda: sched.size == 3), sched.shutdown(False, cancel_futures=True))
    )
    stopper.start()
    assert [future.cancelled() for _, future in sched.map_as_completed(abs, range(3))] == [True] * 3
    stopper.join()


def test_inside_a_task_an_outcome_does_not_wait_for_an_earlier_item(make):
    sched, first_was_seen = make(3), threading.Event()

    def loop():
        for _, future in sched.map_as_completed(lambda n: n or first_was_seen.wait(PATIENCE / 2), [0, 7]):
            first_was_seen.set()
            yield future.result()

    assert sched.submit(list, loop()).result(PATIENCE) == [7, True]


def test_outcomes_do_not_fall_behind_a_slow_input(make):
    sched, read = make(1), []

    def items():
        for n in range(10):
            time.sleep(0.02)
            sched.join()
            read.append(n)
            yield n

    assert max(len(read) - item for item, _ in sched.map_as_completed(abs, items())) <= 2


def test_stop_iteration_from_an_options_function_does_not_end_map_in_silence(make):
    with pytest.raises(RuntimeError):
        list(make(1).with_options(key=lambda n: next(iter(()))).map(abs, range(3)))


def test_an_item_that_finds_the_queue_full_is_yielded_before_the_error_is_raised(make, gate):
    sched, items, outcomes = make(1, max_size=1, on_full="raise"), iter(range(10)), {}
    sched.schedule(gate)
    gate.reached()
    sched.schedule(int)
    with pytest.raises(QueueFull):
        outcomes.update(
            (item, type(future.exception())) for item, future in sched.map_as_completed(abs, items)
        )
    assert (outcomes, next(items)) == ({0: QueueFull}, 1)


def test_an_item_whose_option_raises_is_yielded_with_that_error(make):
    outcomes = {}
    pairs = make(1).with_options(priority=lambda n: 1 / n).map_as_completed(abs, [1, 0, 2])
    with pytest.raises(ZeroDivisionError):
        outcomes.update((item, type(future.exception())) for item, future in pairs)
    assert outcomes == {1: type(None), 0: ZeroDivisionError}


def test_in_a_task_with_no_free_slot_the_work_does_not_grow_with_the_buffer(make):
    def count_calls(buffersize):
        calls = itertools.count()
        sys.settrace(lambda *_: [next(calls), None][1])
        try:
            assert len(list(sched.map_as_completed(abs, range(1000), buffersize=buffersize))) == 1000
        finally:
            sys.settrace(None)
        return next(calls)

    sched = make(1)
    assert sched.submit(count_calls, 1000).result() < 2 * sched.submit(count_calls, 10).result()
