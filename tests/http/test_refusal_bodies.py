"""Some services say only in the body of an answer whether another attempt is of use."""

import pytest
import requests

from priosched import Retry
from priosched.http.call import Call
from priosched.throttle.verdict import Kind, Verdict

from ..refusals import GOOGLE_LIMIT, NO_CREDIT, SECONDARY_LIMIT, TOO_LARGE, at_first, skip_waits
from ..support import PATIENCE


@pytest.mark.parametrize("plan", [NO_CREDIT, TOO_LARGE, NO_CREDIT | {"gzip": 1}])
def test_a_permanent_429_is_the_response_and_pauses_nothing(http, serve, plan):
    server = serve(rule=at_first(1, plan | {"h": "Retry-After:500"}))
    assert http.post(server.url()).result(PATIENCE).json() == plan["json"]
    assert http.post(server.url()).result(PATIENCE).ok


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_backlog_loses_nothing_to_googles_403(http, serve, method):
    server = serve(rule=at_first(3, GOOGLE_LIMIT))
    futures = [http.request(method, server.url(f"/{number}")) for number in range(6)]
    assert [future.result(PATIENCE).status_code for future in futures] == [200] * 6
    assert len(server.log) == 9


def test_a_download_survives_googles_403(http, serve, tmp_path):
    server = serve(rule=at_first(1, GOOGLE_LIMIT, {"text": "data"}))
    http.get(server.url(), to=tmp_path / "file").result(PATIENCE)
    assert (tmp_path / "file").read_text() == "data"


def test_githubs_secondary_limit_is_waited_out(clock, http, serve):
    server = serve(rule=at_first(1, SECONDARY_LIMIT))
    future = http.get(server.url())
    skip_waits(clock, http, future)
    assert future.result().ok


def test_the_body_of_a_streamed_request_is_left_for_the_caller(http, serve):
    response = http.get(serve(rule=lambda _: GOOGLE_LIMIT).url(), stream=True).result(PATIENCE)
    assert b"rateLimitExceeded" in response.raw.read()


def test_the_body_of_a_functions_streamed_response_is_left_for_the_caller(make, serve):
    url = serve(rule=lambda _: GOOGLE_LIMIT).url()
    future = make(1, retry=Retry(1, base=0)).schedule(
        lambda: requests.get(url, stream=True).raise_for_status()
    )
    assert b"rateLimitExceeded" in future.exception(PATIENCE).response.raw.read()


@pytest.mark.parametrize(
    ("plan", "options", "reason", "is_timeout"),
    [
        ({"status": 500}, {}, "500", False),
        ({"status": 504}, {}, "504", True),
        ({"fault": "reset"}, {}, "connection closed", False),
        ({"fault": "hang"}, {"timeout": 0.1}, "timed out", True),
        ({"fault": "hang"}, {"attempt_timeout": 0.1}, "timed out", True),
    ],
)
def test_a_requests_verdict_never_says_that_it_had_an_effect(
    http, server, monkeypatch, plan, options, reason, is_timeout
):
    verdicts, verdict_on = [], Call.verdict_on

    def record(*args):
        verdicts.append(verdict_on(*args))
        return verdicts[-1]

    monkeypatch.setattr(Call, "verdict_on", record)
    http.get(server.url(times=1, **plan), **options).result(PATIENCE)
    assert verdicts[0] == Verdict(Kind.UNAVAILABLE, is_timeout=is_timeout, reason=reason)
