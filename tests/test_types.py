"""A type checker finds the mistakes that users make, and no fault in the manual's examples."""

import re
import subprocess
import sys

import pytest

from .support import ROOT
from .test_docs import EXAMPLES

CORRECT = """
import requests
from priosched import Limit, RequestScheduler, Retry, Scheduler, current_task, run_map

def user(name: str) -> dict[str, int]:
    return {name: current_task().attempt}

async def later(n: int) -> int:
    return n

sched, http = Scheduler(4), RequestScheduler(4, limits={"h": [Limit(rate=1)]}, on_full="raise")
api = sched.with_options(key="api", retry=Retry(2), priority="high", cost=lambda name: len(name))
http.get("u", {"a": 1}, headers={"a": "b"}, timeout=(1, 2), auth=requests.auth.HTTPBasicAuth("u", "p"))
http.post("u", json={}, params={"a": 1}, priority="low", to="file").result().json()
api.wrap(user)("ada")["ada"] + api.submit(later, 1).result()
sum(api.map(later, [1])) + api.wrap(later)(1) + next(api.map_as_completed(later, [1]))[1].result()
run_map(user, ["a"], store="s", name="n", parse=str, cost=len, key=lambda name: name[0])[0].upper()
"""
MISTAKES = [
    'http.get("u", priorty=1)',
    'http.get("u", timeout="5")',
    'http.head("u", allow_redirects="no")',
    'http.post("u", jsn={})',
    'http.put("u", headers={"a": 1})',
    'http.patch("u", retry="3")',
    'http.delete("u", total_timeout="1")',
    'http.options("u", priority="top")',
    'http.request("GET", "u", heders={})',
    'http.get("u").status_code',
    "RequestScheduler(4, limit={})",
    'RequestScheduler(4, limits={"h": 10})',
    'Scheduler(4, on_full="drop")',
    "sched.configure(concurency=2)",
    'http.configure(max_size="10")',
    'sched.on("finished", print)',
    "sched.with_options(id=1)",
    'api.with_options(delay="1")',
    "api.submit(user, 5)",
    "api.wrap(user)()",
    "api.map_as_completed(user, [1])",
    '[future.result().upper() for _, future in sched.map_as_completed(user, ["a"])]',
    "current_task().atempt",
    'run_map(user, [1], store="s", name="n")',
    'run_map(user, ["a"], store="s", name="n", parse=int)[0].bit_lenght()',
    'run_map(user, ["a"], store="s", name="n", parse=str, return_exceptions=True)[0].upper()',
    'run_map(user, ["a"], store="s")',
    "sched.slot(priorty=1)",
]


@pytest.mark.timeout(300)
def test_mypy_finds_each_planted_mistake_and_nothing_else(tmp_path):
    pytest.importorskip("mypy", reason="it needs the lint extra")
    (tmp_path / "mistakes.py").write_text(CORRECT + "\n".join(MISTAKES))
    for name, code in EXAMPLES.items():
        (tmp_path / f"{re.sub('[.-]', '_', name)}.py").write_text(code)
    command = [sys.executable, "-m", "mypy", "--config-file=", f"--cache-dir={tmp_path / 'cache'}"]
    options = ["--follow-imports=silent", "--ignore-missing-imports", *tmp_path.glob("*.py")]
    output = subprocess.run([*command, *options], cwd=ROOT, capture_output=True, text=True).stdout
    first = CORRECT.count("\n") + 1
    found = set(re.findall(r"(\w+)\.py:(\d+): error", output))
    assert found == {("mistakes", str(first + n)) for n in range(len(MISTAKES))}, output
