"""Jobs that are calls of the user's handler: what a result, an error or a time limit leads to.

A handler may also add jobs to its own batch, with `add_jobs`.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import ContextVar
from types import CoroutineType
from typing import Any

from .. import checks
from ..errors import Provisional, Requeue, RetryAfter, TaskTimeout, well_formed
from ..events import task_name
from ..jobs import Job
from ..keys import check_storable
from ..limits.cost import check_cost
from ..policy import GRACE, Retry
from ..pool.attempt import current_task
from ..redaction import logger
from ..stores.format import DONE, NEEDS_RESET, decode, decode_key, encode, encode_result
from ..stores.rows import Claim, Outcome, Row
from ..throttle.records import History
from ..throttle.retry import Action, Decision, LatestRequest, ServiceCall, is_final_failure, is_worth_retrying
from ..throttle.verdict import Kind, Verdict, judge_error, without_effect
from .config import BatchConfig
from .outcome import Frames, error_text, failure_of
from .runner import Runner, failed_future

Handler = Callable[[Job], object]

MOST_HANGING = 100  # so many jobs that ignore their time limit are left behind, each on its thread

_additions: ContextVar["Additions"] = ContextVar("additions")


class Additions:
    """The jobs that one attempt has added. They are recorded with its result, or not at all."""

    def __init__(self, config: BatchConfig, parent: Row) -> None:
        self._config = config
        self._parent = parent
        self._rows: list[Row] | None = []  # None once the attempt has ended
        _additions.set(self)

    def add(self, jobs: Iterable[Job]) -> None:
        if self._config.is_map:
            raise RuntimeError("add_jobs cannot be called in run_map, which has one result for each item")
        rows = [self._row_of(job) for job in jobs]
        if self._rows is None:
            raise RuntimeError("add_jobs was called after its job had ended")
        self._rows += rows

    def _row_of(self, job: Job) -> Row:
        row, parent = Row.of(job, position=0), self._parent
        if self._config.strict and row.rank < parent.rank:  # its own tier is over
            row = row._replace(rank=parent.rank, named=parent.named)
        self._config.check_tiers([row.rank])
        self._config.check_cost(job.id, job.key, check_cost(job.cost))
        return row

    def close(self) -> list[Row]:
        rows, self._rows = self._rows, None
        return rows or []


def add_jobs(jobs: Iterable[Job]) -> None:
    """Inside a handler, add jobs to the batch that is running, such as one for the next page.

    They are recorded in the same transaction as this job's result. So an attempt that fails adds nothing, and
    a crash loses nothing. They belong to every later call of `run_batch` for this batch.

    Args:
        jobs: The new jobs. One whose id this call already has, or that has a result, is ignored. With
            `strict`, one that is more urgent than this job runs in this job's tier.

    Raises:
        RuntimeError: The caller is not a batch's handler.
        TypeError: One of `jobs` is not a `Job`.
        ValueError: `run_batch` would have refused one of the jobs. None of them is added.
    """
    checks.collection("jobs", "an iterable of Jobs", jobs)
    if (additions := _additions.get(None)) is None:
        raise RuntimeError("add_jobs can be called only inside the handler of a batch")
    additions.add(jobs)


class HandlerExecutor:
    """The `JobExecutor` of `run_batch` and `run_worker`."""

    def __init__(self, runner: Runner, handler: Handler, reset_command: str) -> None:
        self.runner, self.handler, self._reset_command = runner, handler, reset_command
        self.started = 0  # how many different jobs have started in this process
        self._unfinished: set[int] = set()  # the numbers of those that may run again
        self._hanging: list[Callable[[], bool]] = []
        self._counting = threading.Lock()
        self._first_failure = threading.Lock()  # whoever takes it logs that failure, and keeps it

    def schedule(self, claim: Claim) -> Future[Any]:
        claim.task = call = _JobCall(self, claim)
        key, cost, timeout = decode_key(claim.key), decode(claim.row.cost), self.runner.config.attempt_timeout
        sched, priority = self.runner.sched, -claim.row.rank
        try:
            return sched.schedule(call, priority, id=claim.id, key=key, cost=cost, attempt_timeout=timeout)
        except ValueError as error:  # `Requeue` has moved it to a key that its cost can never fit
            return failed_future(error.with_traceback(None))

    def finish(self, claim: Claim, future: Future[Any]) -> None:
        """An attempt records its own result. Whether a failure is the job's last is known only here."""
        call, error = claim.task or _JobCall(self, claim), future.exception()
        if claim.outcome is not None:
            return
        # On PostgreSQL, an attempt that is to be retried ends its task with a `Decision` as the result.
        if error is None and isinstance(future.result(), Decision):
            return self.runner.note_failure(claim, call)
        # The last attempt has failed. If it raised `Provisional`, the future has a result and no error.
        is_given_up = error is None or (call.decision is not None and call.decision.action is Action.GIVE_UP)
        if is_given_up and call.if_given_up is not None:
            self.runner.note_failure(claim, call)
            self.record(claim, call.if_given_up)
        elif isinstance(error, RuntimeError) and not claim.attempts:
            raise error  # no thread could be started, which is not the job's failure and stops the batch
        # The scheduler also fails jobs that wait: for too long a pause, or for a cost that cannot fit.
        elif error is not None and self.runner.handle_waiting_failure(error):
            self.record(claim, failure_of(error))

    def note_start(self, claim: Claim) -> None:
        if claim.number not in self._unfinished:
            self._unfinished.add(claim.number)
            with self._counting:
                self.started += 1

    def record(self, claim: Claim, outcome: Outcome) -> None:
        self._unfinished.discard(claim.number)
        if outcome.state != DONE and self._first_failure.acquire(False):
            # It may be a wrong API key, which would otherwise show only when all the jobs have failed.
            logger.warning(
                "batch %r: job %r has failed, and further failures are not logged: %s",
                *(self.runner.config.name, claim.id, decode(outcome.value)),
            )
        self.runner.record(claim, outcome)

    def outcome_of(self, result: object, added: list[Row]) -> Outcome:
        try:
            return Outcome(DONE, encode_result(result, self.runner.config.is_map), added=added)
        except Exception as error:  # which may also come from the user's own `model_dump`
            advice = f"Its work was done, so it runs again only after: {self._reset_command}"
            text = f"its result is not JSON ({error_text(error)}). {advice}"
            return Outcome(NEEDS_RESET, encode(text), stops_batch=True)

    def outcome_of_hanging(self, timed_out: Outcome, still_hangs: Callable[[], bool]) -> Outcome:
        """The outcome of a job that has passed its time limit, and has not returned since."""
        with self._counting:
            self._hanging.append(still_hangs)
            # A worker goes on with the batch's next call.
            if is_too_many := len(self._hanging) > MOST_HANGING:
                self._hanging = [each for each in self._hanging if each()]
        text = f"{decode(timed_out.value)}, and did not return, so it was not retried"
        if is_too_many:
            text += f"; {MOST_HANGING} jobs had hung before it, so the batch was stopped"
        return timed_out._replace(value=encode(text), stops_batch=is_too_many)


