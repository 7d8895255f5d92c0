"""The programs of docs/recipes.md, each against a loopback server that throttles once."""

import json

from ..test_docs import EXAMPLES, run_example
from .clients import SLOW_DOWN

LLM, GITHUB, BOTO3, TESTING = (name for name in EXAMPLES if name.startswith("recipes"))


def test_the_llm_batch_writes_its_answers_and_sends_no_prompt_again(serve, tmp_path):
    answer = {"choices": [{"message": {"content": "ok"}}], "usage": {"total_tokens": 9}}
    refusal = {"status": 429, "h": "retry-after-ms:10", "json": {}}
    server = serve(rule=lambda _: refusal if len(server.log) == 1 else {"json": answer})
    environment = {"OPENAI_BASE_URL": server.base, "OPENAI_API_KEY": "made-up"}
    for prompts in ("one\n\ntwo\none\n", "three\none\ntwo\n"):
        (tmp_path / "prompts.txt").write_text(prompts)
        run_example(LLM, tmp_path, environment)
    lines = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert {line["prompt"]: line["answer"] for line in lines} == dict.fromkeys(("one", "two", "three"), "ok")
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


def test_the_mock_sees_the_requests_and_the_proxy_none(server, tmp_path):
    run_example(TESTING, tmp_path, {"HTTPS_PROXY": server.base})
    assert server.log == []
