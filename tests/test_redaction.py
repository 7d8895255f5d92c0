"""No secret reaches a log, a store, a table or a trace."""

import http.client
import io
import json
import time
from pathlib import Path

import pytest
import requests
from click.testing import CliRunner
from rich.console import Console

from priosched import BatchError, Job, Limit, open_batch, run_batch
from priosched.cli.commands import priosched
from priosched.observe import Progress, trace

from .postgres import query
from .support import fail

SECRET = "s3cr3t"
HOOK = f"https://hooks.example.com/services/{SECRET}"


def stored_text(text, store):
    with pytest.raises(BatchError) as caught:
        run_batch(lambda job: fail(Exception(text)), [Job(1)], store=store, name="a", retry=0)
    assert next(open_batch(store, "a").failures()).error == caught.value.result.errors[1]
    return caught.value.result.errors[1].removeprefix("Exception: ")


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("404 for url: https://h/a?key=S", "404 for url: https://h/..."),
        ("with url: /bot1:S/send (Caused by x)", "with url: /... (Caused by x)"),
        ("for url 'https://u:S@h:8/a?k=S&b=1'.", "for url 'https://h:8/...'."),
        ("postgresql://u:S/S?S@h/db", "postgresql://h/..."),
        ("https://TOKEN@h#access_token=S", "https://h/..."),
        ("(see https://h/S).", "(see https://h/...)."),
        ("'https://h/two words/S' failed", "'https://h/...' failed"),
        ("'/a?q=two words&key=S'", "'/a?... words&...'"),
        ("no adapter for 'u:S@h/a'", "no adapter for 'h/a'"),
        ("Invalid URL 'h/S': No scheme", "Invalid URL 'h/...': No scheme"),
        ("example.com?S", "example.com?..."),
        ('{"url": "https://h/?k=S","code": 1}', '{"url": "https://h/...","code": 1}'),
        (r'{"url": "https:\/\/me:S@h\/S"}', '{"url": "https://h/..."}'),
        ("https://a/S,https://b/S", "https://a/..."),
        (r"Illegal header value b'S\n'", "Illegal header value ..."),
        ("sent {'X-Api-Key': 'S', 'Accept': 'x'}", "sent {'X-Api-Key': '...', 'Accept': 'x'}"),
        ("sent Authorization: token S", "sent Authorization: ..."),
        ("['-H', 'PRIVATE-TOKEN: S', 'x']", "['-H', 'PRIVATE-TOKEN: ...', 'x']"),
        ("unknown url type: 'h/S'", "unknown url type: 'h/...'"),
        ("https://[::1]:80/a/@S/x", "https://[::1]:80/..."),
        ("s3://key:S/S@bucket/a", "s3://bucket/..."),
        ("refused Bearer abc123.", "refused Bearer ..."),
    ],
)
def test_secrets_are_removed(tmp_path, text, redacted):
    assert stored_text(text, tmp_path / "jobs.db") == redacted


@pytest.mark.parametrize(
    "text",
    [
        "Did you mean a/b?",
        "https://h:8/ and https://h.",
        "ada@example.com",
        "WHERE a=? AND b=?",
        "R&D: 1/2",
        "No such file: '/data/a.b/c.csv'",
        "Bearer token is missing",
        "no labels found for images/train/0042.jpg",
        "Failed to parse: /data/2024/a.csv",
        "s3://bucket/part-1.parquet and 'file:///tmp/a'",
        "Unexpected token: '<'",
    ],
)
def test_other_text_stays(tmp_path, text):
    assert stored_text(text, tmp_path / "jobs.db") == text


@pytest.mark.parametrize(
    "unit", ["://", "'a://", "://a:", "a", "'", "url: ", "-key':'", "\\", "a://b/ ", "?"]
)
def test_a_long_text_is_redacted_in_linear_time(tmp_path, unit):
    """With work that grew with the square of the length, this would pass the tests' time limit."""
    assert SECRET not in stored_text(f"{unit * 200_000} {HOOK}", tmp_path / "jobs.db")


