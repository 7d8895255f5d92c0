import socket
import threading

import pytest

from priosched.http.descriptors import DescriptorBudget

from ..pool.conftest import caplog, clock  # noqa: F401


@pytest.fixture
def closed():
    """The base URL of a port that refuses connections. It stays bound, so no other program can take it."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def no_sweeping(monkeypatch):
    """For tests that count connections. A late sweeper may close one that has been used since it looked."""
    close_idle = DescriptorBudget.close_idle

    def unless_swept(budget, connection):
        if threading.current_thread().name != "priosched-connections":
            close_idle(budget, connection)

    monkeypatch.setattr(DescriptorBudget, "close_idle", unless_swept)
