"""One batch over several real processes."""

import itertools
import json
import logging
import os
import re
import signal
import threading
import time
import traceback
from collections import Counter
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

from priosched import (
    BatchError,
    Job,
    Limit,
    Retry,
    RetryAfter,
    StoreError,
    batch_status,
    open_batch,
    run_batch,
    run_worker,
)
from priosched.cli.commands import priosched

from ..postgres import PASSWORD, new_database, query, until_disconnected
from ..support import PATIENCE, ROOT, Child, until
from . import cluster_jobs
from .test_contract import jobs, never

SCRIPT = """
    import json
    from tests.batch.cluster_jobs import handler
    jobs, options = json.loads(sys.stdin.readline())
    options["limits"] = eval(options.get("limits", "None"))
    jobs = eval(jobs)
    say(json.dumps(run_batch(handler, jobs, store=sys.argv[1], name="test", **options).results))
"""


class Cluster:
    def __init__(self, url, folder):
        self.database, self.log, self.go, self.children = url, folder / "log", folder / "go", []
        self.waiting = {"until": str(self.go)}
        self.takeover = 60  # so that a process which is merely late keeps its jobs

    @property
    def url(self):
        return self.database + (f"?takeover={self.takeover}" if self.takeover else "")

    def child(self, script, *args, **options):
        env = {"JOB_LOG": str(self.log), "PRIOSCHED_STORE": self.url}
        self.children.append(Child(script, *args, env=env, **options))
        return self.children[-1]

    def worker(self, *args):
        words = ("worker", "cluster_jobs:handler", "--name", "test", *args)
        return self.child("from priosched.cli import main; main()", *words, cwd=ROOT / "tests/batch")

    def workers(self, count, *args):
        """Returns once they are connected."""
        started = [self.worker(*args) for _ in range(count)]
        sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query = 'COMMIT'"
        until(lambda: query(self.url, sql)[0][0] >= count)
        return started

    def submit(self, batch, **options):
        script = self.child(SCRIPT, self.url)
        options["limits"] = repr(options.get("limits"))
        script.stdin.write(json.dumps([repr(batch), options]).encode() + b"\n")
        return script

    def result(self, script):
        lines = script.finish()
        assert script.returncode == 0, script.errors
        return json.loads(lines[0])

    def events(self, kind):
        """The time, process and job of each claim, start or end."""
        text = self.log.read_text() if self.log.exists() else ""
        lines = text.split("\n")[:-1]  # without one that is being written
        return sorted((at, pid, id) for at, pid, name, id in map(json.loads, lines) if name == kind)

    def busy_processes(self):
        return {pid for _, pid, _ in self.events("start")}

    def orphan(self, batch, starts=1, **options):
        """Submit a batch, and kill the script before it has recorded any job that waits for `go`."""
        script = self.submit(batch, **options)
        until(lambda: len(self.events("start")) >= starts)
        script.kill()
        script.wait()
        until_disconnected(self.url)

    def age_heartbeats(self):
        """Have the claimed jobs taken over now."""
        query(self.url, "UPDATE priosched.queue SET heartbeat = heartbeat - interval '1 hour'")

    def until_at_work(self, worker):
        sql = f"SELECT FROM priosched.members WHERE worker LIKE '%:{worker.pid}'"
        until(lambda: query(self.url, sql))

    def done(self):
        return sum(tier.done for batch in batch_status(self.url) for tier in batch.tiers)


@pytest.fixture
def cluster(database, tmp_path):
    cluster = Cluster(database, tmp_path)
    yield cluster
    for child in cluster.children:
        child.kill()
        child.wait()


@pytest.fixture
def store(database):
    return database


def test_tiers_caps_and_rates_hold_over_all_processes(cluster):
    workers = cluster.workers(3, "-j", 2)
    keys, data = ["capped", "rated", None], {"sleep": 0.05} | cluster.waiting
    batch = [Job(f"{keys[n % 3]}/{n}", data, priority=n % 4, key=keys[n % 3]) for n in range(96)]
    limits = {"capped": Limit(concurrency=2), "rated": Limit(rate=20, burst=2)}
    script = cluster.submit(batch, concurrency=1, limits=limits)
    until(lambda: len(cluster.events("start")) == 7)  # every slot is taken, so no permit is spent until `go`
    began = time.monotonic()
    cluster.go.touch()
    results = cluster.result(script)
    starts, ends = ({id: at for at, _, id in cluster.events(kind)} for kind in ("start", "end"))
    assert len(cluster.events("start")) == 96 and set(results.values()) >= {worker.pid for worker in workers}
    assert all(ends[a.id] <= starts[b.id] for a in batch for b in batch if a.priority > b.priority)
    capped = [id for id in starts if id.startswith("capped")]
    assert max(sum(starts[other] <= starts[id] < ends[other] for other in capped) for id in capped) <= 2
    rated = [at for id, at in starts.items() if "rated" in id and at > began]
    assert all(n <= 2 + (at - began) * 20 for n, at in enumerate(rated, 1))
    for worker in workers:
        worker.terminate()
        assert (worker.finish(), worker.returncode) == ([], 0)
        assert "has joined the batch 'test'" in worker.errors.splitlines()[-1]


