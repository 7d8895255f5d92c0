from urllib.error import HTTPError

import pytest

from priosched.throttle.headers import announcement, retry_after
from priosched.throttle.verdict import Answer, Kind, judge, judge_error

DATE, EPOCH = {"date": "Sun, 09 Sep 2001 01:46:50 GMT"}, 1_000_000_010


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("120", 120),
        (" 1.5 ", 1.5),
        ("9" * 400, 1e9),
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


@pytest.mark.parametrize(
    ("status", "headers", "kind", "seconds"),
    [
        (429, {"x-should-retry": "false"}, Kind.PERMANENT, None),
        (503, {"stripe-should-retry": "false"}, Kind.PERMANENT, None),
        (429, {}, Kind.THROTTLED, None),
        (529, {}, Kind.THROTTLED, None),
        (429, {"retry-after-ms": "250", "retry-after": "1", **USED_UP}, Kind.THROTTLED, 0.25),
        (503, {"retry-after": "3"}, Kind.THROTTLED, 3),
        (503, {"retry-after": "0"}, Kind.THROTTLED, None),
        (403, {"retry-after": "3"}, Kind.THROTTLED, 3),
        (403, USED_UP, Kind.THROTTLED, 60),
        *[(status, {}, Kind.UNAVAILABLE, None) for status in (502, 503, 504, 520, 524)],
        (522, {"retry-after": "30"}, Kind.UNAVAILABLE, 30),
        *[(status, {}, Kind.RETRYABLE, None) for status in (408, 500, 423)],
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
