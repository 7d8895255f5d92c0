import csv
import gzip
import hashlib
import math
import os
import threading
import time
from contextlib import nullcontext

import pytest

from priosched import Limit, StoreError
from priosched.fetch import Item, ListError, fetch, read_list

from ..server import content
from ..support import PATIENCE, until
from ..test_packaging import SETUP
from ..throttle.test_real_services import QUICK, Downtime


def files(out):
    found = (path for path in out.rglob("*") if path.is_file() and ".priosched" not in path.parts)
    return {str(path.relative_to(out)): path.read_bytes() for path in found}


def test_again_it_fetches_what_is_new_failed_or_gone(server, tmp_path):
    urls = [server.url(f"/{name}", size=50) for name in ("kept", "gone")] + [
        server.url("/flaky", size=50, status=404, times=1)
    ]
    first = fetch(urls, tmp_path)
    assert first.errors == {urls[2]: "HTTP 404"} and first.report == tmp_path / "failed.csv"
    (tmp_path / first.files[urls[1]]).unlink()
    server.log.clear()
    second = fetch([server.url("/new", size=50), *urls], tmp_path)
    assert sorted(arrival.path for arrival in server.log) == ["/flaky", "/gone", "/new"]
    assert (second.total, second.fetched, second.report) == (4, 3, None)
    assert files(tmp_path) == {
        path: content("/" + url.split("/")[-1][:-8].split("?")[0], 50) for url, path in second.files.items()
    }


def test_priorities_order_the_line_and_a_failure_bars_nothing(server, tmp_path):
    items = [
        Item(server.url("/low"), priority="low"),
        Item(server.url("/top", status=404), priority=99),
        server.url("/mid"),
    ]
    assert fetch(items, tmp_path, concurrency=1).fetched == 2
    assert [arrival.path for arrival in server.log] == ["/top", "/mid", "/low"]


def test_a_list_with_no_usable_row_creates_nothing(tmp_path):
    with pytest.raises(ListError, match="line 2"):
        fetch(["ftp://h.example/a", "nonsense"], tmp_path / "out")
    assert not os.listdir(tmp_path)


def test_a_row_that_cannot_be_used_is_named_first_and_skipped_and_counts_as_failed(serve, tmp_path, caplog):
    server = serve(rule=lambda _: {} if "line 2: a URL must begin" in caplog.text else {"status": 404})
    result = fetch([server.url(), "ftp://h.example/a", "=cmd()"], tmp_path)
    assert (result.total, result.fetched, list(result.errors)) == (3, 1, ["ftp://h.example/a", "=cmd()"])
    report = result.report.read_text()
    assert ("(ftp://h.example/a)" in report, "=cmd()" in report) == (True, False)


def test_rows_whose_names_collide_fail_and_name_each_other(server, tmp_path):
    result = fetch(
        [server.url(path) for path in ("/a/x.txt", "/b/X.txt", "/c/y.txt")], tmp_path, layout="flat"
    )
    assert list(result.files.values()) == ["y.txt"]
    assert [error[:19] for error in result.errors.values()] == ["line 1: line 2 has ", "line 2: line 1 has "]


def test_a_file_that_does_not_match_its_sha256_fails_and_is_not_kept(server, tmp_path):
    digest = hashlib.sha256(content("/good", 50)).hexdigest()
    result = fetch(
        [Item(server.url(f"/{name}", size=50), path=name, sha256=digest.upper()) for name in ("good", "bad")],
        tmp_path,
    )
    assert set(files(tmp_path)) == {"good", "failed.csv"}
    assert "its sha256 is" in result.errors[server.url("/bad", size=50)]
    assert [item.sha256 for item in read_list(result.report)] == [digest]
    assert "incoming" not in os.listdir(tmp_path / ".priosched")


def test_a_sha256_that_is_given_later_is_checked_against_the_finished_file(server, tmp_path):
    url = server.url("/a", size=50)
    fetch([url], tmp_path)
    assert fetch([Item(url, sha256=hashlib.sha256(content("/a", 50)).hexdigest())], tmp_path).errors == {}
    assert len(server.log) == 1
    assert "its sha256 is" in fetch([Item(url, sha256="0" * 64)], tmp_path).errors[url]
    assert fetch([url], tmp_path).errors == {}


@pytest.mark.parametrize("plan", [{}, {"framing": "chunked"}, {"gzip": 1}], ids=str)
def test_a_file_over_max_size_fails(server, tmp_path, plan):
    result = fetch(
        [server.url(f"/{size}", size=size, **plan) for size in (5000, 5001)], tmp_path, max_size=5000
    )
    assert (result.fetched, list(result.errors.values())) == (
        1,
        ["it is larger than the limit of 5,000 bytes"],
    )


