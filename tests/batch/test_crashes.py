"""A kill at any commit point of an export, a reset, a deletion or a migration, on any store."""

import itertools
import signal
from pathlib import Path

import pytest

from priosched import BatchError, batch_status, open_batch, run_batch

from ..postgres import query, until_disconnected
from ..support import Child
from .mortal import PAGES, V1_JOBS, export
from .test_contract import jobs, never
from .test_formats import load_version_1

# On a slow machine each run sends more heartbeats, and so there are also more points to sweep.
pytestmark = pytest.mark.timeout(300)

ALL_PAGES = [(f"page-{n}", n) for n in range(PAGES)]


@pytest.fixture
def store(store):
    return store if isinstance(store, Path) else f"{store}?takeover=0.3"


@pytest.fixture
def is_killed(store):
    child = Child("from tests.batch.mortal import main; main()")

    def is_killed(action, nth=-1):
        child.stdin.write(f"{action}|{store}|{nth}\n".encode())
        status = int(child.stdout.readline())
        assert status in (0, signal.SIGKILL), child.finish() or child.errors
        if not isinstance(store, Path):
            until_disconnected(store)
        return status != 0

    yield is_killed
    child.kill()
    child.finish()


def wipe(store):
    if isinstance(store, Path):
        for path in store.parent.iterdir():
            path.unlink()
    else:
        query(store, "DROP SCHEMA IF EXISTS priosched CASCADE")


def sweep(is_killed, action, store, prepare):
    """Yields after each kill, and once more after the action has run to its end."""
    for nth in itertools.count():
        wipe(store)
        prepare(store)
        was_killed = is_killed(action, nth)
        yield
        if not was_killed:
            assert nth >= 6
            return


def test_an_export_ends_with_every_page_exactly_once(store, is_killed):
    for _ in sweep(is_killed, "export", store, prepare=lambda store: None):
        assert export(store).total == PAGES
        assert list(open_batch(store, "export").results()) == ALL_PAGES


def test_a_reset_happens_whole_or_not_at_all(store, is_killed):
    started = set()
    for _ in sweep(is_killed, "reset", store, export):
        started.add(export(store).started)
        assert list(open_batch(store, "export").results()) == ALL_PAGES
    assert started == {0, 2}


def test_a_deletion_happens_whole_or_not_at_all(store, is_killed):
    started = set()
    for _ in sweep(is_killed, "delete", store, export):
        started.add(export(store).started)
        assert list(open_batch(store, "export").results()) == ALL_PAGES
    assert started == {0, PAGES}


def test_a_migration_loses_nothing(store, is_killed):
    for _ in sweep(is_killed, "migrate", store, load_version_1):
        assert dict(open_batch(store, "v1").results()) == {"done": {"n": [1]}, 7: None}
        results = run_batch(lambda job: "new", V1_JOBS, store=store, name="v1").results
        assert results == {"done": {"n": [1]}, 7: None, "failed": "new", "left": "new"}


def test_a_job_that_kills_its_process_fails_at_the_third_death_and_the_others_complete(store, is_killed):
    for expected in (True, True, True, False):
        assert is_killed("deadly") == expected
        open_batch(store, "test").reset([])  # which must not erase what the crash has left
    (failure,) = open_batch(store, "test").failures()
    assert (failure.id, failure.attempts, "3 times in a row" in failure.error) == ("deadly", 3, True)
    assert (batch_status(store)[0].tiers[0].done, batch_status(store)[0].running) == (2, [])
    with pytest.raises(BatchError, match="only after a reset"):
        run_batch(never, jobs("deadly"), store=store, name="test")
    open_batch(store, "test").reset(["deadly"])
    assert run_batch(lambda job: 1, jobs("deadly"), store=store, name="test").completed == 1
