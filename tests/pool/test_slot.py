"""`slot`, and the reserve for urgent work."""

import gc
import signal
import threading
import traceback
from concurrent.futures import CancelledError
from contextlib import ExitStack
from contextvars import copy_context

import pytest

from priosched import DeadlockError, Limit, Requeue, RetryAfter, Scheduler, TaskTimeout

from ..services import HttpError
from ..support import PATIENCE, Child, in_thread, run_script, until


def stream(sched, **options):
    with sched.slot(**options):
        yield 1
        yield 2


def started(generator):
    next(generator)
    return generator


def test_a_block_runs_on_the_callers_thread_and_counts_as_a_running_task(make):
    sched = make(1)
    with sched.slot(key="k", cost={"tokens": 9}) as task:
        later = sched.submit(int)
        assert (task.key, task.cost, sched.pending, sched.size) == ("k", {"tokens": 9}, 1, 1)
    assert later.result(PATIENCE) == 0


def test_entering_waits_at_its_priority(blocked, gate):
    sched, order = blocked(), []

    def enter():
        with sched.slot(priority=5):
            order.append("block")

    for priority in (0, 9):
        sched.schedule(order.append, priority, args=[priority])
    thread = in_thread(enter)
    until(lambda: sched.size == 3)
    gate.open()
    thread.join()
    sched.join()
    assert order == [9, "block", 0]


def test_a_cap_counts_streams_until_they_end(make):
    sched = make(8, limits={"llm": Limit(concurrency=2)})
    streams = [started(stream(sched, key="llm")) for _ in range(2)]
    with pytest.raises(TaskTimeout):
        started(stream(sched, key="llm", timeout=0.01))
    list(streams[0])
    assert list(stream(sched, key="llm", timeout=0)) == [1, 2]


@pytest.mark.parametrize("settings", [{"concurrency": 1}, {"limits": {"llm": Limit(concurrency=1)}}])
def test_a_suspended_generator_neither_lends_its_slot_nor_is_taken_for_a_deadlock(make, settings):
    sched, sizes = make(**{"concurrency": 4, **settings}), []
    first = started(stream(sched, key="llm"))
    reader = in_thread(lambda: (until(lambda: sched.size), sizes.append(sched.size), list(first)))
    assert list(stream(sched, key="llm")) == [1, 2]
    reader.join()
    assert sizes == [1]


def test_a_shutdown_does_not_wait_for_a_stream_that_a_task_has_left_behind():
    with Scheduler(1) as sched:
        left = sched.submit(started, stream(sched))
    assert list(left.result()) == [2]


def test_the_blocks_of_daemon_threads_keep_to_their_cap_at_exit():
    script = """
        sched, inside = Scheduler(8, limits={"k": Limit(concurrency=1)}), []
        def work():
            with sched.slot(key="k"):
                inside.append(1)
                time.sleep(0.2)
                say(len(inside))
                inside.pop()
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        while sched.metrics().scheduled < 3:
            time.sleep(0.01)
        """
    assert run_script(script) == ["1"] * 3


def test_a_timeout_spends_no_permit_and_does_not_wait_for_room_in_the_queue(blocked):
    sched = blocked(max_size=1, limits={"k": Limit(rate=1, per=999)})
    sched.submit(int)
    with pytest.raises(TimeoutError), sched.slot(key="k", timeout=0):
        pass
    assert sched.size == 1


def test_set_cost_corrects_the_charge(make):
    sched = make(1, limits={"k": Limit(rate=100, per=1e6, burst=100)})
    with sched.slot(key="k", cost=90) as task:
        task.set_cost(10)
    assert round(sched.metrics().keys["k"].tokens) == 90


@pytest.mark.parametrize("error", [ValueError(), RetryAfter(0), Requeue("other"), KeyboardInterrupt()])
def test_an_error_is_raised_as_it_is_and_gives_the_slot_back(make, error, caplog):
    sched = make(1, retry=3)
    with pytest.raises(type(error)) as raised, sched.slot():
        raise error
    assert raised.value is error
    assert {frame.filename for frame in traceback.extract_tb(error.__traceback__)} == {__file__}
    assert sched.join(PATIENCE)
    assert (sched.metrics().run_time.count, caplog.text) == (1, "")


@pytest.mark.parametrize(("retry", "state"), [(3, "paused"), (None, "limited")])
def test_an_error_teaches_the_key_if_retries_are_on(make, retry, state):
    sched = make(1, retry=retry, limits={"k": Limit(rate=1, per=3)})
    with pytest.raises(HttpError), sched.slot(key="k"):
        raise HttpError(429, {"retry-after": "5"})
    sched.schedule(int, key="k")
    assert sched.metrics().keys["k"].state == state


@pytest.mark.parametrize("end", [lambda box: box.pop().close(), list.clear, lambda box: in_thread(box.clear)])
def test_a_generator_that_is_closed_or_dropped_gives_its_slot_back(make, end):
    sched = make(1)
    end([started(stream(sched))])
    assert sched.join(PATIENCE)


def test_a_generator_may_move_between_threads_and_contexts(make):
    generator = stream(sched := make(1))
    for _ in range(3):
        in_thread(copy_context().run, next, generator, None).join()
    assert (sched.join(PATIENCE), sched.metrics().completed) == (True, 1)


