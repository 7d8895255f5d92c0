"""The real core beside the naive model, on a virtual clock. All numbers are binary fractions, so exact."""

import math
import random
import re
from collections import defaultdict

import pytest

from priosched import Limit, Requeue, RetryAfter
from priosched.core import queue
from priosched.core.machine import Machine
from priosched.core.repair import repair
from priosched.core.task import OPEN, STARTING, Caller, Extra, Task, Terms
from priosched.events import EVENTS
from priosched.policy import Settings

from .model import Job, Model, Person

OUTCOMES = (None, "done", "error", "cancelled")
KEYS = (None, None, "a", "b", 3)


class Once(Caller):
    _watched = False

    def __init__(self, task, terms):
        self._task, self._terms, self._status = task, terms, OPEN
        task.caller = self

    def __setattr__(self, name, value):
        assert name != "_status" or not getattr(self, "_status", OPEN), "settled twice"
        super().__setattr__(name, value)


class Run:
    """One seed's story. Each `do_` method is one operation, applied to both sides."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        limits = {key: limit for key in KEYS[2:] if (limit := self.some_limit())}
        self.settings = Settings(rng.randint(1, 5), limits, self.some_limit(), aging=rng.choice([0, 0, 0.5]))
        self.hooked = rng.random() < 0.7
        self.core = Machine(self.settings, EVENTS if self.hooked else ())
        self.model = Model(self.settings)
        self.tasks, self.callers, self.unruled, self.events = {}, {}, [], defaultdict(list)
        self.starts = defaultdict(list)  # by key, since the limits last changed
        self.operations = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        usual = {"do_add": 6, "do_finish": 5, "do_wait": 3, "do_cancel_waiting": 0.05, "do_repair": 0.1}
        self.weights = [usual.get(op.__name__, 0.5) * rng.choice([0.01, 1, 1, 3]) for op in self.operations]

    @property
    def now(self):
        return self.model.now

    def maybe(self, *choices):
        return self.rng.choice(choices) if self.rng.random() < 0.3 else None

    def some_limit(self):
        rng = self.rng
        rate, cap = rng.choice([None, 0.5, 2, 4]), rng.choice([None, 1, 2])
        return (
            Limit(rate=rate, per=rng.choice([1, 2]), burst=rng.randint(1, 3), concurrency=cap)
            if rng.random() < 0.6
            else None
        )

    def some_person(self):
        return self.rng.choice(list(self.callers)[-15:]) if self.callers else None

    def movers(self):
        return [job for job in self.model.jobs if job.running and not job.waits_for]

    def do_add(self):
        number, priority, extra, terms = len(self.callers), self.rng.choice([0, 0, 1, 5, -2.5]), Extra(), None
        total = None
        if plain := self.rng.random() < 0.3:
            task = Task(int, (), None, None, priority, False, None)
        else:
            total = self.maybe(0.5, 2, 8)
            extra = Extra(
                number,
                self.rng.choice(KEYS),
                self.maybe(1, 2),
                None,
                self.maybe(0.25, 3) or 0,
                self.maybe(0.5, 2),
            )
            task, terms = (
                Task(int, (), None, None, priority, False, extra),
                Terms(number, priority, total, self.now),
            )
        job = Job(
            number,
            extra.key,
            extra.dedupe_key,
            priority,
            self.now,
            self.now + extra.delay,
            extra.attempt_timeout or math.inf,
        )
        person = Person(None if plain else number, priority, self.now + (total or math.inf))
        self.tasks[job], self.callers[person] = task, Once(task, terms)
        self.model.add(job, person)
        self.core.add(task, self.now)

    def do_finish(self, happily=False):
        if movers := self.movers():
            job, rng = self.rng.choice(movers), self.rng
            errors = [None, None, OSError(), OSError(), Requeue(rng.choice(KEYS))]
            error = None if happily else rng.choice([*errors, RetryAfter(rng.choice([0, 0.5, 2, 2, 601]))])
            backoff = error.seconds if isinstance(error, RetryAfter) else rng.choice([None, 0, 0.75, 2])
            self.core.finish(self.tasks[job], "value", error, backoff, self.now)
            if job.lender:
                del self.core.loans[self.tasks[job.lender]]
            self.model.finish(job, error, backoff)

    def do_wait(self, seconds=None):
        late = self.model.pass_time(self.rng.choice([0.25, 0.25, 1, 2]) if seconds is None else seconds)
        theirs = {task: error for task, error in self.core.expire(self.now) if task.callers()}
        assert set(theirs) == {self.tasks[job] for job in late}
        self.unruled += [(job, theirs[self.tasks[job]]) for job in late]

    def do_rule(self):
        if self.unruled:
            (job, error), backoff = self.unruled.pop(), self.rng.choice([None, 0, 0.5, 3])
            self.core.rule(self.tasks[job], error, backoff, self.now)
            self.model.rule(job, backoff)
            self.do_wait(0)

    def do_cancel(self):
        if person := self.some_person():
            job, running_too = person.job, self.rng.random() < 0.6
            expected = job is not None and (running_too or not job.running or bool(job.timed_out))
            assert self.core.cancel(self.callers[person], running_too, self.now) == expected
            self.model.settle([person] * expected, "cancelled")

    def do_cancel_waiting(self):
        self.core.cancel_waiting(self.now)
        for job in list(self.model.jobs):
            if not job.running or job.timed_out:
                self.model.settle(job.people, "cancelled")

    def do_reprioritize(self):
        if person := self.some_person():
            job, priority = person.job, self.rng.choice([-3, 0, 1, 9])
            expected = job is not None and (not job.running or bool(job.timed_out))
            assert self.core.reprioritize(self.callers[person], priority, self.now) == expected
            if expected:
                person.priority = priority
                job.priority = max(each.priority for each in job.people)

    def do_pause(self):
        name, seconds = self.rng.choice(KEYS[1:]), self.rng.choice([None, 0.5, 2])
        self.core.pause(name, seconds, self.now)
        key = self.model.everything if name is None else self.model.key(name)
        key.held |= seconds is None
        key.paused_until = max(key.paused_until, self.now + (seconds or 0))

    def do_resume(self, *names):
        for name in names or self.rng.sample(KEYS, 3):
            self.core.line.resume(name, self.now)
            key = self.model.everything if name is None else self.model.key(name)
            key.held, key.paused_until, key.refused_until = False, -1, -1

    def do_configure(self):
        rng = self.rng
        changes = {
            "concurrency": rng.randint(1, 5),
            "limits": {rng.choice(KEYS[2:]): self.some_limit()},
            "default_limit": self.some_limit(),
            "dedupe_ttl": rng.choice([0, 1, 4]),
        }
        self.core.configure(dict(rng.sample(sorted(changes.items()), 2)), self.now)
        self.model.follow_limits()
        self.starts.clear()

    def do_lend(self):
        if self.movers() and (person := self.some_person()) and person.job:
            lender = self.rng.choice(self.movers())
            lender.waits_for = person
            self.model.lenders.append(lender)
            self.core.lend(self.tasks[lender], self.callers[person])

    def do_repair(self):
        repair(self.core, self.now)

    def check(self):
        core, model = self.core, self.model
        core.dispatch(self.now)
        expected = model.dispatch()
        assert list(core.starting) == [self.tasks[job] for job in expected if not job.lender]
        assert {task for task in core.running if task.state == STARTING} == set(map(self.tasks.get, expected))
        core.starting.clear()
        for job in expected:
            core.begin(self.tasks[job], self.now)
            self.check_limit(job.key)
        assert (core.size, core.pending) == (len(model.waiting()), model.pending())
        assert core.next_alarm() > self.now
        assert set(core.line.lanes) == set(model.keys) - {None}
        for person, caller in self.callers.items():
            assert OUTCOMES[caller._status] == person.outcome
            assert (person.id in core.ids) == (person.id is not None and person.outcome is None)
        self.check_loans()
        effects, core.effects = core.effects, None
        for outbox in effects.outboxes if effects else ():
            for event in outbox:
                self.events[event.serial].append(event.name)
            outbox.clear()

    def check_limit(self, key):
        limit, starts = self.model.limit(key), self.starts[key]
        starts.append(self.now)
        assert sum(task.lane is self.core.line.lane(key) for task in self.core.running) <= self.model.cap(key)
        if limit and limit.rate:
            for count, at in enumerate(reversed(starts), 1):
                assert count <= limit.burst + (self.now - at) * limit.rate / limit.per

    def check_loans(self):
        stuck = self.model.stuck() if self.model.lenders else []
        for lender in list(self.model.lenders):
            loan = self.core.loans[self.tasks[lender]]
            assert not loan.doomed or lender in stuck
            if loan.answered() and loan.borrower is None:
                del self.core.loans[loan.lender]
                self.model.lenders.remove(lender)
                lender.waits_for = None
        assert not stuck or not self.model.stuck()

    def drain(self):
        self.do_resume(*KEYS)
        for _ in range(5000):
            self.check()
            if self.unruled:
                self.do_rule()
            elif self.movers():
                self.do_finish(happily=True)
            elif self.core.next_alarm() < math.inf:
                self.do_wait(self.core.next_alarm() - self.now)
            else:
                return
        pytest.fail("it does not drain")


@pytest.mark.parametrize("first", range(0, 120, 10))
def test_the_core_picks_as_the_model_does_and_ends_empty(first, monkeypatch):
    if first % 20:
        monkeypatch.setattr(queue, "_WORTH_A_RUN", 0)
    for seed in range(first, first + 10):
        print("seed", seed)
        run = Run(seed)
        for operation in run.rng.choices(run.operations, run.weights, k=200):
            operation()
            run.check()
        run.drain()
        core, line = run.core, run.core.line
        assert all(caller._status for caller in run.callers.values())
        assert not (
            core.ids or core.shared or core.running or core.loans or core.cache.results or core.abandoned
        )
        assert not (line.lanes or line.held_lanes)
        assert not any(heap.length for heap in (core.deadlines, line.ready, line.wakeups, line.keyless.queue))
        assert core.scheduled == sum(core.outcomes) == len(run.callers)
        assert bool(run.events) == (run.hooked and bool(run.callers))
        for names in run.events.values():
            if names.count("queued") == 1:
                assert re.fullmatch("queued( sent retry)*( sent)? (done|error|cancelled)", " ".join(names))
            assert names.count("queued") == sum(name in OUTCOMES for name in names)
