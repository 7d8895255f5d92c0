"""Functions that return a response, and arguments that a retry could find used up."""

import gzip
import io
import os
import random
import tempfile
import threading
from functools import partial

import pytest
import requests

from priosched import Provisional, Requeue, Retry, RetryAfter, TaskTimeout, current_task

from ..support import PATIENCE, fail
from ..throttle.test_real_services import Cap

QUICK = Retry(base=0.001)


@pytest.fixture
def sched(make):
    return make(4, retry=QUICK)


def status_of(sched, function, **options):
    return sched.schedule(function, **options).result(PATIENCE).status_code


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503])
def test_a_returned_response_that_has_failed_is_retried(sched, server, status):
    assert status_of(sched, lambda: requests.get(server.url(status=status, times=2))) == 200


@pytest.mark.parametrize(("status", "attempts"), [(500, 4), (404, 1)])
def test_when_no_retry_follows_the_future_gets_the_response(sched, server, status, attempts):
    assert status_of(sched, lambda: requests.get(server.url(status=status))) == status
    assert len(server.log) == attempts


@pytest.mark.parametrize("retry", [None, 0, Retry(on=OSError)])
def test_a_response_is_not_judged_without_retries_or_with_on(make, server, retry):
    assert status_of(make(1, retry=retry), lambda: requests.get(server.url(status=429, times=1))) == 429


def test_a_listed_status_is_retried(sched, server):
    retry = Retry(base=0, statuses={409})
    assert status_of(sched, lambda: requests.get(server.url(status=409, times=1)), retry=retry) == 200


def test_a_429_for_no_credit_is_not_retried(sched, serve):
    server = serve(rule=lambda _: {"status": 429, "json": {"error": {"code": "insufficient_quota"}}})
    assert (status_of(sched, lambda: requests.get(server.url())), len(server.log)) == (429, 1)


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [(502, {}, 502), (503, {}, 503), (429, {}, 200), (502, {"Idempotency-Key": "1"}, 200)],
)
@pytest.mark.parametrize("body", [{}, {"json": [1]}, {"data": {"a": 1}}])
def test_a_post_is_sent_again_only_if_that_is_safe(sched, server, status, headers, body, expected):
    url = server.url(status=status, times=1)
    assert status_of(sched, lambda: requests.post(url, headers=headers, **body)) == expected


@pytest.mark.parametrize(
    ("redirect", "status", "expected"), [(303, 502, 502), (303, 429, 429), (307, 502, 502), (307, 429, 200)]
)
def test_after_a_redirect_it_is_the_post_that_counts(sched, server, redirect, status, expected):
    url = server.url("/pay", status=redirect, to=server.url("/receipt", status=status, times=1))
    assert status_of(sched, lambda: requests.post(url, json={})) == expected


@pytest.mark.parametrize(
    "keywords",
    [
        lambda file: {"data": file},
        lambda file: {"data": file, "headers": {"Content-Type": "application/json"}},
        lambda file: {"data": file.read()},
        lambda file: {"files": {"report": file}},
    ],
)
def test_an_upload_from_a_closure_is_not_sent_again(sched, server, keywords):
    file, url = io.BytesIO(b"x" * 4000), server.url(status=429, times=1)
    assert status_of(sched, lambda: requests.put(url, **keywords(file))) == 429


def test_a_discarded_response_is_closed_and_the_last_one_is_unread(sched, server):
    responses = []

    def get():
        responses.append(requests.get(server.url(status=500, size=100_000), stream=True))
        return responses[-1]

    with sched.schedule(get).result(PATIENCE) as last:
        sched.shutdown()
        assert [each.raw.closed for each in responses] == [True, True, True, False]
        assert len(last.content) == 100_000


def test_a_response_that_has_had_its_retries_is_not_judged_again(sched, http, server):
    assert status_of(sched, lambda: http.get(server.url("/a", status=500)).result()) == 500
    assert (
        status_of(sched, lambda: sched.schedule(requests.get, args=[server.url(status=500)]).result()) == 500
    )
    assert len(server.log) == 8


