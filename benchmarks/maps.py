"""`run_map`: its cost beside `run_batch`, and a notebook's job beside the usual combination of libraries."""

import logging
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial

import diskcache
import openai
import tenacity
from tqdm.contrib.concurrent import thread_map

from priosched import Job, run_batch, run_map
from tests.server import Quota, Server

from .harness import Report

ITEMS, ROWS, WORKERS, RATE, LATENCY = 100_000, 1000, 32, 20, 0.2
ANSWER = {"choices": [{"message": {"content": "tag"}}]}

Classify = Callable[[str], str | None]


def texts(count: int) -> list[str]:
    rng = random.Random(count)
    return [rng.randbytes(rng.randint(10, 150)).hex() for _ in range(count)]


def seconds_for(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def mapped(items: list[str], again: list[float]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        call = partial(run_map, len, items, store=f"{folder}/jobs.db", name="bench", progress=False)
        first = seconds_for(call)
        again.append(seconds_for(call))
        return first


def batched(items: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        jobs = (Job(number, item, key="bench") for number, item in enumerate(items))
        return seconds_for(
            lambda: run_batch(lambda job: len(job.data), jobs, store=f"{folder}/db", name="bench")
        )


def ours(classify: Classify, rows: list[str], folder: str) -> list[object]:
    options = {"concurrency": WORKERS, "progress": False, "return_exceptions": True}
    return run_map(classify, rows, store=f"{folder}/jobs.db", name="tags", **options)


def usual(classify: Classify, rows: list[str], folder: str) -> list[object]:
    """The settings of tenacity are those in OpenAI's cookbook."""
    wait, stop = tenacity.wait_random_exponential(min=1, max=60), tenacity.stop_after_attempt(6)
    retrying = tenacity.retry(wait=wait, stop=stop)(classify)
    with diskcache.Cache(folder) as cache:
        cached = cache.memoize()(retrying)

        def result_or_error(text: str) -> object:
            try:
                return cached(text)
            except tenacity.RetryError as error:
                return error

        return thread_map(result_or_error, rows, max_workers=WORKERS, disable=True)


def notebook_job(client: Callable[[Classify, list[str], str], list[object]]) -> tuple[float, int, int]:
    """The seconds, the refusals and the lost rows, against a limit that the client is not told."""
    quota = Quota(RATE)
    with (
        Server(rule=lambda arrival: {"wait": LATENCY, "json": ANSWER} | quota(arrival)) as server,
        openai.OpenAI(base_url=server.base, api_key="made-up", max_retries=0) as sdk,
        tempfile.TemporaryDirectory() as folder,
    ):

        def classify(text: str) -> str | None:
            reply = sdk.chat.completions.create(model="model", messages=[{"role": "user", "content": text}])
            return reply.choices[0].message.content

        began = time.perf_counter()
        lost = sum(each != "tag" for each in client(classify, texts(ROWS), folder))
        return time.perf_counter() - began, sum(each.status == 429 for each in server.log), lost


def run(report: Report) -> None:
    items, again = texts(ITEMS), []
    logging.disable(logging.WARNING)  # that the results come from an earlier call
    peer = {"run_batch": partial(batched, items)}
    report.compare(f"{ITEMS:,} items", "s", partial(mapped, items, again), peer, at_most=1.3)
    logging.disable(logging.NOTSET)
    report.check(f"  a call that finds them all done: {max(again):.1f} s", max(again) < 5)
    mine, theirs = zip(
        *((notebook_job(ours), notebook_job(usual)) for _ in range(report.rounds)), strict=True
    )
    for place, (figure, unit) in enumerate((("time", "s"), ("refusals", "calls"))):
        figures = ([each[place] for each in side] for side in (mine, theirs))
        report.add(f"{ROWS:,} rows, {figure}", unit, next(figures), "thread_map with tenacity", next(figures))
    lost, lost_by_peer = (sum(each[2] for each in side) for side in (mine, theirs))
    report.check(f"  rows lost in all rounds: {lost}, against {lost_by_peer}", not lost)
