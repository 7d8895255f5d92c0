"""The executor that `Scheduler.with_options` returns."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Generator, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, overload

from . import checks
from .keys import check_key
from .limits.cost import CostArgument, check_cost
from .policy import Priority, Retry, check_priority, check_retry
from .pool import mapping
from .pool.attempt import CurrentTask
from .pool.future import wait_until_settled, watch
from .pool.pool import Pool
from .pool.slot import hold_slot

T = TypeVar("T")
Item = TypeVar("Item")
P = ParamSpec("P")

_MAY_BE_FUNCTIONS = ("priority", "key", "cost", "dedupe_key")
_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "priority": check_priority,
    "key": check_key,
    "cost": lambda name, cost: check_cost(cost),
    "dedupe_key": checks.hashable,
    "retry": check_retry,
    "delay": checks.non_negative,
    "attempt_timeout": checks.time_limit,
    "total_timeout": checks.time_limit,
}


class PresetOptions(TypedDict, total=False):
    """The keywords of `with_options`."""

    priority: Priority | Callable[..., Priority]
    key: Hashable | Callable[..., Hashable]
    cost: CostArgument | Callable[..., CostArgument]
    dedupe_key: Hashable | Callable[..., Hashable]
    retry: Retry | int | None
    delay: float
    attempt_timeout: float | None
    total_timeout: float | None


class PresetExecutor(Executor):
    """An executor that runs its calls on a scheduler, all with the same options.

    `Scheduler.with_options` makes one. It has no threads of its own, so it need not be shut down. Each
    call goes through `Scheduler.schedule`, so if it returns a coroutine, the worker runs that to its end.

    Args:
        pool: The scheduler's pool.
        schedule: The scheduler's `schedule` method.
        options: The options for each call.
        parent: The executor whose `with_options` has made this one, if any.
    """

    def __init__(
        self,
        pool: Pool,
        schedule: Callable[..., Future[Any]],
        options: Mapping[str, Any],
        parent: "PresetExecutor | None" = None,
    ) -> None:
        self._pool, self._schedule, self._options = pool, schedule, options
        self._functions = {name: options[name] for name in _MAY_BE_FUNCTIONS if callable(options.get(name))}
        for name, value in options.items():
            if name not in _CHECKS:
                raise TypeError(f"unknown option {name!r}: choose from {', '.join(_CHECKS)}")
            if name not in self._functions:
                _CHECKS[name](name, value)
        self._ancestors: tuple[PresetExecutor, ...] = (parent, *parent._ancestors) if parent else ()
        self._unsettled: dict[int, Future[Any]] = {}  # its own tasks, and those of executors made from it
        self._is_shut_down = self._has_cancelled = False

    def with_options(self, **options: Unpack[PresetOptions]) -> "PresetExecutor":
        """Return an executor with some options added or changed. Its tasks count as this one's too.

        Args:
            **options: As for `Scheduler.with_options`.
        """
        return PresetExecutor(self._pool, self._schedule, {**self._options, **options}, self)

    def _submit(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
    ) -> Future[Any]:
        options = self._options
        if self._functions:
            computed = {name: function(*args, **kwargs or {}) for name, function in self._functions.items()}
            options = {**options, **computed}
        if self._refuses_calls():
            raise RuntimeError("cannot schedule new futures after shutdown")
        future = self._schedule(fn, args=args, kwargs=kwargs or None, **options)
        for each in (self, *self._ancestors):
            each._unsettled[id(future)] = future
            watch(future, functools.partial(each._unsettled.pop, id(future), None))
        if self._refuses_calls() and future.cancel():  # a shutdown that came meanwhile may have missed it
            raise RuntimeError("cannot schedule new futures after shutdown")
        return future

    def _refuses_calls(self) -> bool:
        """As with a scheduler, running tasks may still add tasks, unless the backlog has been cancelled."""
        if self._has_cancelled or (self._is_shut_down and not self._pool.is_own_thread()):
            return True
        return bool(self._ancestors) and self._ancestors[0]._refuses_calls()

    @overload
    def submit(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]: ...

    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue `fn(*args, **kwargs)` with this executor's options, and return its future.

        Args:
            fn: The callable to run.
            *args: The positional arguments for `fn`.
            **kwargs: The keyword arguments for `fn`.
        """
        return self._submit(fn, args, kwargs)

    @overload
    def map(
        self, fn: Callable[..., Coroutine[Any, Any, T]], *iterables: Iterable[Any],
        timeout: float | None = None, chunksize: int = 1, buffersize: int | None = None,
    ) -> Iterator[T]: ...  # fmt: skip

    @overload
    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], timeout: float | None = None,
        chunksize: int = 1, buffersize: int | None = None,
    ) -> Iterator[T]: ...  # fmt: skip

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Any]:
        """Do what `Scheduler.map` does, with this executor's options.

        Args:
            fn: The callable to run. It receives one item from each iterable.
            *iterables: The inputs.
            timeout: How many seconds all the results may take. None means no limit.
            chunksize: It is ignored.
            buffersize: How many calls may be scheduled ahead of the results that have been read.
        """
        return mapping.map_in_order(functools.partial(self._submit, fn), iterables, timeout, buffersize)

    @overload
    def map_as_completed(
        self,
        fn: Callable[[Item], Coroutine[Any, Any, T]],
        items: Iterable[Item],
        *,
        buffersize: int | None = None,
    ) -> Generator[tuple[Item, Future[T]], None, None]: ...

    @overload
    def map_as_completed(
        self, fn: Callable[[Item], T], items: Iterable[Item], *, buffersize: int | None = None
    ) -> Generator[tuple[Item, Future[T]], None, None]: ...

    def map_as_completed(
        self, fn: Callable[[Item], Any], items: Iterable[Item], *, buffersize: int | None = None
    ) -> Generator[tuple[Item, Future[Any]], None, None]:
        """Do what `Scheduler.map_as_completed` does, with this executor's options.

        Args:
            fn: The callable to run on each item.
            items: The inputs.
            buffersize: How many items may be read ahead of the outcomes that have been yielded.
        """
        checks.function("fn", fn)
        return mapping.map_as_completed(self._pool, functools.partial(self._submit, fn), items, buffersize)

    @overload
    def wrap(self, fn: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]: ...

    @overload
    def wrap(self, fn: Callable[P, T]) -> Callable[P, T]: ...

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """A decorator. Each call of the function then runs as a task, and blocks until that has its outcome.

        Args:
            fn: The function to wrap.

        Raises:
            TypeError: It is a generator function, whose body would run after the task has ended.
        """
        checks.function("fn", fn)
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(
                "wrap cannot limit a generator, whose body runs after the call has returned: "
                "use `with executor.slot():` inside an ordinary generator instead"
            )

        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            future = self._submit(fn, args, kwargs)
            try:
                return future.result()
            finally:
                future.cancel()  # after Ctrl-C, a call that has not started is no longer wanted

        return call

    def slot(
        self, *, timeout: float | None = None, **options: Unpack[PresetOptions]
    ) -> AbstractContextManager[CurrentTask]:
        """Do what `Scheduler.slot` does, with this executor's options.

        Args:
            timeout: The most seconds to wait before entering. None means no limit.
            **options: Options to add or change, such as `cost`.

        Raises:
            TypeError: An option is a function. A block has no arguments to call it with.
        """
        executor = self.with_options(**options).with_options(dedupe_key=None)
        if executor._functions:
            name = next(iter(executor._functions))
            raise TypeError(
                f"{name} is a function of each call's arguments, so slot needs its value: pass {name}="
            )
        return hold_slot(self._pool.monitor, executor.submit, timeout)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop accepting calls from outside the scheduler's tasks. The scheduler itself keeps running.

        Args:
            wait: Whether to block until this executor's tasks have their outcomes. Ctrl-C during the wait
                cancels those that have not started.
            cancel_futures: Whether to cancel this executor's waiting tasks instead of running them.
                A task that is running may still be retried.
        """
        self._is_shut_down = True
        if cancel_futures:
            self._cancel_waiting()
        settled: set[Future[Any]] = set()
        try:
            # This looks again after each wait, because running tasks may add more.
            while wait and (futures := set(self._unsettled.copy().values())) - settled:
                for future in futures:
                    wait_until_settled(future)
                settled = futures
        except KeyboardInterrupt:
            self._cancel_waiting()
            raise

    def _cancel_waiting(self) -> None:
        self._has_cancelled = True
        for future in self._unsettled.copy().values():
            future.cancel()

    def __exit__(self, exc_type: object, exc_val: BaseException | None, exc_tb: object) -> None:
        # If Ctrl-C goes on to stop the scheduler, that signals the running tasks and waits for them.
        is_ctrl_c = isinstance(exc_val, KeyboardInterrupt)
        self.shutdown(wait=not is_ctrl_c, cancel_futures=is_ctrl_c)