@pytest.mark.parametrize("get", [requests.get, lambda url: requests.get(url).raise_for_status()])
@pytest.mark.parametrize(("retry", "count"), [(None, 1), (0, 0)])
def test_one_warning_names_retry_if_nobody_has_set_it(make, server, caplog, get, retry, count):
    sched = make(4, retry=retry)
    for future in [sched.submit(get, server.url(status=429)) for _ in range(8)]:
        future.exception(PATIENCE)
    assert caplog.text.count("retry=3") == count


def test_nested_tasks_finish_against_a_service_with_a_concurrency_cap(make, serve):
    sched, server = make(12, retry=Retry(base=0.2)), serve(rule=Cap(2, 0.02))

    def parent(number):
        children = [sched.submit(requests.get, server.url(f"/{number}/{n}")) for n in range(3)]
        return [child.result().status_code for child in children]

    assert list(sched.map(parent, range(24), timeout=3 * PATIENCE)) == [[200] * 3] * 24


# Arguments


def read_and_fail_once(file, error=OSError):
    data = file.read()
    return data if current_task().attempt > 1 else fail(error())


def opened(tmp_path, mode):
    (tmp_path / "file").write_text("abcdef")
    return (tmp_path / "file").open(mode)


def filled(file):
    file.write(b"abcdef")
    return file


def packed(tmp_path):
    (tmp_path / "file").write_bytes(gzip.compress(b"abcdef"))
    return gzip.open(tmp_path / "file")


@pytest.mark.parametrize(
    "new_file",
    [
        lambda tmp_path: opened(tmp_path, "rb"),
        lambda tmp_path: opened(tmp_path, "r"),
        lambda tmp_path: io.BytesIO(b"abcdef"),
        lambda tmp_path: filled(tempfile.NamedTemporaryFile()),  # noqa: SIM115
        lambda tmp_path: filled(tempfile.SpooledTemporaryFile()),  # noqa: SIM115
        packed,
    ],
)
@pytest.mark.parametrize("how", ["args", "kwargs", "partial"])
def test_a_file_is_put_back_where_it_was(sched, tmp_path, new_file, how):
    with new_file(tmp_path) as file:
        file.seek(2)
        calls = {
            "args": lambda: sched.submit(read_and_fail_once, file),
            "kwargs": lambda: sched.submit(read_and_fail_once, file=file),
            "partial": lambda: sched.submit(partial(read_and_fail_once, file)),
        }
        assert calls[how]().result(PATIENCE) in (b"cdef", "cdef")


@pytest.mark.parametrize("mode", ["w", "w+", "a+"])
def test_a_log_file_is_not_put_back(sched, tmp_path, mode):
    def note(file):
        print(current_task().attempt, file=file)
        return current_task().attempt > 1 or fail(OSError())

    with (tmp_path / "log").open(mode) as file:
        sched.submit(note, file).result(PATIENCE)
    assert (tmp_path / "log").read_text() == "1\n2\n"


def pipe():
    reading, writing = os.pipe()
    os.close(writing)
    return open(reading, "rb")


@pytest.mark.parametrize("new_argument", [lambda: (n for n in range(3)), lambda: map(str, "ab"), pipe])
@pytest.mark.parametrize("error", [OSError, partial(RetryAfter, 0), partial(Requeue, key="other")])
def test_a_task_whose_argument_cannot_be_put_back_is_not_retried(sched, new_argument, error):
    argument = new_argument()
    raised = sched.submit(lambda data: (list(data), fail(error())), argument).exception(PATIENCE)
    getattr(argument, "close", int)()
    assert type(argument).__name__ in raised.__notes__[0]
    assert sched.metrics().retried == 0


def test_a_task_that_has_closed_its_file_is_not_retried(sched):
    error = sched.submit(lambda file: (file.close(), fail(OSError())), io.BytesIO(b"a")).exception(PATIENCE)
    assert (type(error), "BytesIO" in error.__notes__[0]) == (OSError, True)


def test_a_plain_task_that_has_read_its_file_does_not_get_it_empty_after_retry_after(make):
    future = make(1).submit(read_and_fail_once, io.BytesIO(b"abc"), partial(RetryAfter, 0))
    assert "retry=" in future.exception(PATIENCE).__notes__[0]


