"""The public `Scheduler` class. It checks arguments, and passes each call on to a `Pool`."""

import itertools
import os
import weakref
from collections.abc import Callable, Coroutine, Generator, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import partial
from typing import Any, ClassVar, ParamSpec, TypeVar, Unpack, overload

from . import checks, clock
from .core.task import SubscriberOptions, Task, TaskOptions
from .events import EVENTS, Event, EventName
from .keys import check_key
from .limits.cost import ONE, CostArgument, check_cost
from .limits.shared import LimitStore
from .metrics import Metrics
from .policy import (
    MAX_PAUSE,
    LimitOrList,
    OnFull,
    Priority,
    Retry,
    SettingChanges,
    Settings,
    check_changes,
    check_priority,
    check_retry,
)
from .pool import mapping, process
from .pool.attempt import CurrentTask
from .pool.batch_link import BatchLink as BatchLink
from .pool.future import TaskFuture
from .pool.pool import Pool
from .pool.slot import hold_slot
from .pool.thread import calling_thread
from .preset import PresetExecutor, PresetOptions
from .stores import Location, checked_location, module_for

T = TypeVar("T")
Item = TypeVar("Item")
P = ParamSpec("P")

_serials = itertools.count()
# `schedule` compares its arguments with these by identity, to skip the checks when they are the defaults.
_NO_DELAY, _DEFAULT_COST = 0, 1


