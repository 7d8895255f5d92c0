"""`update=True`, against a real nginx."""

import os
from email.utils import formatdate, parsedate_to_datetime

import pytest

from priosched.fetch import Item, fetch

from ..batch.test_sqlite import sql
from ..support import until


@pytest.fixture
def mirror(real, tmp_path):
    """Publishes three files, and gives a function that fetches them."""
    for name in "abc":
        publish(real, name, "first", 1_000_000_000)
    return lambda **options: fetch(
        [f"{real.base}/{name}" for name in "abc"], tmp_path, layout="flat", **options
    )


def publish(real, name, text, time):
    (real.root / name).write_text(text)
    os.utime(real.root / name, (time, time))


def test_an_unchanged_tree_transfers_no_bodies(real, mirror, tmp_path):
    mirror()
    result = mirror(update=True)
    until(lambda: len(real.log()) == 6)
    assert (result.fetched, result.errors, real.log()[3:]) == (0, {}, [(304, 0)] * 3)
    assert (tmp_path / "a").stat().st_mtime == 1_000_000_000


def test_a_changed_file_is_replaced_only_with_update(real, mirror, tmp_path):
    mirror(update=True)
    publish(real, "b", "second", 1_100_000_000)
    assert [mirror(update=update).fetched for update in (False, True, True)] == [0, 1, 0]
    assert ((tmp_path / "b").read_text(), (tmp_path / "b").stat().st_mtime) == ("second", 1_100_000_000)


def test_a_file_whose_update_fails_stays_and_still_counts_as_ours(real, mirror, tmp_path):
    mirror()
    (real.root / "a").unlink()
    assert list(mirror(update=True).errors.values()) == ["HTTP 404"]
    assert (mirror().errors, (tmp_path / "a").read_text()) == ({}, "first")
    publish(real, "a", "second", 1_100_000_000)
    assert mirror(update=True).fetched == 1


def test_a_file_that_the_user_has_edited_is_not_replaced(real, mirror, tmp_path):
    mirror()
    (tmp_path / "a").write_text("mine")
    publish(real, "a", "second", 1_100_000_000)
    assert "edited" in mirror(update=True).errors[f"{real.base}/a"]
    assert (tmp_path / "a").read_text() == "mine"


def test_an_edited_file_keeps_its_own_time(mirror, tmp_path):
    mirror()
    (tmp_path / "a").write_text("mine")
    mirror(update=True)
    assert (tmp_path / "a").stat().st_mtime > 1_000_000_000


def test_a_file_from_format_version_1_is_set_aside_as_it_may_have_been_edited(real, mirror, tmp_path, caplog):
    mirror()
    sql(tmp_path / ".priosched/jobs.db", "UPDATE outcomes SET value = 'null'")
    (tmp_path / "a").write_text("mine")
    mirror(update=True)
    publish(real, "a", "second", 4_000_000_000)
    assert (mirror(update=True).fetched, (tmp_path / "a").read_text()) == (1, "second")
    (kept,) = (tmp_path / ".priosched/replaced").glob("*/a")
    assert kept.read_text() == "mine" and str(kept) in caplog.text


def test_a_204_does_not_replace_a_file(serve, tmp_path):
    server = serve(rule=lambda _: {"status": 204, "text": ""} if server.log[1:] else {"text": "good"})
    items = [Item(server.url(), path="a")]
    fetch(items, tmp_path)
    assert list(fetch(items, tmp_path, update=True).errors.values()) == ["HTTP 204"]
    assert (tmp_path / "a").read_text() == "good"


def file_server(serve, files, etag=""):
    """`files` has the text and the time of each path, or the path to which it redirects. It is now 1000."""

    def rule(arrival):
        if isinstance(files[arrival.path], str):
            return {"status": 302, "to": files[arrival.path]}
        text, time = files[arrival.path]
        headers = f"Date:{formatdate(1000, usegmt=True)}\nLast-Modified:{formatdate(time, usegmt=True)}"
        if tag := etag.format(time=time, text=text):
            headers, is_same = f"{headers}\nETag:{tag}", arrival.headers.get("if-none-match") == tag
        else:
            since = arrival.headers.get("if-modified-since")
            is_same = since and time <= parsedate_to_datetime(since).timestamp()
        return {"h": headers, "text": "" if is_same else text, "status": 304 if is_same else 200}

    return serve(rule=rule)


@pytest.mark.parametrize("etag", ["", '"{time:x}-3"'], ids=["no ETag", "nginx's ETag"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param({"/a": ("old", 1000)}, {"/a": ("new", 1000)}, id="in the same second"),
        pytest.param({"/a": ("old", 900)}, {"/a": ("new", 800)}, id="to an older file"),
        pytest.param(
            {"/a": "/2", "/2": ("old", 900)}, {"/a": "/1", "/1": ("new", 800)}, id="an older target"
        ),
        pytest.param(
            {"/a": "/2", "/2": ("old", 900)}, {"/a": "/1", "/1": ("new", 900)}, id="a target as old"
        ),
    ],
)
def test_a_change_is_fetched(serve, tmp_path, before, after, etag):
    files = dict(before)
    items = [Item(file_server(serve, files, etag).url("/a"), path="a")]
    fetch(items, tmp_path, update=True)
    files.update(after)
    fetch(items, tmp_path, update=True)
    assert (tmp_path / "a").read_text() == "new"


@pytest.mark.parametrize(("time", "etag"), [(900, ""), (1000, '"{text}"')])
def test_an_unchanged_file_behind_a_redirect_is_not_fetched_again(serve, tmp_path, time, etag):
    server = file_server(serve, {"/latest": "/2", "/2": ("same", time)}, etag)
    assert [fetch([server.url("/latest")], tmp_path, update=True).fetched for _ in range(3)] == [1, 0, 0]