def test_priority_holds_across_keys_and_processes(cluster, run):
    cluster.workers(3, "-j", 2)
    data = {"sleep": 0.01} | cluster.waiting
    batch = [Job(str(n), data, priority=n * 7 % 10, key=str(n % 30)) for n in range(150)]
    script = cluster.submit(batch, concurrency=1, strict=False)
    until(lambda: len(cluster.busy_processes()) == 4)
    cluster.go.touch()
    cluster.result(script)
    order = run(never, batch, strict=False).order
    assert order == [job.id for job in sorted(batch, key=lambda job: -job.priority)]


def test_twenty_throttled_keys_do_not_delay_an_idle_one(cluster):
    cluster.workers(3)
    batch = [Job(str(n), priority=1, key=str(n % 20)) for n in range(400)] + jobs(*"abcdefghij", key="idle")
    cluster.submit(batch, strict=False, limits={str(n): Limit(rate=1, per=3600) for n in range(20)})
    until(lambda: cluster.done() == 30)
    assert len(cluster.events("start")) == 30


def test_scripts_that_start_together_create_one_schema_and_share_the_work(cluster, run):
    batch = jobs(*"abcdef", data=cluster.waiting)
    scripts = [cluster.submit(batch, concurrency=2) for _ in range(3)]
    until(lambda: len(cluster.events("start")) == 6)
    with pytest.raises(StoreError, match="already running, with other jobs"):
        run(never, jobs("other"))
    cluster.go.touch()
    results = [cluster.result(script) for script in scripts]
    assert results[0] == results[1] == results[2] and sorted(Counter(results[0].values()).values()) == [
        2,
        2,
        2,
    ]