class Scheduler(ThreadPoolExecutor):
    """Runs callables on a pool of threads, the most urgent first.

    Use it in a `with` block, which waits for the tasks when it ends. If an exception leaves the block while
    tasks are still to run, the exception is logged at once, because Python shows it only after the wait.

    A task may wait for another task of the same scheduler by calling `result()` or `exception()` with no
    timeout. The awaited task then borrows the waiter's slot, but runs on another thread.

    The class inherits from `ThreadPoolExecutor` only for code that checks an executor's type, as asyncio
    does. It uses none of the base class's implementation.

    Args:
        concurrency: How many tasks may run at once. The default is that of `ThreadPoolExecutor`: the number
            of CPUs plus 4, but at most 32.
        thread_name_prefix: The start of each thread's name. The default is "priosched-" and a number.
        initializer: A function that each worker thread calls before it runs its first task.
        initargs: The positional arguments for `initializer`.
        max_workers: Another name for `concurrency`. Give only one of the two.
        reserve: How many of the slots are kept for tasks with a priority above 0. Another task starts only if
            that many slots would still be free.
        limits: A `Limit`, or a list of them, for each key that it names. It also applies to the keys inside
            that one: the key `("github", "search")` is inside `"github"`.
        default_limit: The `Limit`, or a list of them, for the tasks of every other key, applied to each key
            separately. All tasks with no key share one such limit.
        limit_store: The path of a SQLite file, or a `postgresql://` URL, in which the spending of each key is
            recorded. All schedulers and batches that use the same store share their rates.
        retry: How a task with no policy of its own is retried: a `Retry`, or a number of retries. By default,
            tasks are not retried.
        dedupe_ttl: For how many seconds a successful result is reused for later calls with the same
            `dedupe_key`. With 0, results are not cached.
        max_size: The most tasks that may wait. None means no limit.
        on_full: What happens to a caller when `max_size` tasks are waiting. With "block" the caller waits for
            room, and with "raise" it gets `QueueFull`.
        aging: How much priority a task gains for each second since it was scheduled. This keeps a stream of
            urgent tasks from starving the others.
        fair: Whether tasks of equal priority are taken from their keys in turn, so that one key's backlog
            does not hold up the others. It cannot be combined with `aging`.
        max_abandoned: How many tasks that ignore their cancellation or time limit may give up their slot and
            their place in their key's cap. Such a task does so one second after it is signalled, and a new
            thread replaces its thread. With 0, it keeps both until its function returns.
        max_pause: The most seconds for which a key waits when its service throttles it. If the service asks
            one task to wait for longer, that task fails. If it asks that of the whole key, or refuses every
            attempt for that long, the key's waiting tasks fail.
        max_outage: The most seconds for which a key's backlog waits when its service is down. After that,
            each task gets one attempt. With 0, tasks do not wait, and only their own retries apply. With
            None, 50 or more tasks wait for 6 seconds each, up to an hour, or for 2 minutes if the key has
            never succeeded. Fewer tasks do not wait.

    Attributes:
        default_limit_covers_inner_keys: A subclass sets this to have `default_limit` apply to each outermost
            key together with the keys inside it.

    Raises:
        StoreError: `limit_store` cannot be opened and written.
        TypeError: An argument has the wrong type, or both `concurrency` and `max_workers` are given.
        ValueError: An argument is out of range.
    """

    default_limit_covers_inner_keys: ClassVar[bool] = False

    def __init__(
        self,
        concurrency: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_workers: int | None = None,
        reserve: int = 0,
        limits: Mapping[Any, LimitOrList | None] | None = None,
        default_limit: LimitOrList | None = None,
        limit_store: Location | None = None,
        retry: Retry | int | None = None,
        dedupe_ttl: float = 0,
        max_size: int | None = None,
        on_full: OnFull = "block",
        aging: float = 0,
        fair: bool = False,
        max_abandoned: int = 0,
        max_pause: float = MAX_PAUSE,
        max_outage: float | None = None,
    ) -> None:
        if concurrency is not None and max_workers is not None:
            raise TypeError("concurrency and max_workers are two names for one setting: give one")
        if max_workers is not None:
            concurrency = checks.count("max_workers", max_workers)
        elif concurrency is not None:
            concurrency = checks.count("concurrency or max_workers", concurrency)
        else:
            concurrency = min(32, (getattr(os, "process_cpu_count", os.cpu_count)() or 1) + 4)
        if on_full not in ("block", "raise"):
            raise ValueError(f"on_full must be 'block' or 'raise', not {on_full!r}")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if fair and aging:
            raise ValueError(
                "fair cannot be combined with aging, which leaves no two tasks with equal priority"
            )
        settings = Settings(
            concurrency,
            on_full=on_full,
            aging=checks.non_negative("aging", aging),
            fair=bool(fair),
            shares_rates=limit_store is not None,
            default_limit_covers_inner_keys=self.default_limit_covers_inner_keys,
            max_abandoned=checks.count("max_abandoned", max_abandoned, least=0),
            name=thread_name_prefix or f"priosched-{next(_serials)}",
            initializer=None if initializer is None else partial(initializer, *initargs),
        )
        changes = check_changes(
            reserve=reserve,
            limits=limits,
            default_limit=default_limit,
            retry=retry,
            dedupe_ttl=dedupe_ttl,
            max_size=max_size,
            max_pause=max_pause,
            max_outage=max_outage,
        )
        settings.check(changes)
        settings.update(changes)
        self._pool = Pool(settings, None if limit_store is None else _prepare_limit_store(limit_store))
        process.register(self._pool)
        weakref.finalize(self, self._pool.close).atexit = False

    @overload
    def schedule(
        self, task: Callable[..., Coroutine[Any, Any, T]], priority: Priority = 0, *,
        args: Iterable[Any] = (), kwargs: Mapping[str, Any] | None = None, id: Hashable = None,
        key: Hashable = None, dedupe_key: Hashable = None, retry: Retry | int | None = None, delay: float = 0,
        attempt_timeout: float | None = None, total_timeout: float | None = None, cost: CostArgument = 1,
    ) -> Future[T]: ...  # fmt: skip

    @overload
    def schedule(
        self, task: Callable[..., T], priority: Priority = 0, *, args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None, id: Hashable = None, key: Hashable = None,
        dedupe_key: Hashable = None, retry: Retry | int | None = None, delay: float = 0,
        attempt_timeout: float | None = None, total_timeout: float | None = None, cost: CostArgument = 1,
    ) -> Future[T]: ...  # fmt: skip

    def schedule(
        self,
        task: Callable[..., Any],
        priority: Priority = 0,
        *,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        id: Hashable = None,
        key: Hashable = None,
        dedupe_key: Hashable = None,
        retry: Retry | int | None = None,
        delay: float = _NO_DELAY,
        attempt_timeout: float | None = None,
        total_timeout: float | None = None,
        cost: CostArgument = _DEFAULT_COST,
    ) -> Future[Any]:
        """Queue `task(*args, **kwargs)` to run when a slot is free and its key's limit allows.

        Args:
            task: The callable to run. If it returns a coroutine, the worker runs the coroutine to its end.
            priority: A larger number is more urgent. The names "critical", "high", "normal" and "low" stand
                for 20, 10, 0 and -10. Tasks of equal priority start in the order of their scheduling.
            args: The positional arguments for `task`.
            kwargs: The keyword arguments for `task`.
            id: A name for the task, which `cancel` and `reprioritize` accept and which events report.
            key: The key whose `Limit` and pauses apply to the task, such as the name of a service. A tuple
                is a key inside each of its prefixes, whose limits and pauses apply too.
            dedupe_key: Unfinished tasks with an equal `dedupe_key` run only once and share the outcome. Each
                caller has its own future, `id` and `total_timeout`. The task runs at the highest of their
                priorities, with the first caller's other options.
            retry: A `Retry`, or a number of retries. None uses the scheduler's policy, and 0 turns retries
                off.
            delay: The least number of seconds to wait before the task starts.
            attempt_timeout: How many seconds one attempt may take. After that, the attempt is signalled to
                stop and fails with `TaskTimeout`, which may be retried. If the task has retries, its key
                counts that as a time-out of the service. None means no limit.
            total_timeout: How many seconds may pass from this call to the outcome, including all waits and
                retries. After that, the future fails with `TaskTimeout`. None means no limit.
            cost: How many permits each attempt spends from the limits that have no `unit`. A mapping such as
                `{"tokens": 1200}` gives an amount for each unit, and spends 1 from the limits with no unit.

        Returns:
            A future for the task's result.

        Raises:
            QueueFull: `max_size` tasks are waiting, and `on_full` is "raise".
            RuntimeError: The scheduler has been shut down.
            TypeError: An argument has the wrong type.
            ValueError: An argument is out of range, an unfinished task already has this `id`, or the key's
                limits could never allow this `cost`.
        """
        if not callable(task):
            raise checks.not_callable("task", task)
        if type(priority) is not int or not -1_000_000_000 < priority < 1_000_000_000:
            priority = check_priority("priority", priority)
        if type(args) is not tuple:
            if isinstance(args, (str, bytes, Mapping)) or not isinstance(args, Iterable):
                raise checks.wrong_type("args", "a tuple or a list", args)
            args = tuple(args)
        if kwargs is not None:
            if not isinstance(kwargs, Mapping):
                raise checks.wrong_type("kwargs", "a mapping", kwargs)
            kwargs = dict(kwargs)
        options = subscriber_options = None
        if not (
            delay is _NO_DELAY
            and cost is _DEFAULT_COST
            and None is id is key is dedupe_key is retry is attempt_timeout is total_timeout
        ):
            options = TaskOptions(
                None if id is None else _check_id(id),
                key if type(key) is str else check_key("key", key),
                None if dedupe_key is None else checks.hashable("dedupe_key", dedupe_key),
                check_retry("retry", retry),
                0 if delay is _NO_DELAY else checks.non_negative("delay", delay),
                None if attempt_timeout is None else checks.time_limit("attempt_timeout", attempt_timeout),
                ONE if cost is _DEFAULT_COST else check_cost(cost),
            )
            if not (None is id is dedupe_key is total_timeout):
                total_timeout = checks.time_limit("total_timeout", total_timeout)
                subscriber_options = SubscriberOptions(id, priority, total_timeout, clock.now())
        # An empty context is stored as None. True says that a coroutine which the task returns is to be run.
        work = Task(task, args, kwargs, copy_context() or None, priority, True, options)
        future: Future[Any] = TaskFuture(self._pool, work, subscriber_options)
        self._pool.add(work, total_timeout)
        return future

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue `fn(*args, **kwargs)` at priority 0, as `ThreadPoolExecutor.submit` does.

        Args:
            fn: The callable to run.
            *args: The positional arguments for `fn`.
            **kwargs: The keyword arguments for `fn`. To set a priority or another option, use `schedule`.

        Returns:
            A future for the result.

        Raises:
            QueueFull: `max_size` tasks are waiting, and `on_full` is "raise".
            RuntimeError: The scheduler has been shut down.
        """
        if not callable(fn):
            raise checks.not_callable("fn", fn)
        work = Task(fn, args, kwargs or None, copy_context() or None, 0, False, None)
        future: Future[T] = TaskFuture(self._pool, work, None)
        self._pool.add(work)
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        priority: Priority = 0,
    ) -> Iterator[T]:
        """Call `fn` on each item, as the built-in `map` does, but run the calls concurrently.

        Args:
            fn: The callable to run. It receives one item from each iterable.
            *iterables: The inputs. The calls end with the shortest iterable.
            timeout: How many seconds, counted from this call, all the results may take. None means no limit.
            chunksize: It is ignored, and is accepted for compatibility with `Executor.map`.
            buffersize: How many calls may be scheduled ahead of the results that have been read. With None,
                the inputs are all read and scheduled at once.
            priority: The priority of every call. A larger number is more urgent.

        Returns:
            An iterator of the results, in the order of the inputs. It raises a failed call's exception when
            it reaches that call, and `TimeoutError` if a result is not ready in time. If iteration ends
            early, the calls that are still waiting are cancelled.
        """
        submit = self._submitter(fn, check_priority("priority", priority))
        return mapping.map_in_order(submit, iterables, timeout, buffersize)

    def map_as_completed(
        self, fn: Callable[[Item], T], items: Iterable[Item], *, buffersize: int | None = None
    ) -> Generator[tuple[Item, Future[T]], None, None]:
        """Call `fn` on each item, and yield each item with its future as soon as that has an outcome.

        Nothing is scheduled until iteration begins. To set a key, retries or other options, call this on the
        result of `with_options`.

        Args:
            fn: The callable to run on each item.
            items: The inputs. They are read only as they are needed, so they may be endless. If reading them
                raises, the outcomes of the items before are yielded first. The same holds if an item cannot
                be scheduled. That item is then yielded last, with the error in its future.
            buffersize: How many items may be read ahead of the outcomes that have been yielded. The default
                is four times the concurrency, and at least 1,000.

        Returns:
            A generator of pairs. Closing it cancels the calls that have not started.
        """
        return mapping.map_as_completed(self._pool, self._submitter(fn, 0), items, buffersize)

    def _submitter(self, fn: Callable[..., T], priority: float) -> mapping.Submit[T]:
        checks.function("fn", fn)

        def submit(args: tuple[Any, ...]) -> Future[T]:
            work = Task(fn, args, None, copy_context() or None, priority, False, None)
            future: Future[T] = TaskFuture(self._pool, work, None)
            self._pool.add(work)
            return future

        return submit

    def slot(
        self,
        *,
        priority: Priority = 0,
        key: Hashable = None,
        cost: CostArgument = 1,
        timeout: float | None = None,
    ) -> AbstractContextManager[CurrentTask]:
        """Run a `with` block on the calling thread, as if it were a task.

        Entering waits for a free slot and for the key's limits. Until the block is left, it counts as a
        running task. It is never repeated, but if the scheduler has retries, the key learns from its error.

        Args:
            priority: A larger number is more urgent.
            key: The key whose limits and pauses apply.
            cost: How many permits it spends, as for `schedule`.
            timeout: The most seconds to wait before entering. None means no limit.

        Returns:
            A context manager that gives the block's `CurrentTask`.

        Raises:
            TaskTimeout: The `timeout` has passed. This error is a `TimeoutError` too.
        """
        schedule = partial(self.schedule, priority=priority, key=key, cost=cost)
        return hold_slot(self._pool.monitor, schedule, timeout)

    def with_options(self, **options: Unpack[PresetOptions]) -> PresetExecutor:
        """Return an executor that runs its calls on this scheduler, all with the same options.

        Args:
            **options: Any options of `schedule` but `args`, `kwargs` and `id`. Each of `priority`, `key`,
                `cost` and `dedupe_key` may also be a function, which is called with the arguments of each
                call and returns the value for that call.

        Raises:
            TypeError: A name is not one of those options, or a value has the wrong type.
            ValueError: A value is out of range.
        """
        return PresetExecutor(self._pool, self.schedule, options)

    @property
    def size(self) -> int:
        """The number of tasks that are waiting, including those that are delayed or in backoff."""
        return self._pool.read(lambda core: core.ready.size)

    @property
    def pending(self) -> int:
        """The number of tasks that are running."""
        return self._pool.read(lambda core: core.slots.count_running())

    @property
    def _max_workers(self) -> int:  # type: ignore[override]
        """The concurrency. Some libraries read this from an executor to decide how to split their work."""
        return self._pool.settings.concurrency

    def join(self, timeout: float | None = None) -> bool:
        """Wait until no task is waiting or running. The scheduler stays open for more tasks.

        It does not wait for a task that is still running after being cancelled or timed out.

        Args:
            timeout: The most seconds to wait. None means no limit.

        Returns:
            True if the scheduler became idle, and False if `timeout` passed first.

        Raises:
            DeadlockError: One of this scheduler's own tasks or callbacks made the call.
        """
        return self._pool.join(None if timeout is None else checks.number("timeout", timeout))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop accepting tasks from outside, and end the threads once the remaining tasks are done.

        Unless `cancel_futures` is true, running tasks may still retry and schedule more tasks.

        Args:
            wait: Whether to block until the tasks and the threads have finished. With False, the call is safe
                in a signal handler.
            cancel_futures: Whether to cancel the waiting tasks instead of running them. Running tasks then
                finish, but are not retried.

        Raises:
            DeadlockError: One of this scheduler's own tasks or callbacks made the call with `wait` true.
        """
        process.shut_down(self._pool, wait, cancel_futures)

    def interrupt(self) -> None:
        """Stop the scheduler as Ctrl-C does.

        This cancels the waiting tasks, signals the running tasks to stop, and waits for the running tasks to
        finish.
        """
        process.interrupt([self._pool])

    def __exit__(self, exc_type: object, exc_val: BaseException | None, exc_tb: object) -> None:
        if exc_val is not None:
            process.close_after_error(self._pool, exc_val)
        if not process.is_second_ctrl_c(exc_val):
            self.shutdown(wait=True)

    def cancel(self, id_or_future: Hashable) -> bool:
        """Cancel a task, whether it is waiting or running.

        The future is cancelled at once. Python cannot stop a thread, so a running task is only signalled to
        stop. It can see the signal through `current_task()`.

        Args:
            id_or_future: The `id` that the task was scheduled with, or its future.

        Returns:
            True if the task was cancelled, and False if it is unknown or has already finished.
        """
        return self._pool.cancel(checks.hashable("id_or_future", id_or_future), True)

    def reprioritize(self, id_or_future: Hashable, priority: Priority) -> bool:
        """Change the priority of a waiting task.

        Args:
            id_or_future: The `id` that the task was scheduled with, or its future.
            priority: The new priority. A larger number is more urgent.

        Returns:
            True if the priority was set, and False if the task is unknown, running or finished.
        """
        priority = check_priority("priority", priority)
        return self._pool.reprioritize(checks.hashable("id_or_future", id_or_future), priority)

    def pause(self, *, key: Hashable = None, seconds: float | None = None) -> None:
        """Stop starting tasks. Running tasks continue, and new tasks are still accepted.

        A new pause never shortens one that is already in effect.

        Args:
            key: The key whose tasks to pause. None pauses the whole scheduler.
            seconds: How long the pause lasts. With None, it lasts until `resume` is called.
        """
        seconds = None if seconds is None else checks.non_negative("seconds", seconds)
        self._pool.pause(check_key("key", key), seconds)

    def resume(self, *, key: Hashable = None) -> None:
        """End a pause, whether `pause` or the service began it, and forget what the key has learned.

        Args:
            key: The key to resume. None ends the pause of the whole scheduler, and leaves paused keys paused.
        """
        self._pool.resume(check_key("key", key))

    def configure(self, **changes: Unpack[SettingChanges]) -> None:
        """Change settings while the scheduler runs. The changes also apply to tasks that already wait.

        Args:
            **changes: New values for any of `concurrency`, `reserve`, `limits`, `default_limit`, `retry`,
                `dedupe_ttl`, `max_size`, `max_pause` and `max_outage`, which the class docstring explains.
                `limits` changes only the keys that it names, and a value of None removes that key's limit.
                Lowering a cap lets running tasks finish.

        Raises:
            TypeError: A name is not one of those settings, or a value has the wrong type.
            ValueError: A value is out of range.
        """
        self._pool.configure(check_changes(**changes))

    def metrics(self) -> Metrics:
        """Take a snapshot of what the scheduler is doing and has done.

        Returns:
            The task counts, the timings, and the state of each key that is in use.
        """
        return self._pool.metrics()

    def on(self, event: EventName, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Register a function to be called for every event of one kind.

        Args:
            event: The kind of event: "queued", "sent", "retry", "done", "error" or "cancelled".
            callback: It is called with the `Event`, on any thread, and may call the scheduler. An exception
                from it is logged.

        Returns:
            A function that takes no arguments and unsubscribes the callback.

        Raises:
            TypeError: `callback` is not callable.
            ValueError: `event` is not one of those names.
        """
        if event not in EVENTS:
            raise ValueError(f"unknown event {event!r}: choose from {', '.join(EVENTS)}")
        token = object()
        self._pool.set_hook(event, token, checks.function("callback", callback))
        return partial(self._pool.set_hook, event, token, None)


def begin_batch(sched: Scheduler) -> BatchLink:
    """Say that a scheduler's tasks are going to be the jobs of a batch."""
    return sched._pool.begin_batch()


def change_account(even_if_held: bool) -> bool:
    """Move the calling attempt to the `account` that its `ServiceCall` now has. False if that has to wait."""
    thread = calling_thread()
    return thread is None or thread.change_account(even_if_held)


def _prepare_limit_store(location: Location | Callable[[], LimitStore]) -> Callable[[], LimitStore]:
    if callable(location):  # a batch has opened its store already
        return location
    text = checked_location("limit_store", location)
    module = module_for(text, "stores.sqlite.limits", "stores.postgres.limits")
    return module.prepare(text)  # type: ignore[no-any-return]


def _check_id(id: Hashable) -> Hashable:
    if isinstance(id, Future):
        raise checks.wrong_type("id", "a name for the task", id)
    return checks.hashable("id", id)
