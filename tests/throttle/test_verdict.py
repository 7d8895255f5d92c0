import errno
import json
import socket
import ssl
from urllib.error import HTTPError

import pytest

from priosched import RetryAfter
from priosched.throttle.headers import announcement, retry_after
from priosched.throttle.verdict import Answer, Kind, Verdict, answer_in, judge, judge_error

from ..refusals import GEMINI, GOOGLE_LIMIT, NO_CREDIT, SECONDARY_LIMIT, TOO_LARGE

DATE, EPOCH = {"date": "Sun, 09 Sep 2001 01:46:50 GMT"}, 1_000_000_010


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("120", 120),
        (" 1.5 ", 1.5),
        ("9" * 400, 1e9),
        (f"{EPOCH + 7}", 7),
        (f"{EPOCH + 7}000", 7),
        (f"{EPOCH - 7}", 0),
        ("Sun, 09 Sep 2001 01:46:57 GMT", 7),
        ("Sunday, 09-Sep-01 01:46:57 GMT", 7),
        ("Sun Sep  9 01:46:57 2001", 7),
        ("Sun, 09 Sep 2001 01:00:00 GMT", 0),
        *[(junk, None) for junk in ("-1", "soon", "", "nan", "inf", "²")],
    ],
)
def test_retry_after_is_seconds_or_a_date_on_the_servers_clock(text, seconds):
    assert retry_after({"retry-after": text, **DATE}, wall_time=0) == seconds


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"x-ratelimit-remaining": "7", "x-ratelimit-reset": f"{EPOCH + 60}"}, (7, 60)),
        ({"x-ratelimit-remaining": "7", "x-ratelimit-reset": f"{EPOCH + 60}000"}, (7, 60)),
        ({"x-ratelimit-remaining": "7", "x-ratelimit-reset": "60"}, (7, 60)),
        (
            {
                "x-ratelimit-remaining": "7",
                "x-ratelimit-reset": f"{EPOCH}.5",
                "x-ratelimit-reset-after": "1.5",
            },
            (7, 1.5),
        ),
        ({"x-ratelimit-remaining-requests": "7", "x-ratelimit-reset-requests": "6m0.5s"}, (7, 360.5)),
        ({"x-ratelimit-remaining-requests": "7", "x-ratelimit-reset-requests": "20ms"}, (7, 0.02)),
        (
            {
                "anthropic-ratelimit-requests-remaining": "7",
                "anthropic-ratelimit-requests-reset": "2001-09-09T01:47:00Z",
            },
            (7, 10),
        ),
        ({"ratelimit-remaining": "7", "ratelimit-reset": "5"}, (7, 5)),
        ({"ratelimit": "limit=100, remaining=50, reset=5"}, (50, 5)),
        ({"ratelimit": '"day";r=50;t=3000, "second";r=2;t=1'}, (2, 1)),
        ({"x-ratelimit-remaining": "7", "x-ratelimit-reset": "soon"}, (7, None)),
        ({"x-ratelimit-remaining": "-1", "x-ratelimit-reset": "60", "ratelimit": "junk"}, None),
    ],
)
def test_every_form_of_quota_header_is_read(headers, expected):
    assert (found[:2] if (found := announcement(headers | DATE, wall_time=0)) else None) == expected


USED_UP = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "60"}
NO_TOKENS = {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "6s"}


