"""The file, its faults, and crashes."""

import itertools
import os
import random
import shutil
import signal
import sqlite3
import threading
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from priosched import (
    BatchError,
    Job,
    Limit,
    Retry,
    StoreError,
    add_jobs,
    batch_status,
    current_task,
    run_batch,
)
from priosched.stores.sqlite.tables import BatchTables

from ..support import PATIENCE, Child, run_script, until
from .test_contract import jobs, never


@pytest.fixture
def store(path):
    return path


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


@pytest.mark.parametrize("kind", ["text", "one byte", "another database", "newer"])
def test_a_file_that_we_cannot_use_is_refused_and_left_as_it_was(run, path, kind):
    if kind == "newer":
        run(never, [])
        sql(path, "PRAGMA user_version = 4")
    elif kind == "another database":
        sql(path, "CREATE TABLE jobs (mine)")
    else:
        path.write_text("\n" if kind == "one byte" else "my notes\n" * 100)
    before = files(path.parent)
    for call in (lambda: run(never, jobs("a")), lambda: batch_status(path)):
        with pytest.raises(StoreError, match="newer format" if kind == "newer" else "not a priosched store"):
            call()
    assert files(path.parent) == before


def test_a_refused_first_call_creates_nothing(run, path):
    with pytest.raises(ValueError):
        run(never, jobs("a", "a"))
    with pytest.raises(sqlite3.OperationalError, match="no such table"):
        run(never, (Job(row) for _ in "x" for row in sql(":memory:", "SELECT * FROM theirs")))
    with pytest.raises(StoreError, match="folder"):
        run(never, [], store=path / "deeper")
    with pytest.raises(StoreError, match="no such file"):
        batch_status(path)
    assert files(path.parent) == {}


def test_a_batch_runs_once_at_a_time_and_others_share_its_file(run, path, gate, make):
    running = make(1).submit(run, lambda job: gate(), jobs("a"))
    gate.reached()
    for lock in path.parent.glob("*-lock-*"):
        lock.read_bytes()  # as a backup would
    (path.parent / "alias?#").symlink_to(path)
    before = path.read_bytes(), batch_status(path)[0].tiers
    with pytest.raises(StoreError, match="'test' is already running"):
        run(never, jobs("a", "b"), store=path.parent / "alias?#")
    child = Child("run_batch(print, [], store=sys.argv[1], name='test')", path)
    assert child.finish() == [] and "already running" in child.errors
    assert (path.read_bytes(), batch_status(path)[0].tiers) == before
    assert run(lambda job: 1, jobs("a"), name="other").completed == 1
    gate.open()
    assert running.result().completed == 1 and sorted(os.listdir(path.parent)) == ["alias?#", "jobs.db"]


def test_many_batches_may_create_one_file_at_once(run, make):
    batches = make(6).map(lambda name: run(lambda job: 1, jobs(*range(20)), name=name), "abcdef")
    assert [result.completed for result in batches] == [20] * 6


def test_hundreds_of_running_jobs_are_all_listed(run, path, gate, make):
    running = make(1).submit(run, lambda job: gate(), jobs(*range(300)), concurrency=300)
    gate.reached(300)
    assert {job.id for job in batch_status(path)[0].running} == set(range(300))
    gate.open()
    assert running.result().completed == 300


def test_commits_are_durable(path):
    with BatchTables(str(path), "test") as records:
        records.submit_jobs([])
        settings = [
            records._writer.execute(f"PRAGMA {name}").fetchone() for name in ("journal_mode", "synchronous")
        ]
    assert settings == [("wal",), (2,)]


@pytest.mark.parametrize("seed", range(6))
def test_a_batch_larger_than_its_window_runs_each_job_once_and_in_order(run, monkeypatch, seed):
    monkeypatch.setattr("priosched.batch.single.WINDOW", 20)
    monkeypatch.setattr("priosched.batch.window._PAGE", 7)
    rng, ran = random.Random(seed), []
    batch = [Job(n, priority=rng.randrange(4), key=rng.randrange([1, 3, 50][seed % 3])) for n in range(400)]
    run(ran.append, batch, concurrency=1, strict=seed < 3)
    assert sorted(ran, key=lambda job: job.id) == batch
    assert [job.priority for job in ran] == sorted((job.priority for job in batch), reverse=True)
    assert all(
        a.id < b.id for a, b in itertools.combinations(ran, 2) if (a.key, a.priority) == (b.key, b.priority)
    )