def test_a_file_that_we_did_not_write_is_never_overwritten(serve, tmp_path):
    out, outside = tmp_path / "out", tmp_path / "outside"
    out.mkdir(), outside.mkdir()
    server = serve(rule=lambda arrival: (out / "meanwhile").write_text("mine") and {})
    for name in ("before", "file", "failed.csv"):
        (out / name).write_text("mine")
    (out / "link").symlink_to(outside)
    (out / "dangling").symlink_to(outside / "target")
    paths = ["before", "meanwhile", "link/a", "dangling", "file/a"]
    for _ in range(2):
        result = fetch([Item(server.url(f"/{n}"), path=path) for n, path in enumerate(paths)], out)
        assert len(result.errors) == 5 and result.report.name == "failed-2.csv" and not os.listdir(outside)
    assert [name for name, data in files(out).items() if data != b"mine"] == ["failed-2.csv"]


def test_the_list_of_failures_is_safe_in_a_spreadsheet_and_is_a_list(server, tmp_path):
    rows = [("=cmd()", "low"), ("@a;b", 1.125), ("-é", 3), (None, 0)]
    items = [
        Item(server.url(f"/{n}", status=500, times=1), path=path, priority=p)
        for n, (path, p) in enumerate(rows)
    ]
    report = fetch(items, tmp_path, retry=0).report
    with report.open(encoding="utf-8-sig", newline="") as file:
        assert not any(cell.startswith(tuple("=+-@\t\r")) for row in csv.reader(file) for cell in row)
    assert [item.priority for item in read_list(report)] == ["low", 1.125, 3, "normal"]
    assert fetch(read_list(report), tmp_path).fetched == 4 and fetch(items, tmp_path).fetched == 0
    assert not report.exists() and "=cmd()" in files(tmp_path)


def test_a_host_at_its_cap_or_rate_blocks_no_other(serve, tmp_path, make):
    full, slow, healthy = (serve(f"127.0.0.{n}") for n in (1, 2, 3))
    urls = [full.url(f"/{n}", fault="hang") for n in range(9)] + [slow.url(f"/{n}") for n in range(4000)]
    schedulers = []

    def observe(sched):
        schedulers.append(sched)
        return threading.Lock()

    options = {
        "per_host": 2,
        "concurrency": 4,
        "limits": {slow.host: Limit(rate=1, per=3600)},
        "observe": observe,
    }
    running = make(1).submit(fetch, [*urls, healthy.url()], tmp_path, **options)
    until(lambda: healthy.log and len(full.log) == 2 and slow.log)
    with pytest.raises(StoreError, match="already running"):
        fetch([], tmp_path)
    schedulers[0].interrupt()
    assert running.result(PATIENCE).errors and (len(full.log), len(slow.log)) == (2, 1)


def test_errors_are_short_and_quote_no_url(server, closed, tmp_path):
    drip = server.url(fault="drip", size=999)
    assert fetch([drip], tmp_path, retry=0, max_time=0.2).errors == {drip: "it was stopped at the time limit"}
    urls = [
        f"{closed}/SECRET",
        server.url(status=404, size=2_000_000),
        server.url(fault="cut", size=3_000_000),
    ]
    assert list(fetch(urls, tmp_path, retry=0).errors.values()) == [
        "the host refused the connection",
        "HTTP 404",
        "the connection closed after 1.4 of 3 MB",
    ]


def test_a_path_that_another_url_has_since_filled_is_not_taken_for_done(server, tmp_path):
    first, second = (Item(server.url(f"/{n}"), path="data") for n in "ab")
    fetch([first], tmp_path)
    (tmp_path / "data").unlink()
    assert fetch([second], tmp_path).fetched == 1
    assert "in the way" in fetch([first], tmp_path).errors[first.url]


def test_a_part_of_a_file_is_a_failure_and_an_unused_limit_a_warning(server, tmp_path, caplog):
    result = fetch([server.url(status=206)], tmp_path, limits={"typo.example": Limit(rate=1)})
    assert list(result.errors.values()) == ["HTTP 206"] and "typo.example" in caplog.text
    assert fetch([], tmp_path).total == 0 and result.report.exists()


@pytest.mark.parametrize(("url_path", "path"), [("/data.csv.gz", None), ("/export", "data.tgz")])
def test_a_gzip_file_that_is_labelled_as_encoded_stays_packed(server, tmp_path, url_path, path):
    (name,) = fetch([Item(server.url(url_path, size=5000, gzip=1), path=path)], tmp_path).files.values()
    assert gzip.decompress((tmp_path / name).read_bytes()) == content(url_path, 5000)


def test_headers_for_a_host_that_is_not_in_the_list_are_a_warning(server, tmp_path, caplog):
    fetch([server.url()], tmp_path, headers_for={"typo.example": {"Authorization": "a"}})
    assert "typo.example" in caplog.text


def test_a_second_call_gets_no_fresh_quota_and_every_limit_of_a_host_holds(server, tmp_path):
    limits, began = {server.host: [Limit(rate=1000), Limit(rate=2, burst=2)]}, time.monotonic()
    for count in (2, 3):
        fetch([server.url(f"/{n}") for n in range(count)], tmp_path, limits=limits)
    assert server.log[2].time >= began + 1 - 0.02  # limits in a store hold to within 20 ms


