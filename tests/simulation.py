"""The real core and a simulated service, on a virtual clock with the default durations."""

import heapq
import itertools
import math
import random
from collections import Counter
from typing import NamedTuple

from priosched import Retry
from priosched.core.dispatcher import Dispatcher
from priosched.core.effects import EffectSink
from priosched.core.task import DONE, Subscriber, Task, TaskOptions
from priosched.policy import Settings
from priosched.pool.attempt import assess
from priosched.throttle import retry

TRAVEL = 0.002  # the seconds in which an attempt reaches its service


class Arrival(NamedTuple):
    time: float
    number: int
    error: BaseException | None


class Simulation:
    """Runs numbered calls on one or more schedulers, which are called clients.

    `service(now, number)` is called when an attempt arrives. It returns the seconds until the client hears
    back, and the error to raise or None. The settings are a batch's, unless they are given.
    """

    def __init__(self, service, workers=16, clients=1, seed=0, **settings):
        self.service, self.rng, self.sink = service, random.Random(seed), EffectSink()
        self.settings = Settings(workers, **{"retry": Retry(), "is_batch": True, **settings})
        self.clients = [Dispatcher(self.settings, self.sink) for _ in range(clients)]
        self.core = self.clients[0]
        self.now, self.events, self.ties = 0.0, [], itertools.count()
        self.log, self.warnings, self.subscribers = [], [], []
        self.ended_at, self.to_follow = {}, {}

    def add(self, count, key="k", priority=0, outstanding=None, **options):
        """Schedule calls. With `outstanding`, each call that ends schedules the next, as pages do."""
        first = len(self.subscribers)
        for number in range(first, first + count):
            its_options = TaskOptions(key=key(number) if callable(key) else key, **options)
            task = Task(int, (number,), None, None, priority, False, its_options)
            task.subscriber = subscriber = Subscriber()
            subscriber._task, subscriber._status = task, 0
            subscriber._options = subscriber._wakers = subscriber._listeners = None
            self.subscribers.append(subscriber)
        later = iter(range(first, first + count))
        for number in itertools.islice(later, outstanding):
            self.schedule(number, later)
        return self

    def schedule(self, number, later):
        self.to_follow[number] = later
        self.clients[number % len(self.clients)].add(self.subscribers[number]._task, self.now)

    def after(self, seconds, action, *args):
        heapq.heappush(self.events, (self.now + seconds, next(self.ties), action, args))
        return self

    def arrive(self, core, task):
        seconds, error = self.service(self.now, task.args[0])
        self.log.append(Arrival(self.now, task.args[0], error))
        self.after(seconds, self.answer, core, task, error)

    def answer(self, core, task, error):
        (number,) = task.args
        if error is None:
            core.finish(task, None, self.now)
        else:
            core.fail(task, error, assess(task, error, self.settings), self.now)
        for outage in core.reactions.take_uncounted(None, self.now):
            outage.note_stored(None, False)  # every job is on the scheduler
        if self.subscribers[number]._status:
            self.ended_at[number] = self.now
            later = self.to_follow.pop(number)
            if (following := next(later, None)) is not None:
                self.schedule(following, later)

    def run(self, until=math.inf):
        jitter, retry._random = retry._random, self.rng
        try:
            while self.step(until):
                pass
        finally:
            retry._random = jitter
        return self

    def step(self, until):
        at = math.inf
        for core in self.clients:
            while core.slots.fill(self.now):
                task = core.take(self.now, "worker")
                self.after(TRAVEL * self.rng.uniform(0.7, 1.3), self.arrive, core, task)
            at = min(at, core.next_wakeup(self.now))
        if self.sink.pending is not None:
            self.warnings += map(str, self.sink.pending.warnings)
            self.sink.pending = None
        if not self.events and all(core.is_idle() for core in self.clients):
            return False
        is_event = self.events and self.events[0][0] <= at
        at = self.events[0][0] if is_event else at
        assert at < math.inf, "it hangs"
        self.now = max(self.now, min(at, until))
        if at > until:
            return False
        if is_event:
            _, _, action, args = heapq.heappop(self.events)
            action(*args)
        else:
            for core in self.clients:
                core.expire(self.now)
        return True

    @property
    def lost(self):
        """The numbers of the calls that have not succeeded."""
        return {number for number, each in enumerate(self.subscribers) if each._status != DONE}

    @property
    def refused(self):
        return sum(arrival.error is not None for arrival in self.log)

    @property
    def attempts(self):
        return Counter(arrival.number for arrival in self.log)
