"""One claimed job: running it, and what is to become of it."""

import random
from collections.abc import Coroutine
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

from pgqueuer.models import Job as Queued

from ... import checks
from ...errors import Provisional, Requeue, RetryAfter
from ...policy import Operation, Retry
from ...rules.retry import LONGEST_PAUSE, MOST_RETRY_AFTERS
from ..attempt import Outcome, call, is_retried, outcome_of_error, outcome_of_result
from ..plan import Handler, Plan, logger
from ..rows import PENDING, UNSTORABLE, Row, decode, encode
from ..values import JobId, check_key

SUSPECT, GUILTY = 2, 3  # strikes: after so many a job runs alone in its process, and after so many it fails


@dataclass(eq=False)
class Claim(Operation):
    queued: Queued
    number: int
    row: Row
    key: str  # the row's, unless `Requeue` has changed it
    earlier_attempts: int = 0
    failures: int = 0
    retry_afters: int = 0
    strikes: int = 0
    # What is to be recorded. As it stands, the job goes back into the queue untried.
    tried: bool = False
    state: int = PENDING
    value: str | None = None
    complaint: str | None = None
    delay: float = 0  # before it may start again
    pause: float | None = None  # for its key
    new_key: str | None = None

    def __call__(self, handler: Handler, plan: Plan, cut_short: list[JobId]) -> object:
        """It raises nothing, as it is for the cluster to retry the job and not for this scheduler."""

        async def guarded(coroutine: Coroutine[Any, Any, object]) -> None:
            try:
                await coroutine
            except BaseException as error:
                self._judge(error, plan)

        self.tried = True
        try:
            rest = call(handler, self.row, plan, self.end, lambda: cut_short.append(decode(self.row.id)))
        except BaseException as error:
            self._judge(error, plan)
            return None
        return guarded(rest) if isinstance(rest, CoroutineType) else None

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= SUSPECT and self.state == PENDING

    def counts(self) -> tuple[int, int, int, int]:
        """Attempts, failures, RetryAfters and strikes, as they are to be recorded."""
        return (
            self.earlier_attempts + self.tried,
            self.failures,
            self.retry_afters,
            0 if self.tried else self.strikes,
        )

    def end(self, outcome: Outcome) -> None:
        self.state, self.value = outcome
        if outcome.state == UNSTORABLE:
            self.complaint = f"job {decode(self.row.id)!r}: {decode(outcome.value)}"

    def _judge(self, error: BaseException, plan: Plan) -> None:
        try:
            if self._goes_again(error, plan.retry):
                return
        except BaseException:
            logger.exception("a job's error could not be judged for a retry")
        self.end(
            outcome_of_result(error.result, plan)
            if isinstance(error, Provisional)
            else outcome_of_error(error)
        )

    def _goes_again(self, error: BaseException, retry: Retry) -> bool:
        """The rules of `Scheduler`, with the counts kept in the store."""
        if isinstance(error, Requeue):
            check_key(error.key)
            self.new_key = encode(error.key)
            return True
        if isinstance(error, RetryAfter):
            seconds = checks.non_negative("seconds", error.seconds)
            self.delay, self.pause = (seconds, None) if self.key == "null" else (0, seconds)
            self.retry_afters += 1
            within_bounds = self.retry_afters <= MOST_RETRY_AFTERS and seconds <= LONGEST_PAUSE
            return within_bounds and is_retried(retry, error)
        self.delay = retry.backoff(self.failures, random.SystemRandom().random())
        self.failures += 1
        return self.failures <= retry.retries and is_retried(retry, error)