def send_with_http_client(url):
    http.client.HTTPConnection(url.partition("//")[2]).request("GET", "/", headers={"X": f"{SECRET}\n"})


LEAKS = {
    "a newline": lambda up, down: requests.get(up, headers={"Authorization": f"Bearer {SECRET}\n"}),
    "a space": lambda up, down: requests.get(up, headers={"X-Own": f" {SECRET}"}),
    "no text": lambda up, down: requests.get(up, headers={"X-Own": [SECRET]}),
    "http.client": lambda up, down: send_with_http_client(up),
    "a status": lambda up, down: requests.get(f"{up}/bot{SECRET}/send?status=404").raise_for_status(),
    "no connection": lambda up, down: requests.get(f"{down}/bot{SECRET}/send"),
    "no scheme": lambda up, down: requests.get(f"example.com/{SECRET}"),
    "no adapter": lambda up, down: requests.get(f"example.com:1/{SECRET}"),
    "a bad port": lambda up, down: requests.get(f"http://127.0.0.1:port/{SECRET}"),
}


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    return tmp_path / "jobs.db" if request.param == "sqlite" else request.getfixturevalue("database")


def command(*args):
    return CliRunner().invoke(priosched, [*map(str, args)]).output


def test_no_header_or_path_is_kept_of_a_real_error(store, server, closed):
    with pytest.raises(BatchError) as caught:
        run_batch(
            lambda job: LEAKS[job.id](server.base, closed), map(Job, LEAKS), store=store, name="a", retry=0
        )
    assert len(caught.value.result.errors) == len(LEAKS)
    stored = store.read_bytes() if isinstance(store, Path) else query(store, "SELECT * FROM priosched.jobs")
    shown = command("status", store) + command("failures", store, "--name=a")
    assert SECRET not in repr((str(caught.value), caught.value.result, stored, shown))


def test_an_id_is_cut_in_messages_and_whole_as_data(store, caplog):
    def handler(job):
        tables.append(command("status", store))
        raise OSError

    tables = []
    with pytest.raises(BatchError) as caught:
        run_batch(handler, [Job(HOOK)], store=store, name="a", retry=0, limits={f"{HOOK}2": Limit(rate=1)})
    for text in (*tables, command("status", store), caplog.text, repr(caught.value)):
        assert "https://hooks.example.com/..." in text
        assert SECRET not in text
    assert json.loads(command("status", store, "--json"))[0]["errors"][0]["id"] == HOOK
    assert HOOK in command("failures", store, "--name=a")


def test_an_id_that_is_refused_is_cut(tmp_path):
    with pytest.raises(ValueError, match=r"'https://hooks\.example\.com/\.\.\.' is used twice"):
        run_batch(print, [Job(HOOK)] * 2, store=tmp_path / "jobs.db", name="a")


def test_ids_and_keys_are_cut_in_a_trace_and_in_the_progress_display(make, tmp_path):
    sched, screen = make(1), io.StringIO()
    with trace(sched, tmp_path / "trace.json"), Progress(sched, console=Console(file=screen)):
        sched.schedule(time.time, id=HOOK, key=("hooks", HOOK)).result()
        sched.pause(key=HOOK)
        sched.schedule(time.time, key=HOOK)
    for text in ((tmp_path / "trace.json").read_text(), screen.getvalue()):
        assert "https://hooks.example.com/..." in text
        assert SECRET not in text


def test_a_logged_error_that_quotes_a_url_still_says_what_and_where(make, caplog):
    sched = make(1)
    sched.on("done", lambda event: fail(LookupError(f"no item at {HOOK}")))
    sched.submit(int)
    sched.join()
    assert "in fail\nLookupError: no item at https://hooks.example.com/..." in caplog.text
    assert SECRET not in caplog.text
