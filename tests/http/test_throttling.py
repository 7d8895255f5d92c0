import signal
import threading
from dataclasses import replace

import pytest
import requests

from priosched import Retry, RetryAfter, TaskTimeout

from ..server import AnnouncedQuota, Quota
from ..support import PATIENCE, Child, until


@pytest.mark.parametrize(
    ("plan", "pause"),
    [
        ({"status": 429, "h": "Retry-After:0.3"}, 0.3),
        ({"status": 503, "h": "Retry-After:0.3"}, 0.3),
    ],
)
def test_a_refusal_pauses_its_host(http, server, plan, pause):
    assert http.get(server.url(**plan), retry=0).result().status_code == plan["status"]
    assert http.get(server.url()).result().ok
    assert len(server.log) == 2 and server.log[1].time - server.log[0].time >= pause


def test_a_paused_host_holds_no_worker(client, server, serve):
    http = client(1)
    held = http.get(server.url(status=429, h="Retry-After:500"))
    assert http.get(serve("127.0.0.2").url()).result(PATIENCE).ok and not held.done()


def test_a_request_that_may_not_wait_or_go_again_gets_the_response(http, server):
    assert http.get(server.url(status=503, h="Retry-After:0")).result().status_code == 503
    assert len(server.log) == 11
    assert http.get(server.url(status=429, h="Retry-After:7201")).result(PATIENCE).status_code == 429
    assert http.get(server.url()).result(PATIENCE).ok


def test_a_host_that_tells_two_requests_to_wait_too_long_fails_the_rest_until_resume(http, server):
    for _ in range(2):
        assert http.get(server.url(status=429, h="Retry-After:7201")).result(PATIENCE).status_code == 429
    error = http.get(server.url()).exception(0)
    assert isinstance(error, RetryAfter) and str(error).endswith("s (429)")
    http.resume(key=server.host)
    assert http.get(server.url()).result(PATIENCE).ok


def pass_time_until_done(http, clock, futures):
    """Advance the clock in small steps, and only while no request is on its way."""
    deadline = clock() + PATIENCE
    while not all(future.done() for future in futures):
        assert clock() < deadline
        until(lambda: not http.pending)
        clock.advance(0.005)
        http._pool._helpers.monitor.transact(http._pool._helpers.expire)


def test_a_host_with_a_quota_is_learned(client, serve, clock):
    def rule(arrival):
        times.append(clock())
        return quota(replace(arrival, time=times[-1]))

    quota, times = Quota(40), []
    server, http = serve(rule=rule), client(16)
    futures = many(http, server, 120)
    pass_time_until_done(http, clock, futures)
    assert statuses(futures) == [200] * 120
    assert sum(arrival.status == 429 for arrival in server.log) <= 25
    # If only one request was refused before the first pause, the rate is learned at the second.
    assert len(set(times[-30:])) == 30  # they come one by one


def many(http, server, count, **options):
    return [http.get(server.url(f"/{n}"), **options) for n in range(count)]


def statuses(futures):
    return [future.result(PATIENCE).status_code for future in futures]


@pytest.mark.parametrize(
    ("plan", "options", "sent"),
    [
        *[({"status": status}, {}, 2) for status in (520, 524, 529)],
        ({"status": 525}, {}, 1),
        ({"status": 503, "h": "x-should-retry:false"}, {}, 1),
        ({"status": 409, "h": "Stripe-Should-Retry:true"}, {}, 2),
        ({"status": 409}, {}, 1),
        ({"status": 409}, {"retry": Retry(base=0, statuses={409, 423})}, 2),
        ({"status": 202}, {"retry": Retry(base=0, statuses=[202], on=KeyError)}, 2),
        ({"status": 403}, {}, 1),
        ({"status": 403, "h": "Retry-After:0.01"}, {}, 2),
    ],
)
def test_which_answers_are_retried(http, server, plan, options, sent):
    http.get(server.url(times=1, **plan), **options).result(PATIENCE)
    assert len(server.log) == sent


@pytest.mark.parametrize(("status", "sent"), [(429, 2), (529, 2), (403, 2), (503, 1), (502, 1)])
def test_a_post_goes_again_only_after_a_clear_refusal(http, server, status, sent):
    http.post(server.url(times=1, status=status, h="Retry-After:0.01")).result(PATIENCE)
    assert len(server.log) == sent


def test_a_hook_may_report_throttling_in_the_body_of_a_200(http, server):
    def hook(response, **_):
        if len(server.log) == 1:
            raise RetryAfter(0.2)

    assert http.post(server.url(), hooks={"response": hook}).result(PATIENCE).ok
    assert server.log[1].time - server.log[0].time >= 0.2