def test_by_default_a_killed_submitters_jobs_are_taken_over_and_every_tier_finishes(cluster, database):
    cluster.takeover = None
    cluster.orphan([Job(str(n), cluster.waiting, priority=-(n // 2)) for n in range(8)])
    cluster.go.touch()
    cluster.workers(2)
    until(lambda: cluster.done() == 8)
    assert query(database, "SELECT takeover FROM priosched.batches") == [(10,)]
    assert [int(id) // 2 for _, _, id in cluster.events("end")] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert query(database, "SELECT count(*) FROM priosched.queue_log") == [(0,)]


def test_a_live_job_is_not_taken_over_and_sigterm_finishes_it(cluster):
    cluster.takeover = 3
    cluster.orphan(jobs("a", "b", data=cluster.waiting), concurrency=1)
    cluster.age_heartbeats()
    first = cluster.worker("-j", 2)
    until(lambda: len(cluster.events("start")) == 3)
    first.terminate()
    stale_at = time.monotonic() + cluster.takeover  # if the heartbeats ended here
    cluster.until_at_work(cluster.worker())
    time.sleep(max(0, stale_at - time.monotonic()) + 1)
    cluster.go.touch()
    assert first.finish() == [] and first.returncode == 0
    assert cluster.done() == 2 and len(cluster.events("start")) == 3


def test_a_frozen_process_cannot_overwrite_a_result(cluster):
    cluster.takeover = 1.5
    script = cluster.submit(jobs("a", data=cluster.waiting))
    until(lambda: cluster.events("start"))
    script.send_signal(signal.SIGSTOP)
    os.waitpid(script.pid, os.WUNTRACED)
    cluster.go.touch()
    worker = cluster.worker()
    until(lambda: cluster.done())
    script.send_signal(signal.SIGCONT)
    assert cluster.result(script) == {"a": worker.pid} and len(cluster.events("end")) == 2


def test_a_job_that_kills_its_process_fails_and_its_neighbours_do_not(cluster):
    cluster.takeover = 1.5
    batch = [Job("deadly", {"deadly": True, "sleep": 0.1}), *jobs("a", "b", data={"sleep": 0.3})]
    cluster.submit(batch).finish()
    worker = cluster.worker()
    while not batch_status(cluster.url)[0].errors or cluster.done() < 2:
        worker = worker if worker.poll() is None else cluster.worker()
        time.sleep(0.05)
    (status,) = batch_status(cluster.url)
    assert list(status.errors) == ["deadly"] and "3 times" in status.errors["deadly"]
    assert sum(id == "deadly" for _, _, id in cluster.events("start")) == 3


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_restart_of_the_server_loses_nothing_and_ends_no_worker(own_postgres, tmp_path, mode):
    with new_database(own_postgres.url) as url:
        cluster = Cluster(url, tmp_path)
        cluster.takeover = 4
        workers = cluster.workers(2, "-j", 2)
        try:
            batch = [Job(str(n), {"sleep": 0.03}, priority=n % 2) for n in range(149)]
            script = cluster.submit([*batch, Job("last", cluster.waiting)], concurrency=2)
            until(lambda: len(cluster.events("end")) > 30)
            own_postgres.stop(mode)
            own_postgres.start()
            cluster.go.touch()
            assert len(cluster.result(script)) == 150 and len(cluster.events("start")) <= 150 + 6
            assert all(worker.poll() is None for worker in workers)
            logged = b""
            while b"connected again" not in logged and (line := workers[0].stderr.readline()):
                logged += line
            assert re.search(b"trying again until it is back.*connected again", logged, re.S)
            workers[0].terminate()
            workers[0].finish()
        finally:
            for child in cluster.children:
                child.kill()
        assert PASSWORD not in script.errors and "trying again" in script.errors


@pytest.mark.parametrize(
    "url",
    [
        f"postgresql://u:{PASSWORD}@127.0.0.1:PORT/db",
        f"postgresql://127.0.0.1:PORT/db?password={PASSWORD}",
        f"postgresql://u:{PASSWORD}/x@127.0.0.1:PORT/db",
        f"postgresql://u:{PASSWORD}@127.0.0.1:port/db",
        f"postgresql://u:{PASSWORD}\N{FULLWIDTH QUESTION MARK}@127.0.0.1:PORT/db",
        f"postgresql://u:{PASSWORD}?@127.0.0.1:PORT/db",
        f"postgresql://127.0.0.1:PORT/db&password={PASSWORD}",
        f"postgresql:/u:{PASSWORD}@127.0.0.1:PORT/db",
        f"host=127.0.0.1 password={PASSWORD}",
    ],
    ids=itertools.count(),
)
def test_an_unreachable_or_mistyped_store_is_a_clear_error_with_no_password(url, server):
    server.server_close()
    url = url.replace("PORT", str(server.port))
    with pytest.raises((StoreError, ValueError), match=r"PostgreSQL|URL") as caught:
        run_batch(never, [], store=url, name="test")
    shown = CliRunner().invoke(priosched, ["status"], env={"PRIOSCHED_STORE": url})
    assert shown.exit_code == 1 and PASSWORD not in shown.output + "".join(
        traceback.format_exception(caught.value)
    )


def test_a_users_own_pgqueuer_is_not_disturbed(run, database, monkeypatch):
    theirs = Child("from pgqueuer.__main__ import main; main()", "install", env={"PGQUEUER_DSN": database})
    theirs.finish()
    query(database, "INSERT INTO pgqueuer (priority, status, entrypoint) VALUES (0, 'queued', 'theirs')")
    before = query(database, "SELECT * FROM pgqueuer")
    for name, value in {"QUEUE_TABLE": "pgqueuer", "SCHEMA": "public", "PREFIX": "my_"}.items():
        monkeypatch.setenv(f"PGQUEUER_{name}", value)
    assert batch_status(database) == [] and not query(
        database, "SELECT FROM pg_tables WHERE schemaname = 'priosched'"
    )
    assert run(lambda job: 1, jobs("a")).completed == 1
    assert query(database, "SELECT * FROM pgqueuer") == before and not query(
        database, "SELECT FROM pgqueuer_log"
    )


def test_a_newer_format_is_refused(run, database):
    run(never, [])
    query(database, "UPDATE priosched.format SET version = 4")
    for call in (lambda: run(never, []), lambda: batch_status(database)):
        with pytest.raises(StoreError, match="newer format"):
            call()


def test_a_database_error_stops_the_batch_and_is_no_jobs_failure(run, database):
    run(never, [])
    query(database, "ALTER TABLE priosched.jobs ADD CONSTRAINT no_room CHECK (value != '2')")
    with pytest.raises(StoreError, match="no_room"):
        run(lambda job: job.id, jobs(1, 2, 3), concurrency=1, store=f"{database}?takeover=0.5")
    query(database, "ALTER TABLE priosched.jobs DROP CONSTRAINT no_room")
    assert run(lambda job: 0, jobs(1, 2, 3), store=f"{database}?takeover=0.5").results == {1: 1, 2: 0, 3: 0}


def test_a_worker_refuses_what_it_cannot_do_right(run, database, tmp_path, make):
    with pytest.raises(BatchError):
        run(lambda job: 1 / 0, jobs("a"), retry=Retry(on=OSError))
    refusal = (
        make(1).submit(run_worker, cluster_jobs.handler, store=database, name="test").exception(PATIENCE)
    )
    assert isinstance(refusal, StoreError) and "running its script" in str(refusal)
    for args in (("no.such:thing", "--store", database), ("json:dumps", "--store", tmp_path / "jobs.db")):
        child = Child("from priosched.cli import main; main()", "worker", "--name", "n", *args)
        assert child.finish() == [] and child.returncode == 2


def test_a_process_that_freezes_inside_a_statement_loses_the_lock(cluster, run):
    script = """
        import asyncio, asyncpg
        from priosched.stores.postgres.connection import lock_number
        async def frozen():
            say("frozen")
            await asyncio.sleep(100)
            yield b""
        async def main():
            db = await asyncpg.connect(sys.argv[1], server_settings={"application_name": "priosched"})
            await db.execute("CREATE TEMPORARY TABLE t (x int)")
            await db.execute(f"BEGIN; SELECT pg_advisory_xact_lock({lock_number('batch', 'test')})")
            await db.copy_to_table("t", source=frozen())
        asyncio.run(main())
    """
    cluster.takeover = 3  # the child has half of this to get from the lock into its statement
    submitter = cluster.submit(jobs("a", data=cluster.waiting))
    until(lambda: cluster.events("start"))
    cluster.child(script, cluster.database).expect("frozen")
    cluster.go.touch()
    assert list(cluster.result(submitter)) == ["a"]


def test_jobs_that_are_taken_over_together_keep_to_their_rate(cluster):
    cluster.orphan(jobs(*"abc", data=cluster.waiting, key="k"), starts=3, limits={"k": Limit(rate=3)})
    cluster.go.touch()
    cluster.until_at_work(cluster.worker())
    began = time.monotonic()
    cluster.age_heartbeats()
    until(lambda: cluster.done() == 3)
    again = [at for at, _, _ in cluster.events("start")[3:]]
    assert len(again) == 3 and again[2] - began >= 2 / 3


def test_a_dead_processs_jobs_on_a_paused_key_hold_up_no_other_key(cluster, run):
    cluster.orphan(orphans := jobs("a", "b", key="paused", data=cluster.waiting), starts=2, concurrency=2)
    ran = []

    def handler(job):
        ran.append(job.id)
        if ran == ["refused"]:
            raise RetryAfter(4)
        if job.id == 0:
            cluster.age_heartbeats()

    run(handler, [*orphans, Job("refused", key="paused"), *jobs(0, 1, 2, key="healthy")], concurrency=1)
    assert ran == ["refused", 0, 1, 2, "a", "b", "refused"]


def test_a_takeover_keeps_to_a_cap(cluster):
    options = {"limits": {"k": Limit(concurrency=2)}, "strict": False}
    orphans, others = jobs("a", "b", key="k", data=cluster.waiting), jobs(*range(5), data=cluster.waiting)
    cluster.orphan(orphans, starts=2, concurrency=2, **options)
    cluster.age_heartbeats()
    urgent = Job("urgent", cluster.waiting, key="k", priority=1)
    script = cluster.submit([urgent, *orphans, *others], concurrency=1, **options)
    until(lambda: len(cluster.events("start")) == 3)
    cluster.worker("-j", 4)
    until(lambda: len(cluster.events("start")) == 7)
    assert {id for _, _, id in cluster.events("start")[2:]} == {"urgent", "a", 0, 1, 2}
    cluster.go.touch()
    assert len(cluster.result(script)) == 8


def test_a_job_that_was_running_at_a_crash_may_be_given_other_data(cluster, run):
    cluster.orphan(jobs("a", data=cluster.waiting))
    assert run(lambda job: job.data, jobs("a", data="mended")).results == {"a": "mended"}


def test_windows_costs_and_nested_keys_hold_over_three_processes(cluster):
    workers = cluster.workers(2, "-j", 2)
    data = {"sleep": 0.05, "notes_claim": True} | cluster.waiting
    batch = [Job(n, data, key=("api", n % 4), cost={"tokens": 5 + n % 2 * 10}) for n in range(60)]
    tokens = Limit(rate=120, per=0.5, burst=120, unit="tokens")
    limits = {"api": [tokens, Limit(concurrency=5)], ("api", 0): Limit(rate=2, per=0.5, burst=2)}
    began = time.monotonic()
    script = cluster.submit(batch, concurrency=2, limits=limits)
    until(lambda: len(cluster.events("start")) >= 5)  # which takes all three processes
    time.sleep(0.3)  # in which the sixth slot would be filled, but for the cap
    cluster.go.touch()
    results = cluster.result(script)
    claims, starts, ends = (
        {id: at for at, _, id in cluster.events(kind)} for kind in ("claim", "start", "end")
    )
    assert set(results.values()) > {worker.pid for worker in workers}
    assert max(sum(starts[other] <= at < ends[other] for other in starts) for at in starts.values()) == 5
    spent = itertools.accumulate(batch[id].cost["tokens"] for id in starts)
    assert all(
        at >= began + (total - 1) // 120 * 0.5 for at, total in zip(starts.values(), spent, strict=True)
    )
    for since in claims.values():  # a job counts if both its claim and its start are in the window
        inside = [job for job in batch if since <= claims[job.id] and starts[job.id] < since + 0.45]
        assert sum(job.cost["tokens"] for job in inside) <= 120
        assert sum(job.key == ("api", 0) for job in inside) <= 2


def test_jobs_whose_claim_was_slow_do_not_start_on_their_old_permits(run, store):
    run(lambda job: None, [])
    slow_once = """CREATE SEQUENCE commits; CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN IF nextval('public.commits') = 1 THEN PERFORM pg_sleep(0.6); END IF; RETURN NULL; END $$;
        CREATE TRIGGER slow AFTER INSERT ON priosched.spending EXECUTE FUNCTION slow()"""
    query(store, slow_once, script=True)
    began = time.monotonic()
    result = run(
        lambda job: time.monotonic(), jobs(*range(10), key="k"), limits={"k": Limit(rate=5, burst=5)}
    )
    # The first five spend new permits after the slow claim, and the sixth waits for a second from then.
    assert sorted(result.results.values())[5] >= began + 0.6 + 1


def test_a_worker_with_another_handler_is_refused_unless_that_is_meant(run, store, make, caplog):
    def send(job):
        return 1

    run(send, jobs("a"))
    with pytest.raises(StoreError, match=r"handler send, and this worker has never.*--any-handler"):
        run_worker(never, store=store, name="test")
    caplog.set_level(logging.INFO, "priosched")
    stop = threading.Event()
    working = make(1).schedule(
        lambda: run_worker(never, store=store, name="test", stop=stop, any_handler=True)
    )
    try:
        until(lambda: "has joined" in caplog.text)
    finally:
        stop.set()
    assert working.result(PATIENCE) is None


def test_workers_run_the_jobs_that_jobs_add_and_are_shown_as_running(cluster, tmp_path):
    (worker,) = cluster.workers(1)
    children = {f"child {n}": {"until": str(tmp_path / "go on")} for n in range(6)}
    script = cluster.submit([Job("parent", {"adds": children} | cluster.waiting)], concurrency=3)
    until(lambda: cluster.events("start"))
    (first,) = open_batch(cluster.url, "test").running()
    assert (first.id, first.worker.rpartition(":")[2]) == ("parent", str(cluster.events("start")[0][1]))
    cluster.go.touch()
    until(lambda: len(cluster.events("start")) == 7)
    (tmp_path / "go on").touch()
    assert set(cluster.result(script).values()) == {script.pid, worker.pid}


def test_a_missing_privilege_is_named(run, store):
    role = urlsplit(store).path[1:]
    query(
        store,
        f"CREATE ROLE {role} LOGIN PASSWORD 'secret'; GRANT CREATE ON DATABASE {role} TO {role}",
        script=True,
    )
    query(store, f"REVOKE TEMPORARY ON DATABASE {role} FROM PUBLIC")
    with pytest.raises(StoreError, match="needs the privileges CREATE and TEMPORARY"):
        run(never, jobs("a"), store=re.sub("//.*@", f"//{role}:secret@", store))


def test_a_statement_timeout_is_not_taken_for_an_outage(run, store):
    run(never, [])
    slow = """CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_sleep(9); END $$;
        CREATE TRIGGER slow AFTER UPDATE OF started ON priosched.jobs EXECUTE FUNCTION slow()"""
    query(store, slow, script=True)
    with pytest.raises(StoreError, match="statement_timeout"):
        run(never, jobs("a"), store=f"{store}?statement_timeout=300")
