"""How a batch is to run, and what both stores do for each job."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

from .. import checks
from ..policy import Limit, Retry, check_changes
from .rows import NOT_JSON, Row, decode, encode, priority_of
from .values import BatchProgress, Job, priority_number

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


def as_json(row: Row, result: object) -> tuple[str, str | None]:
    """A job's result as JSON, with a complaint if it had to be left out."""
    try:
        return encode(result), None
    except NOT_JSON as error:
        return "null", f"the result of job {decode(row.id)!r} is not JSON, and was not kept: {error}"


def call(handler: Handler, row: Row, then: Callable[[str, str | None], object]) -> object:
    """Run one job, and pass its result through `as_json` to `then`; or return a coroutine that will."""

    async def later(coroutine: Any) -> object:
        return then(*as_json(row, await coroutine))

    result = handler(row.job())
    return later(result) if isinstance(result, CoroutineType) else then(*as_json(row, result))


def tell(on_progress: OnProgress | None, total: int, completed: int, failed: int) -> None:
    if on_progress is not None:
        try:
            on_progress(BatchProgress(total, completed, failed))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            logger.exception("on_progress raised")
