"""A backlog, the real core, and a simulated service, on a virtual clock with the default durations."""

import heapq
import itertools
import math
import random
from collections import deque
from types import SimpleNamespace

from priosched import Retry
from priosched.core.dispatcher import Dispatcher
from priosched.core.effects import EffectSink
from priosched.core.task import DONE, TaskOptions
from priosched.policy import Settings
from priosched.pool.attempt import decide_after
from priosched.throttle import retry

from .test_dispatcher import CheckedSubscriber, CheckedTask


class HttpError(Exception):
    """An error like that of an SDK."""

    def __init__(self, status, headers=None):
        self.response = SimpleNamespace(status_code=status, headers=headers or {})


def refusal(advice, status, seconds):
    """`advice` says how the service names the wait: "exact", "whole" seconds, or not at all."""
    headers = {
        "exact": {"retry-after-ms": f"{seconds * 1000 + 0.1:.1f}"},
        "whole": {"retry-after": math.ceil(seconds)},
    }
    return HttpError(status, headers.get(advice))


def bucket(rate, burst, advice=None, status=429):
    full_at = 0

    def service(now, number):
        nonlocal full_at
        if (wait := full_at - now - (burst - 1) / rate) > 0:
            return refusal(advice, status, wait)
        full_at = max(full_at, now) + 1 / rate

    return service


def sliding_window(count, seconds, advice=None):
    admitted = deque(maxlen=count)

    def service(now, number):
        if len(admitted) == count and admitted[0] + seconds > now:
            return refusal(advice, 429, admitted[0] + seconds - now)
        admitted.append(now)

    return service


def fixed_window(count, seconds, advice=None):
    counts = {}

    def service(now, number):
        window = now // seconds
        counts[window] = counts.get(window, 0) + 1
        return refusal(advice, 429, (window + 1) * seconds - now) if counts[window] > count else None

    return service


def at_random(share, status):
    rng = random.Random(0)
    return lambda now, number: HttpError(status) if rng.random() < share else None


class Simulation:
    """`service(now, number)` returns the error with which an attempt of that task fails, or None."""

    def __init__(self, service, count, latency=0.05, workers=16, key=lambda number: "k", seed=0, **settings):
        self.rng, self.sink = random.Random(seed), EffectSink()
        self.settings = Settings(workers, **{"retry": Retry(), **settings})
        self.core, self.service, self.latency = Dispatcher(self.settings, self.sink), service, latency
        self.now, self.events, self.numbers = 0.0, [], itertools.count()
        # The log has each arrival's time, task and error.
        self.log, self.warnings, self.subscribers = [], [], []
        self.key, self.refusal_latency = key, 0.002
        self.add(count)

    def add(self, count):
        for number in range(len(self.subscribers), len(self.subscribers) + count):
            task = CheckedTask(int, (number,), None, None, 0, False, TaskOptions(key=self.key(number)))
            self.subscribers.append(CheckedSubscriber(task, None))
            self.core.add(task, self.now)

    def after(self, seconds, action, *args):
        heapq.heappush(
            self.events, (self.now + seconds * self.rng.uniform(0.7, 1.3), next(self.numbers), action, args)
        )

    def arrive(self, task):
        error = self.service(self.now, task.args[0])
        self.log.append((self.now, task.args[0], error))
        self.after(self.latency if error is None else self.refusal_latency, self.answer, task, error)

    def answer(self, task, error):
        if error is None:
            self.core.finish(task, None, self.now)
        else:
            self.core.fail(task, error, decide_after(task, error, self.settings), self.now)

    def run(self, until=math.inf):
        jitter, retry._random = retry._random, self.rng
        try:
            while self.step(until):
                pass
        finally:
            retry._random = jitter
        return self

    def step(self, until):
        while self.core.slots.fill(self.now):
            self.after(0.002, self.arrive, self.core.take(self.now, "worker"))
        if self.sink.pending is not None:
            self.warnings += map(str, self.sink.pending.warnings)
            self.sink.pending = None
        at = min(self.core.next_wakeup(self.now), self.events[0][0] if self.events else math.inf)
        if self.core.is_idle() or at > until:
            return False
        assert at < math.inf, "it hangs"
        self.now = max(self.now, at)
        if self.events and self.events[0][0] <= at:
            _, _, action, args = heapq.heappop(self.events)
            action(*args)
        else:
            self.core.expire(self.now)
        return True

    @property
    def lost(self):
        return sum(subscriber._status != DONE for subscriber in self.subscribers)

    @property
    def refused(self):
        return sum(error is not None for _, _, error in self.log)
