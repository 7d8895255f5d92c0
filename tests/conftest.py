import gc
import os
import re
import socket
import sys
import threading
from contextlib import ExitStack

import pytest

from priosched import RequestScheduler, Retry, Scheduler

from .postgres import Postgres, new_database, or_skip
from .server import Authority, Server
from .support import Clock, Gate


@pytest.fixture
def make():
    """Makes schedulers, and ends them after the test."""
    made = []

    def make(*args, kind=Scheduler, **kwargs):
        made.append(kind(*args, **kwargs))
        return made[-1]

    yield make
    for sched in made:
        sched.shutdown(cancel_futures=True)


@pytest.fixture
def gate(make):
    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture
def blocked(make, gate):
    """Makes a scheduler whose one slot is held until `gate` is opened."""

    def blocked(**kwargs):
        sched = make(1, **kwargs)
        sched.schedule(gate)
        gate.reached()
        return sched

    return blocked


@pytest.fixture
def clock(monkeypatch, make):
    """Stops the schedulers' time, so that no delay or time limit ends before the test is ready for it."""
    clock = Clock()
    monkeypatch.setattr("priosched.clock.now", clock)
    yield clock
    clock.start()  # `make` shuts its schedulers down after this


@pytest.fixture
def caplog(caplog):
    """An unread failure is logged when it is collected, so those of earlier tests are collected first."""
    gc.collect()
    return caplog


@pytest.fixture
def racy():
    """Switch threads as often as the interpreter can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def thread_limit(monkeypatch):
    """Call it with a number: from then on only so many new threads can live, as at the system's limit."""
    start = threading.Thread.start

    def thread_limit(most, of=""):
        started, counting = [], threading.Lock()

        def limited(thread):
            if not re.match(of, thread.name):
                return start(thread)
            with counting:
                started[:] = [each for each in started if each.is_alive()]
                if len(started) >= most:
                    raise RuntimeError("can't start new thread")
                start(thread)
                started.append(thread)

        monkeypatch.setattr(threading.Thread, "start", limited)

    return thread_limit


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    """No proxy, CA bundle or netrc of the machine's."""
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", os.devnull)


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


@pytest.fixture
def serve(ca):
    """Starts servers, and stops them after the test."""
    with ExitStack() as stack:
        yield lambda *args, tls=False, **kwargs: stack.enter_context(
            Server(*args, tls=ca.server_context() if tls else None, **kwargs)
        )


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def closed():
    """The base URL of a port that refuses connections. It stays bound, so no other program can take it."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def client(make):
    """Makes request schedulers, with a short backoff."""
    return lambda concurrency=4, **kwargs: make(
        concurrency, kind=RequestScheduler, **{"retry": Retry(base=0.001), **kwargs}
    )


@pytest.fixture
def http(client):
    return client()


@pytest.fixture(scope="session")
def own_postgres():
    with or_skip(Postgres()) as server:
        yield server


@pytest.fixture
def database(request):
    """The URL of a new, empty database."""
    with new_database(
        os.environ.get("PRIOSCHED_TEST_POSTGRES") or request.getfixturevalue("own_postgres").url
    ) as url:
        yield url
