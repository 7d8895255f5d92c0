import gc
import io
import threading
import tracemalloc

import pytest
import requests

from priosched import Limit, RequestScheduler
from priosched.events import EVENTS
from priosched.http.domains import normalize

from ..pool.test_quotas import hourly, started
from ..support import PATIENCE, Flaky, run_script, threads_of, until

HOURLY = Limit(rate=1, per=3600)


def test_each_verb_sends_its_method_and_urgent_ones_go_first(client, server):
    http, verbs = client(1), ["get", "head", "options", "post", "put", "patch", "delete"]
    http.pause()
    for priority, verb in enumerate(verbs):
        getattr(http, verb)(server.url(), priority=priority)
    http.shutdown()
    assert [arrival.method.lower() for arrival in server.log] == verbs[::-1] and server.connections == 1


def test_arguments_are_copied_at_the_call_and_auth_runs_on_the_worker_for_each_attempt(http, server):
    threads, mutable = [], {"k": "before"}
    body = io.BytesIO(b"before")

    def auth(request):
        threads.append(threading.current_thread())
        request.headers["X-Try"] = request.headers.get("X-Try", "") + str(len(threads))
        return request

    http.pause()
    url = server.url(status=503, times=1)
    future = http.put(url, params=mutable, headers=mutable, cookies=mutable, data=body, auth=auth)
    mutable["k"] = "after"
    body.close()
    http.resume()
    assert future.result().text.count("before") == 4 and future.result().json()["headers"]["x-try"] == "2"
    assert threading.current_thread() not in threads


def test_the_default_timeouts_reach_the_adapter(http, server):
    seen = []
    http.get(server.url(), hooks={"response": lambda r, **kw: seen.append(kw["timeout"])}).result()
    assert seen == [(10, 60)]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"timout": 1}, "timout"),
        ({"to": 3}, "to"),
        ({"to": "x", "stream": True}, "to="),
        ({"priority": "a"}, "priority"),
    ],
)
def test_a_bad_argument_is_named(http, server, options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        http.get(server.url(), **options)
    assert http.metrics().scheduled == 0


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("API.Example.com", "api.example.com"),
        (" https://api.example.com./ ", "api.example.com"),
        ("http://u:p@Example.com:8080", "example.com:8080"),
        ("localhost:80/", "localhost:80"),
        ("http://[::1]:80/", "[::1]:80"),
        ("[::1]", "::1"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("Tenant/A", "tenant/a"),
        (7, 7),
    ],
)
def test_a_domain_has_one_spelling(written, name):
    assert normalize(written) == normalize(name) == name


def test_a_limit_that_could_never_match_is_refused(client):
    with pytest.raises(ValueError, match="no path"):
        client(limits={"https://api.example.com/v1": HOURLY})
    with pytest.raises(ValueError, match="twice"):
        client(limits={"a.example": HOURLY, "A.example": Limit()})


def test_the_key_is_the_host_unless_its_port_or_a_domain_is_named(client, serve):
    one, two, three = serve(), serve(), serve()
    http = client(limits={"HTTP://127.0.0.1/": HOURLY, three.base: Limit()})
    http.get(one.url()).result()
    held = http.get(two.url())
    assert (
        http.get(three.url()).result(PATIENCE).ok and http.get(two.url(), domain="Other").result(PATIENCE).ok
    )
    assert http.metrics().keys["127.0.0.1"].size == 1
    http.configure(limits={"127.0.0.1/": None})
    assert held.result(PATIENCE).ok


def test_pausing_one_port_spares_the_others_and_keeps_the_hosts_limit(client, serve):
    paused, other = serve(), serve()
    http = client(limits={"127.0.0.1": Limit(rate=1, per=3600, burst=2)})
    http.pause(key=paused.base)
    held = [http.get(paused.url(f"/{n}")) for n in range(2)]
    assert http.get(other.url()).result(PATIENCE).ok and not paused.log
    http.resume(key=paused.base.upper())
    until(lambda: any(future.done() for future in held) and http.pending == 0)
    assert (len(paused.log), http.size) == (1, 1)


def test_a_redirect_hop_waits_for_its_own_host(http, server, serve):
    target = serve("127.0.0.2")
    http.pause(key="127.0.0.2")
    future = http.get(server.url(status=302, to=target.url()), domain="first")
    until(lambda: http.metrics().keys["127.0.0.2"].size)
    assert (http.pending, target.log) == (0, [])
    http.resume(key="127.0.0.2")
    assert future.result().url == target.url()


def test_callables_run_too_and_are_not_retried_by_default(make):
    http = make(1, kind=RequestScheduler, limits={"GitHub": HOURLY})
    assert isinstance(http.schedule(Flaky(OSError()), key="GitHub").exception(), OSError)
    assert http.metrics().keys["github"].tokens < 1


def test_no_cookie_outlives_its_request_but_as_session_keeps_its_own(http, server):
    def cookie(send):
        return send(server.url()).json()["headers"].get("cookie")

    session, other = http.as_session(priority=5), http.as_session()
    http.get(server.url(h="Set-Cookie:a=1")).result()
    session.get(server.url(h="Set-Cookie:b=2"))
    assert [cookie(send) for send in (lambda url: http.get(url).result(), session.get, other.get)] == [
        None,
        "b=2",
        None,
    ]


