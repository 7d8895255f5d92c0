"""The public face: arguments are checked here, and calls handed down."""

import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from time import monotonic
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, overload

from . import checks
from .core.task import SubscriberOptions, Task, TaskOptions
from .events import EVENTS, Event
from .metrics import Metrics
from .policy import Limit, Retry, Settings, check_changes, check_retry
from .pool import process
from .pool.future import TaskFuture
from .pool.pool import Pool

T = TypeVar("T")
P = ParamSpec("P")

_serials = itertools.count()
_NO_DELAY = 0


class Scheduler(ThreadPoolExecutor):
    """Runs callables on a fixed set of threads, the most urgent first.

    It uses nothing of its base class, which is there for code that checks the type, as asyncio does.
    """

    def __init__(
        self,
        concurrency: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_workers: int | None = None,
        limits: Mapping[Any, Limit | None] | None = None,
        default_limit: Limit | None = None,
        retry: Retry | int | None = None,
        dedupe_ttl: float = 0,
        max_size: int | None = None,
        on_full: str = "block",
        aging: float = 0,
        max_abandoned: int = 0,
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
        settings = Settings(
            concurrency,
            on_full=on_full,
            aging=checks.non_negative("aging", aging),
            max_abandoned=checks.count("max_abandoned", max_abandoned, least=0),
        )
        settings.update(
            check_changes(
                limits=limits,
                default_limit=default_limit,
                retry=retry,
                dedupe_ttl=dedupe_ttl,
                max_size=max_size,
            )
        )
        name = thread_name_prefix or f"priosched-{next(_serials)}"
        self._pool = Pool(settings, name, None if initializer is None else partial(initializer, *initargs))
        process.register(self._pool)
        weakref.finalize(self, self._pool.close).atexit = False

    @overload
    def schedule(
        self, task: Callable[..., Coroutine[Any, Any, T]], priority: float = 0, *, args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None, id: Hashable = None, key: Hashable = None,
        dedupe_key: Hashable = None, retry: Retry | int | None = None, delay: float = 0,
        attempt_timeout: float | None = None, total_timeout: float | None = None,
    ) -> Future[T]: ...  # fmt: skip

    @overload
    def schedule(
        self, task: Callable[..., T], priority: float = 0, *, args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None, id: Hashable = None, key: Hashable = None,
        dedupe_key: Hashable = None, retry: Retry | int | None = None, delay: float = 0,
        attempt_timeout: float | None = None, total_timeout: float | None = None,
    ) -> Future[T]: ...  # fmt: skip

    def schedule(
        self,
        task: Callable[..., Any],
        priority: float = 0,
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
    ) -> Future[Any]:
        """Run `task(*args, **kwargs)` when its turn comes. A larger priority is more urgent."""
        if not callable(task):
            raise checks.not_callable("task", task)
        if type(priority) is not int or not -1_000_000_000 < priority < 1_000_000_000:
            priority = checks.number("priority", priority)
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
            and None is id is key is dedupe_key is retry is attempt_timeout is total_timeout
        ):
            options = TaskOptions(
                _check_id(id),
                checks.hashable("key", key),
                checks.hashable("dedupe_key", dedupe_key),
                check_retry("retry", retry),
                checks.non_negative("delay", delay),
                checks.time_limit("attempt_timeout", attempt_timeout),
            )
            if not (None is id is dedupe_key is total_timeout):
                total_timeout = checks.time_limit("total_timeout", total_timeout)
                subscriber_options = SubscriberOptions(id, priority, total_timeout, monotonic())
        work = Task(task, args, kwargs, copy_context() or None, priority, True, options)
        future: Future[Any] = TaskFuture(self._pool, work, subscriber_options)
        self._pool.add(work, total_timeout)
        return future

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Run `fn(*args, **kwargs)` at priority 0."""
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
        priority: float = 0,
    ) -> Iterator[T]:
        """Like the built-in `map`, run concurrently. With `buffersize`, it reads only so far ahead."""
        if not callable(fn):
            raise checks.not_callable("fn", fn)
        priority = checks.number("priority", priority)
        ahead = None if buffersize is None else checks.count("buffersize", buffersize)
        deadline = None if timeout is None else monotonic() + checks.number("timeout", timeout)

        def submit(args: tuple[Any, ...]) -> Future[T]:
            work = Task(fn, args, None, copy_context() or None, priority, False, None)
            future: Future[T] = TaskFuture(self._pool, work, None)
            self._pool.add(work)
            return future

        rest = map(submit, zip(*iterables, strict=False))
        return _results(deque(itertools.islice(rest, ahead)), rest if ahead else iter(()), deadline)

    @property
    def size(self) -> int:
        """How many tasks wait, those delayed or in backoff included."""
        return self._pool.count_waiting()

    @property
    def pending(self) -> int:
        """How many tasks run."""
        return self._pool.count_running()

    @property
    def _max_workers(self) -> int:  # type: ignore[override]
        """Libraries that take an executor read this, to size their work."""
        return self._pool.concurrency

    def join(self, timeout: float | None = None) -> bool:
        """Wait until nothing waits or runs. False if `timeout` passed first."""
        return self._pool.join(None if timeout is None else checks.number("timeout", timeout))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks from outside, finish or cancel those that wait, and let the threads go."""
        process.shut_down(self._pool, wait, cancel_futures)

    def interrupt(self) -> None:
        """Stop as Ctrl-C does: cancel the tasks that wait, signal those that run, and wait for them."""
        process.interrupt([self._pool])

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        if exc_val is not None:
            process.close_after_error(self._pool, exc_val)
        if not process.is_second_ctrl_c(exc_val):
            self.shutdown(wait=True)

    def cancel(self, id_or_future: Hashable) -> bool:
        """Cancel a task that waits or runs. False if it is unknown or has settled."""
        return self._pool.cancel(checks.hashable("id_or_future", id_or_future), True)

    def reprioritize(self, id_or_future: Hashable, priority: float) -> bool:
        """Give a waiting task another priority. False if it is unknown, running or settled."""
        priority = checks.number("priority", priority)
        return self._pool.reprioritize(checks.hashable("id_or_future", id_or_future), priority)

    def pause(self, *, key: Hashable = None, seconds: float | None = None) -> None:
        """Start no task, or none of one key, for `seconds` or until `resume`."""
        seconds = None if seconds is None else checks.non_negative("seconds", seconds)
        self._pool.pause(checks.hashable("key", key), seconds)

    def resume(self, *, key: Hashable = None) -> None:
        """End the pause of the whole scheduler, or that of one key, `RetryAfter`'s included."""
        self._pool.resume(checks.hashable("key", key))

    def configure(self, **changes: Any) -> None:
        """Change `concurrency`, `limits`, `default_limit`, `retry`, `dedupe_ttl` or `max_size` at once."""
        self._pool.configure(check_changes(**changes))

    def metrics(self) -> Metrics:
        """A snapshot of the counts, the timings and the live keys."""
        return self._pool.metrics()

    def on(self, event: str, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call `callback` with each `Event` of this name. Returns the function that unsubscribes it."""
        if event not in EVENTS:
            raise ValueError(f"unknown event {event!r}: choose from {', '.join(EVENTS)}")
        if not callable(callback):
            raise checks.not_callable("callback", callback)
        token = object()
        self._pool.set_hook(event, token, callback)
        return partial(self._pool.set_hook, event, token, None)


def _check_id(id: Hashable) -> Hashable:
    if isinstance(id, Future):
        raise checks.wrong_type("id", "a name for the task", id)
    return checks.hashable("id", id)


def _results(window: deque[Future[T]], rest: Iterator[Future[T]], deadline: float | None) -> Iterator[T]:
    try:
        while window:
            window[0].result(None if deadline is None else deadline - monotonic())
            window.extend(itertools.islice(rest, 1))
            yield window.popleft().result()
    finally:
        for future in reversed(window):
            future.cancel()
