"""The real core beside the naive model, on a virtual clock. All times are exact binary fractions."""

import math
import random
import re
from collections import defaultdict

import pytest

from priosched import Limit, Requeue, Retry, RetryAfter
from priosched.core.dispatcher import Dispatcher
from priosched.core.effects import EffectSink
from priosched.core.slots import NestedWait
from priosched.core.task import OPEN, State, Subscriber, SubscriberOptions, Task, TaskOptions
from priosched.events import EVENTS
from priosched.limits.cost import ONE
from priosched.policy import Settings
from priosched.pool.attempt import assess

from .model import Job, Model, Person, Wait, most, path

OUTCOMES = (None, "done", "error", "cancelled")
KEYS = (None, None, "a", "b", 3, ("a", "x"), ("a", "y"), ("a", "x", 1), ("b", "x"))
INACTIVE, DELAYED, QUEUED, ASSIGNED, RUNNING, TIMED_OUT, ABANDONED = State
# Every legal change of state. The model test checks each change against this table.
TRANSITIONS = {
    INACTIVE: {DELAYED, QUEUED, ASSIGNED},  # it is added, or is to run again
    DELAYED: {QUEUED, ASSIGNED, INACTIVE},
    QUEUED: {DELAYED, ASSIGNED, INACTIVE},
    ASSIGNED: {RUNNING, INACTIVE},
    RUNNING: {TIMED_OUT, ABANDONED, INACTIVE},
    TIMED_OUT: {ABANDONED, INACTIVE},
    ABANDONED: {INACTIVE},
}


class CheckedSubscriber(Subscriber):
    _wakers = _listeners = None

    def __init__(self, task, options):
        self._task, self._options, self._status = task, options, OPEN
        task.subscriber = self

    def __setattr__(self, name, value):
        assert name != "_status" or not getattr(self, "_status", OPEN), "settled twice"
        super().__setattr__(name, value)


class CheckedTask(Task):
    def __setattr__(self, name, value):
        if name == "state" and (old := getattr(self, "state", value)) is not value:
            assert value in TRANSITIONS[old], f"{old} to {value}"
        super().__setattr__(name, value)


