"""Libraries and subclasses that intercept requests see ours too."""

import gzip
import io
import pickle

import pytest
import requests
import requests_cache
import requests_mock
import vcr
import wrapt
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from priosched import ResponseTooLarge

from ..server import content
from ..support import run_script, until


@pytest.fixture(params=["no session", "a session", "as_session"])
def send(request, client):
    """A blocking call, in each of the ways that a request can be made."""
    http = client(session=requests.Session() if request.param == "a session" else None)
    if request.param == "as_session":
        return http.as_session().request
    return lambda *args, **options: http.request(*args, **options).result()


def test_requests_mock_answers_in_place_of_the_server(send, server):
    with requests_mock.Mocker() as mock:
        mock.delete(server.url("/old"), status_code=307, headers={"Location": "/new"})
        mock.delete(server.url("/new"), [{"status_code": 503}, {"json": "mocked"}])
        assert send("DELETE", server.url("/old")).json() == "mocked"
        with pytest.raises(requests_mock.NoMockAddress):
            send("DELETE", server.url("/unknown"))
    assert server.log == []
    assert send("GET", server.url()).ok


def test_requests_mock_on_one_session_answers_in_place_of_the_server(client, server):
    session = requests.Session()
    with requests_mock.Mocker(session=session) as mock:
        mock.delete(server.url(), text="mocked")
        assert client(session=session).delete(server.url()).result().text == "mocked"


@pytest.mark.parametrize("tls", [False, True])
def test_a_cassette_records_and_then_answers_in_place_of_the_server(send, serve, ca, tmp_path, tls):
    server, cassette = serve(tls=tls), str(tmp_path / "cassette.yaml")
    send("GET", server.url(), verify=ca.path)  # which leaves a connection open
    with vcr.use_cassette(cassette):
        recorded = send("DELETE", server.url(gzip=1), verify=ca.path).json()
    with vcr.use_cassette(cassette, record_mode="none"):
        assert send("DELETE", server.url(gzip=1), verify=ca.path).json() == recorded
        with pytest.raises(vcr.errors.CannotOverwriteExistingCassetteException):
            send("DELETE", server.url("/unknown"), verify=ca.path)
    send("GET", server.url(), verify=ca.path)
    assert [arrival.method for arrival in server.log] == ["GET", "DELETE", "GET"]


def test_the_first_import_may_come_while_a_cassette_and_a_cache_are_in_use(server, tmp_path):
    script = """
        import requests, requests_cache, vcr
        plain = requests.Session()
        with vcr.use_cassette(sys.argv[2]), requests_cache.enabled(backend="memory"):
            from priosched import RequestScheduler
            http = RequestScheduler(1, session=plain)
        for _ in range(2):
            say(http.as_session().get(sys.argv[1]).status_code)
    """
    assert run_script(script, server.url(), tmp_path / "cassette") == ["200", "200"]
    assert len(server.log) == 2


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    RequestsInstrumentor().instrument(tracer_provider=provider)
    yield provider.get_tracer("test"), exporter.get_finished_spans
    RequestsInstrumentor().uninstrument()


def test_opentelemetry_gets_a_span_for_each_attempt_under_the_callers(send, server, spans):
    tracer, finished = spans
    with tracer.start_as_current_span("caller") as caller:
        send("GET", server.url(status=500, times=1))
        assert [span.parent.span_id for span in finished()] == [caller.context.span_id] * 2
    assert all("traceparent" in arrival.headers for arrival in server.log)


def test_a_traced_request_can_still_be_aborted(client, server, spans):
    http = client(session=requests.Session())
    future = http.get(server.url(fault="hang"))
    until(lambda: server.log)
    http.cancel(future)
    until(lambda: http.pending == 0)
    assert "traceparent" in server.log[0].headers


def test_an_installed_cache_serves_repeats_until_it_is_removed(http, server, tmp_path):
    url = server.url(size=5000, gzip=1)
    with requests_cache.enabled(str(tmp_path / "cache")):
        http.get(url).result()
        twins = [http.get(url) for _ in range(2)]
        http.get(url, to=tmp_path / "file").result()
        assert [twin.result().content for twin in twins] == [content("/", 5000)] * 2
        assert http.as_session().get(url).from_cache
    assert (tmp_path / "file").read_bytes() == content("/", 5000)
    assert len(server.log) == 1
    http.get(url).result()
    assert len(server.log) == 2


