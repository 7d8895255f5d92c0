"""Reaching PostgreSQL: through a pooler, with psql's options, and over a connection that goes silent."""

import select
import shutil
import socket
import threading
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import pytest

import priosched
from priosched import Job, Limit, StoreError, batch_status, current_task, run_batch

from ..postgres import Postgres, or_skip, pgbouncer, query
from ..support import PATIENCE, in_thread, until
from .test_contract import jobs, never
from .test_formats import load

SESSION_STATE = """
SELECT name, setting FROM pg_settings WHERE name != 'application_name' AND name NOT LIKE 'plpgsql.%'
UNION ALL SELECT 'lock', objid::text FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
UNION ALL SELECT 'prepared', name FROM pg_prepared_statements
UNION ALL SELECT 'temporary', relname FROM pg_class WHERE relpersistence = 't'
"""


def test_a_batch_leaves_nothing_on_a_poolers_server_connection(database):
    query(database, "CREATE TABLE theirs AS SELECT 1")
    with or_skip(pgbouncer(database, pool_size=1)) as url:
        before = query(url, SESSION_STATE)

        def another_application(job):
            return query(url, "SELECT * FROM theirs"), set(query(url, SESSION_STATE)) - set(before)

        result = run_batch(another_application, jobs("a"), store=url, name="test", retry=0)
        assert result.results["a"] == [[[1]], []]
        priosched.open_batch(url, "test").reset(["a"])
        assert batch_status(url)[0].tiers[0].remaining == 1
        assert query(url, SESSION_STATE) == before


def test_calls_share_a_batch_through_a_pooler(database, make, gate):
    batch, ran = [Job(n, priority=n % 2, key="k") for n in range(60)], []

    def handler(job):
        gate()
        ran.append(1 / (current_task().attempt - 1) and job.id)

    with or_skip(pgbouncer(database, pool_size=3)) as url:
        options = {"store": url, "name": "test", "concurrency": 2, "limits": {"k": Limit(rate=500)}}
        options["retry"] = priosched.Retry(base=0.001)
        sched = make(3)
        calls = [sched.submit(run_batch, handler, batch, **options) for _ in range(3)]
        gate.reached(6)
        with pytest.raises(StoreError, match="already running, with other jobs"):
            run_batch(never, jobs("other"), **options)
        gate.open()
        assert [call.result(PATIENCE).completed for call in calls] == [60] * 3
        assert sorted(ran) == list(range(60))
        assert run_batch(lambda job: 1, jobs("other"), **options).completed == 1


@pytest.mark.parametrize(
    "options",
    [
        "connect_timeout=5&keepalives=1&keepalives_idle=30&keepalives_interval=5&keepalives_count=3",
        "keepalives=0&tcp_user_timeout=9000&connect_timeout=0",
        "channel_binding=prefer&gssencmode=disable&sslcompression=0&sslsni=1&client_encoding=auto",
        "fallback_application_name=mine&options=-c%20work_mem%3D8MB",
    ],
)
def test_options_that_psql_accepts_work(database, options):
    assert run_batch(lambda job: 1, jobs("a"), store=f"{database}?{options}", name="test").completed == 1


@pytest.mark.parametrize(
    "option",
    ["channel_binding=require", "gssencmode=require", "require_auth=scram-sha-256", "sslcrldir=/crl"],
)
def test_a_security_setting_that_cannot_be_honoured_is_refused_by_name(database, option):
    with pytest.raises(ValueError, match=f"{option}, from the store's URL, is not supported"):
        batch_status(f"{database}?{option}")


def test_so_is_one_from_the_environment(database, monkeypatch):
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    with pytest.raises(ValueError, match="PGCHANNELBINDING"):
        batch_status(database)


def test_connect_timeout_bounds_the_wait_for_a_server_that_says_nothing():
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(StoreError, match="timeout of 1 s"):
        batch_status(f"postgresql://u@127.0.0.1:{mute.getsockname()[1]}/db?connect_timeout=1")