class Run:
    """One seed's sequence of operations. Each `do_` method applies one to both the core and the model."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.has_reserves = seed % 2
        limits = {key: limit for key in KEYS[2:] if (limit := self.some_limit())}
        order = rng.choice([{}, {"aging": 0.5}, {"fair": True}, {"fair": True}])
        self.settings = Settings(
            rng.randint(1, 5), limits=limits, default_limit=self.some_limit(0.3), **order
        )
        self.settings.max_pause = 600
        self.settings.reserve = self.some_reserve(self.settings.concurrency)
        self.costliness = rng.choice([0, 0.3, 0.8])
        self.keys = rng.choice([KEYS, KEYS[:5], (None, None, "a", *KEYS[5:8])])
        self.charges = {}  # when each attempt started that has not called `set_cost`
        self.settings.max_abandoned = rng.choice([0, 0, 1, 2])
        self.hooked, self.sink = rng.random() < 0.7, EffectSink()
        self.promptness = rng.choice([1, 0.7, 0.3, 0.1])  # the chance that a thread comes for a task at once
        self.core = Dispatcher(self.settings, self.sink, EVENTS if self.hooked else ())
        self.model = Model(self.settings)
        self.model.key(None)
        self.tasks, self.subscribers, self.waits = {}, {}, {}  # the core's twin of each part of the model
        self.unresolved, self.events = [], defaultdict(list)
        self.starts = defaultdict(list)  # each key's times and costs, since the limits last changed
        self.operations = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        usual = {
            "do_add": 6,
            "do_finish": 5,
            "do_pass_time": 3,
            "do_cancel_held": 0.1,
            "do_recover": 0.1,
            "do_set_cost": 1,
        }
        self.weights = [usual.get(op.__name__, 0.5) * rng.choice([0.01, 1, 1, 3]) for op in self.operations]

    @property
    def now(self):
        return self.model.now

    def maybe(self, *choices):
        return self.rng.choice(choices) if self.rng.random() < 0.3 else None

    def some_limit(self, chance=0.6):
        rng, limits = self.rng, []
        while rng.random() < chance and len(limits) < 3:
            rate, cap = rng.choice([None, 0.5, 2, 4, 8]), rng.choice([None, None, 1, 2])
            unit = "tokens" if rate and rng.random() < 0.15 else None
            per, burst = rng.choice([1, 2]), rng.randint(1, 4)
            reserve = rng.randrange(cap or burst) if bool(rate) != bool(cap) and self.has_reserves else 0
            limits.append(Limit(rate=rate, per=per, burst=burst, concurrency=cap, unit=unit, reserve=reserve))
        return tuple(limits)

    def some_reserve(self, concurrency):
        return self.rng.randrange(concurrency) if self.has_reserves and self.rng.random() < 0.6 else 0

    def some_cost(self):
        if self.rng.random() >= self.costliness:
            return ONE
        return self.rng.choice(
            [{None: self.rng.choice([0, 0.5, 2, 3])}, {None: 1, "tokens": self.rng.choice([0, 1, 2, 4])}]
        )

    def some_person(self):
        return self.rng.choice(list(self.subscribers)[-15:]) if self.subscribers else None

    def unblocked(self):
        waiters = [wait.waiter for wait in self.model.waits]
        return [job for job in self.model.jobs if job.on_thread and job not in waiters]

    def assess(self, job, error, backoff):
        policy = None if backoff is None else Retry(1000, base=backoff, cap=backoff, jitter=0)
        return assess(self.tasks[job], error, Settings(1, retry=policy))

    def do_add(self):
        number, priority = len(self.subscribers), self.rng.choice([0, 0, 1, 5, -2.5])
        options, own_options, total = TaskOptions(), None, None
        if not (is_plain := self.rng.random() < 0.3):
            total, key, delay = self.maybe(0.5, 2, 8), self.rng.choice(self.keys), self.maybe(0.25, 3) or 0
            options = TaskOptions(
                number, key, self.maybe(1, 2), None, delay, self.maybe(0.5, 2), self.some_cost()
            )
            own_options = SubscriberOptions(number, priority, total, self.now)
        task = CheckedTask(int, (), None, None, priority, False, None if is_plain else options)
        due, attempt_timeout = self.now + options.delay, options.attempt_timeout or math.inf
        job = Job(
            number, options.key, options.dedupe_key, priority, self.now, due, attempt_timeout, options.cost
        )
        assert (self.core.objection_to(task) is None) == self.model.fits(job)
        if not self.model.fits(job):
            return
        person = Person(None if is_plain else number, priority, self.now + (total or math.inf))
        self.tasks[job], self.subscribers[person] = task, CheckedSubscriber(task, own_options)
        self.model.add(job, person)
        self.core.add(task, self.now)

    def do_finish(self, successfully=False):
        if jobs := self.unblocked():
            job, rng = self.rng.choice(jobs), self.rng
            errors = [None, None, OSError(), OSError(), Requeue(rng.choice(KEYS))]
            error = (
                None
                if successfully
                else rng.choice(
                    [*errors, RetryAfter(rng.choice([0, 0.5, 2, 2, 601]), key=self.maybe("a", "b"))]
                )
            )
            backoff = 0 if isinstance(error, RetryAfter) else rng.choice([None, 0, 0.75, 2])
            if error is None:
                self.core.finish(self.tasks[job], "value", self.now)
            else:
                self.core.fail(self.tasks[job], error, self.assess(job, error, backoff), self.now)
            self.model.finish(job, error, backoff)
            if not successfully and rng.random() < 0.2:
                self.core.slots.hold_for_callbacks()
                self.model.in_callbacks += 1

    def do_end_callbacks(self):
        if self.model.in_callbacks > sum(not wait.waiter for wait in self.model.waits):
            self.core.slots.release_from_callbacks()
            self.model.in_callbacks -= 1

    def do_pass_time(self, seconds=None):
        late = self.model.pass_time(self.rng.choice([0.25, 0.25, 1, 2]) if seconds is None else seconds)
        theirs = {task: error for task, error in self.core.expire(self.now) if task.subscribers()}
        assert set(theirs) == {self.tasks[job] for job in late}
        self.unresolved += [(job, theirs[self.tasks[job]]) for job in late]

    def do_resolve_timeout(self):
        if self.unresolved:
            (job, error), backoff = self.unresolved.pop(), self.rng.choice([None, 0, 0.5, 3])
            self.core.resolve_timeout(self.tasks[job], error, self.assess(job, error, backoff), self.now)
            self.model.resolve_timeout(job, backoff)

    def is_cancellable(self, job):
        return not job.has_slot or (job.on_thread and job.timed_out)

    def do_cancel(self):
        if person := self.some_person():
            running_too = self.rng.random() < 0.6
            expected = person.job is not None and (running_too or self.is_cancellable(person.job))
            assert self.core.cancel(self.subscribers[person], running_too, self.now) == expected
            self.model.settle([person] * expected, "cancelled")

    def do_cancel_held(self):
        self.core.cancel_indefinitely_paused(self.now)
        for job in list(self.model.jobs):
            if self.is_cancellable(job) and any(
                key.held for key in (self.model.everything, *map(self.model.key, path(job.key)))
            ):
                self.model.settle(job.people, "cancelled")

    def do_reprioritize(self):
        if person := self.some_person():
            job, priority = person.job, self.rng.choice([-3, 0, 1, 9])
            expected = job is not None and self.is_cancellable(job)
            assert self.core.reprioritize(self.subscribers[person], priority, self.now) == expected
            if expected:
                person.priority = priority
                self.model.set_priority(job, max(each.priority for each in job.people))

    def do_pause(self):
        name, seconds = self.rng.choice(KEYS[1:]), self.rng.choice([None, 0.5, 2])
        self.core.pause(name, seconds, self.now)
        key = self.model.everything if name is None else self.model.key(name)
        key.held |= seconds is None
        key.paused_until = max(key.paused_until, self.now + (seconds or 0))

    def do_resume(self, *names):
        for name in names or self.rng.sample(KEYS, 5):
            self.core.ready.resume(name, self.now)
            key = self.model.everything if name is None else self.model.key(name)
            key.held, key.paused_until, key.throttled_until, key.refused_until = False, -1, -1, -1
            for job in self.model.waiting() if name is not None else ():
                if name in path(job.key) and job.retry_afters and self.now < job.due < math.inf:
                    job.due = self.now
                    self.model.enqueue(job)

    def do_configure(self):
        rng = self.rng
        possible = {
            "concurrency": rng.randint(1, 5),
            "limits": {rng.choice(KEYS[2:]): self.some_limit() or None},
            "default_limit": self.some_limit(0.3),
            "dedupe_ttl": rng.choice([0, 1, 4]),
        }
        changes = dict(rng.sample(sorted(possible.items()), 2))
        if "concurrency" in changes:
            changes["reserve"] = self.some_reserve(changes["concurrency"])
        self.core.configure(changes, self.now)
        for name in self.model.keys:
            if "default_limit" in changes or name in changes.get("limits", ()):
                self.model.follow_limit(name)
        for job in self.model.waiting():
            if not self.model.fits(job):
                self.model.settle(job.people, "error")
        self.starts.clear()

    def do_set_cost(self):
        if jobs := [job for job in self.unblocked() if job in self.charges]:
            job = self.rng.choice(jobs)
            cost = {unit: self.rng.choice([0, 0.5, 1, 3, 9]) for unit in job.cost}
            change = {unit: cost[unit] - job.cost[unit] for unit in cost}
            self.core.adjust_cost(job.key, self.charges.pop(job), change, self.now)
            self.model.set_cost(job, cost)
            self.starts.clear()

    def do_wait(self):
        waiters = self.unblocked()
        if self.model.in_callbacks > sum(not wait.waiter for wait in self.model.waits):
            waiters.append(None)
        if waiters and (person := self.some_person()) and person.job:
            wait = Wait(self.rng.choice(waiters), person)
            self.model.waits.append(wait)
            self.waits[wait] = NestedWait(self.tasks.get(wait.waiter), self.subscribers[person], None)
            self.core.slots.begin_wait(self.waits[wait], self.now)

    def do_recover(self):
        self.core.recover(self.now)
        for job in list(self.model.assigned):
            self.model.vacate(job)
        for job in self.model.waiting():
            self.model.dequeue(job)
        for job in self.model.waiting():
            self.model.enqueue(job)
        for name in self.model.keys:
            self.model.follow_limit(name)

    def settle_down(self):
        """Do what the pool would do after an operation, and compare the two sides at each step."""
        self.do_pass_time(0)
        self.compare()
        while self.end_waits():
            self.compare()
        while self.model.assigned and self.rng.random() < self.promptness:
            job = self.model.take()
            assert self.core.take(self.now, "worker") is self.tasks[job]
            self.charges[job] = self.now
            self.check_rates(job)
            self.compare()

    def compare(self):
        core, model = self.core, self.model
        assigned = core.slots.fill(self.now)
        self.follow_evictions()
        model.dispatch()
        assert assigned == len(model.assigned)
        assert list(core.slots.assigned) == [self.tasks[job] for job in model.assigned]
        assert (core.ready.size, core.slots.count_running()) == (len(model.waiting()), model.pending())
        assert core.next_wakeup(self.now) > self.now
        for person, subscriber in self.subscribers.items():
            assert OUTCOMES[subscriber._status] == person.outcome
            assert (core.subscriptions.by_id.get(person.id) is subscriber) == (
                person.id is not None and person.outcome is None
            )
        effects, self.sink.pending = self.sink.pending, None
        for outbox in effects.outboxes if effects else ():
            for event in outbox:
                self.events[event.serial].append(event.name)
            outbox.clear()
        sizes = {
            name: (its.size, its.pending)
            for name, its in core.keys.metrics(core.slots.counted_in_caps(), core.ready.all, self.now).items()
            if name is not None
        }
        assert sizes == {
            name: tuple(
                sum(name in path(job.key) for job in jobs) for jobs in (model.waiting(), model.running())
            )
            for name in model.keys
            if name is not None
        }

    def follow_evictions(self):
        """The core may evict any of the unresponsive jobs, but must evict as many as it is allowed."""
        model = self.model
        for job in model.unresponsive():
            if self.tasks[job] in self.core.slots._evicted:
                job.evicted, job.borrows_from = True, None
                for other in model.jobs:
                    if other.borrows_from and other.borrows_from.waiter is job:
                        other.borrows_from = None
        evicted = sum(job.evicted for job in model.jobs)
        assert evicted == len(self.core.slots._evicted)
        assert evicted == min(self.settings.max_abandoned, evicted + len(model.unresponsive()))

    def check_rates(self, job):
        """Check the promises themselves, from the starts alone."""
        if self.promptness < 1:
            return  # tasks may hold permits of an earlier limit
        for name in self.model.limiting(job.key):
            self.starts[name].append((self.now, job.cost))
            for limit in [limit for limit in self.model.limits(name) if limit.rate]:
                *earlier, (_, last) = starts = [(at, cost[limit.unit]) for at, cost in self.starts[name]]
                assert sum(amount for at, amount in starts if at > self.now - limit.per) <= most(limit)
                spent = min(last, limit.burst)  # the rest is a debt
                for at, amount in reversed(earlier):
                    spent += amount
                    assert spent <= limit.burst + (self.now - at) * limit.rate / limit.per

    def end_waits(self):
        stuck = self.model.stuck() if self.model.waits else []
        ended = [wait for wait in self.model.waits if self.waits[wait].is_deadlocked or not wait.person.job]
        for wait in ended:
            assert not self.waits[wait].is_deadlocked or wait in stuck
            self.core.slots.end_wait(self.waits.pop(wait), self.now)
            self.model.end_wait(wait)
        assert not stuck or not self.model.stuck()
        return ended

    def drain(self):
        self.do_resume(*KEYS)
        self.promptness = 1
        self.starts = defaultdict(list)
        self.check_rates = lambda job: None
        for _ in range(5000):
            self.settle_down()
            self.do_end_callbacks()
            if self.unresolved:
                self.do_resolve_timeout()
            elif self.unblocked():
                self.do_finish(successfully=True)
            elif self.core.slots.fill(self.now) or self.model.in_callbacks > len(self.model.waits):
                continue
            elif self.core.next_wakeup(self.now) < math.inf:
                self.do_pass_time(self.core.next_wakeup(self.now) - self.now)
            elif not self.model.in_callbacks:
                return
        pytest.fail("it does not drain")


@pytest.mark.parametrize("first", range(0, 240, 10))
def test_the_core_picks_as_the_model_does_and_ends_empty(first, monkeypatch):
    monkeypatch.setattr("priosched.limits.limiter.WAKE_UP_ALLOWANCE", 0)
    # The model learns nothing from failures. `tests/throttle/` covers that.
    monkeypatch.setattr("priosched.throttle.controller.Controller.note_failure", lambda *_: False)
    if first % 20:
        monkeypatch.setattr("priosched.core.heap._SMALLEST_HEAP_WITH_RUNS", 0)
    for seed in range(first, first + 10):
        print("seed", seed)
        run = Run(seed)
        for operation in run.rng.choices(run.operations, run.weights, k=200):
            operation()
            run.settle_down()
        run.drain()
        check_is_empty(run)
        check_events(run)


def check_is_empty(run):
    core, metrics = run.core, run.core.metrics(run.now)
    assert core.is_idle()
    assert all(subscriber._status for subscriber in run.subscribers.values())
    assert metrics.scheduled == metrics.completed + metrics.failed + metrics.cancelled == len(run.subscribers)
    assert not metrics.keys
    assert not any((core.subscriptions.by_id, core._dedupe.tasks, core._dedupe.results, core.slots.tasks))
    assert not any((core._deadlines.entries, core.keys.ready.entries, core.ready.tasks(removed_too=True)))


def check_events(run):
    assert bool(run.events) == (run.hooked and bool(run.subscribers))
    for names in run.events.values():
        if names.count("queued") == 1:
            assert re.fullmatch("queued( sent retry)*( sent)? (done|error|cancelled)", " ".join(names))
        assert names.count("queued") == sum(name in OUTCOMES for name in names)