def test_ctrl_c_while_it_waits_leaves_nothing_behind():
    child = Child(
        """
        sched, gate = Scheduler(1), threading.Event()
        sched.submit(gate.wait)
        sched.on("queued", lambda event: say("waiting"))
        try:
            with sched.slot():
                say("entered")
        except KeyboardInterrupt:
            gate.set()
            say(sched.join(), sched.size, sched.pending)
        """
    )
    child.expect("waiting")
    child.send_signal(signal.SIGINT)
    assert child.finish() == ["True 0 0"]


@pytest.mark.parametrize("ending", ["", "sched.shutdown()", "sched.interrupt()"])
def test_a_suspended_generator_does_not_keep_the_program_from_ending(ending):
    script = f"""
        def stream():
            with sched.slot():
                yield
        sched, kept = Scheduler(1), stream()
        next(kept)
        {ending}
        """
    assert run_script(script) == []


def test_a_shutdown_cancels_a_block_that_waits_to_enter(blocked):
    sched = blocked()
    in_thread(lambda: (until(lambda: sched.size), sched.shutdown(wait=False, cancel_futures=True)))
    with pytest.raises(CancelledError), sched.slot():
        pass


def test_join_inside_a_block_is_refused(make):
    with (sched := make(2)).slot(), pytest.raises(DeadlockError):
        sched.join()


def wait_inside_two_blocks(sched):
    with sched.slot(), sched.slot():
        return sched.submit(int).result(), sched.pending


def test_a_block_lends_its_slot_to_what_it_waits_for(make):
    assert wait_inside_two_blocks(make(1)) == (0, 1)


def test_it_works_inside_a_task_of_the_same_scheduler(make):
    sched = make(1)
    assert sched.submit(wait_inside_two_blocks, sched).result(PATIENCE) == (0, 1)


def test_as_many_tasks_as_there_are_slots_can_be_inside_a_block_together(make):
    sched, all_started, all_inside = make(4), threading.Barrier(4), threading.Barrier(4)

    def task(_):
        all_started.wait(PATIENCE)
        with sched.slot(key="k"):
            return all_inside.wait(PATIENCE)

    assert sorted(sched.map(task, range(4))) == [0, 1, 2, 3]


def test_a_task_that_fills_the_cap_that_it_asks_for_gets_an_error(make):
    sched = make(4, limits={"k": Limit(concurrency=1)})
    future = sched.schedule(lambda: list(stream(sched, key="k")), key="k")
    assert isinstance(future.exception(PATIENCE), DeadlockError)


def test_a_stream_that_outlives_the_task_that_began_it_keeps_a_slot(make):
    sched = make(1)
    generator = sched.submit(started, stream(sched)).result(PATIENCE)
    later = sched.submit(int)
    assert (sched.pending, sched.size) == (1, 1)
    generator.close()
    assert later.result(PATIENCE) == 0


def test_an_executor_gives_a_block_its_options(make):
    executor = make(2).with_options(key="k", cost=len, dedupe_key="same")
    with executor.slot(cost=2) as first, executor.slot(cost=3) as second:
        assert (first.key, first.cost, second.cost) == ("k", 2, 3)
    with pytest.raises(TypeError, match="pass cost="):
        executor.slot()


def test_wrap_refuses_a_generator_function(make):
    with pytest.raises(TypeError, match="slot"):
        make(1).with_options().wrap(stream)


# Reserves. The model test covers the order in which tasks start.


@pytest.mark.parametrize(
    "bad",
    [
        lambda: Scheduler(2, reserve=2),
        lambda: Scheduler(2, reserve=-1),
        lambda: Scheduler(2).configure(reserve=2),
        lambda: Scheduler(4, reserve=2).configure(concurrency=2),
        lambda: Limit(concurrency=2, reserve=2),
        lambda: Limit(rate=100, reserve=1),
        lambda: Limit(rate=100, burst=9, concurrency=9, reserve=1),
        lambda: Limit(reserve=1),
    ],
)
def test_a_reserve_that_cannot_work_is_refused(bad):
    with pytest.raises(ValueError, match="reserve"):
        bad()
    gc.collect()


def test_an_urgent_block_enters_while_a_backlog_fills_the_other_slots(make, gate):
    sched = make(3, reserve=1)
    for _ in range(5):
        sched.submit(gate)
    gate.reached(2)
    with sched.slot(priority=1, timeout=0):
        assert (sched.pending, sched.size) == (3, 3)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
@pytest.mark.parametrize("is_same_process", [False, True])
def test_a_reserve_of_permits_holds_across_a_limit_store(make, request, tmp_path, kind, is_same_process):
    store = tmp_path / "quota.db" if kind == "sqlite" else request.getfixturevalue("database")
    limits = {"k": Limit(rate=10, per=3600, burst=10, reserve=3)}
    first, second, backfill = (make(4, limits=limits, limit_store=store) for _ in range(3))
    for _ in range(7):
        first.schedule(int, key="k").result(PATIENCE)
    backlog = [backfill.schedule(int, key="k") for _ in range(5)]
    until(lambda: "reserve=3" in (backfill.metrics().keys["k"].reason or ""))
    with ExitStack() as stack:
        for _ in range(3):
            web_app = backfill if is_same_process else second
            stack.enter_context(web_app.slot(priority="high", key="k", timeout=PATIENCE))
    assert not any(future.done() for future in backlog)
