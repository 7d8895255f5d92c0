"""The real exceptions of real client libraries get the right verdict."""

import socket

import pytest

from priosched import Retry
from priosched.throttle.verdict import Kind, judge_error

from ..server import AnnouncedQuota
from ..support import PATIENCE
from .clients import CLIENTS, SLOW_DOWN, with_boto3, with_pygithub

each_client = pytest.mark.parametrize("client", CLIENTS, ids=lambda client: client.__name__)


def verdict_of(call):
    with pytest.raises(Exception) as caught:
        call()
    verdict = judge_error(caught.value, (), wall_time=0)
    return verdict and verdict[:2]


@each_client
@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        ({"status": 429, "h": "retry-after-ms:1500"}, (Kind.THROTTLED, 1.5)),
        ({"status": 529}, (Kind.THROTTLED, None)),
        ({"status": 502}, (Kind.UNAVAILABLE, None)),
        ({"status": 500}, (Kind.RETRYABLE, None)),
        ({"status": 500, "h": "x-should-retry:false"}, (Kind.PERMANENT, None)),
        ({"status": 404}, None),
        ({"fault": "reset"}, (Kind.UNAVAILABLE, None)),
        ({"fault": "hang"}, (Kind.UNAVAILABLE, None)),
    ],
    ids=str,
)
def test_an_answer_or_its_absence_is_judged(serve, client, plan, expected):
    timeout = 0.2 if plan.get("fault") == "hang" else PATIENCE
    assert verdict_of(client(serve(rule=lambda _: plan).base, timeout)) == expected


@each_client
def test_a_refused_connection_is_unavailable(client):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert verdict_of(client(f"http://127.0.0.1:{unused.getsockname()[1]}", PATIENCE)) == (
            Kind.UNAVAILABLE,
            None,
        )


def test_slow_down_is_throttling(serve):
    assert verdict_of(with_boto3(serve(rule=lambda _: SLOW_DOWN).base, PATIENCE)) == (Kind.THROTTLED, None)


def test_githubs_403_says_how_long_to_wait(serve):
    kind, seconds = verdict_of(with_pygithub(serve(rule=AnnouncedQuota(0, seconds=600)).base, PATIENCE))
    assert kind is Kind.THROTTLED
    assert 599 <= seconds <= 601


@each_client
def test_a_refusal_pauses_the_key_and_spends_no_retry(make, serve, client):
    server = serve(
        rule=lambda _: (
            {"status": 429, "h": "Retry-After:0.2"}
            if len(server.log) <= 2
            else {"text": ""}
            if client is with_boto3
            else {}
        )
    )
    sched, call = make(1, retry=Retry(1, base=0)), client(server.base, PATIENCE)
    for future in [sched.schedule(call, key="api") for _ in range(2)]:
        future.result(PATIENCE)
    assert len(server.log) == 4
    assert server.log[2].time - server.log[0].time >= 0.4
