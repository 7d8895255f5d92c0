"""How a batch is to run."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, Self

from .. import checks
from ..jobs import BatchProgress, JobId, priority_number
from ..keys import canonical, check_storable, path_of
from ..limits.cost import Cost, check_cost_fits
from ..policy import MAX_PAUSE, Limit, Limits, LimitTable, Retry, check_changes
from ..redaction import logger, shown
from ..stores.format import decode, decode_key, encode
from ..stores.rows import priority_of, rank_of
from ..stores.spool import JobSpool

MAP_HANDLER = "run_map of "  # how the name of a map's handler begins


@dataclass(kw_only=True)
class BatchConfig(LimitTable):
    """The checked settings of one call of `run_batch`."""

    name: str = ""
    concurrency: int | dict[float, int]  # a dict has a number for each tier, by its rank
    strict: bool
    retry: Retry
    max_pause: float = MAX_PAUSE
    max_outage: float | None = None
    attempt_timeout: float | None = None
    handler_name: str | None = None  # for a worker to compare with its own
    load_results: bool = True  # this is not stored

    @classmethod
    def checked(cls, name: str, concurrency: int | Mapping[Any, int], strict: bool, **settings: Any) -> Self:
        """`settings` are those of a scheduler that a batch takes too."""
        check_name(name)
        slots, given = _check_concurrency(concurrency, strict), check_changes(**settings)
        given["retry"] = given.get("retry") or Retry(0)
        given["limits"] = {key: its for key, its in given.get("limits", {}).items() if its is not None}
        for key in given["limits"]:
            check_storable(key)
        return cls(name=name, concurrency=slots, strict=bool(strict), **given)

    def scheduler_settings(self, **changes: Any) -> dict[str, Any]:
        names = ("limits", "default_limit", "retry", "max_pause", "max_outage")
        return {name: getattr(self, name) for name in names} | changes

    @property
    def is_map(self) -> bool:
        return (self.handler_name or "").startswith(MAP_HANDLER)

    def warn_of_stored_results(self, earlier: BatchProgress) -> None:
        """A user who has changed the handler may not expect its old results."""
        if self.is_map and earlier.completed:
            logger.warning(
                "map %r: %s of %s results come from an earlier call. A new name starts afresh.",
                *(self.name, f"{earlier.completed:,}", f"{earlier.total:,}"),
            )
        elif self.handler_name is not None and 0 < earlier.total == earlier.completed:
            logger.warning(
                "batch %r was already complete, so none of its %d jobs ran and the results are the stored "
                "ones. To run them again, give the batch a new name, such as one with the date, or reset "
                "the jobs.",
                *(self.name, earlier.total),
            )

    def check_tiers(self, ranks: Iterable[float]) -> None:
        for rank in ranks:
            if isinstance(self.concurrency, dict) and rank not in self.concurrency:
                raise ValueError(f"concurrency has no number for the tier of priority {priority_of(rank)}")

    def check_limits(self, jobs: JobSpool) -> None:
        """Refuse a job that its limits could never allow, and warn of each limit that applies to no job."""
        if not self.all_limits():
            return
        unused = dict.fromkeys(self.limits)
        for id, key, cost in jobs.keys_and_costs():
            for each in path_of(key):
                unused.pop(each, None)
            self.check_cost(id, key, cost)
        for key in unused if jobs.count else ():
            logger.warning(
                "batch %r: no job has the key %r, so its limit applies to none of them", self.name, key
            )

    def check_cost(self, id: JobId, key: Hashable, cost: Cost) -> None:
        try:
            check_cost_fits(cost, self.levels(key))
        except ValueError as error:
            raise ValueError(f"job {shown(id)}: {error}") from None

    def slots(self, rank: float | None) -> int:
        """How many jobs of this tier may run at once. The rank is None if the batch is not strict."""
        return self.concurrency if isinstance(self.concurrency, int) else self.concurrency.get(rank or 0.0, 1)


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise checks.wrong_type("name", "text", name)
    if not name:
        raise ValueError("name must not be empty")


def _check_concurrency(concurrency: int | Mapping[Any, int], strict: bool) -> int | dict[float, int]:
    if not isinstance(concurrency, Mapping):
        return checks.count("concurrency", concurrency)
    if not strict:
        raise ValueError("concurrency for each tier needs strict=True: without it, tiers run together")
    by_rank = {
        rank_of(priority_number("each tier in concurrency", tier)): checks.count("concurrency", number)
        for tier, number in concurrency.items()
    }
    if len(by_rank) < len(concurrency):
        raise ValueError("concurrency has one tier twice, by its name and by its number")
    return by_rank


def encode_config(config: BatchConfig) -> str:
    """`Retry.on` is code, so only its presence is stored."""
    slots = config.concurrency
    stored = {
        "concurrency": slots if isinstance(slots, int) else [(repr(rank), n) for rank, n in slots.items()],
        "strict": config.strict,
        "retry": {name: getattr(config.retry, name) for name in ("retries", "base", "cap", "jitter")},
        "statuses": sorted(config.retry.statuses),
        "patience": {"max_pause": config.max_pause, "max_outage": config.max_outage},
        "attempt_timeout": config.attempt_timeout,
        "handler": config.handler_name,
        "selective": config.retry.on is not None,
        "limits": [(encode(key), [*map(asdict, limits)]) for key, limits in config.limits.items()],
        "default_limit": [*map(asdict, config.default_limit)],
    }
    return encode(stored)


@lru_cache(16)
def decode_config(text: str) -> BatchConfig:
    """Format version 1 lacks the fields that are read with `get`."""
    stored = decode(text)
    slots, on = stored["concurrency"], () if stored["selective"] else None
    return BatchConfig(
        concurrency=slots if isinstance(slots, int) else {float(rank): number for rank, number in slots},
        strict=stored["strict"],
        retry=Retry(**stored["retry"], on=on, statuses=stored.get("statuses", ())),
        limits={canonical(decode_key(key)): _decode_limits(limits) for key, limits in stored["limits"]},
        default_limit=_decode_limits(stored["default_limit"]),
        attempt_timeout=stored.get("attempt_timeout"),
        handler_name=stored.get("handler"),
        **stored.get("patience", {}),
    )


def _decode_limits(stored: Any) -> Limits:
    """Format version 1 has one limit, or None, in place of a list."""
    return tuple(Limit(**limit) for limit in ([stored] if isinstance(stored, dict) else stored or ()))
