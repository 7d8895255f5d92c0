"""Stores as released versions wrote them. Never make these files again."""

import shutil
import threading
from pathlib import Path

import pytest

from priosched import (
    BatchError,
    Job,
    Scheduler,
    StoreError,
    TierStatus,
    add_jobs,
    batch_status,
    open_batch,
    run_batch,
    run_worker,
)
from priosched.fetch import Item, fetch

from ..fetch.test_signed_links import AWS
from ..postgres import query, until_disconnected
from ..server import content
from ..support import Child
from .test_contract import never
from .test_sqlite import sql


def load(store, version):
    fixture = Path(__file__).with_name(f"store-v{version}")
    if isinstance(store, Path):
        shutil.copy(fixture.with_suffix(".db"), store)
    else:
        query(store, fixture.with_suffix(".sql").read_text(encoding="utf-8"), script=True)


def load_version_1(store):
    load(store, 1)


def test_a_version_1_store_opens_whole(run, store):
    load_version_1(store)
    (status,) = batch_status(store)
    assert status.tiers == [TierStatus(20, 1, 0, 0), TierStatus(0, 1, 1, 0), TierStatus(-10, 0, 0, 1)]
    assert status.errors == {"failed": "OSError: é"}
    batch = [
        Job("done", {"n": [1]}, priority="critical", key="k"),
        Job(7),
        Job("failed"),
        Job("left", priority=-10),
    ]
    result = run(lambda job: "new", batch, name="v1")
    assert result.results == {"done": {"n": [1]}, 7: None, "failed": "new", "left": "new"}
    assert result.order == ["done", 7, "failed", "left"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_secret_in_an_older_error_is_not_shown_and_goes_at_the_first_write(run, store, version):
    load(store, version)
    text = """'"404 for url: https://example.com/SECRET?key=SECRET"'"""
    leak = f"SET value = {text}{f', traceback = {text}' if version == 2 else ''} WHERE state = 2"
    if isinstance(store, Path):
        sql(store, f"UPDATE outcomes {leak}")
    else:
        query(store, f"UPDATE priosched.jobs {leak}")
    assert batch_status(store)[0].errors["failed"] == "404 for url: https://example.com/..."
    assert "SECRET" not in repr(list(open_batch(store, f"v{version}").failures()))
    run(lambda job: 1, [Job("a")], name="another batch")
    stored = store.read_bytes() if isinstance(store, Path) else query(store, "SELECT * FROM priosched.jobs")
    assert "SECRET" not in repr(stored) and "example.com" in repr(stored)


def test_a_version_2_store_opens_whole(run, store):
    load(store, 2)
    batch = open_batch(store, "v2")
    assert dict(batch.results()) == {"done": {"n": [1]}, 7: None}
    failed, unrecordable = sorted(batch.failures(), key=lambda job: job.id)
    assert (failed.id, failed.error, unrecordable.id) == ("failed", "OSError: é", "not JSON")
    assert "in handle" in failed.traceback
    jobs = [Job("done", {"n": [1]}, priority="critical"), Job(7), Job("failed"), Job("not JSON")]
    with pytest.raises(BatchError) as caught:
        run(lambda job: [job.data, job.key, job.cost], jobs, name="v2", strict=False)
    result = caught.value.result
    assert result.results == {
        "done": {"n": [1]},
        7: None,
        "failed": [None, None, 1],
        "added": ["page 2", ["k", "inner"], {"tokens": 3}],
    }
    assert list(result.errors) == ["not JSON"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_fetch_folder_opens_whole(tmp_path, version):
    """Its URLs have port 1, where nothing answers. A file that counts as done is not asked for."""
    shutil.copytree(Path(__file__).with_name(f"fetch-v{version}"), out := tmp_path / "out")
    urls = [Item("http://127.0.0.1:1/named", path="sub/named.txt"), "http://127.0.0.1:1/report.pdf"]
    result = fetch(urls, out, retry=0)
    assert (result.fetched, result.errors) == (0, {})
    assert [(out / path).read_bytes() for path in result.files.values()] == [
        content("/named", 10),
        content("/report.pdf", 10),
    ]


@pytest.fixture
def folder_with_older_names(tmp_path):
    """A folder of format version 2 in which each file has a name or an id that it would no longer get."""
    return shutil.copytree(Path(__file__).with_name("fetch-v2-names"), tmp_path / "out")


@pytest.mark.parametrize(
    ("url", "path", "layout", "name"),
    [
        (f"/signed.bin?{AWS}", None, "hash", "127.0.0.1/signed-8ba63d8370ff.bin"),
        (f"/named.bin?{AWS}", "named.bin", "hash", "named.bin"),
        ("/a:b/caf%E9.txt", None, "tree", "127.0.0.1/a_b/caf\ufffd.txt"),
    ],
)
def test_a_file_keeps_the_name_that_version_2_gave_it(folder_with_older_names, url, path, layout, name):
    for signature in (1, 2, 1):
        items = [Item(f"http://127.0.0.1:1{url.format(signature)}", path=path)]
        result = fetch(items, folder_with_older_names, layout=layout, retry=0)
        assert (list(result.files.values()), result.errors) == ([name], {})


def test_a_sign_in_page_that_version_2_saved_is_replaced(folder_with_older_names, serve, monkeypatch):
    monkeypatch.setenv("http_proxy", serve(rule=lambda _: {"text": "the file"}).base)
    fetch([Item("http://127.0.0.1:1/page.zip", path="page.zip")], folder_with_older_names)
    assert (folder_with_older_names / "page.zip").read_text() == "the file"


def test_a_crash_under_version_2_is_still_counted(tmp_path):
    """Its job has killed its process three times, and only the lock file shows the third."""
    folder = shutil.copytree(Path(__file__).with_name("crashed-v2"), tmp_path / "copy")
    with pytest.raises(BatchError, match="3 times in a row"):
        run_batch(never, [Job("deadly")], store=folder / "jobs.db", name="v2")


def test_a_version_1_store_is_read_without_being_written(store):
    load_version_1(store)
    before = store.read_bytes() if isinstance(store, Path) else [(1,)]
    batch = open_batch(store, "v1")
    assert (dict(batch.results()), batch.result(7), batch.running()) == (
        {"done": {"n": [1]}, 7: None},
        None,
        [],
    )
    assert [(job.id, job.error, job.traceback) for job in batch.failures()] == [
        ("failed", "OSError: é", None)
    ]
    assert before == (
        store.read_bytes() if isinstance(store, Path) else query(store, "SELECT * FROM priosched.format")
    )


# What a process of format version 1 does for as long as it works on a store.
AS_VERSION_1 = """
    import asyncio, asyncpg, fcntl
    async def connect():
        connection = await asyncpg.connect(sys.argv[1])
        await connection.execute("SET application_name = priosched")
        return connection
    if "://" in sys.argv[1]:
        connection = asyncio.new_event_loop().run_until_complete(connect())
    else:
        fcntl.flock(file := open(sys.argv[1] + "-lock-0123456789abcdef", "w"), fcntl.LOCK_EX)
        print("as a killed process of a later version may have left it", file=file, flush=True)
    say("working")
    sys.stdin.read()
"""


def test_a_store_is_not_migrated_while_an_older_process_works_on_it(run, store):
    load_version_1(store)
    (older := Child(AS_VERSION_1, store)).expect("working")
    for write in (lambda: run(lambda job: 1, [Job("a")]), lambda: Scheduler(limit_store=store)):
        with pytest.raises(StoreError, match="an older priosched is still working on it"):
            write()
    older.finish()
    if not isinstance(store, Path):
        until_disconnected(store)
    assert run(lambda job: 1, [Job("a")]).completed == 1


def test_nor_while_a_process_of_version_2_works_on_postgresql(database):
    load(database, 2)
    member = "gen_random_uuid(), '\"v2\"', false, now() + '1 hour', NULL, 'another:1'"
    query(database, f"INSERT INTO priosched.members VALUES ({member})")
    with pytest.raises(StoreError, match="an older priosched is still working on it"):
        run_batch(never, [], store=database, name="a")


def test_the_migration_of_a_large_store_is_given_more_time(database):
    load(database, 2)
    as_if_large = """SET search_path = priosched;
        UPDATE jobs SET number = 1000000 WHERE number = 1;
        CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(3); RETURN NEW; END';
        CREATE TRIGGER slowly BEFORE UPDATE ON format FOR EACH ROW EXECUTE FUNCTION slowly()"""
    query(database, as_if_large, script=True)
    assert run_batch(str, [Job(1)], store=f"{database}?takeover=1", name="new").completed == 1


def test_a_worker_goes_on_with_the_queue_of_version_2_and_keeps_it_in_order(database):
    """The job "added" is still queued, with the priority that version 2 gave it, and "failed" is too."""
    load(database, 2)
    unfinished = """SET search_path = priosched;
        UPDATE batches SET plan = replace(plan, '"strict":true', '"strict":false'), rank = NULL,
            outstanding = 2, complaint = NULL;
        UPDATE jobs SET state = 0 WHERE number = 3;
        INSERT INTO queue (priority, status, entrypoint, payload, dedupe_key)
        SELECT tier, 'queued', '1:74234e98afe7498fb5daf1f3', number::text::bytea, number FROM jobs
        WHERE state = 0"""
    query(database, unfinished, script=True)
    ran, stop = [], threading.Event()

    def handle(job):
        ran.append(job.id)
        add_jobs([Job("between", priority=-5)])
        if len(ran) == 3:
            stop.set()

    run_worker(handle, store=database, name="v2", stop=stop)
    assert ran == ["failed", "between", "added"]