def test_a_retry_does_not_move_a_file_that_another_task_is_reading(sched, gate):
    def fail_once_when_the_other_has_moved_it(file):
        if current_task().attempt == 1:
            has_begun.set()
            gate.reached()
            raise OSError

    def read_a_part(file):
        file.seek(4)
        gate()
        return file.read()

    file, has_begun = io.BytesIO(b"abcdef"), threading.Event()
    retried = sched.submit(fail_once_when_the_other_has_moved_it, file)
    has_begun.wait(PATIENCE)
    part = sched.submit(read_a_part, file)
    error = retried.exception(PATIENCE)
    gate.open()
    assert part.result(PATIENCE) == b"ef"
    assert "in use by another task" in error.__notes__[0]


def test_a_task_keeps_its_own_error_if_another_has_used_its_file_meanwhile(sched):
    def parent(file):
        sched.submit(lambda file: file.read(1), file).result()
        raise OSError

    error = sched.submit(parent, io.BytesIO(b"abc")).exception(PATIENCE)
    assert (type(error), "in use by another task" in error.__notes__[0]) == (OSError, True)


def test_a_file_is_not_moved_under_a_task_that_was_cancelled_and_still_runs(sched, gate):
    cancelled = sched.submit(lambda file: gate(), file := io.BytesIO(b"abc"))
    gate.reached()
    sched.cancel(cancelled)
    error = sched.submit(read_and_fail_once, file).exception(PATIENCE)
    assert "in use by another task" in error.__notes__[0]


def test_a_retry_does_not_undo_what_other_tasks_did_while_it_waited(make):
    def add_row(number, rows):
        if number == 0 and current_task().attempt == 1:
            raise Requeue(key="later")
        rows.write(b"%d" % number)

    sched, rows = make(1, retry=QUICK), io.BytesIO()
    sched.pause(key="later")
    first, *others = (sched.submit(add_row, number, rows) for number in range(3))
    others[-1].result(PATIENCE)
    sched.resume(key="later")
    first.result(PATIENCE)
    assert rows.getvalue() == b"120"


@pytest.mark.parametrize("error", [OSError, partial(Requeue, key="other")])
def test_a_task_does_not_get_its_parents_file_empty(sched, error):
    def parent(file):
        return sched.submit(read_and_fail_once, file, error).result()

    raised = sched.submit(parent, io.BytesIO(b"abc")).exception(PATIENCE)
    assert "in use by another task" in raised.__notes__[0]


@pytest.mark.parametrize("mode", ["w+b", "w+"])
def test_a_spooled_file_stays_in_memory(sched, mode):
    with tempfile.SpooledTemporaryFile(mode=mode) as file:
        file.write(content := b"abc" if "b" in mode else "abc")
        file.seek(0)
        assert sched.submit(read_and_fail_once, file).result(PATIENCE) == content
        assert file.name is None


@pytest.mark.parametrize("mode", ["w", "w+"])
def test_tasks_that_share_a_log_file_are_retried(sched, tmp_path, mode):
    def note(file):
        print(current_task().attempt, file=file)
        return current_task().attempt > 1 or fail(OSError())

    with (tmp_path / "log").open(mode) as file:
        assert sched.submit(lambda file: sched.submit(note, file).result(), file).result(PATIENCE)


def test_a_task_that_has_detached_its_file_is_not_retried(sched, tmp_path):
    future = sched.submit(lambda file: (file.detach().close(), fail(OSError())), opened(tmp_path, "r"))
    assert "TextIOWrapper" in future.exception(PATIENCE).__notes__[0]


@pytest.mark.parametrize("mode", ["rb", "r"])
@pytest.mark.parametrize("retry", [None, 3])
def test_tasks_that_take_turns_at_one_file_read_the_right_bytes(make, tmp_path, mode, retry):
    def read(file, number):
        with lock:
            file.seek(number * 16)
            return int(file.read(16))

    (tmp_path / "file").write_text("".join(f"{number:016}" for number in range(1500)))
    lock, numbers = threading.Lock(), random.Random(0).choices(range(1500), k=10_000)
    with (tmp_path / "file").open(mode) as file:
        assert list(make(8, retry=retry).map(partial(read, file), numbers)) == numbers


def test_a_file_is_put_back_for_each_of_the_tasks_that_have_it_in_turn(sched):
    file = io.BytesIO(b"abc")
    first = sched.submit(read_and_fail_once, file)
    first.result(PATIENCE)
    file.seek(1)
    assert sched.submit(read_and_fail_once, file).result(PATIENCE) == b"bc"


