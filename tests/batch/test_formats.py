"""Stores as released versions wrote them. Never make these files again."""

import shutil
from pathlib import Path

from priosched import Job, TierStatus, batch_status
from priosched.fetch import Item, fetch

from ..postgres import query
from ..server import content
from .test_sqlite import sql


def load_version_1(store):
    if isinstance(store, Path):
        shutil.copy(Path(__file__).with_name("store-v1.db"), store)
    else:
        query(store, Path(__file__).with_name("store-v1.sql").read_text(encoding="utf-8"), script=True)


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


def test_a_secret_in_a_version_1_error_is_not_shown_and_goes_at_the_first_write(run, store):
    load_version_1(store)
    leak = """SET value = '"404 for url: https://example.com/?key=SECRET"' WHERE state = 2"""
    if isinstance(store, Path):
        sql(store, f"UPDATE outcomes {leak}")
    else:
        query(store, f"UPDATE priosched.jobs {leak}")
    assert batch_status(store)[0].errors == {"failed": "404 for url: https://example.com/?..."}
    run(lambda job: 1, [Job("a")], name="another batch")
    stored = store.read_bytes() if isinstance(store, Path) else query(store, "SELECT * FROM priosched.jobs")
    assert "SECRET" not in repr(stored) and "example.com" in repr(stored)


def test_a_version_1_fetch_folder_opens_whole(tmp_path):
    """Its URLs have port 1, where nothing answers. A file that counts as done is not asked for."""
    shutil.copytree(Path(__file__).with_name("fetch-v1"), out := tmp_path / "out")
    urls = [Item("http://127.0.0.1:1/named", path="sub/named.txt"), "http://127.0.0.1:1/report.pdf"]
    result = fetch(urls, out, retry=0)
    assert (result.fetched, result.errors) == (0, {})
    assert [(out / path).read_bytes() for path in result.files.values()] == [
        content("/named", 10),
        content("/report.pdf", 10),
    ]
