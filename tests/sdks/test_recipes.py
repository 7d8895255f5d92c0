"""The programs of docs/recipes.md, each against a loopback server that throttles once."""

import json
import signal
import socket
import subprocess
import sys
from collections import Counter

import requests

from ..support import PATIENCE, ROOT, until
from ..test_docs import EXAMPLES, run_example
from ..throttle.test_real_services import ModelServer
from .clients import SLOW_DOWN

LLM, GITHUB, BOTO3, WEB_APP, GUNICORN, SEVERAL_CALLS, MODEL_SERVER, TESTING = (
    name for name in EXAMPLES if name.startswith("recipes")
)


def test_the_llm_recipe_writes_its_answers_and_sends_no_prompt_again(serve, tmp_path):
    answer = {"output": [{"type": "message", "content": [{"type": "output_text", "text": "ok"}]}]}
    refusal = {"status": 429, "h": "retry-after-ms:10", "json": {}}
    server = serve(rule=lambda _: refusal if len(server.log) == 1 else {"json": answer})
    environment = {"OPENAI_BASE_URL": server.base, "OPENAI_API_KEY": "made-up"}
    for prompts in ("one\n\ntwo\n", "three\none\ntwo\n"):
        (tmp_path / "prompts.txt").write_text(prompts)
        run_example(LLM, tmp_path, environment)
    answers = json.loads((tmp_path / "answers.json").read_text())
    assert answers == [["three", "ok"], ["one", "ok"], ["two", "ok"]]
    assert len(server.log) == 4


def test_every_page_is_read_from_github(serve, tmp_path):
    def rule(arrival):
        if len(server.log) == 1:
            return {"status": 403, "h": "Retry-After:0.01"}
        if arrival.target.endswith("page=2"):
            return {"json": [{"tag_name": "v1"}]}
        return {"json": [{"tag_name": "v2"}], "h": f'Link:<{server.base}{arrival.path}?page=2>; rel="next"'}

    server = serve(rule=rule)
    output = run_example(GITHUB, tmp_path, {"GITHUB_API_URL": server.base, "GITHUB_TOKEN": "made-up"})
    assert sorted(output) == ["pallets/click ['v2', 'v1']", "psf/requests ['v2', 'v1']"]


def test_a_folder_is_uploaded_with_boto3(serve, tmp_path):
    server = serve(rule=lambda _: SLOW_DOWN if len(server.log) == 1 else {"text": ""})
    (tmp_path / "reports/old").mkdir(parents=True)
    for name in ("a", "old/b"):
        (tmp_path / "reports" / name).write_text(name)
    credentials = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up"}
    run_example(BOTO3, tmp_path, {"AWS_ENDPOINT_URL": server.base, **credentials})
    stored = {each.path: each.body for each in server.log if each.status == 200}
    assert stored == {"/my-reports/reports/a": b"a", "/my-reports/reports/old/b": b"old/b"}


def test_a_user_gets_a_streamed_answer_during_a_backfill_and_gunicorn_stops_promptly(serve, tmp_path):
    chunks = [{"choices": [{"delta": {"content": word}}]} for word in ("one ", "two")]
    stream = {"text": "".join(f"data: {json.dumps(each)}\n\n" for each in chunks)}
    server = serve(
        rule=lambda its: stream if "chat" in its.path else {"json": {"data": [{"embedding": [1]}]}}
    )
    (tmp_path / "app.py").write_text(EXAMPLES[WEB_APP])
    (tmp_path / "gunicorn.conf.py").write_text(EXAMPLES[GUNICORN])
    environment = {
        "OPENAI_BASE_URL": server.base,
        "OPENAI_API_KEY": "made-up",
        "PYTHONPATH": str(ROOT),
        "HOME": str(tmp_path),
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, number = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        arguments = f"-m gunicorn --threads 8 --graceful-timeout 600 --bind fd://{number} app:app".split()
        gunicorn = subprocess.Popen(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, pass_fds=[number]
        )
    try:
        requests.post(f"{url}/backfill", json=["text"] * 10_000, timeout=2 * PATIENCE)
        until(lambda: len(server.log) > 30)
        assert requests.post(f"{url}/ask", data="why?", timeout=PATIENCE).text == "one two"
        gunicorn.terminate()
        assert gunicorn.wait(PATIENCE) == 0
    finally:
        gunicorn.send_signal(signal.SIGQUIT)
        gunicorn.wait()


def test_only_the_refused_call_of_several_is_repeated(serve, tmp_path):
    def rule(arrival):
        is_first_charge = [each.path for each in server.log].count("/charge") == 1
        return {"status": 429} if arrival.path == "/charge" and is_first_charge else {}

    server = serve(rule=rule)
    assert run_example(SEVERAL_CALLS, tmp_path, {"SHOP_URL": server.base}) == ["['book', 'lamp']"]
    assert Counter(each.path for each in server.log) == {"/reserve": 2, "/charge": 3, "/ship": 2}


def test_a_model_server_that_queues_answers_every_prompt(serve, tmp_path):
    queue, answer = ModelServer(2, 0.1), {"json": {"choices": [{"message": {"content": "ok"}}]}}
    server = serve(rule=lambda arrival: queue(arrival) | answer)
    assert run_example(MODEL_SERVER, tmp_path, {"MODEL_URL": server.base, "TIMEOUT": "0.8"}) == [
        "100 answers"
    ]


def test_the_mock_sees_the_requests_and_the_proxy_none(server, tmp_path):
    run_example(TESTING, tmp_path, {"HTTPS_PROXY": server.base})
    assert server.log == []