def test_an_announced_quota_is_not_exceeded(client, serve):
    server = serve(rule=AnnouncedQuota(20, seconds=1))
    assert statuses(many(client(8), server, 50)) == [200] * 50
    assert len(server.log) == 50


@pytest.mark.parametrize(("settings", "quota"), [({"retry": 0}, 60), ({"max_pause": 30}, 60)])
def test_quota_headers_are_not_waited_for_without_retries_or_beyond_max_pause(client, serve, settings, quota):
    server = serve(rule=AnnouncedQuota(2, seconds=quota))
    assert statuses(many(client(1, **settings), server, 3)) == [200, 200, 403]


@pytest.mark.parametrize("spent_elsewhere", [False, True], ids=["by its headers", "by a 403"])
def test_an_account_with_no_quota_left_holds_back_no_other(client, serve, spent_elsewhere):
    server, http, first = (
        serve(rule=AnnouncedQuota(1, seconds=600)),
        client(1),
        {"Authorization": "token first"},
    )
    (requests.get if spent_elsewhere else lambda url, **options: http.get(url, **options).result())(
        server.url(), headers=first
    )
    held = http.get(server.url("/held"), headers=first, priority=1)
    others = [http.get(server.url(), headers={"Authorization": "token second"}), http.get(server.url())]
    assert statuses(others) == [200, 200]
    assert not held.done()
    assert {key: its.state for key, its in http.metrics().keys.items()} == {server.host: "paused"}


def test_a_backlog_waits_out_an_outage(client, serve, caplog):
    is_back = threading.Event()
    server = serve(rule=lambda _: {} if is_back.is_set() else {"status": 502})
    http = client(8, retry=Retry(1, base=0.2, jitter=0))
    http.pause()
    futures = [*many(http, server, 60), *(http.post(server.url()) for _ in range(5))]
    http.resume()
    until(lambda: "is down" in caplog.text)
    assert http.metrics().keys[server.host].state == "down"
    is_back.set()
    assert statuses(futures[:60]) == [200] * 60
    assert len(server.log) < 65 + 40


def test_a_host_that_is_dead_for_good_gives_each_request_an_attempt(client, closed):
    http = client(8, retry=3, max_outage=3)
    http.pause()
    futures = [http.get(f"{closed}/{n}") for n in range(100)]
    http.resume()
    assert {type(future.exception(PATIENCE)) for future in futures} == {requests.ConnectionError}
    assert http.metrics().retried < 40


def test_a_few_requests_to_a_host_that_is_down_fail_by_their_retries_alone(http, serve, caplog):
    server = serve(rule=lambda _: {"status": 503})
    assert statuses(many(http, server, 20)) == [503] * 20
    assert (len(server.log), caplog.text) == (80, "")


def test_a_host_that_always_refuses_is_given_up_after_max_pause(client, serve, clock):
    server, http = serve(rule=lambda _: {"status": 429}), client(4, retry=Retry(base=0.05), max_pause=0.3)
    http.pause()
    futures = many(http, server, 100)
    http.resume()
    pass_time_until_done(http, clock, futures)
    assert sum("refused every attempt" in str(future.exception()) for future in futures) == 99
    assert len(server.log) < 30


def paused_for_an_hour(http, server):
    futures = [http.get(server.url(f"/{n}", status=429, h="Retry-After:3600", times=1)) for n in range(2)]
    until(lambda: http.metrics().retried == 2)
    return futures


def test_cancel_and_resume_work_during_a_long_pause(http, server):
    refused, waiting = paused_for_an_hour(http, server), http.get(server.url("/other"))
    assert http.cancel(waiting)
    http.resume(key=server.host)
    assert statuses(refused) == [200, 200]


def test_a_request_whose_time_would_end_in_the_pause_settles_at_once(client, server):
    http = client(1)
    http.pause()
    refused = [
        http.get(server.url(f"/r{n}", status=429, h="Retry-After:3600"), total_timeout=600) for n in (1, 2)
    ]
    earlier, patient = (http.get(server.url(f"/{seconds}"), total_timeout=seconds) for seconds in (600, 4000))
    http.resume()
    assert statuses(refused) == [429, 429]
    assert isinstance(earlier.exception(PATIENCE), TaskTimeout)
    assert isinstance(http.get(server.url("/later"), total_timeout=600).exception(0), TaskTimeout)
    assert not patient.done()


def test_ctrl_c_ends_a_long_pause(server):
    script = """
        from priosched import RequestScheduler
        with RequestScheduler(2) as http:
            http.on("retry", lambda event: say("paused"))
            http.get(sys.argv[1])
    """
    (child := Child(script, server.url(status=429, h="Retry-After:3600"))).expect("paused")
    child.send_signal(signal.SIGINT)
    child.finish()
    assert "KeyboardInterrupt" in child.errors
