import pytest

from priosched import QueueFull, TaskTimeout

from ..support import PATIENCE, in_thread, until


def blocked_callers(sched):
    return sched._pool._admission.blocked.count()


def test_a_full_queue_blocks_and_admits_the_most_urgent_caller_first(blocked, gate):
    sched, ran = blocked(max_size=1), []
    sched.submit(ran.append, "queued")
    callers = []
    for name, priority in (("low", 0), ("high", 9), ("low too", 0), ("middle", 5)):
        callers.append(in_thread(sched.schedule, ran.append, priority, args=(name,)))
        until(lambda: blocked_callers(sched) == len(callers))
    assert sched.size == 1
    gate.open()
    sched.join()
    assert ran == ["queued", "high", "middle", "low", "low too"]


def test_on_full_raise_refuses_and_changes_nothing(blocked):
    sched = blocked(max_size=1, on_full="raise")
    first = sched.schedule(int, dedupe_key=1)
    with pytest.raises(QueueFull, match="max_size"):
        sched.schedule(int, id="x")
    joiner = sched.schedule(int, dedupe_key=1)
    assert first.cancel() and joiner.cancel()
    sched.schedule(int, id="x")
    assert sched.metrics().scheduled == 4


def test_workers_are_never_blocked(make):
    sched = make(1, max_size=1)
    assert len(sched.submit(lambda: [sched.submit(int) for _ in range(5)]).result(PATIENCE)) == 5


@pytest.mark.parametrize("how", ["cancel", "configure"])
def test_room_made_in_any_way_admits_a_caller(blocked, how):
    sched = blocked(max_size=1)
    first = sched.submit(int)
    caller = in_thread(sched.submit, int)
    until(lambda: blocked_callers(sched))
    first.cancel() if how == "cancel" else sched.configure(max_size=None)
    caller.join(PATIENCE)
    assert not caller.is_alive()


def test_shutdown_turns_blocked_callers_away(blocked, make):
    sched = blocked(max_size=1)
    sched.submit(int)
    caller = make(1).submit(sched.submit, int)
    until(lambda: blocked_callers(sched))
    sched.shutdown(wait=False)
    assert "after shutdown" in str(caller.exception(PATIENCE))


def test_total_timeout_bounds_the_wait_for_room(blocked):
    sched = blocked(max_size=1)
    sched.submit(int)
    assert isinstance(sched.schedule(int, total_timeout=0.02).exception(0), TaskTimeout)
    assert (sched.size, blocked_callers(sched)) == (1, 0)