class _HandlerRun:
    """What the thread that runs an attempt shares with the one that handles its time limit."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        # Whichever of the two takes this lock decides the attempt's outcome. It is never released.
        self.deciding = threading.Lock()
        self.running = threading.Lock()  # it is held until the attempt has returned
        self.running.acquire()
        self.coroutine: Any = None  # if the handler has returned one

    def returns_soon(self) -> bool:
        """If the attempt has taken the decision first, it is only recording its result, and is waited for."""
        if has_returned := self.running.acquire(timeout=GRACE if self.deciding.acquire(False) else -1):
            self.running.release()
        return has_returned

    def frames(self) -> Frames:
        """Where the attempt is at this moment."""
        frames, awaited = [], self.coroutine
        while (frame := getattr(awaited, "cr_frame", None)) is not None:
            frames.append((frame, frame.f_lineno))
            awaited = awaited.cr_await
        innermost = sys._current_frames().get(self._thread)
        return frames or (list(traceback.walk_stack(innermost))[::-1] if innermost else [])


class _JobCall(ServiceCall):
    """One claim as a task. It passes its result to the runner before it gives up its slot."""

    is_resumable = True

    def __init__(self, executor: HandlerExecutor, claim: Claim) -> None:
        self._executor, self._runner, self._claim = executor, executor.runner, claim
        self.is_retried_by_owner = executor.runner.retries_in_store
        self.earlier_attempts = claim.earlier_attempts
        if claim.history:
            is_on_last_retry = 0 < claim.history[0] == executor.runner.config.retry.retries
            self.earlier_history = History(*claim.history, is_on_last_retry)
        self.if_given_up: Outcome | None = None  # the outcome, if the attempt that has failed is the last
        self._latest_request = LatestRequest()
        self._attempt: _HandlerRun | None = None
        self._raised: BaseException | None = None  # by the handler, until its retry has been decided

    @property
    def __name__(self) -> str:
        return task_name(self._executor.handler)

    def __call__(self) -> object:
        self.if_given_up = None
        self._attempt = attempt = _HandlerRun()
        if (row := self._runner.begin(self._claim)) is None:
            attempt.running.release()
            return None
        self._executor.note_start(self._claim)
        self._latest_request.watch()
        additions = Additions(self._runner.config, row)
        try:
            result = self._executor.handler(row.job())
        except BaseException as error:
            self._end(attempt, additions.close(), None, error)
        else:
            if isinstance(result, CoroutineType):
                attempt.coroutine = result
                return self._await(attempt, additions)
            self._end(attempt, additions.close(), result, None)
        return None

    async def _await(self, attempt: _HandlerRun, additions: Additions) -> None:
        try:
            result = await attempt.coroutine
        except BaseException as error:
            self._end(attempt, additions.close(), None, error)
        else:
            self._end(attempt, additions.close(), result, None)

    def _end(
        self, attempt: _HandlerRun, added: list[Row], result: object, error: BaseException | None
    ) -> None:
        """Record the attempt's result, or raise its error so that the scheduler decides on a retry."""
        executor, claim = self._executor, self._claim
        task = current_task() if self.was_signalled else None
        if not attempt.deciding.acquire(False):
            return attempt.running.release()
        try:
            # After a signal, a result may be partial, and an error may be a mere effect of the signal.
            if task is not None and (task.saw_cancel or (error is not None and task.cancelled)):
                self._runner.interrupted_ids[claim.id] = None
            elif error is None:
                executor.record(claim, executor.outcome_of(result, added))
            else:
                self._raise(well_formed(error), added)
        finally:
            self._runner.end_attempt(claim)  # only now, since converting a result may kill the process too
            attempt.running.release()

    def _raise(self, error: BaseException, added: list[Row]) -> None:
        try:
            if isinstance(error, (Requeue, RetryAfter)):
                check_storable(error.key)
        except TypeError as fault:
            return self._executor.record(self._claim, failure_of(fault))
        if isinstance(error, Provisional):
            self.if_given_up = self._executor.outcome_of(error.result, added)
        else:
            self.if_given_up = failure_of(error)
        self._raised = error
        raise error

    def verdict_on(self, error: BaseException, policy: Retry | None) -> Verdict | None:
        """An error acts on its key if it is retried, or if it shows an outage and retries are on.

        So a request that its own scheduler has given up is not retried, but still shows that a host is down.
        """
        retry = self._runner.config.retry
        verdict = judge_error(error, retry.statuses, time.time())
        is_down = verdict is not None and verdict.kind is Kind.UNAVAILABLE and retry.on is None
        has_effect = (isinstance(error, RetryAfter) and policy) or (retry.retries and (policy or is_down))
        return verdict if has_effect else without_effect(verdict)

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        # A TaskTimeout that the handler has raised is an ordinary error, and not this job's time limit.
        is_timeout = isinstance(error, TaskTimeout) and error is not self._raised
        self._raised = None
        if is_timeout:
            self._latest_request = LatestRequest()  # its failure would not explain the time-out
            if not self._has_returned_after(error):
                return None
        return super().retry_policy(self._runner.config.retry, error)

    def is_retried_by_default(self, error: BaseException, retry: Retry) -> bool:
        if isinstance(error, (RetryAfter, Provisional)):  # the handler itself asks for another attempt
            return not is_final_failure(error)
        return not self._latest_request.has_failed() and is_worth_retrying(error, retry)

    def _has_returned_after(self, timeout: BaseException) -> bool:
        """The attempt has passed its time limit. This runs on a thread of its own, and may wait for it."""
        claim, attempt = self._claim, self._attempt
        outcome = failure_of(timeout, attempt.frames() if attempt else None)
        has_returned = attempt is None or attempt.returns_soon()
        self._runner.end_attempt(claim)
        self._runner.interrupted_ids.pop(claim.id, None)  # the signal that it may have seen was not to stop
        if claim.outcome is not None:
            return False  # it has finished in the same instant
        if attempt is not None and not has_returned:
            outcome = self._executor.outcome_of_hanging(outcome, attempt.running.locked)
        self.if_given_up = outcome
        return has_returned