@pytest.mark.parametrize(
    ("status", "headers", "kind", "seconds"),
    [
        (429, {"x-should-retry": "false"}, Kind.PERMANENT, None),
        (503, {"stripe-should-retry": "false"}, Kind.PERMANENT, None),
        (429, {}, Kind.THROTTLED, None),
        (529, {}, Kind.THROTTLED, None),
        (429, {"retry-after-ms": "250", "retry-after": "1", **USED_UP}, Kind.THROTTLED, 0.25),
        (429, {"x-ms-retry-after-ms": "250"}, Kind.THROTTLED, 0.25),
        (503, {"x-amz-retry-after": "250"}, Kind.THROTTLED, 0.25),
        (429, NO_TOKENS, Kind.THROTTLED, 6),
        (429, NO_TOKENS | {"x-ratelimit-remaining-tokens": "1"}, Kind.THROTTLED, None),
        (503, {"retry-after": "3"}, Kind.THROTTLED, 3),
        (503, {"retry-after": "0"}, Kind.THROTTLED, None),
        (403, {"retry-after": "3"}, Kind.THROTTLED, 3),
        (403, USED_UP, Kind.THROTTLED, 60),
        *[(status, {}, Kind.UNAVAILABLE, None) for status in (500, 502, 503, 504, 520, 524, 530)],
        (522, {"retry-after": "30"}, Kind.UNAVAILABLE, 30),
        *[(status, {}, Kind.RETRYABLE, None) for status in (408, 423)],
        (409, {"x-should-retry": "true"}, Kind.RETRYABLE, None),
        *[(status, {}, None, None) for status in (200, 403, 404, 409, 501, 525)],
        (200, USED_UP, None, None),
    ],
)
def test_the_first_rule_that_fits_decides(status, headers, kind, seconds):
    verdict = judge(Answer(status, headers), {423}, wall_time=0)
    assert (verdict[:2] if verdict else (None, None)) == (kind, seconds)


@pytest.mark.parametrize(("link", "kind"), [("__cause__", Kind.THROTTLED), ("__context__", None)])
def test_a_refusal_counts_for_an_error_raised_from_it_but_not_for_a_bug_in_its_handler(link, kind):
    error = KeyError("name")
    setattr(error, link, HTTPError("http://127.0.0.1/", 429, "", {}, None))
    verdict = judge_error(error, (), wall_time=0)
    assert (verdict and verdict.kind) is kind


def test_tokens_are_not_counted_as_requests():
    assert announcement({"x-ratelimit-remaining-tokens": "5"}, wall_time=0) is None


@pytest.mark.parametrize(
    ("field", "statuses"),
    [
        ("may_have_had_effect", {500, 504, 520, 524}),
        ("is_timeout", {504, 524}),
        ("may_be_throttling", {502, 503}),
    ],
)
def test_only_these_statuses_have_the_particular(field, statuses):
    verdicts = {status: judge(Answer(status, {}), (), wall_time=0) for status in range(400, 600)}
    assert {status for status, verdict in verdicts.items() if verdict and getattr(verdict, field)} == statuses


def verdict_on(plan, headers=None):
    body = plan["text"] if "text" in plan else json.dumps(plan.get("json"))
    return judge(Answer(plan["status"], headers or {}, body=body.encode()), (), wall_time=0)


def coded(status, code, field="code"):
    return {"status": status, "json": {"error": {field: code}}}


@pytest.mark.parametrize(
    ("plan", "kind", "seconds", "reason"),
    [
        (NO_CREDIT, Kind.PERMANENT, None, "429 insufficient_quota"),
        (TOO_LARGE, Kind.PERMANENT, None, "429 request_too_large"),
        (coded(429, "credit_balance_exhausted"), Kind.PERMANENT, None, "429 credit_balance_exhausted"),
        (coded(429, "project_spend_limit_exceeded"), Kind.PERMANENT, None, "429 spend_limit_exceeded"),
        (
            coded(429, "enforced_spend_limit_reached", "error_code"),
            *(Kind.PERMANENT, None, "429 enforced_spend_limit_reached"),
        ),
        (SECONDARY_LIMIT, Kind.THROTTLED, 60, "403 secondary_rate_limit"),
        (GOOGLE_LIMIT, Kind.THROTTLED, None, "403 rateLimitExceeded"),
        (coded(403, "userRateLimitExceeded", "reason"), Kind.THROTTLED, None, "403 userRateLimitExceeded"),
        (GEMINI, Kind.THROTTLED, 7, "429 RESOURCE_EXHAUSTED"),
        (coded(429, "rate_limit_exceeded"), Kind.THROTTLED, None, "429 rate_limit_exceeded"),
        (coded(429, "secret_of_the_account"), Kind.THROTTLED, None, "429"),
        (
            coded(400, "com.amazon#ThrottlingException", "__type"),
            Kind.THROTTLED,
            None,
            "400 ThrottlingException",
        ),
        ({"status": 400, "text": "<Code>RequestTimeout</Code>"}, Kind.RETRYABLE, None, "400 RequestTimeout"),
        (NO_CREDIT | {"status": 503}, Kind.UNAVAILABLE, None, "503"),
    ],
)
def test_a_body_says_what_the_status_means(plan, kind, seconds, reason):
    verdict = verdict_on(plan)
    assert (verdict.kind, verdict.seconds, verdict.reason) == (kind, seconds, reason)