def test_sslrootcert_system_checks_the_server_against_the_systems_authorities(ca, tmp_path, monkeypatch):
    with or_skip(Postgres()) as server:
        pem = f"{server.folder}/data/server.pem"
        ca.ca.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
        shutil.copymode(f"{server.folder}/data/postgresql.conf", pem)
        if server.user:
            shutil.chown(pem, server.user)
        with open(f"{server.folder}/data/postgresql.conf", "a") as settings:
            settings.write("ssl = on\nssl_cert_file = 'server.pem'\nssl_key_file = 'server.pem'\n")
        server.stop("fast")
        server.start()
        by_address = f"{server.url}?sslrootcert=system"
        by_name = by_address.replace("127.0.0.1", "localhost")
        (tmp_path / "other").mkdir()
        monkeypatch.setenv("SSL_CERT_FILE", type(ca)(tmp_path / "other").path)
        with pytest.raises(StoreError, match="certificate verify failed"):
            batch_status(by_name)
        monkeypatch.setenv("SSL_CERT_FILE", ca.path)
        assert batch_status(by_name) == []
        with pytest.raises(StoreError, match="mismatch"):
            batch_status(by_address)
        with pytest.raises(ValueError, match="verify-full"):
            batch_status(f"{by_name}&sslmode=require")


class Relay(ExitStack):
    """Passes connections on to the database. `silence` makes the present ones drop whatever is sent."""

    def __init__(self, database):
        super().__init__()
        parts, self.open = urlsplit(database), []
        self.target = parts.hostname, parts.port
        self.listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(self.listener.shutdown, socket.SHUT_RDWR)
        login = parts.netloc.rpartition("@")[0]
        self.url = parts._replace(netloc=f"{login}@127.0.0.1:{self.listener.getsockname()[1]}").geturl()
        in_thread(self.accept)

    def accept(self):
        with suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                self.open.append(silent := threading.Event())
                in_thread(self.pump, near, silent)

    def pump(self, near, silent):
        with suppress(OSError), near, socket.create_connection(self.target) as far:
            other = {near: far, far: near}
            while ready := select.select([near, far], [], [], PATIENCE)[0]:
                data = ready[0].recv(1 << 16)
                if not silent.is_set():
                    other[ready[0]].sendall(data)
                if not data and (ready[0] is near or not silent.is_set()):
                    return
                if not data:  # the server has ended the session, and the client is not to hear of it
                    while near.recv(1 << 16):
                        pass
                    return

    def silence(self):
        for silent in list(self.open):
            silent.set()


def test_a_connection_that_goes_silent_is_logged_and_replaced(database, make, gate, caplog):
    with Relay(database) as relay:
        options = {"store": f"{relay.url}?takeover=2.5", "name": "test", "concurrency": 1}
        call = make(1).submit(run_batch, lambda job: gate(), jobs("a", "b"), **options)
        gate.reached()
        relay.silence()
        gate.open()
        until(lambda: "no answer for 3.75 s" in caplog.text)
        assert call.result(PATIENCE).completed == 2


def test_pgoptions_reaches_the_server(database, monkeypatch):
    monkeypatch.setenv("PGOPTIONS", "-c default_transaction_read_only=on")
    with pytest.raises(StoreError, match="read-only transaction"):
        run_batch(never, jobs("a"), store=database, name="test")


@pytest.mark.parametrize("before", ["nothing", "a batch", "version 1", "version 2"])
def test_a_store_works_under_a_publication_for_all_tables(database, before):
    def run(name):
        def handler(job):
            if current_task().attempt == 1:
                raise priosched.RetryAfter(0.01)

        limits = {"k": Limit(rate=500)}
        return run_batch(handler, jobs("a", "b", key="k"), store=database, name=name, limits=limits)

    if before == "a batch":
        run("earlier")
    elif before != "nothing":
        load(database, int(before[-1]))
    query(database, "CREATE PUBLICATION everything FOR ALL TABLES")
    assert run("test").completed == 2
    priosched.open_batch(database, "test").reset(["a"])
    priosched.open_batch(database, "test").delete()
    assert "test" not in [status.name for status in batch_status(database)]
