"""Rates that are shared through a real store. `tests/core/test_store_gate.py` has the instants."""

import json
import os
import sqlite3
import time
from contextlib import closing

import pytest

from priosched import Limit, Scheduler, StoreError, current_task

from ..postgres import query
from ..support import PATIENCE, Child, most_in_any_window, run_script, threads_of, until
from .test_quotas import hourly


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    return str(tmp_path / "quota.db") if request.param == "sqlite" else request.getfixturevalue("database")


@pytest.fixture
def patient(monkeypatch):
    """A store fails only by an error, and not by being slow to answer."""
    monkeypatch.setattr("priosched.core.store_gate._LEAST_TIMEOUT", PATIENCE)


def stored_keys(store):
    if store.startswith("postgres"):
        return [key for (key,) in query(store, "SELECT key FROM priosched.spending")]
    with closing(sqlite3.connect(store)) as db:
        return [key for (key,) in db.execute("SELECT key FROM spending")]


def is_held_back(sched, **options):
    """The store answers in order, so a later task of another key shows that it has refused this one."""
    future = sched.schedule(int, **options)
    sched.configure(limits={"probe": Limit(rate=1000)})
    for _ in range(2):
        sched.schedule(int, key="probe").result(PATIENCE)
    return future.cancel()


def test_a_restart_forgets_nothing(make, store):
    with Scheduler(2, limits={"k": hourly(3)}, limit_store=store) as first:
        first.schedule(int, key=("k", 1), cost=2)
    second = make(2, limits={"k": hourly(3)}, limit_store=store)
    assert is_held_back(second, key="k", cost=2)
    assert second.schedule(int, key="k").result(PATIENCE) == 0


@pytest.mark.parametrize("other", [Limit(rate=1, per=3601), hourly(1, unit="tokens")])
def test_a_rate_with_another_period_or_unit_is_not_shared(make, store, other):
    for limit in (hourly(1), other):
        sched = make(1, limits={"k": limit}, limit_store=store)
        assert sched.schedule(int, key="k", cost={"tokens": 1}).result(PATIENCE) == 0


@pytest.mark.parametrize(("real", "room"), [(2, 8), (9, 1)])
def test_set_cost_has_reached_the_store_after_shutdown(make, store, patient, real, room):
    with Scheduler(1, limits={"k": hourly(10)}, limit_store=store) as first:
        first.schedule(lambda: current_task().set_cost(real), key="k", cost=5)
    second = make(1, limits={"k": hourly(10)}, limit_store=store)
    assert is_held_back(second, key="k", cost=room + 1)
    assert second.schedule(int, key="k", cost=room).result(PATIENCE) == 0


def test_processes_together_keep_to_the_limit(store):
    script = """
        import json
        sched = Scheduler(4, limits={"k": Limit(rate=20, per=0.5, burst=10)}, limit_store=sys.argv[1])
        starts = []
        sched.on("sent", lambda event: starts.append(event.time))
        say("ready")
        sys.stdin.readline()
        with sched:
            for _ in range(25):
                sched.schedule(int, key="k")
        say(json.dumps(starts))
    """
    children = [Child(script, store) for _ in range(3)]
    for child in children:
        child.expect("ready")
    for child in children:
        child.stdin.write(b"go\n")
    starts = [at for child in children for at in json.loads(child.finish()[0])]
    assert len(starts) == 75
    assert most_in_any_window(starts, 0.5) <= 20