def test_a_full_key_does_not_fill_the_window(run, monkeypatch):
    monkeypatch.setattr("priosched.batch.single.WINDOW", 20)
    free = threading.Event()
    handler = lambda job: free.wait(PATIENCE) if job.key else free.set()  # noqa: E731
    result = run(handler, jobs(*range(200), key="k") + jobs("last"), limits={"k": Limit(concurrency=1)})
    assert result.results[0] is True


SMALL = [Job(n, "x" * n * 300, priority=2 - n // 2) for n in range(6)]


def done_ids(path):
    """Read with SQL alone, so that this does not trust the code that it checks."""
    try:
        return {
            int(id)
            for (id,) in sql(path, "SELECT id FROM jobs JOIN outcomes ON job = number WHERE state = 1")
        }
    except sqlite3.OperationalError:
        return set()


@pytest.mark.parametrize("kind", [sqlite3.OperationalError, MemoryError])
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from then on"])
def test_a_fault_at_any_operation_is_a_store_error_and_loses_nothing(tmp_path, monkeypatch, lasting, kind):
    connect = sqlite3.connect

    def step():
        if (count := next(operations)) == nth or (lasting and count > nth):
            fired.append(count)
            raise kind("disk I/O error")

    class Faulty(sqlite3.Connection):
        def execute(self, *args):
            return step() or super().execute(*args)

        def executemany(self, *args):
            return step() or super().executemany(*args)

    for nth in itertools.count():
        operations, fired, ran, told, path = itertools.count(), [], [], [], tmp_path / f"{nth}.db"
        options = {"store": path, "name": "test", "concurrency": 2, "on_progress": told.append}
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", lambda *a, **k: step() or connect(*a, **k, factory=Faulty))
            try:
                run_batch(lambda job, ran=ran: ran.append(job.id), SMALL, **options)
            except StoreError as error:
                assert "disk I/O error" in str(error)
            else:
                assert not fired
                break
        recorded = done_ids(path)
        assert len(ran) == len(set(ran)) <= len(recorded) + 2 and len(recorded) >= len(told)
        assert not any(progress.failed for progress in told)
        ran.clear()
        assert run_batch(lambda job, ran=ran: ran.append(job.id), SMALL, **options).completed == 6
        assert set(ran) == set(range(6)) - recorded
    assert nth > 25


def test_a_really_full_disk_stops_the_batch_which_then_resumes(run, path):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        try:
            run_batch(lambda job: "x" * 5000, map(Job, range(200)), store=sys.argv[1], name="test")
        except StoreError:
            say("stopped")
    """
    assert run_script(script, path) == ["stopped"]
    kept = Counter(run(lambda job: "later", map(Job, range(200))).results.values())
    assert kept["x" * 5000] > 0 and kept["later"] > 0


CRASHES = """
    import itertools, sqlite3
    def batch(path, size, kill_at):
        '''Run in a fork, and die just before or just after the n-th statement.'''
        if os.fork():
            return say(os.wait()[1])
        points, connect = itertools.count(), sqlite3.connect
        def point():
            if next(points) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
        class Mortal(sqlite3.Connection):
            def execute(self, *args):
                return (point(), super().execute(*args), point())[1]
        sqlite3.connect = lambda *args, **options: connect(*args, **options, factory=Mortal)
        if kill_at < 0:
            threading.Timer(-kill_at, os.kill, (os.getpid(), signal.SIGKILL)).start()
        log = os.open(path + ".log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        def handler(job):
            os.write(log, b"%d\\n" % job.id)
            time.sleep(100 if kill_at < 0 and job.id == size - 1 else 0.002)  # the timer may be late
        jobs = [Job(n, priority=-(n * 3 // size)) for n in range(size)]
        run_batch(handler, jobs, store=path, name="test", concurrency=3)
        os._exit(0)
    for line in sys.stdin:
        path, size, kill_at = line.split("|")
        batch(path, int(size), float(kill_at))
"""


@pytest.fixture
def crash():
    """Runs a batch in a process that is killed, and checks the resumed batch. False if it ran to its end."""
    child = Child(CRASHES)

    def crash(path, size, kill_at):
        child.stdin.write(f"{path}|{size}|{kill_at}\n".encode())
        killed = int(child.stdout.readline()) != 0
        log = Path(f"{path}.log")
        before, after = list(map(int, log.read_text().split())) if log.exists() else [], []
        spy = path.with_suffix(".copy")  # the resumed batch is to do its own recovery
        for suffix in ("", "-wal"):
            if os.path.exists(f"{path}{suffix}"):
                shutil.copy(f"{path}{suffix}", f"{spy}{suffix}")
        recorded = done_ids(spy)
        batch = [Job(n, priority=-(n * 3 // size)) for n in range(size)]
        assert run_batch(lambda job: after.append(job.id), batch, store=path, name="test").completed == size
        assert sorted(after) == sorted(set(range(size)) - recorded) and recorded <= set(before)
        assert len(before) + len(after) - size <= 3
        tiers = [n * 3 // size for n in before + after]
        assert tiers == sorted(tiers) and not list(path.parent.glob(f"{path.name}-*"))
        return killed

    yield crash
    child.finish()


@pytest.mark.timeout(180)
def test_a_kill_before_and_after_every_statement(crash, tmp_path):
    assert next(n for n in itertools.count() if not crash(tmp_path / f"{n}.db", 6, n)) > 50


@pytest.mark.timeout(180)
def test_a_kill_at_fifty_random_moments(crash, tmp_path):
    rng = random.Random(0)
    assert all(crash(tmp_path / f"{n}.db", 150, -rng.uniform(0.001, 0.1)) for n in range(50))


def test_a_forked_child_of_a_killed_batch_holds_no_lock(run, path):
    script = """
        import warnings; warnings.simplefilter("ignore")
        def handler(job):
            if os.fork():
                time.sleep(100)
            os.kill(os.getppid(), signal.SIGKILL)
            sys.stdin.read()
            os._exit(0)
        run_batch(handler, [Job("a")], store=sys.argv[1], name="test")
    """
    child = Child(script, path)
    until(lambda: child.poll() is not None)
    with pytest.raises(BatchError):
        run(lambda job: 1 / 0, jobs("a"), retry=0)
    child.finish()


def test_jobs_in_backoff_leave_the_window_to_others(run, monkeypatch):
    monkeypatch.setattr("priosched.batch.single.WINDOW", 20)
    healthy = threading.Event()

    def handler(job):
        if job.id == 15:
            healthy.set()
        elif job.id < 15 and not healthy.is_set():
            raise OSError

    batch = jobs(*range(16), priority=1) + [Job(n, key=n) for n in range(16, 60)]
    result = run(handler, batch, strict=False, concurrency=1, retry=Retry(100, base=0.3, cap=0.3))
    assert result.order[:16] == list(range(16))


def test_many_capped_keys_all_get_a_place_in_the_window(run, monkeypatch):
    monkeypatch.setattr("priosched.batch.single.WINDOW", 40)
    together = threading.Barrier(16, timeout=PATIENCE)
    batch = [Job(n, key=n // 50) for n in range(800)]
    options = {"concurrency": 16, "default_limit": Limit(concurrency=1), "retry": 0}
    assert run(lambda job: job.id % 50 or together.wait(), batch, **options).completed == 800


def test_ctrl_c_is_heard_while_another_writer_holds_the_file(run, path):
    run(never, [])
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        child = Child("run_batch(print, [], store=sys.argv[1], name='test')", path)
        until(lambda: list(path.parent.glob("*-lock-*")))
        child.send_signal(signal.SIGINT)
        assert child.finish(PATIENCE) == [] and "KeyboardInterrupt" in child.errors


def test_a_generator_is_no_handler(run):
    with pytest.raises(TypeError, match="generator"):
        run(lambda job: (yield), jobs("a"))


def test_a_sqlite_that_is_too_old_is_named(run, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(StoreError, match=r"needs SQLite 3\.24 or later"):
        run(never, jobs("a"))


@pytest.mark.parametrize("seed", range(8))
def test_jobs_that_add_more_than_the_window_holds_run_each_job_once(run, monkeypatch, seed):
    monkeypatch.setattr("priosched.batch.single.WINDOW", 10)
    monkeypatch.setattr("priosched.batch.window._PAGE", 7)
    ran = Counter()

    def some_job(id):
        rng = random.Random(f"{seed} {id}")
        return Job(id, priority=rng.randrange(5), key=rng.randrange([1, 3, 50, 500][seed % 4]))

    def handler(job):
        ran[job.id] += 1
        if job.id % 7 == 0 and current_task().attempt == 1:
            raise OSError
        add_jobs(some_job(id) for id in range(job.id * 9, job.id * 9 + 12) if id < 600)

    assert run(handler, [some_job(0)], strict=seed < 4).completed == 600
    assert ran == {id: 2 if id % 7 == 0 else 1 for id in range(600)}
