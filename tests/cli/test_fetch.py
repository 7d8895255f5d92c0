import json
import os
import signal

import pytest
from click.testing import CliRunner

from priosched import Limit
from priosched.cli.commands import priosched
from priosched.cli.fetch import _limits
from priosched.fetch.names import name_for

from ..fetch.test_run import files
from ..server import content
from ..support import Child, until


def command(*args, input=""):
    return CliRunner().invoke(priosched, ["fetch", *map(str, args)], input=input)


def test_it_reads_standard_input_and_ends_with_one_line(server, tmp_path):
    url = server.url("/SECRET", token="SECRET")
    result = command(
        "-", "-o", tmp_path / "out", "-H", "X-Key: a:b", "--trace", tmp_path / "t.json", input=url
    )
    assert (
        result.exit_code == 0 and result.stdout.startswith("1 of 1 files") and result.stdout.count("\n") == 1
    )
    assert (
        "1/1 done" in result.stderr
        and "\x1b" not in result.output
        and server.log[0].headers["x-key"] == "a:b"
    )
    trace = (tmp_path / "t.json").read_text()
    assert (
        "GET http://127.0.0.1" in [e["name"] for e in json.loads(trace)["traceEvents"]]
        and "SECRET" not in trace
    )


def test_failures_exit_with_1(server, tmp_path):
    result = command("-", "-o", tmp_path, "--retries", 0, "--timeout", 0.1, input=server.url(fault="hang"))
    until(lambda: server.log)
    assert result.exit_code == 1 and "1 failed, see" in result.stdout and len(server.log) == 1
    assert "the host went silent" in (tmp_path / "failed.csv").read_text()


@pytest.mark.parametrize(
    "args",
    [
        ("no-such-list",),
        ("-",),
        ("-", "-j", 0),
        ("-", "--limit", "h=fast"),
        ("-", "--limit", "h.example/v1=1/s"),
        ("-", "-H", "x"),
        ("-", "--max-size", "big"),
        ("-", "--encoding", "klingon"),
        ("-", "-H", "X: €"),
    ],
    ids=str,
)
def test_bad_usage_exits_with_2(tmp_path, args):
    result = command(*args, "-o", tmp_path / "out", input="nonsense" if args == ("-",) else "#")
    assert result.exit_code == 2 and not os.listdir(tmp_path)


def test_rates_are_read_as_people_write_them():
    assert _limits(("a=10/s", "B=100 / min", "c=.5", "d=3/2h", "http://A/=99/h")) == {
        "a": [Limit(rate=10), Limit(rate=99, per=3600, burst=99)],
        "b": [Limit(rate=100, per=60)],
        "c": [Limit(rate=0.5)],
        "d": [Limit(rate=3, per=7200)],
    }


def test_killed_then_interrupted_then_finished_it_has_every_file(serve, tmp_path):
    plans = [{"status": 503, "times": 1}, {"fault": "cut", "times": 1}, {"bps": 500_000}, {}, {}, {}]
    servers, out, expected = [serve(f"127.0.0.{n}") for n in range(1, 7)], tmp_path / "out", {}
    urls = [
        s.url(f"/{n % 75}", size=9000, wait=0.02, **plan)
        for s, plan in zip(servers, plans, strict=True)
        for n in range(100)
    ]
    for url in urls:
        expected[name_for(url)] = content("/" + url.split("/")[-1].split("?")[0], 9000)
    (tmp_path / "list").write_text("\n".join(urls))
    # One file never comes in a run that is to be stopped, so that the run cannot end before its signal.
    servers[-1].rule = lambda arrival: (
        {"fault": "hang"} if arrival.path == "/0" and arrival.headers["x-status"] != "0" else {}
    )
    for stop, after, status in ((signal.SIGKILL, 60, -9), (signal.SIGINT, 150, 130), (None, 0, 0)):
        words = ("fetch", tmp_path / "list", "-o", out, "--header-for", "*", f"X-Status: {status}")
        child = Child("from priosched.cli import main; main()", *words)
        if stop:
            until(lambda run=str(status): any(each.headers["x-status"] == run for each in servers[-1].log))
            until(lambda after=after: len(list(out.glob("127*/*"))) > after)
            child.send_signal(stop)
        child.finish()
        assert child.returncode == status and "Traceback" not in child.errors
        assert files(out).items() <= expected.items()
    assert files(out) == expected and len(expected) == 450 and os.listdir(out / ".priosched") == ["jobs.db"]
    assert sum(len(server.log) for server in servers[3:]) <= 3 * 75 + 2 * 16


def test_a_trace_replaces_no_other_file(tmp_path):
    (tmp_path / "list").write_text("# mine")
    assert command(tmp_path / "list", "-o", tmp_path, "--trace", tmp_path / "list").exit_code == 2
    assert (tmp_path / "list").read_text() == "# mine"


@pytest.fixture
def two_hosts(serve):
    servers = serve("127.0.0.1"), serve("127.0.0.2")
    return servers, "\n".join(server.url() for server in servers)


@pytest.mark.parametrize("name", ["Authorization", "Cookie", "X-Api-Key"])
def test_a_header_that_may_be_a_secret_is_refused_for_several_hosts(two_hosts, tmp_path, name):
    servers, urls = two_hosts
    result = command("-", "-o", tmp_path, "-H", f"{name}: SECRET", input=urls)
    assert result.exit_code == 2
    assert "--header-for" in result.output and "SECRET" not in result.output
    assert [server.log for server in servers] == [[], []]


def test_each_host_gets_its_own_headers_and_the_common_ones(two_hosts, tmp_path):
    (first, second), urls = two_hosts
    options = ["-H", "Accept-Language: de", "--header-for", "*", "X-Run: all"]
    options += ["--header-for", first.host, "Authorization: a", "--header-for", second.base, "x-run: 2"]
    assert command("-", "-o", tmp_path, *options, input=urls).exit_code == 0
    names = ("accept-language", "x-run", "authorization")
    assert list(map(first.log[0].headers.get, names)) == ["de", "all", "a"]
    assert list(map(second.log[0].headers.get, names)) == ["de", "2", None]


def test_huge_numbers_work(server, tmp_path):
    options = [
        "--timeout",
        "1e10",
        "--max-time",
        "1e300",
        "-j",
        10**9,
        "--per-host",
        10**9,
        "--max-size",
        "1.5GiB",
    ]
    assert command("-", "-o", tmp_path, *options, input=server.url()).exit_code == 0


def test_a_skipped_row_exits_with_1_and_the_bytes_are_shown(server, tmp_path):
    urls = f"name,link\na,{server.url('/a/b.bin', size=2_000_000)}\nb,ftp://h.example/b\nc,{server.url('/c')}"
    result = command("-", "-o", tmp_path, "--layout", "tree", input=urls)
    assert (result.exit_code, result.stdout[:12]) == (1, "2 of 3 files")
    assert "2 MB at" in result.stderr
    assert (tmp_path / "127.0.0.1/a/b.bin").exists()


def test_path_column_and_allow_html_reach_the_library(serve, tmp_path):
    server = serve(rule=lambda _: {"text": "<html></html>", "h": "Content-Type:text/html"})
    rows = f"file_name,link\npage.zip,{server.url()}"
    result = command("-", "-o", tmp_path, "--path-column", "file_name", "--allow-html", input=rows)
    assert (result.exit_code, files(tmp_path)) == (0, {"page.zip": b"<html></html>"})
