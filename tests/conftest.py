import sys

import pytest

from priosched import Scheduler

from .support import Gate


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
def racy():
    """Switch threads as often as the interpreter can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)