def test_a_list_waits_out_an_outage(serve, tmp_path, make, caplog):
    def observe(sched):
        sched.pause()
        schedulers.append(sched)
        return nullcontext()

    schedulers, failures = [], math.inf
    server = serve(rule=lambda _: {"status": 502} if len(server.log) <= failures else {})
    urls = [server.url(f"/{n}") for n in range(70)]
    running = make(1).submit(fetch, urls, tmp_path, retry=1, observe=observe)
    until(lambda: schedulers and schedulers[0].size == 70)
    schedulers[0].resume()
    until(lambda: "is down" in caplog.text)  # by then, it has lasted for longer than any backoff
    failures = len(server.log)
    assert running.result(2 * PATIENCE).errors == {}


def test_the_urls_that_are_still_in_the_store_count_towards_the_wait(serve, tmp_path, monkeypatch):
    """With only the scheduled ones at stake, a host that has never succeeded would not be waited for."""
    monkeypatch.setattr("priosched.batch.local._WINDOW", 10)
    server = serve(rule=Downtime(1.2, after=0, status=503))
    assert fetch([server.url(f"/{n}") for n in range(70)], tmp_path, per_host=2, retry=QUICK).errors == {}


PAGE = {"text": "\ufeff\n<!-- hi --><!DOCTYPE html><title>Sign in</title>", "h": "Content-Type:text/html"}


@pytest.mark.parametrize(
    ("url_path", "path"),
    [("/part1.zip", None), ("/a.PDF", None), ("/a.7z.001", None), ("/export", "a.csv"), ("/a.parquet", "a")],
)
def test_a_web_page_in_place_of_a_file_fails_and_the_next_run_gets_the_file(serve, tmp_path, url_path, path):
    server = serve(rule=lambda _: PAGE if len(server.log) == 1 else {"text": "the file"})
    items = [Item(server.url(url_path), path=path)]
    assert "--allow-html" in fetch(items, tmp_path).errors[items[0].url]
    assert list(files(tmp_path)) == ["failed.csv"]
    fetch(items, tmp_path)
    assert list(files(tmp_path).values()) == [b"the file"]


@pytest.mark.parametrize(
    ("plan", "row", "options"),
    [
        pytest.param(PAGE, {}, {"allow_html": True}, id="it is allowed"),
        pytest.param(PAGE, {"path": "a.html"}, {}, id="its name is a page's"),
        pytest.param(
            PAGE, {"sha256": hashlib.sha256(PAGE["text"].encode()).hexdigest()}, {}, id="its digest"
        ),
        pytest.param(PAGE | {"text": "a,b\n<html>,2"}, {}, {}, id="data that is labelled as a page"),
        pytest.param(PAGE | {"h": "Content-Type:text/csv"}, {}, {}, id="a page that is labelled as data"),
    ],
)
def test_what_is_wanted_or_is_no_page_is_saved_and_kept(serve, tmp_path, plan, row, options):
    items = [Item(serve(rule=lambda _: plan).url("/a.csv"), **row)]
    assert fetch(items, tmp_path, **options).fetched == 1
    again = fetch(items, tmp_path)
    assert (again.fetched, again.errors) == (0, {})


@pytest.mark.parametrize("layout", ["tree", "flat"])
@pytest.mark.parametrize(
    "pair", [("x" * 300 + "1.txt", "x" * 300 + "2.txt"), ("caf%E9", "caf%E8"), ("a:b", "a_b"), ("a*", "a%3F")]
)
def test_a_layout_makes_no_collision_by_changing_names(server, tmp_path, layout, pair):
    result = fetch([server.url(f"/{name}") for name in (*pair, "other")], tmp_path, layout=layout)
    assert (result.errors, len(files(tmp_path))) == ({}, 3)


def test_rows_that_collide_can_be_fetched_from_the_report(server, tmp_path):
    colliding = [Item(server.url("/get", id=n), priority="high") for n in (1, 2)]
    report = fetch([*colliding, server.url("/other")], tmp_path, layout="tree").report
    assert [(item.url, item.priority) for item in read_list(report)] == [
        (each.url, "high") for each in colliding
    ]
    assert fetch(read_list(report), tmp_path).fetched == 2


def test_only_its_owner_can_read_the_report(server, tmp_path):
    assert fetch([server.url(status=404)], tmp_path).report.stat().st_mode & 0o777 == 0o600


def test_it_names_itself_unless_the_user_gives_a_name(server, tmp_path):
    fetch([server.url(status=302, to="/a")], tmp_path)
    fetch([server.url("/b")], tmp_path, headers={"user-agent": "mine"})
    own = f"priosched/{SETUP['metadata']['version']}"
    assert [arrival.headers["user-agent"] for arrival in server.log] == [own, own, "mine"]
