"""One claimed job: running it, and what is to become of it."""

import asyncio
import random
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

from pgqueuer.models import Job as Queued

from ... import checks
from ...errors import Provisional, Requeue, RetryAfter
from ...policy import LONGEST_RETRY_AFTER, MOST_RETRY_AFTERS, Operation, Retry
from ...pool.attempt import current_task
from ..plan import Handler, as_json, call, logger
from ..rows import DONE, FAILED, PENDING, Row, encode, error_text
from ..values import check_key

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

    def __call__(self, handler: Handler, retry: Retry) -> object:
        """It raises nothing, as it is for the cluster to retry the job and not for this scheduler."""

        async def guarded(coroutine: Coroutine[Any, Any, object]) -> None:
            try:
                await coroutine
            except BaseException as error:
                self._judge(error, retry)

        self.tried = True
        try:
            rest = call(handler, self.row, self._succeed)
        except BaseException as error:
            self._judge(error, retry)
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

    def _succeed(self, value: str, complaint: str | None) -> None:
        self.state, self.value, self.complaint = DONE, value, complaint

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Provisional):
            self._succeed(*as_json(self.row, error.result))
        else:
            self.state, self.value = FAILED, encode(error_text(error))

    def _judge(self, error: BaseException, retry: Retry) -> None:
        task = current_task()
        if (
            task is not None
            and task.cancelled
            and isinstance(error, (CancelledError, asyncio.CancelledError))
        ):
            return
        try:
            again = self._goes_again(error, retry)
        except BaseException:
            logger.exception("a job's error could not be judged for a retry")
            again = False
        if not again:
            self.fail(error)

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
            return self.retry_afters <= MOST_RETRY_AFTERS and seconds <= LONGEST_RETRY_AFTER
        self.delay = retry.backoff(self.failures, random.SystemRandom().random())
        self.failures += 1
        return self.failures <= retry.retries and retry.selects(error)
