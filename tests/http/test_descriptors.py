"""Idle connections end, and transfers make do with the descriptors that there are."""

import os
import socket
import threading
import time
from contextlib import suppress

import pytest

from priosched.http.descriptors import DescriptorBudget

from ..support import PATIENCE, run_script, until


def sockets_to(server):
    """How many of this process's open sockets are connected to the server."""
    count = 0
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):  # it is no connected socket, or has been closed meanwhile
            sock = socket.socket(fileno=int(name))
            try:
                count += sock.getpeername() == server.server_address
            finally:
                sock.detach()
    return count


def test_an_idle_connection_that_the_server_has_closed_is_closed(http, serve):
    server = serve(rule=lambda arrival: {"raw": [b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", None]})
    assert http.get(server.url()).result().ok
    until(lambda: sockets_to(server) == 0)


def test_a_connection_that_stays_idle_is_closed(http, server, monkeypatch):
    http.get(server.url()).result()
    assert sockets_to(server) == 1
    monkeypatch.setattr("priosched.http.descriptors.IDLE_SECONDS", 0)
    until(lambda: sockets_to(server) == 0)


def test_the_oldest_idle_connection_makes_room_for_a_new_one(http, serve, monkeypatch):
    monkeypatch.setattr("priosched.http.descriptors.MOST_IDLE", 3)
    servers = [serve() for _ in range(4)]
    for server in (*servers, servers[3], servers[0]):
        http.get(server.url()).result()
    assert [server.connections for server in servers] == [2, 1, 1, 1]


FEW_DESCRIPTORS = """
    import resource
    from priosched import RequestScheduler
    from priosched.fetch import fetch
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
"""


@pytest.mark.parametrize("jobs", [64, 200])
def test_fetch_gets_every_file_with_few_descriptors(serve, tmp_path, jobs):
    urls = [serve(f"127.0.0.{n}").url("/N", size=2000, bps=10_000) for n in range(1, 61)]
    script = """
    urls = [url.replace("N", str(n)) for url in sys.argv[3:] for n in range(6)]
    result = fetch(urls, sys.argv[1], concurrency=int(sys.argv[2]), retry=0)
    say(result.fetched, *result.errors.values())
    """
    assert run_script(FEW_DESCRIPTORS + script, tmp_path, jobs, *urls) == ["360"]


@pytest.mark.parametrize("limits", ["{}", "{'127.0.0.1': Limit(rate=100)}"], ids=["no rate", "stored rate"])
def test_fetch_starts_no_download_that_would_spend_its_time_waiting_for_descriptors(server, tmp_path, limits):
    script = f"""
    from contextlib import contextmanager
    from priosched.http.descriptors import PER_DOWNLOAD, budget
    @contextmanager
    def observe(http):
        yield
        budget.measure()  # the stores are open by now
        say(budget.capacity // PER_DOWNLOAD - http._pool.settings.concurrency)
    fetch([sys.argv[2]], sys.argv[1], concurrency=200, limits={limits}, observe=observe)
    """
    (room_for_more,) = run_script(FEW_DESCRIPTORS + script, tmp_path, server.url())
    assert 0 <= int(room_for_more) <= 5


@pytest.mark.parametrize(
    ("taken", "retries"), [(0, 0), (10, 0), (0, 2)], ids=["plain", "some taken at first", "own adapter"]
)
def test_as_many_requests_run_together_while_others_wait_for_descriptors(serve, taken, retries):
    # Each group is held for long enough that the waiting requests count the free descriptors again.
    together = threading.Barrier(16, action=lambda: time.sleep(0.3), timeout=PATIENCE / 2)
    server = serve(rule=lambda arrival: {"raw": [together.wait, b"HTTP/1.1 204 None\r\n\r\n"]})
    script = """
    import requests
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))  # this leaves room for 18 requests
    session = requests.Session()
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=int(sys.argv[3]), pool_maxsize=1))
    taken = [os.open(os.devnull, os.O_RDONLY) for _ in range(int(sys.argv[2]))]
    http = RequestScheduler(24, retry=0, session=session)
    futures = [http.post(sys.argv[1]) for _ in range(64)]
    time.sleep(0.3)
    for descriptor in taken:
        os.close(descriptor)
    say(sum(future.exception() is None for future in futures))
    """
    assert run_script(FEW_DESCRIPTORS + script, server.url(), taken, retries) == ["64"]


def test_as_many_downloads_run_together_while_others_wait_for_descriptors(serve, tmp_path):
    # The body is held back after the headers, so each download has its file open when the others count.
    together = threading.Barrier(11, action=lambda: time.sleep(0.3), timeout=PATIENCE / 2)
    head = b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n"
    server = serve(rule=lambda arrival: {"raw": [head, together.wait, b"x"]})
    script = """
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))  # this leaves room for 12 downloads
    http = RequestScheduler(24, retry=0)
    futures = [http.post(sys.argv[1], to=os.path.join(sys.argv[2], str(n))) for n in range(44)]
    say(sum(future.exception() is None for future in futures))
    """
    assert run_script(FEW_DESCRIPTORS + script, server.url(), tmp_path) == ["44"]


def test_requests_that_have_opened_nothing_yet_make_no_room_for_others(server):
    script = """
    import socket
    look_up = socket.getaddrinfo
    socket.getaddrinfo = lambda *args: time.sleep(1) or look_up(*args)
    http = RequestScheduler(200, retry=0)
    futures = [http.post(sys.argv[1]) for _ in range(200)]
    say(*{repr(future.exception()) for future in futures})
    """
    assert run_script(FEW_DESCRIPTORS + script, server.url(wait=1)) == ["None"]


def test_requests_go_on_when_the_program_takes_most_descriptors_later(server):
    script = """
    http = RequestScheduler(100, retry=Retry(base=0.2))
    taken = [open(os.devnull) for _ in range(200)]
    futures = [http.get(sys.argv[1], params={"n": n}) for n in range(200)]
    say(sum(future.exception() is None for future in futures))
    """
    assert run_script(FEW_DESCRIPTORS + script, server.url(wait=0.1)) == ["200"]


def test_hooks_that_hold_every_descriptor_may_wait_for_requests_of_their_own(server):
    script = """
    http, other = RequestScheduler(150), RequestScheduler(4)
    hooks = {"response": lambda response, **_: other.post(sys.argv[2]).result() and None}
    say(sum(future.result().ok for future in [http.get(sys.argv[1], hooks=hooks) for _ in range(150)]))
    """
    assert run_script(FEW_DESCRIPTORS + script, server.url(wait=0.5), server.url()) == ["150"]


def test_requests_run_together_again_after_a_shortage_has_passed(serve):
    together = threading.Barrier(8, timeout=PATIENCE / 2)
    server = serve(rule=lambda arrival: {"raw": [together.wait, b"HTTP/1.1 204 None\r\n\r\n"]})
    script = """
    http, taken = RequestScheduler(8, retry=0), []
    try:
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        say(type(http.get(sys.argv[1]).exception()).__name__)
    for descriptor in taken:
        os.close(descriptor)
    say(sum(future.result().ok for future in [http.post(sys.argv[1]) for _ in range(8)]))
    """
    assert run_script(FEW_DESCRIPTORS + script, server.url())[1:] == ["8"]


def test_the_sweeper_keeps_a_connection_that_was_in_use_while_it_looked():
    class Connection:
        was_closed = False

        def is_reusable(self):
            budget.take_idle(self)  # a worker uses the connection, so it has an answer to be read
            budget.add_idle(self)
            return False

        def close(self):
            self.was_closed = True

    budget, connection = DescriptorBudget(), Connection()
    budget._sweeping = True  # the test does the sweeping itself
    budget.add_idle(connection)
    budget._close_stale()
    assert not connection.was_closed


def test_the_connections_of_forgotten_hosts_are_closed(http, serve, monkeypatch):
    monkeypatch.setattr("priosched.http.transport.MOST_HOSTS", 1)
    servers = [serve() for _ in range(3)]
    for server in servers:
        http.get(server.url()).result()
    assert [sockets_to(server) for server in servers] == [0, 0, 1]
