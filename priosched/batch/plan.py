"""How a batch is to run, and what both stores do for each job."""

import logging
import shlex
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .. import checks
from ..policy import Limit, Retry, check_changes
from ..scheduler import Scheduler
from .rows import priority_of
from .values import BatchProgress, Job, JobId, priority_number

Handler = Callable[[Job], object]
OnProgress = Callable[[BatchProgress], object]

logger = logging.getLogger("priosched")


@dataclass(frozen=True)
class Plan:
    name: str
    concurrency: int | dict[float, int]  # by rank
    strict: bool
    retry: Retry
    limits: dict[Hashable, Limit]
    default_limit: Limit | None
    reset_command: str = ""  # what the error of a job with an unstorable result tells the user to run

    @classmethod
    def checked(
        cls, name: str, concurrency: int | Mapping[Any, int], strict: bool, **policies: object
    ) -> "Plan":
        if not isinstance(name, str):
            raise checks.wrong_type("name", "text", name)
        if not name:
            raise ValueError("name must not be empty")
        slots: int | dict[float, int]
        if not isinstance(concurrency, Mapping):
            slots = checks.count("concurrency", concurrency)
        elif strict:
            slots = {
                0.0 - priority_number("each tier in concurrency", tier): checks.count("concurrency", number)
                for tier, number in concurrency.items()
            }
            if len(slots) < len(concurrency):
                raise ValueError("concurrency has one tier twice, by its name and by its number")
        else:
            raise ValueError("concurrency for each tier needs strict=True: without it, tiers run together")
        given = check_changes(**policies)
        limits = {key: limit for key, limit in given["limits"].items() if limit is not None}
        return cls(name, slots, bool(strict), given["retry"] or Retry(0), limits, given["default_limit"])

    def check_tiers(self, ranks: Iterable[float]) -> None:
        for rank in ranks:
            if isinstance(self.concurrency, dict) and rank not in self.concurrency:
                raise ValueError(f"concurrency has no number for the tier of priority {priority_of(rank)}")

    def slots(self, rank: float | None) -> int:
        return self.concurrency if isinstance(self.concurrency, int) else self.concurrency.get(rank or 0.0, 1)


def log_cut_short(name: str, ids: list[JobId]) -> None:
    if ids:
        logger.warning(
            "batch %r: these jobs saw the signal to stop and were not recorded, so they will run again: %s",
            *(name, ", ".join(map(repr, ids))),
        )


def reset_command(store: str, name: str) -> str:
    return f"priosched reset {store} --name={shlex.quote(name)} --failed"


@contextmanager
def stopping_on_error(sched: Scheduler) -> Iterator[None]:
    """Like `with sched`, except that any exception stops the scheduler as Ctrl-C does."""
    with sched:
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException:
            sched.interrupt()
            raise


def warn_if_complete(plan: Plan, completed: int, total: int) -> None:
    if 0 < total == completed:
        logger.warning(
            "batch %r was already complete, so none of its %d jobs ran and the results are the stored ones. "
            "To run them again, give the batch a new name, such as one with the date, or reset the jobs.",
            *(plan.name, total),
        )


def tell(on_progress: OnProgress | None, total: int, completed: int, failed: int) -> None:
    if on_progress is not None:
        try:
            on_progress(BatchProgress(total, completed, failed))
        except BaseException as error:
            on_main_thread = threading.current_thread() is threading.main_thread()
            if on_main_thread and isinstance(error, (KeyboardInterrupt, SystemExit)):  # perhaps from a signal
                raise
            logger.exception("on_progress raised")