def test_a_cached_session_serves_repeats(client, server):
    http = client(session=requests_cache.CachedSession(backend="memory"))
    assert [http.get(server.url()).result().from_cache for _ in range(2)] == [False, True]


class Signing(requests.Session):
    calls, closed = 0, False

    def send(self, request, **settings):
        self.calls += 1
        request.headers["X-Signature"] = str(self.calls)
        return super().send(request, **settings)

    def __del__(self):
        self.closed = True


def test_an_overridden_send_runs_for_each_hop_and_keeps_its_state(client, server):
    session = Signing()
    response = client(session=session).as_session().get(server.url(status=302, to="/next"))
    assert [arrival.headers["x-signature"] for arrival in server.log] == ["1", "2"]
    assert (session.calls, session.closed) == (2, False)
    assert pickle.loads(pickle.dumps(response)).ok


def test_max_bytes_holds_under_an_overridden_send(client, server):
    future = client(session=Signing(), max_bytes=100).get(server.url(size=101, framing="chunked"))
    assert isinstance(future.exception(), ResponseTooLarge)


def test_requests_mock_on_the_blocking_session_answers_in_place_of_the_server(http, server):
    session = http.as_session()
    with requests_mock.Mocker(session=session) as mock:
        mock.delete(server.url(), text="mocked")
        assert session.delete(server.url()).text == "mocked"
    assert session.get(server.url()).ok
    assert [arrival.method for arrival in server.log] == ["GET"]


def test_a_request_that_an_overridden_send_makes_follows_redirects(client, server):
    class Refreshing(requests.Session):
        def send(self, request, **settings):
            if request.path_url == "/data":
                request.headers["X-Token"] = self.get(server.url(status=302, to="/token")).json()["target"]
            return super().send(request, **settings)

    assert (
        client(session=Refreshing()).get(server.url("/data")).result().json()["headers"]["x-token"]
        == "/token"
    )


def test_a_download_that_stays_packed_neither_reads_nor_fills_the_cache(http, server, tmp_path):
    url = server.url("/data.gz", size=100, gzip=1)
    with requests_cache.enabled(backend="memory"):
        for _ in range(2):
            http.get(url, to=tmp_path / "file").result()
            assert gzip.decompress((tmp_path / "file").read_bytes()) == content("/data.gz", 100)
            assert http.get(url).result().content == content("/data.gz", 100)


@pytest.mark.parametrize("session", ["None", "requests.Session()"])
def test_a_collection_cannot_make_two_threads_build_a_sessions_dict_at_once(server, session):
    """Python 3.11 then makes two dicts of one array of values, and crashes after it has freed one."""
    script = f"""
    import gc, requests
    from priosched import RequestScheduler
    def drain(frame, event, function):  # no free dict is left, so making one starts a collection
        if event == "c_call" and function is vars:
            held.extend([{{}} for _ in range(200)])
            shared.extend(each for each in frame.f_locals.values() if isinstance(each, KINDS))
            gc.set_threshold(1)
        elif event == "c_return" and function is vars:
            gc.set_threshold(700)
            shared.clear()
    def interrupt(phase, info):  # as another thread might, if the collector runs a finalizer
        if sys._getframe(1).f_code.co_name not in ("drain", "<genexpr>"):
            seen.extend([(each, vars(each)) for each in shared[:]])
    KINDS, held, shared, seen = (requests.Session, requests.adapters.HTTPAdapter), [], [], []
    with RequestScheduler(1, initializer=sys.setprofile, initargs=[drain], session={session}) as http:
        gc.callbacks.append(interrupt)
        scheduled = http.as_session()
        scheduled.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=50))
        http.submit(scheduled.get, sys.argv[1]).result()
        http.get(sys.argv[1]).result()
    gc.callbacks.clear()
    say([type(each).__name__ for each, its in seen if its is not vars(each)], bool(held))
    os._exit(0)
    """
    assert run_script(script, server.url()) == ["[] True"]


def test_a_wrapper_on_a_default_adapters_send_answers(client, server):
    session, answer = requests.Session(), requests.Response()
    answer.status_code, answer.url, answer.raw = 418, server.url(), io.BytesIO(b"mocked")
    wrapt.wrap_function_wrapper(session.adapters["http://"], "send", lambda *args: answer)
    assert client(session=session).get(server.url()).result().text == "mocked"
    assert not server.log
