"""`run_map` and `Progress` with real pandas and NumPy, and in a real IPython kernel."""

import json
from collections import Counter

import pytest

from priosched import Job, open_batch, run_batch, run_map

from ..support import PATIENCE, ROOT, until

np, pd, jupyter = map(pytest.importorskip, ("numpy", "pandas", "jupyter_client.manager"))

SETUP = """
import openai, pandas as pd
from priosched import run_map

client = openai.OpenAI(base_url={url!r}, api_key="made-up", max_retries=0)
df = pd.DataFrame({{"text": [f"row {{n * 7 % 200}}" for n in range(200)]}})

def classify(text):
    reply = client.chat.completions.create(model=text, messages=[], extra_query={{"text": text}})
    return reply.choices[0].message.content
"""
FILL = 'df["tag"] = run_map(classify, df.text, store="jobs.db", name="tags", concurrency=4)'
CHECK = 'assert df.tag.tolist() == ["tag of " + text for text in df.text]; del df["tag"]'


class Notebook:
    def __init__(self, folder):
        environment = {"HOME": str(folder), "PYTHONPATH": str(ROOT)}
        self.kernel, self.client = jupyter.start_new_kernel(cwd=str(folder), env=environment)

    def outputs(self):
        """The messages of the cell that runs, up to its end."""
        while (message := self.client.get_iopub_msg(timeout=2 * PATIENCE))["content"].get(
            "execution_state"
        ) != "idle" or message["parent_header"].get("msg_type") != "execute_request":
            yield message["msg_type"], message["content"]

    def run(self, cell):
        self.client.execute(cell)
        outputs = list(self.outputs())
        assert [content["traceback"] for kind, content in outputs if kind == "error"] == []
        return outputs


@pytest.fixture
def notebook(tmp_path):
    notebook = Notebook(tmp_path)
    yield notebook
    notebook.client.stop_channels()
    notebook.kernel.shutdown_kernel(now=True)


def tag(arrival):
    text = arrival.target.partition("text=")[2].replace("+", " ").replace("%20", " ")
    return {"wait": 0.03, "json": {"choices": [{"message": {"content": f"tag of {text}"}}]}}


@pytest.mark.timeout(180)
def test_one_line_fills_a_column_through_an_interruption_and_a_sort(notebook, serve):
    server = serve(rule=tag)
    notebook.run(SETUP.format(url=server.base))
    notebook.client.execute(FILL)
    until(lambda: len(server.log) >= 100)
    notebook.kernel.interrupt_kernel()
    assert [content["ename"] for kind, content in notebook.outputs() if kind == "error"] == [
        "KeyboardInterrupt"
    ]
    assert len(server.log) < 200
    outputs = notebook.run(f"{FILL}\n{CHECK}")
    notebook.run(f'df = df.sort_values("text")\n{FILL}\n{CHECK}')
    assert Counter(json.loads(each.body)["model"] for each in server.log) == Counter(
        f"row {n}" for n in range(200)
    )
    kinds = Counter(kind for kind, _ in outputs)
    assert (kinds["display_data"], kinds["update_display_data"] > 0) == (1, True)
    assert (
        "200/200 done"
        in [each for kind, each in outputs if kind == "update_display_data"][-1]["data"]["text/html"]
    )


def test_a_whole_data_frame_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"one column, such as df\.text"):
        run_map(len, pd.DataFrame({"text": ["a"]}), store=tmp_path / "db", name="n")


def test_numpy_scalars_count_as_pythons_in_an_item(tmp_path):
    items = [1, 2.5, True, "a", {"n": 1}]
    run_map(repr, items, store=tmp_path / "db", name="n")
    same = [np.int64(1), np.float32(2.5), np.True_, np.str_("a"), {"n": np.uint8(1)}]
    assert run_map(repr, same, store=tmp_path / "db", name="n") == list(map(repr, items))


def test_the_labels_of_a_row_count_and_a_missing_value_is_allowed(tmp_path):
    items = [pd.Series({"cat": 1, "dog": 0}), pd.Series({"dog": 1, "cat": 0}), pd.NA]
    options = {"store": tmp_path / "db", "name": "n"}
    run_map(lambda row: row if row is pd.NA else row.idxmax(), items, **options)
    assert run_map(repr, items[::-1], **options) == [None, "dog", "cat"]


def test_a_job_takes_numpy_scalars(tmp_path):
    one = np.int64(1)
    job = Job(one, {one: [np.float32(0.5), np.True_]}, priority=one, key=("k", one), cost=np.float32(2))
    run_batch(lambda job: repr(job), [job], store=tmp_path / "db", name="n")
    expected = Job(1, {"1": [0.5, True]}, priority=1, key=("k", 1), cost=2.0)
    assert open_batch(tmp_path / "db", "n").result(one) == repr(expected)
