import itertools
import threading

from priosched import Operation, TaskTimeout, current_task
from priosched.core.subscriptions import MOST_RESULTS

from ..support import PATIENCE, Flaky, in_thread, until


def test_equal_keys_run_once_under_the_first_callers_options(blocked, gate):
    sched, first, second = blocked(), Flaky(), Flaky()
    futures = [
        sched.schedule(first, dedupe_key=("u", 7)),
        sched.schedule(second, dedupe_key=("u", 7), delay=99),
    ]
    assert sched.size == 1 and futures[0] is not futures[1]
    gate.open()
    assert [future.result(PATIENCE) for future in futures] == ["ok", "ok"]
    assert (len(first.times), len(second.times)) == (1, 0)
    assert sched.schedule(second, dedupe_key=("u", 7)).result() and second.times


def test_an_urgent_joiner_raises_the_shared_task(blocked, gate):
    sched, ran = blocked(), []
    sched.schedule(ran.append, 5, args=("other",))
    for priority in (0, 9, 1):
        sched.schedule(ran.append, priority, args=("shared",), dedupe_key=1)
    gate.open()
    sched.join()
    assert ran == ["shared", "other"]


def test_callers_leave_alone_and_the_last_takes_the_work_along(make, gate):
    sched, seen = make(1), []
    sched.schedule(lambda: (seen.append(current_task()), gate()), dedupe_key=1, id="first")
    gate.reached()
    hasty, last = (sched.schedule(int, dedupe_key=1, total_timeout=limit) for limit in (0.01, None))
    assert isinstance(hasty.exception(PATIENCE), TaskTimeout) and sched.cancel("first")
    assert not seen[0].cancelled and not last.done()
    assert sched.cancel(last) and seen[0].cancelled
    newcomer = sched.schedule(str, dedupe_key=1)
    gate.open()
    assert newcomer.result() == ""


def test_a_time_to_live_keeps_successes_only(make):
    sched, flaky = make(1, dedupe_ttl=100), Flaky(OSError())
    assert isinstance(sched.schedule(flaky, dedupe_key=1).exception(), OSError)
    assert [sched.schedule(flaky, dedupe_key=1).result() for _ in range(3)] == ["ok"] * 3
    assert len(flaky.times) == 2
    sched.configure(dedupe_ttl=0.01)
    until(lambda: not sched._pool._dispatcher._dedupe.results)
    assert sched.schedule(int, dedupe_key=1).result() == 0


def test_the_cache_is_bounded(make):
    sched, count = make(1, dedupe_ttl=100), itertools.count().__next__
    for key in range(MOST_RESULTS + 1):
        sched.schedule(count, dedupe_key=key).result()
    assert [sched.schedule(count, dedupe_key=key).result() for key in (1, 0)] == [1, MOST_RESULTS + 1]


def test_an_operation_gives_each_caller_its_own_copy(blocked, gate):
    class Listing(Operation):
        def __call__(self):
            return ["original"]

        def share(self, result):
            return list(result)

    sched = blocked(dedupe_ttl=100)
    futures = [sched.schedule(Listing(), dedupe_key=1) for _ in range(2)]
    gate.open()
    futures[0].result().clear()
    assert futures[1].result() == sched.schedule(Listing(), dedupe_key=1).result(0) == ["original"]


def test_a_joiner_racing_the_last_callers_leaving_always_gets_a_result(make, racy):
    sched, together = make(2), threading.Barrier(2)

    def task():
        current_task().sleep(0.0002)
        return "ok"

    for n in range(400):
        first = sched.schedule(task, dedupe_key=n)
        leaver = in_thread(lambda first=first: (together.wait(), sched.cancel(first)))
        together.wait()
        assert sched.schedule(task, dedupe_key=n).result(PATIENCE) == "ok"
        leaver.join()
