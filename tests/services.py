"""Simulated services, and a seeded sweep of random ones.

A service is a function of the time and a call's number. It returns the seconds until the client hears back,
and the error to raise or None. Most functions here put a rule in front of another service.
"""

import math
import random
from collections import deque
from types import SimpleNamespace
from typing import NamedTuple

from .simulation import Simulation

QUICKLY = 0.02  # the seconds in which a refusal arrives


class HttpError(Exception):
    """An error like that of an SDK."""

    def __init__(self, status, headers=None):
        self.response = SimpleNamespace(status_code=status, headers=headers or {})


def error_of(how, wait=None):
    """`how` is a status or an exception type. `wait` is stated in a header."""
    if not isinstance(how, int):
        return how()
    return HttpError(how, None if wait is None else {"retry-after-ms": f"{wait * 1000 + 0.1:.1f}"})


def steady(latency=0.1, seed=0):
    """It answers every call, in between a half and one and a half times `latency`."""
    rng = random.Random(seed)
    return lambda now, number: (latency * rng.uniform(0.5, 1.5), None)


def failing(inner, when, how, wait=None, after=QUICKLY):
    """It fails the attempts for which `when(now, number)` is true."""
    return lambda now, number: (after, error_of(how, wait)) if when(now, number) else inner(now, number)


def down(inner, begin=0, end=math.inf, how=502, **options):
    return failing(inner, lambda now, _: begin <= now < end, how, **options)


def broken(inner, numbers, how=502, **options):
    return failing(inner, lambda _, number: number in numbers, how, **options)


def flaky(inner, share, how, seed=0, **options):
    rng = random.Random(f"flaky {seed}")
    return failing(inner, lambda *_: rng.random() < share, how, **options)


def limited(inner, wait_for, how=429, advice=None, after=QUICKLY):
    """`wait_for(now, number)` counts a call and returns 0, or says how long the call has to wait.

    `advice` turns that wait into the one that is stated: `float` for the exact one, or `math.ceil`.
    """

    def service(now, number):
        wait = wait_for(now, number)
        return (after, error_of(how, advice and advice(wait))) if wait > 0 else inner(now, number)

    return service


def bucket(rate, burst=1, cost=lambda number: 1):
    full_at = 0

    def wait_for(now, number):
        nonlocal full_at
        next_full_at = max(full_at, now) + cost(number) / rate
        if (wait := next_full_at - now - burst / rate) > 1e-9:
            return wait
        full_at = next_full_at
        return 0

    return wait_for


def sliding_window(count, seconds):
    admitted = deque([-math.inf] * count, maxlen=count)
    return lambda now, _: max(0, admitted[0] + seconds - now) or admitted.append(now) or 0


def fixed_window(count, seconds):
    admitted = deque([-1] * count, maxlen=count)  # the window of each call
    return lambda now, _: (
        seconds - now % seconds if admitted[0] == now // seconds else admitted.append(now // seconds) or 0
    )


def capped(inner, most, how=503, **options):
    """It takes only so many calls at once."""
    ends = [0] * most

    def service(now, number):
        seconds, error = inner(now, number)
        if error is None:
            ends[ends.index(min(ends))] = now + seconds
        return seconds, error

    return failing(service, lambda now, _: min(ends) > now, how, **options)


def queueing(inner, slots, timeout, how=TimeoutError):
    """It queues the calls beyond its slots, and does their work even after their clients have timed out."""
    ends = [0] * slots

    def service(now, number):
        slot = ends.index(min(ends))
        ends[slot] = max(now, ends[slot]) + inner(now, number)[0]
        return (ends[slot] - now, None) if ends[slot] - now < timeout else (timeout, error_of(how))

    return service


# The sweep


class Case(NamedTuple):
    """A service, with a backlog for it."""

    kind: str
    service: object
    calls: int
    workers: int
    least: float  # the seconds that a client would need if it knew the service's rules
    broken: frozenset = frozenset()


class Score(NamedTuple):
    """How a backlog has fared."""

    lost: int  # calls that were not broken
    time: float  # as a multiple of the least
    refused: float  # failed attempts for each call


KINDS = (
    "bucket", "window", "two rates", "costs", "cap", "cap and rate", "queue", "random refusals",
    "outage", "two outages", "rate and outage", "broken", "rate and broken", "cap and random",
)  # fmt: skip


def random_case(kind, seed, calls=1000):
    """The workers are always enough to exceed the service's limits."""
    rng = random.Random(f"{kind} {seed}")

    def spread(low, high):
        return low * (high / low) ** rng.random()

    latency, workers = spread(0.05, 10), rng.choice([8, 16, 32, 64])
    service, bad = steady(latency, seed), frozenset()
    rate = workers / latency  # it falls with each limit
    how, advice = rng.choice([(429, None), (429, float), (429, math.ceil), (503, None), (502, None)])
    after, free, idle = spread(0.005, min(0.3, latency)), 0, 0
    if "cap" in kind:
        most = rng.randint(1, workers // 2)
        service, rate = (
            capped(service, most, rng.choice([429, 503, ConnectionRefusedError]), after=after),
            most / latency,
        )
    if kind == "queue":
        slots = rng.randint(1, workers // 8)
        timeout = latency * spread(4, 7)
        service, rate = queueing(service, slots, timeout, rng.choice([TimeoutError, 504])), slots / latency
    if kind == "bucket" or "rate" in kind:
        rate, free = rate * spread(0.05, 0.8), round(spread(2, calls / 10))
        service = limited(service, bucket(rate, free), how, advice, after)
    if kind in ("window", "two rates"):
        rate, count = rate * spread(0.1, 0.7), calls // rng.choice([10, 20, 40])
        service = limited(
            service, rng.choice([fixed_window, sliding_window])(count, count / rate), 429, advice, after
        )
        free = count
    if kind == "costs":
        costs = [spread(1, 30) for _ in range(calls)]
        rate, free = rate * spread(0.05, 0.8), spread(5, calls / 10)
        mean = sum(costs) / calls
        service = limited(service, bucket(rate * mean, free * mean, costs.__getitem__), 429, advice, after)
    if "random" in kind:
        share = spread(0.01, 0.1 if "cap" in kind else 0.4)
        service = flaky(service, share, rng.choice([429, 529]), seed, after=after)
        idle = calls * share / (1 - share) * after / (rate * latency)
    if "broken" in kind:
        first = rng.randrange(calls // 2)
        bad = frozenset(range(first, first + round(spread(1, calls / 10))))
        service, free = (
            broken(service, bad, rng.choice([500, 502, ConnectionResetError]), after=after),
            free + len(bad),
        )
    work = (calls - free) / rate
    for begin in [0.2 * work, 0.5 * work][: ("outage" in kind) + (kind == "two outages")]:
        seconds = spread(5, 600)
        how = rng.choice([500, 502, 503, ConnectionRefusedError])
        begin = max(begin, 2 * latency) + idle
        service = down(service, begin, begin + seconds, how, after=after)
        idle += max(0, seconds - free / rate)
    return Case(kind, service, calls, workers, work + idle + latency, bad)


def score(case, seed=0, **settings):
    run = Simulation(case.service, case.workers, seed=seed, **settings).add(case.calls).run()
    seconds = max(at for number, at in run.ended_at.items() if number not in case.broken)
    refused = sum(each.error is not None and each.number not in case.broken for each in run.log)
    return Score(len(run.lost - case.broken), seconds / case.least, refused / case.calls)
