"""An auth that gets its token from another service."""

import pytest
import requests

from ..support import PATIENCE, read_with_urllib
from ..test_docs import EXAMPLES, run_example


def checked(url):
    response = requests.get(url)
    response.raise_for_status()
    return response.json()["token"]


ASKERS = {
    "raise_for_status": checked,
    "no check": lambda url: requests.get(url).json()["token"],
    "urllib": lambda url: read_with_urllib(url) and "t",
}


def auth_from(ask, url):
    def auth(request):
        request.headers["Authorization"] = ask(url)
        return request

    return auth


@pytest.mark.parametrize("asker", ASKERS)
@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_post_survives_one_failure_of_the_token_endpoint(http, server, serve, asker, status):
    tokens = serve(rule=lambda _: {"json": {"token": "t"}} if tokens.log[1:] else {"status": status})
    assert http.post(server.url(), auth=auth_from(ASKERS[asker], tokens.url())).result(PATIENCE).ok
    assert [arrival.headers["authorization"] for arrival in server.log] == ["t"]


@pytest.mark.parametrize(("status", "attempts"), [(401, 1), (500, 4)])
def test_a_lasting_failure_of_the_token_endpoint_is_raised(http, server, serve, status, attempts):
    tokens = serve()
    error = http.get(server.url(), auth=auth_from(checked, tokens.url(status=status))).exception(PATIENCE)
    assert (error.response.status_code, len(tokens.log), server.log) == (status, attempts, [])


def test_the_manuals_auth_renews_its_token_once_after_a_401(serve, ca, tmp_path):
    issued = []

    def rule(arrival):
        if arrival.path == "/token":
            issued.append(f"t{len(issued)}")
            return {"json": {"access_token": issued[-1]}}
        return {"status": 401} if arrival.headers["authorization"] == "Bearer t0" else {}

    api = serve(tls=True, rule=rule)
    (name,) = [name for name, code in EXAMPLES.items() if "access_token" in code]
    run_example(name, tmp_path, {"HTTPS_PROXY": serve(tunnel_to=api).base, "REQUESTS_CA_BUNDLE": ca.path})
    assert issued == ["t0", "t1"]
    assert [arrival.status for arrival in api.log if arrival.path == "/orders"].count(200) == 20