@pytest.mark.parametrize(
    "plan",
    [
        {"status": 403, "text": "Forbidden. See our rate limit and access policy."},
        {"status": 403, "text": " " * 10_000 + "secondary rate limit"},
        coded(403, "dailyLimitExceeded", "reason"),
        coded(400, 'Unknown field in {"code": "Throttling"}', "message"),
        SECONDARY_LIMIT | {"status": 400},
        GOOGLE_LIMIT | {"status": 404},
    ],
)
def test_a_body_that_only_resembles_a_known_form_is_an_ordinary_answer(plan):
    assert verdict_on(plan) is None


def test_a_stated_wait_replaces_githubs_minute():
    assert verdict_on(SECONDARY_LIMIT, {"retry-after": "3"}).seconds == 3


@pytest.mark.parametrize(
    ("plan", "headers", "expected"),
    [
        ({"status": 429}, USED_UP, True),
        ({"status": 429}, NO_TOKENS, True),
        ({"status": 429}, {"anthropic-ratelimit-input-tokens-remaining": "0"}, True),
        (SECONDARY_LIMIT, {}, True),
        (SECONDARY_LIMIT | {"status": 429}, {}, True),
        (GOOGLE_LIMIT, {}, True),
        ({"status": 403}, {"retry-after": "3"}, False),
        ({"status": 429}, {"retry-after": "86400"}, False),
    ],
)
def test_a_quota_is_used_up_only_if_the_answer_says_so(plan, headers, expected):
    assert verdict_on(plan, headers).is_quota_used_up is expected


def error_with(name="Error", context=None, **fields):
    error = type(name, (Exception,), {})()
    error.__context__ = context
    vars(error).update(fields)
    return error


def unavailable(reason, **particulars):
    return Verdict(Kind.UNAVAILABLE, reason=reason, **particulars)


CLOSED = unavailable("connection closed", may_have_had_effect=True)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionRefusedError(), unavailable("connection refused")),
        (OSError(errno.EHOSTUNREACH, ""), unavailable("host unreachable")),
        (socket.gaierror(), unavailable("name not found", is_unresolved=True)),
        (TimeoutError(), unavailable("timed out", may_have_had_effect=True, is_timeout=True)),
        *[
            (error_with(name, TimeoutError()), unavailable("connection timed out"))
            for name in ("ConnectTimeout", "ConnectTimeoutError", "ConnectionTimeoutError")
        ],
        (ConnectionResetError(), CLOSED),
        (ConnectionError(), CLOSED),
        (ssl.SSLEOFError(), CLOSED),
        (error_with("ServerDisconnectedError"), CLOSED),
        (ssl.SSLCertVerificationError(), None),
        (RetryAfter(3), Verdict(Kind.THROTTLED, 3, reason="RetryAfter")),
    ],
    ids=repr,
)
def test_an_error_with_no_answer_says_how_far_the_call_got(error, expected):
    assert judge_error(error, (), wall_time=0) == expected


@pytest.mark.parametrize(
    ("fields", "reason"), [({}, "connection refused"), ({"headers": {"server": "nginx"}}, "500")]
)
def test_a_socket_error_counts_before_litellms_made_up_500_but_not_before_a_real_one(fields, reason):
    error = error_with(context=ConnectionRefusedError(), status_code=500, **fields)
    assert judge_error(error, (), wall_time=0).reason == reason


@pytest.mark.parametrize("error", [SystemExit(429), error_with(code=429), error_with(status=503)], ids=repr)
def test_a_code_or_status_counts_only_on_an_http_clients_error(error):
    assert answer_in(error) is None


def test_a_wrapper_that_copies_the_status_does_not_hide_the_headers():
    error = error_with(status_code=429)
    error.__cause__ = error_with(status=429, headers={"Retry-After": "3"})
    assert judge_error(error, (), wall_time=0).seconds == 3


def test_a_body_behind_a_property_is_not_read():
    class Lazy(Exception):
        status_code = 429
        body = content = property(lambda _: pytest.fail("this could block"))

    assert judge_error(Lazy(), (), wall_time=0).kind is Kind.THROTTLED
