"""The public data types of a batch: its jobs, results, progress, status and errors."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import checks
from .keys import check_storable
from .limits.cost import CostArgument, check_cost
from .policy import check_priority

JobId = str | int

if TYPE_CHECKING:  # a default for a type variable needs Python 3.13
    from typing_extensions import TypeVar as TypeVarWithDefault

    Results = TypeVarWithDefault("Results", default=dict[JobId, Any])
else:
    Results = TypeVar("Results")


def priority_number(name: str, priority: object) -> float:
    """Convert a priority, which is a number or a tier's name, to a number that can be stored exactly."""
    number = check_priority(name, priority if type(priority) is str else checks.from_numpy(priority))
    if float(number) != number:
        raise ValueError(f"{name} {number} is too large to be stored exactly")
    return number


def check_id(id: object) -> JobId:
    if not isinstance(id := checks.from_numpy(id), (str, int)) or isinstance(id, bool):
        raise checks.wrong_type("id", "text or a whole number", id)
    return id


def _without_numpy(key: Hashable) -> Hashable:
    return tuple(map(_without_numpy, key)) if isinstance(key, tuple) else checks.from_numpy(key)


@dataclass(frozen=True, slots=True)
class Job:
    """One unit of work in a batch. A NumPy scalar in any of its fields counts as Python's own value.

    Args:
        id: Text or a whole number that identifies the job in its batch. The result is recorded under this id,
            so it must stay the same from one run to the next.
        data: The input for the handler. It must be convertible to JSON.
        priority: A number, where larger is more urgent, or the name of a tier: "critical" (20), "high" (10),
            "normal" (0) or "low" (-10).
        key: The key whose `Limit` applies to the job: text, a whole number, a tuple of those, or None. A
            tuple is a key inside each of its prefixes, whose limits apply too.
        cost: How many permits each attempt spends, or a mapping that has an amount for each `Limit.unit`.
    """

    id: JobId
    data: Any = None
    _: KW_ONLY
    priority: float | str = "normal"
    key: Hashable = None
    cost: CostArgument = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", check_id(self.id))
        priority_number("priority", self.priority)
        if self.key is not None:
            object.__setattr__(self, "key", _without_numpy(self.key))
            check_storable(self.key)
        check_cost(self.cost)


@dataclass(frozen=True)
class BatchResult(Generic[Results]):
    """The outcome of the jobs given to one `run_batch` call, including what earlier calls recorded for them.

    Attributes:
        total: How many jobs the call was given, together with those that jobs have added.
        completed: How many of them have succeeded.
        order: The ids of the jobs that have started, in the order in which they first started, over all
            calls.
        results: The result of each job that succeeded, by id. It is None with `load_results=False`.
        errors: The error message of each job that failed, by id.
        skipped: The ids of the jobs that have neither succeeded nor failed.
        started: How many jobs this call started in this process.
    """

    total: int
    completed: int
    order: list[JobId]
    results: Results
    errors: dict[JobId, str]
    skipped: list[JobId]
    started: int = 0


@dataclass(frozen=True, slots=True)
class BatchProgress:
    """How far a batch has got. An `on_progress` callback receives this.

    Attributes:
        total: How many jobs there are.
        completed: How many jobs have succeeded, including those that succeeded in earlier calls.
        failed: How many jobs have failed.
    """

    total: int
    completed: int
    failed: int


@dataclass(frozen=True)
class TierStatus:
    """The job counts for one tier of a stored batch. A tier is all the jobs that have the same priority.

    Attributes:
        priority: The tier's priority, as a number.
        done: How many of its jobs have succeeded.
        failed: How many of its jobs have failed.
        remaining: How many of its jobs have neither succeeded nor failed.
    """

    priority: float
    done: int
    failed: int
    remaining: int


@dataclass(frozen=True, slots=True)
class FailedJob:
    """A job that has failed, as `StoredBatch.failures` reports it.

    Attributes:
        id: The job's id.
        error: The type and the text of its last error.
        traceback: Where that error was raised, or where a job that passed its time limit was at that moment.
            It is None if that is not known.
        attempts: How many attempts the job had in the call in which it failed, or None if that is not known.
    """

    id: JobId
    error: str
    traceback: str | None
    attempts: int | None


@dataclass(frozen=True, slots=True)
class RunningJob:
    """A job that is running, as `StoredBatch.running` reports it.

    Attributes:
        id: The job's id.
        seconds: For how long its present attempt has been running.
        worker: The host and the process that run it, as "host:pid".
    """

    id: JobId
    seconds: float
    worker: str


@dataclass(frozen=True)
class BatchStatus:
    """The state of one batch in a store, as `batch_status` reports it.

    Attributes:
        name: The batch's name.
        tiers: The job counts for each priority, the most urgent first.
        errors: The error message of each job that failed, by id.
        running: The jobs that are running, the longest first.
    """

    name: str
    tiers: list[TierStatus]
    errors: dict[JobId, str]
    running: list[RunningJob] = field(default_factory=list)


class BatchError(Exception):
    """A batch ended with at least one job that has no result.

    Args:
        message: The text of the error.
        result: The outcome of all the jobs, including those that succeeded. It is kept as `result`.
        was_stopped: Whether something has ended the batch early, such as a result that cannot be stored.
    """

    def __init__(self, message: str, result: BatchResult[Any], was_stopped: bool = False) -> None:
        super().__init__(message, result)
        self.result, self.was_stopped = result, was_stopped

    def __str__(self) -> str:
        return str(self.args[0])

    def __repr__(self) -> str:
        """It leaves out the result, whose ids may be URLs with tokens."""
        return f"BatchError({self.args[0]!r})"
