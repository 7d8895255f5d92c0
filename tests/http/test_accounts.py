"""Whose quota a request spends. An account is the credential that is sent, however it was given."""

import uuid
from dataclasses import replace

import pytest
import requests
from requests.auth import AuthBase, HTTPBasicAuth

from priosched import Retry

from ..server import AnnouncedQuota, Quota
from ..support import PATIENCE
from ..throttle.test_real_services import answers, outcomes, urls


class HeaderAuth(AuthBase):
    def __init__(self, name, value):
        self.name, self.value = name, value

    def __call__(self, request):
        request.headers[self.name] = self.value
        return request


class SigningAuth(AuthBase):
    """No two requests get the same header, as with OAuth 1 or an AWS signature."""

    def __call__(self, request):
        request.headers["Authorization"] = f"Signed key=one, nonce={uuid.uuid4()}"
        return request


# Each makes the keywords for one request, with a new auth object each time.
CREDENTIALS = {
    "x-api-key": lambda secret: {"headers": {"x-api-key": secret}},
    "api-key": lambda secret: {"headers": {"api-key": secret}},
    "basic": lambda secret: {"auth": HTTPBasicAuth("user", secret)},
    "custom bearer": lambda secret: {"auth": HeaderAuth("Authorization", f"Bearer {secret}")},
    "custom header": lambda secret: {"auth": HeaderAuth("X-Token", secret)},
}


@pytest.fixture(params=CREDENTIALS)
def credentials(request):
    return CREDENTIALS[request.param]


@pytest.fixture
def metered(serve):
    """A server that gives each credential two requests in ten minutes."""
    quota = AnnouncedQuota(2, seconds=600)

    def rule(arrival):
        sent = [arrival.headers.get(name) for name in ("authorization", "x-api-key", "api-key", "x-token")]
        return quota(replace(arrival, headers={"authorization": tuple(sent)}))

    return serve(rule=rule)


def use_up(http, server, path="/", **options):
    for _ in range(2):
        assert http.get(server.url(path), **options).result(PATIENCE).ok


def paths(server):
    return [arrival.path for arrival in server.log]


def test_a_used_up_quota_holds_the_requests_with_the_same_credential(client, metered, serve, credentials):
    http = client(1)
    use_up(http, metered, **credentials("first"))
    http.get(metered.url("/held"), priority=1, **credentials("first"))
    http.get(serve("127.0.0.2").url()).result(PATIENCE)  # the one worker would have sent the other first
    assert "/held" not in paths(metered)


def test_a_used_up_quota_holds_no_request_with_another_credential(client, metered, credentials):
    http = client(1)
    use_up(http, metered, **credentials("first"))
    http.get(metered.url("/held"), priority=1, **credentials("first"))
    others = [http.get(metered.url(), **credentials("second")), http.get(metered.url())]
    assert outcomes(others) == {200: 2}


def test_a_quota_that_was_used_up_elsewhere_holds_no_other_credential(client, metered, credentials):
    http = client(1)
    for _ in range(2):
        requests.get(metered.url(), **credentials("first"))
    for url in urls(metered, 5):
        http.get(url, priority=1, **credentials("first"))
    assert http.get(metered.url(), **credentials("second")).result(PATIENCE).ok
    assert answers(metered, 403) == 1


def test_an_auth_that_signs_with_a_nonce_sends_each_request_once(http, server):
    assert outcomes([http.get(url, auth=SigningAuth()) for url in urls(server, 20)]) == {200: 20}
    assert len(server.log) == 20


def test_an_auth_that_signs_with_a_nonce_loses_nothing_under_a_rate_limit(client, serve):
    server, http = serve(rule=Quota(40)), client(8, retry=Retry())
    assert outcomes([http.get(url, auth=SigningAuth()) for url in urls(server, 120)]) == {200: 120}
    assert answers(server, 429) <= 40


def test_an_auth_that_signs_with_a_nonce_does_not_keep_sending_to_a_used_up_quota(client, serve, clock):
    quota = AnnouncedQuota(5, seconds=600)
    server, http = serve(rule=lambda arrival: quota(replace(arrival, headers={}))), client(1)
    for url in urls(server, 60):
        http.get(url, auth=SigningAuth(), priority=1)
    http.get(serve("127.0.0.2").url()).result(PATIENCE)
    assert answers(server, 403) <= 10


@pytest.fixture
def github(serve):
    """Its search quota is two requests, and its main quota is large."""
    quotas = {"search": AnnouncedQuota(2, seconds=600), "core": AnnouncedQuota(5000, seconds=600)}

    def rule(arrival):
        resource = "search" if arrival.path.startswith("/search/") else "core"
        plan = quotas[resource](arrival)
        return plan | {"h": f"{plan['h']}\nx-ratelimit-resource:{resource}"}

    return serve(rule=rule)


TOKEN = {"headers": {"Authorization": "token one"}}


@pytest.mark.parametrize("spent_elsewhere", [False, True], ids=["by its headers", "by a 403"])
def test_a_used_up_search_quota_holds_no_other_request(client, github, spent_elsewhere):
    http = client(1)
    for _ in range(2 * spent_elsewhere):
        requests.get(github.url("/search/issues"), **TOKEN)
    for n in range(10):
        http.get(github.url("/search/issues", q=n), priority=1, **TOKEN)
    assert outcomes([http.get(github.url(f"/repos/{n}"), **TOKEN) for n in range(20)]) == {200: 20}


def test_a_used_up_search_quota_holds_the_searches_that_were_already_waiting(client, github, serve):
    http = client(1)
    http.pause()
    for n in range(10):
        http.get(github.url("/search/issues", q=n), priority=1, **TOKEN)
    http.resume()
    http.get(serve("127.0.0.2").url()).result(PATIENCE)
    assert answers(github, 403) == 0


def test_a_hook_that_raises_for_the_status_does_not_hide_that_a_403_is_a_refusal(http, serve):
    error = {"code": 403, "errors": [{"domain": "usageLimits", "reason": "userRateLimitExceeded"}]}
    refusals = iter([{"status": 403, "json": {"error": error}}])
    server = serve(rule=lambda _: next(refusals, {}))
    future = http.get(server.url(), hooks={"response": lambda response, **_: response.raise_for_status()})
    assert future.result(PATIENCE).ok


def test_an_auth_that_adds_a_request_id_is_still_one_account(client, serve, clock):
    def auth(request):
        request.headers.update({"Authorization": "Bearer one", "X-Request-Id": str(uuid.uuid4())})
        return request

    server, http = serve(rule=AnnouncedQuota(5, seconds=600)), client(1)
    for url in urls(server, 60):
        http.get(url, auth=auth, priority=1)
    http.get(serve("127.0.0.2").url()).result(PATIENCE)
    assert len(server.log) == 5
