"""Tasks that ignore their cancel or time limit."""

import pytest

from priosched import Limit, Retry

from ..support import PATIENCE, until


@pytest.mark.parametrize(
    "options", [{"total_timeout": 0.5}, {"attempt_timeout": 0.1, "retry": Retry(base=100)}], ids=str
)
def test_such_a_task_gives_up_its_slot_and_its_place_in_the_cap(make, gate, clock, options, caplog):
    sched = make(1, max_abandoned=1, limits={"k": Limit(concurrency=1)})
    sched.on("error", lambda event: None)
    sched.schedule(gate, key="k", **options)
    gate.reached()
    clock.start()
    assert sched.schedule(int, key="k").result(PATIENCE / 2) == 0
    assert "max_abandoned" not in caplog.text


def test_beyond_the_number_they_keep_their_slots_and_one_warning_names_them(make, gate, caplog):
    def stubborn():
        gate()

    sched = make(1, max_abandoned=1)
    for _ in range(2):
        future = sched.submit(stubborn)
        gate.reached()
        sched.cancel(future)
    waiting = [sched.submit(int) for _ in range(2)]
    until(lambda: caplog.records)
    sched.submit(int)
    (warning,) = caplog.records
    assert "(stubborn)" in warning.getMessage() and "max_abandoned (now 1)" in warning.getMessage()
    assert not waiting[0].done()
    gate.open()
    assert waiting[1].result(PATIENCE) == 0


def test_by_default_they_keep_their_slots_and_the_warning_waits_for_a_task_to_wait(make, gate, caplog):
    sched = make(1)
    future = sched.submit(gate)
    gate.reached()
    sched.cancel(future)
    until(lambda: sched._pool._dispatcher.slots._unresponsive)
    assert not caplog.records
    assert not sched.submit(int).done()
    assert "(Gate)" in caplog.text