def test_a_task_that_has_timed_out_does_not_get_its_generator_again(sched):
    future = sched.schedule(lambda _: current_task().sleep(99), args=[iter([])], attempt_timeout=0.01)
    assert "list_iterator" in future.exception(PATIENCE).__notes__[0]


def test_a_task_that_has_timed_out_gets_its_file_again_whole(sched):
    def read(file):
        data = file.read()
        return data if current_task().attempt > 1 else current_task().sleep(99)

    assert sched.schedule(read, args=[io.BytesIO(b"abc")], attempt_timeout=0.5).result(PATIENCE) == b"abc"


def test_a_file_that_is_passed_twice_is_put_back(sched):
    file = io.BytesIO(b"abc")
    assert sched.submit(lambda file, _: read_and_fail_once(file), file, file).result(PATIENCE) == b"abc"


def test_a_file_stays_where_the_last_attempt_has_left_it(sched):
    file = io.BytesIO(b"bad\n2\n")
    assert isinstance(sched.submit(lambda file: int(file.readline()), file).exception(PATIENCE), ValueError)
    assert file.read() == b"2\n"


def test_a_retry_fails_if_its_file_was_read_and_another_task_has_had_it_since(make):
    sched, file = make(1, retry=QUICK), io.BytesIO(b"abc")
    sched.pause(key="later")
    first = sched.submit(read_and_fail_once, file, partial(Requeue, key="later"))
    sched.submit(lambda file: file.read(), file).result(PATIENCE)
    sched.resume(key="later")
    error = first.exception(PATIENCE)
    assert (type(error), type(error.__cause__)) == (RuntimeError, Requeue)


def test_a_fallback_result_is_given_if_the_argument_is_used_up(sched):
    assert sched.submit(lambda data: fail(Provisional(list(data))), iter("a")).result(PATIENCE) == ["a"]


def test_an_attempt_that_gets_no_retry_because_it_has_not_returned_says_so(sched, gate):
    error = sched.schedule(gate, attempt_timeout=0.01).exception(PATIENCE)
    assert isinstance(error, TaskTimeout)
    assert "not retried because it has still not returned" in str(error)


@pytest.mark.parametrize(
    "upload",
    [
        lambda sched, url, file: sched.schedule(lambda: requests.put(url, data=file).raise_for_status()),
        lambda sched, url, file: sched.schedule(
            lambda: requests.put(url, data=file.read()).raise_for_status()
        ),
        lambda sched, url, file: sched.submit(requests.post, url, files={"f": ("name", file)}),
    ],
)
def test_an_upload_that_raises_is_not_sent_again_empty(sched, server, upload):
    error = upload(sched, server.url(fault="reset", times=1), io.BytesIO(b"x" * 4000)).exception(PATIENCE)
    assert "used up" in error.__notes__[0]
    assert len(server.log) == 1


def test_an_upload_that_opens_its_file_or_is_given_it_is_sent_again_whole(sched, server):
    def upload(path, file=None):
        requests.put(
            server.url(path, status=429, times=1), data=file or io.BytesIO(b"abc")
        ).raise_for_status()

    for future in (sched.submit(upload, "/opens"), sched.submit(upload, "/given", io.BytesIO(b"abc"))):
        future.result(PATIENCE)
    assert [each.body for each in server.log] == [b"abc"] * 4


def test_a_warning_says_why_a_refused_upload_is_not_retried(sched, server, caplog):
    status_of(sched, lambda: requests.put(server.url(status=429), data=b"x"))
    assert "open the file inside the function" in caplog.text


def test_a_text_buffer_that_tasks_write_to_is_not_put_back(sched):
    def note(log):
        print(current_task().attempt, file=log)
        return current_task().attempt > 1 or fail(OSError())

    sched.submit(note, log := io.StringIO()).result(PATIENCE)
    assert log.getvalue() == "1\n2\n"


def test_a_class_that_cannot_be_hashed_may_be_an_argument_and_a_result(sched):
    value = type("Meta", (type,), {"__eq__": lambda *_: False})("Odd", (), {})()
    assert sched.submit(lambda each: each, value).result(PATIENCE) is value
