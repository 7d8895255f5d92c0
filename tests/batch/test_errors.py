"""Which errors a batch retries by default, and what it keeps of them, on any store."""

from pathlib import Path

import pytest
import requests
from click.testing import CliRunner

from priosched import Retry, current_task
from priosched.cli.commands import priosched

from ..postgres import query
from ..support import fail, read_with_urllib
from .test_contract import failing, jobs

CLIENTS = {"requests": lambda url: requests.get(url).raise_for_status(), "urllib": read_with_urllib}


@pytest.mark.parametrize("library", CLIENTS)
def test_a_client_error_is_retried_only_if_it_may_pass(run, server, library):
    plans = {str(status): {"status": status} for status in (400, 403, 404, 408, 409, 425, 429, 500)}
    plans["wait"] = {"status": 403, "h": "Retry-After:0"}
    plans["quota"] = {"status": 403, "h": "X-RateLimit-Remaining:0"}

    def handler(job):
        try:
            CLIENTS[library](server.url(f"/{job.id}", **plans[job.id]))
        except OSError as error:
            raise LookupError("the SDK's own error") from error

    failing(run, handler, jobs(*plans))
    sent_once = [id for id in plans if [arrival.path for arrival in server.log].count(f"/{id}") == 1]
    assert sent_once == ["400", "403", "404"]


def test_on_overrides_the_default(run, server):
    handler = lambda job: requests.get(server.url(status=404)).raise_for_status()  # noqa: E731
    failing(run, handler, jobs("a"), retry=Retry(2, base=0, on=requests.HTTPError))
    assert len(server.log) == 3


RAISING = {"response": lambda response, **_: response.raise_for_status()}


@pytest.mark.parametrize(
    ("method", "plan", "options", "times"),
    [
        ("POST", {"status": 503}, {}, 1),
        ("GET", {"status": 503}, {}, 4),
        ("POST", {"fault": "reset"}, {}, 1),
        ("POST", {"status": 503, "h": "Retry-After:0"}, {"hooks": RAISING}, 1),
    ],
    ids=["post", "get", "cut", "told to wait"],
)
def test_what_a_request_scheduler_has_given_up_is_not_retried(
    run, http, server, method, plan, options, times
):
    handler = lambda job: http.request(method, server.url(**plan), **options).result().raise_for_status()  # noqa: E731
    failing(run, handler, jobs("a"))
    assert len(server.log) == times


def test_nor_is_a_request_that_has_timed_out(run, http, server):
    attempts = []

    def handler(job):
        attempts.append(current_task().attempt)
        http.post(server.url(fault="hang"), total_timeout=0.5).result()

    assert "Timeout" in failing(run, handler, jobs("a")).result.errors["a"]
    assert attempts == [1]
    assert len(server.log) <= 1  # on a busy machine, the time may be over before it is sent


def test_nor_is_an_error_that_the_handler_makes_of_it(run, http, server):
    def handler(job):
        try:
            http.as_session().post(server.url(status=503)).raise_for_status()
        except requests.HTTPError:
            raise LookupError("could not pay") from None

    failing(run, handler, jobs("a"))
    assert len(server.log) == 1


def test_the_handlers_own_error_after_a_request_is_retried(run, http, server):
    def handler(job):
        http.get(server.url(status=404)).result()
        return 1 / (current_task().attempt - 1)

    assert run(handler, jobs("a")).completed == 1


def test_no_path_query_or_password_is_stored_or_shown(run, store, server, serve):
    closed = serve()
    closed.server_close()
    urls = {
        "status": server.url("/path", status=404, api_key="SECRET").replace("//", "//user:SECRET@"),
        "refused": closed.url("/path", api_key="SECRET"),
        "no scheme": "example.com/path?api_key=SECRET",
        "login alone": "user:SECRET@example.com/path",
    }
    error = failing(run, lambda job: requests.get(urls[job.id]).raise_for_status(), jobs(*urls), retry=0)
    shown = CliRunner().invoke(priosched, ["status", str(store), "--json"]).output
    stored = store.read_bytes() if isinstance(store, Path) else query(store, "SELECT * FROM priosched.jobs")
    assert "SECRET" not in repr((str(error), error.result, shown, stored))
    assert not any("/path" in text for text in error.result.errors.values())
    assert server.base in error.result.errors["status"]


def test_no_query_is_logged_for_an_error_of_any_library(make, caplog):
    sched = make(1)
    sched.on("done", lambda event: fail(LookupError("for url 'https://example.com/?key=" + "secret".upper())))
    sched.submit(int)
    sched.join()
    assert "LookupError" in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize("check", [lambda r: r.json(), lambda r: r.ok or 1 / 0], ids=["json", "own check"])
def test_nor_is_an_error_that_follows_its_failed_request(run, http, server, check):
    failing(run, lambda job: check(http.post(server.url(status=503, size=9)).result()), jobs("a"))
    assert len(server.log) == 1


def test_nor_is_the_query_of_a_url_that_is_a_jobs_id_in_the_error(run):
    assert "SECRET" not in str(
        failing(run, lambda job: 1 / 0, jobs("https://example.com/?key=SECRET"), retry=0)
    )