def test_a_killed_process_holds_nothing_up(make, store):
    script = """
        sched = Scheduler(4, limits={"k": Limit(rate=200)}, limit_store=sys.argv[1])
        [sched.schedule(int, key="k") for _ in range(10_000)][20].result()
        say("busy")
    """
    (child := Child(script, store)).expect("busy")
    child.kill()
    child.finish()
    assert (
        make(1, limits={"k": Limit(rate=200)}, limit_store=store).schedule(int, key="k").result(PATIENCE) == 0
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parent_and_child_share_the_quota_after_a_fork(store):
    lines = run_script(
        """
        import logging, warnings
        logging.disable(logging.WARNING)  # that the next permit is an hour away
        warnings.simplefilter("ignore", DeprecationWarning)
        limits = {"k": Limit(rate=3, per=3600, burst=3), "busy": Limit(rate=500)}
        sched = Scheduler(2, limits=limits, limit_store=sys.argv[1])
        busy = [sched.schedule(int, key="busy") for _ in range(100)]
        sched.schedule(int, key="k").result()
        if not os.fork():
            sched.schedule(int, key="k", cost=2).result()
            sys.exit()
        os.wait()
        last = sched.schedule(int, key="k")
        busy[-1].result()
        for _ in range(2):
            sched.schedule(int, key="busy").result()
        say(last.cancel())
        """,
        store,
    )
    assert lines == ["True"]


def test_an_awaited_task_gets_its_permit_with_no_free_slot(make, store):
    sched = make(1, limits={"k": Limit(rate=100)}, limit_store=store)
    assert (
        sched.schedule(lambda: [sched.schedule(int, key="k").result() for _ in range(5)]).result(PATIENCE)
        == [0] * 5
    )


def test_a_key_with_no_rate_never_goes_to_the_store(make, store):
    sched = make(2, "quiet", limits={"k": Limit(concurrency=1)}, limit_store=store)
    assert [sched.schedule(int, key=key).result() for key in ("k", object(), None)] == [0] * 3
    assert threads_of("quiet_limits") == stored_keys(store) == []


def test_old_spending_is_deleted(make, store):
    sched = make(2, default_limit=Limit(rate=1, per=0.01), limit_store=store)
    for key in range(20):
        sched.schedule(int, key=key)
    sched.join()
    time.sleep(0.05)
    until(lambda: sched.schedule(int, key="last").result() == 0 and stored_keys(store) == ['"last"'])


def test_a_key_that_cannot_be_stored_is_refused_at_the_call(make, store):
    with pytest.raises(TypeError, match="a key in a store must be text"):
        make(1, default_limit=hourly(1), limit_store=store).schedule(int, key=1.5)


def test_an_unusable_store_is_refused_by_the_constructor(tmp_path):
    (tmp_path / "notes.txt").write_text("my notes")
    for store in (
        tmp_path / "notes.txt",
        tmp_path / "missing/quota.db",
        tmp_path,
        "postgresql://127.0.0.1:1/db",
    ):
        with pytest.raises(StoreError):
            Scheduler(limit_store=store)
    assert (tmp_path / "notes.txt").read_text() == "my notes"


def test_a_locked_store_holds_back_only_the_tasks_that_need_it(make, tmp_path):
    sched = make(1, limits={"k": hourly(100)}, limit_store=tmp_path / "quota.db")
    with closing(sqlite3.connect(tmp_path / "quota.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        needy = [sched.schedule(int, 1, key="k") for _ in range(5)]
        assert sched.schedule(str).result(PATIENCE) == ""
        assert not any(future.done() for future in needy)
    assert [future.result(PATIENCE) for future in needy] == [0] * 5


def test_tasks_fail_when_the_store_stays_broken(make, patient, tmp_path, monkeypatch):
    monkeypatch.setattr("priosched.core.store_gate._NOTABLE_FAILURE", 0.1)
    monkeypatch.setattr("priosched.core.store_gate.LONGEST_FAILURE", 0.3)
    sched = make(1, limits={"k": hourly(100)}, limit_store=tmp_path / "quota.db")
    (tmp_path / "quota.db").write_text("no longer a database")
    error = sched.schedule(int, key="k").exception(PATIENCE)
    assert isinstance(error, StoreError)
    assert "not a database" in str(error)


def test_a_lost_connection_is_made_again(make, database):
    sched = make(1, limits={"k": Limit(rate=100)}, limit_store=database)
    sched.schedule(int, key="k").result()
    others = "datname = current_database() AND pid != pg_backend_pid()"
    assert query(database, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
    assert sched.schedule(int, key="k").result(PATIENCE) == 0


def test_a_refund_makes_room_in_the_same_scheduler(make, store):
    sched = make(1, limits={"k": hourly(1000)}, limit_store=store)
    futures = [sched.schedule(lambda: current_task().set_cost(10), key="k", cost=600) for _ in range(3)]
    assert [future.result(PATIENCE) for future in futures] == [None] * 3


def test_tasks_fail_when_the_store_can_be_read_but_not_written(make, patient, tmp_path, monkeypatch):
    monkeypatch.setattr("priosched.core.store_gate._NOTABLE_FAILURE", 0.1)
    monkeypatch.setattr("priosched.core.store_gate.LONGEST_FAILURE", 1)
    sched = make(1, limits={"k": hourly(100)}, limit_store=tmp_path / "quota.db")
    with closing(sqlite3.connect(tmp_path / "quota.db")) as db:
        db.execute(
            "CREATE TRIGGER full BEFORE INSERT ON spending BEGIN SELECT raise(FAIL, 'the disk is full'); END"
        )
    assert "the disk is full" in str(sched.schedule(int, key="k").exception(PATIENCE))


def test_tasks_that_wait_for_the_store_keep_no_place_in_an_outer_cap(make, tmp_path):
    sched = make(
        4, limits={"a": Limit(concurrency=1), ("a", "x"): hourly(9)}, limit_store=tmp_path / "quota.db"
    )
    with closing(sqlite3.connect(tmp_path / "quota.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        sched.schedule(int, 1, key=("a", "x"))
        assert sched.schedule(str, key="a").result(PATIENCE) == ""


def test_a_process_with_a_lower_rate_gets_its_turns(make, store):
    fast = make(4, limits={"k": Limit(rate=100)}, limit_store=store)
    [fast.schedule(int, key="k") for _ in range(10_000)][20].result(PATIENCE)
    slow = make(1, limits={"k": Limit(rate=5)}, limit_store=store)
    assert [slow.schedule(int, "critical", key="k").result(PATIENCE) for _ in range(2)] == [0, 0]
    assert fast.schedule(int, 1, key="k").result(PATIENCE) == 0


@pytest.mark.parametrize("pattern", ["quota.db", "quota.db*"])
def test_after_the_file_is_deleted_old_and_new_schedulers_share_one_quota(make, tmp_path, pattern):
    old = make(1, limits={"k": hourly(10)}, limit_store=tmp_path / "quota.db")
    old.schedule(int, key="k").result(PATIENCE)
    for path in tmp_path.glob(pattern):
        path.unlink()
    new = make(1, limits={"k": hourly(10)}, limit_store=tmp_path / "quota.db")
    new.schedule(int, key="k", cost=8).result(PATIENCE)
    assert is_held_back(old, key="k", cost=3)


def test_a_warning_says_that_tasks_wait_for_a_locked_store(make, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("priosched.core.store_gate._NOTABLE_FAILURE", 0.1)
    sched = make(1, limits={"k": hourly(100)}, limit_store=tmp_path / "quota.db")
    with closing(sqlite3.connect(tmp_path / "quota.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        sched.schedule(int, key="k")
        until(lambda: "wait for the limit_store" in caplog.text)
    assert "suspended" in caplog.text


def test_a_finished_tasks_arguments_are_not_freed_under_the_lock(make, store):
    """A task that has asked the store leaves a tombstone behind the delayed one."""
    sched, under_lock = make(1, limits={"k": Limit(rate=1e6)}, limit_store=store), []

    class Argument:
        def __del__(self):
            under_lock.append(sched._pool.monitor.is_held_here())

    for _ in range(20):
        sched.schedule(int, delay=999)
    for _ in range(60):
        sched.schedule(bool, args=[Argument()], key="k").result(PATIENCE)
    sched.shutdown(cancel_futures=True)
    assert under_lock == [False] * 60
