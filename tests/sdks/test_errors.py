"""The real exceptions of real client libraries get the right verdict."""

import json

import pytest

from priosched import Retry
from priosched.throttle.verdict import Kind, Verdict, judge_error

from ..refusals import GEMINI, GOOGLE_LIMIT, NO_CREDIT, SECONDARY_LIMIT, error
from ..server import AnnouncedQuota
from ..support import PATIENCE
from . import clients
from .clients import CLIENTS, MESSAGES, SLOW_DOWN, WITHOUT_HEADERS, with_boto3, with_pygithub

each_client = pytest.mark.parametrize("client", CLIENTS)
each_client_with_headers = pytest.mark.parametrize(
    "client", [client for client in CLIENTS if client not in WITHOUT_HEADERS]
)


def verdict_of(call):
    with pytest.raises(Exception) as caught:
        call()
    return judge_error(caught.value, (), wall_time=0)


def answering(status, **plan):
    return lambda _: error(status, message="No.") | plan


@each_client
@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (429, Kind.THROTTLED),
        (529, Kind.THROTTLED),
        (502, Kind.UNAVAILABLE),
        (500, Kind.UNAVAILABLE),
        (404, None),
    ],
)
def test_the_status_is_read(serve, client, status, kind):
    verdict = verdict_of(client(serve(rule=answering(status)).base, PATIENCE))
    assert (verdict and verdict.kind) is kind


@each_client_with_headers
def test_the_headers_are_read(serve, client):
    assert (
        verdict_of(client(serve(rule=answering(429, h="retry-after-ms:1500")).base, PATIENCE)).seconds == 1.5
    )


# ShopifyAPI keeps the headers only for a 4xx.
@pytest.mark.parametrize(
    "client", [each for each in CLIENTS if each not in (*WITHOUT_HEADERS, clients.with_shopify)]
)
def test_a_500_that_forbids_a_retry_is_permanent(serve, client):
    server = serve(rule=answering(500, h="x-should-retry:false"))
    assert verdict_of(client(server.base, PATIENCE)).kind is Kind.PERMANENT


@pytest.mark.parametrize(
    ("client", "plan", "reason"),
    [
        (clients.with_requests, NO_CREDIT, "429 insufficient_quota"),
        (clients.with_httpx, NO_CREDIT, "429 insufficient_quota"),
        (clients.with_openai, NO_CREDIT, "429 insufficient_quota"),
        (clients.with_anthropic, error(429, type="rate_limit_error"), "429 rate_limit_error"),
        (clients.with_azure, NO_CREDIT, "429 insufficient_quota"),
        (clients.with_stripe, error(429, type="rate_limit_error"), "429 rate_limit_error"),
        (clients.with_gitlab, GOOGLE_LIMIT, "403 rateLimitExceeded"),
        (clients.with_google_client, GOOGLE_LIMIT, "403 rateLimitExceeded"),
        (clients.with_google_core, GEMINI, "429 RESOURCE_EXHAUSTED"),
        (with_pygithub, SECONDARY_LIMIT, "403 secondary_rate_limit"),
        (
            with_boto3,
            {"status": 400, "text": "<Error><Code>RequestTimeout</Code></Error>"},
            "400 RequestTimeout",
        ),
    ],
)
def test_the_error_code_is_read(serve, client, plan, reason):
    assert verdict_of(client(serve(rule=lambda _: plan).base, PATIENCE)).reason == reason


@each_client
@pytest.mark.parametrize("plan", [{"fault": "reset"}, {"raw": [None]}], ids=["reset", "closed"])
def test_a_hang_up_is_unavailable_and_may_have_had_an_effect(serve, client, plan):
    expected = Verdict(Kind.UNAVAILABLE, may_have_had_effect=True, reason="connection closed")
    assert verdict_of(client(serve(rule=lambda _: plan).base, PATIENCE)) == expected


@each_client
def test_a_read_timeout_is_unavailable_and_may_have_had_an_effect(serve, client):
    expected = Verdict(Kind.UNAVAILABLE, may_have_had_effect=True, is_timeout=True, reason="timed out")
    assert verdict_of(client(serve(rule=lambda _: {"fault": "hang"}).base, 0.2)) == expected


@each_client
def test_a_refused_connection_is_unavailable_and_had_no_effect(closed, client):
    assert verdict_of(client(closed, PATIENCE)) == Verdict(Kind.UNAVAILABLE, reason="connection refused")


@pytest.mark.parametrize("client", [clients.with_requests, clients.with_httpx])
def test_a_broken_body_shows_no_outage(serve, client):
    assert verdict_of(client(serve(rule=lambda _: {"fault": "cut"}).base, PATIENCE)) is None


def test_twilios_error_for_a_list_has_a_status(serve):
    client = clients.twilio_client(serve(rule=answering(429)).base, PATIENCE)
    assert verdict_of(client.messages.list).kind is Kind.THROTTLED


def test_slow_down_is_throttling(serve):
    verdict = verdict_of(with_boto3(serve(rule=lambda _: SLOW_DOWN).base, PATIENCE))
    assert verdict == Verdict(Kind.THROTTLED, reason="503 SlowDown")


def test_githubs_403_says_how_long_to_wait(serve):
    verdict = verdict_of(with_pygithub(serve(rule=AnnouncedQuota(0, seconds=600)).base, PATIENCE))
    assert verdict.kind is Kind.THROTTLED
    assert 599 <= verdict.seconds <= 601


def test_googles_error_for_grpc_has_a_status_and_a_wait():
    from google.api_core.exceptions import ResourceExhausted
    from google.rpc.error_details_pb2 import RetryInfo

    refusal = ResourceExhausted("No.", details=[RetryInfo(retry_delay={"seconds": 7})])
    assert judge_error(refusal, (), wall_time=0) == Verdict(Kind.THROTTLED, 7, reason="429")


def test_an_overload_in_the_middle_of_a_stream_is_throttling(serve):
    import anthropic

    event = json.dumps({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
    plan = {"text": f"event: error\ndata: {event}\n\n", "h": "Content-Type:text/event-stream"}
    client = anthropic.Anthropic(base_url=serve(rule=lambda _: plan).base, api_key="made-up", max_retries=0)
    stream = client.messages.create(model="m", max_tokens=5, messages=MESSAGES, stream=True)
    assert verdict_of(lambda: list(stream)) == Verdict(Kind.THROTTLED, reason="529 overloaded_error")


@each_client_with_headers
def test_a_refusal_pauses_the_key_and_spends_no_retry(make, serve, client):
    refusal = error(429, message="No.") | {"h": "Retry-After:0.2"}
    server = serve(rule=lambda _: refusal if len(server.log) <= 2 else clients.success_for(client))
    sched, call = make(1, retry=Retry(1, base=0)), client(server.base, PATIENCE)
    for future in [sched.schedule(call, key="api") for _ in range(2)]:
        future.result(PATIENCE)
    assert len(server.log) == 4
    assert server.log[2].time - server.log[0].time >= 0.4
