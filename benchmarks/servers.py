"""The tests' server, in a process of its own so that it does not share the client's GIL."""

import multiprocessing
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tests.server import Arrival, Authority, Quota, Server

Rule = Callable[[Arrival], dict[str, Any]]


def rule_for(kind: str, seed: int) -> Rule | None:
    """Each kind but "instant" and "tls" answers in 50 to 150 ms."""
    rng, quota = random.Random(seed), Quota(10)

    def rule(arrival: Arrival) -> dict[str, Any]:
        plan: dict[str, Any] = {"wait": rng.uniform(0.05, 0.15)}
        if kind == "quota":
            plan |= quota(arrival)
        elif kind == "failing" and rng.random() < 0.2:
            plan["status"] = 503
        elif kind == "stalling" and rng.random() < 0.04:
            plan["fault"] = rng.choice(["hang", "drip"])
        return plan

    def faulty(arrival: Arrival) -> dict[str, Any]:
        faults = [{"status": 503}, *({"fault": name} for name in ("reset", "cut", "cut-headers"))]
        roll = rng.random()
        return {"fault": "hang"} if roll < 0.001 else rng.choice(faults) if roll < 0.03 else {}

    return None if kind in ("instant", "tls") else faulty if kind == "faulty" else rule


def _serve(kinds: list[str | Rule], seed: int, keep_log: bool, pipe: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ca = Authority(folder)
        servers = [
            Server(
                f"127.0.0.{n}",
                tls=ca.server_context() if kind == "tls" else None,
                rule=rule_for(kind, seed * 1000 + n) if isinstance(kind, str) else kind,
                keep_log=keep_log,
            )
            for n, kind in enumerate(kinds, 1)
        ]
        pipe.send(([server.base for server in servers], ca.path))
        while pipe.recv():
            pipe.send([arrival for server in servers for arrival in server.log])


@dataclass
class Hosts:
    bases: list[str]
    ca_path: str
    pipe: Any

    def log(self) -> list[Arrival]:
        self.pipe.send(True)
        return self.pipe.recv()


@contextmanager
def hosts(kinds: list[str | Rule], seed: int = 0, keep_log: bool = True) -> Iterator[Hosts]:
    """One server of each kind, on 127.0.0.1, 127.0.0.2 and so on.

    A kind may also be a rule that can be pickled.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(kinds, seed, keep_log, theirs), daemon=True)
    process.start()
    try:
        yield Hosts(*ours.recv(), ours)
    finally:
        ours.send(False)
        process.join()