def test_as_session_sends_through_the_scheduler(http, server):
    sent = []
    http.on("sent", lambda event: sent.append((event.task.method, event.priority)))
    with http.as_session(priority=5) as session:
        session.headers["X-Mine"] = "1"
        assert session.post(server.url(), json=1).json()["headers"]["x-mine"] == "1"
        assert session.request("GET", server.url(), {"q": 1}).url.endswith("q=1")
        assert session.send(
            session.prepare_request(requests.Request("PUT", server.url(status=500, times=1)))
        ).ok
    assert sent == [("POST", 5), ("GET", 5), ("PUT", 5), ("PUT", 5)]
    assert "x-mine" not in http.get(server.url()).result().json()["headers"]


def test_secrets_reach_no_log_metric_or_name(client, closed, caplog):
    http, shown = client(), []
    for name in set(EVENTS) - {"error"}:
        http.on(name, lambda event: shown.append((repr(event.task), event.key, http.metrics())))
    url = f"{closed}/SECRET?token=SECRET".replace("//", "//u:SECRET@")
    http.get(url, id=url)
    http.get("SECRET")
    http.get(url, headers={"X": "SECRET\n"})
    http.post(url).add_done_callback(lambda future: future.result())
    http.shutdown()
    gc.collect()
    assert "GET http://127.0.0.1 failed" in caplog.text and len(caplog.records) == 4
    assert "SECRET" not in caplog.text + repr(shown)


def test_pools_fit_the_workers_and_the_hosts(client, serve):
    servers, http = [serve(f"127.0.0.{n}") for n in range(1, 16)], client(12)
    for n in range(3):
        for server in servers:
            futures = [http.get(server.url(f"/{n}/{i}", wait=0.005)) for i in range(12)]
            assert all(future.result().ok for future in futures)
    assert all(server.connections <= 12 for server in servers)


def test_a_dropped_client_finishes_and_lets_its_threads_go(server):
    future = RequestScheduler(1, "dropped-http").get(server.url(status=429, times=1, h="Retry-After:0"))
    assert future.result(PATIENCE).ok
    until(lambda: not threads_of("dropped-http"))


def test_a_forked_child_opens_its_own_connections(server):
    script = """
        import warnings; warnings.simplefilter("ignore")
        from priosched import RequestScheduler
        http = RequestScheduler(1)
        http.get(sys.argv[1]).result()
        if os.fork():
            os.wait()
        say(http.get(sys.argv[1]).result().status_code)
    """
    assert run_script(script, server.url()) == ["200", "200"] and server.connections == 2


def test_a_child_that_is_forked_while_a_worker_holds_the_cookies_can_send(server):
    script = """
        import warnings; warnings.simplefilter("ignore")
        import requests
        from priosched import RequestScheduler
        busy, go, parent = threading.Event(), threading.Event(), os.getpid()
        def hold(frame, event, arg):
            if event == "call" and frame.f_code.co_name == "make_cookies":
                if frame.f_back.f_code.co_name == "extract_cookies" and os.getpid() == parent:
                    busy.set()
                    go.wait()
        threading.setprofile(hold)
        http = RequestScheduler(1, session=requests.Session(), retry=0)
        http.get(sys.argv[1])
        busy.wait()
        if os.fork() == 0:
            signal.alarm(10)
            for _ in range(3):  # or the new worker would get the old one's identity, and its locks with it
                threading.Thread(target=time.sleep, args=(10,)).start()
            say(http.get(sys.argv[1]).result().status_code)
            os._exit(0)
        os.wait()
        go.set()
    """
    url = server.url(status=429, h=["Retry-After:0", "Set-Cookie:a=1"])
    assert run_script(script, url) == ["429"]


def test_a_huge_concurrency_costs_nothing_until_it_is_used(client, server):
    tracemalloc.start()
    client(3_000_000).get(server.url()).result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


def test_a_scope_has_a_limit_of_its_own_inside_its_hosts(client, server):
    http = client(limits={server.host: hourly(4), (f"HTTP://{server.host}/", "Search"): hourly(1)})
    options = [{"scope": "Search"}, {"scope": "Search"}, {"cost": 2}, {"scope": "other"}, {}]
    futures = [http.get(server.url(f"/{n}"), **each) for n, each in enumerate(options)]
    assert started(http, futures) == [True, False, True, True, False]


def test_default_limit_applies_to_a_host_across_its_scopes(client, server):
    http = client(default_limit=hourly(2))
    assert started(http, [http.get(server.url(f"/{n}"), scope=n) for n in range(3)]) == [True, True, False]


def test_a_refusal_pauses_only_its_scope(client, server):
    http = client(1)
    refused, _ = (
        http.get(server.url(f"/{n}", status=429, h="Retry-After:500"), scope="search") for n in (1, 2)
    )
    same_scope = http.get(server.url(), scope="search")
    assert http.get(server.url()).result(PATIENCE).ok
    assert not (refused.done() or same_scope.done())


def test_a_wildcard_is_refused_with_a_pointer_to_domain(client):
    with pytest.raises(ValueError, match="domain="):
        client(limits={"*.example.com": hourly(1)})


def test_a_scope_of_a_port_may_not_escape_its_hosts_limit(client):
    with pytest.raises(ValueError, match="give both the same host"):
        client(limits={"example.com": hourly(1), ("example.com:8080", "search"): hourly(9)})


@pytest.mark.parametrize("keyword", ["timout", "priority", "params"])
def test_the_blocking_session_names_a_keyword_that_it_cannot_take(http, server, keyword):
    with pytest.raises(TypeError, match=keyword):
        http.as_session().request("GET", server.url(), {"q": 1}, **{keyword: 1})
