"""Jobs that are calls of the user's handler: scheduling them, and recording how they have ended."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..errors import TaskTimeout
from ..storage.format import DONE, NEEDS_RESET, decode, decode_key, encode
from .attempt import Handler, HandlerCall
from .conversion import encode_result
from .outcome import Outcome, error_text
from .rows import Row
from .runner import BatchRunner
from .store import Claim

MOST_HANGING = 100  # so many jobs that ignore their time limit are left behind, each on its thread


class HandlerExecutor:
    """The `JobExecutor` of `run_batch` and `run_worker`."""

    def __init__(self, runner: BatchRunner, handler: Handler, reset_command: str) -> None:
        self.runner = runner
        self.handler = handler
        self._reset_command = reset_command
        self.started = 0  # how many different jobs have started in this process
        self._hanging: list[Callable[[], bool]] = []
        self._counting = threading.Lock()
        # The numbers of the jobs that have started here and may run again.
        self._counted_as_started: set[int] = set()

    def schedule(self, claim: Claim) -> Future[Any]:
        call = HandlerCall(self, claim)
        key, cost = decode_key(claim.key), decode(claim.row.cost)
        return self.runner.sched.schedule(
            call,
            -claim.row.rank,
            id=claim.id,
            key=key,
            cost=cost,
            attempt_timeout=self.runner.config.attempt_timeout,
        )

    def finish(self, claim: Claim, future: Future[Any]) -> None:
        """An attempt records its own result. Whether a failure is the job's last is known only here."""
        error = future.exception()
        if claim.outcome is not None or claim.decision is not None:  # a shared store carries the decision out
            return
        if isinstance(error, RuntimeError) and not claim.was_started:
            # No worker thread could be started, which is not the job's failure and stops the batch.
            raise error
        # The scheduler also fails jobs that wait: for too long a pause, or for a cost that cannot fit.
        if error is not None and (
            claim.if_given_up is None or (error.__traceback__ is None and not isinstance(error, TaskTimeout))
        ):
            self.record(claim, Outcome.of_error(error))
        elif claim.if_given_up is not None:
            self.record(claim, claim.if_given_up)

    def note_start(self, claim: Claim) -> None:
        if claim.number not in self._counted_as_started:
            self._counted_as_started.add(claim.number)
            with self._counting:
                self.started += 1

    def record(self, claim: Claim, outcome: Outcome) -> None:
        self._counted_as_started.discard(claim.number)
        self.runner.record(claim, outcome)

    def outcome_of(self, result: object, added: list[Row]) -> Outcome:
        try:
            return Outcome(DONE, encode_result(result), added=added)
        except Exception as error:  # which may also come from the user's own `model_dump`
            advice = f"Its work was done, so it runs again only after: {self._reset_command}"
            return Outcome(
                NEEDS_RESET,
                encode(f"its result is not JSON ({error_text(error)}). {advice}"),
                stops_batch=True,
            )

    def outcome_of_hanging(self, timed_out: Outcome, still_hangs: Callable[[], bool]) -> Outcome:
        """The outcome of a job that has passed its time limit, and has not returned since."""
        with self._counting:
            self._hanging.append(still_hangs)
            # A worker goes on with the batch's next call.
            if is_too_many := len(self._hanging) > MOST_HANGING:
                self._hanging = [each for each in self._hanging if each()]
        text = f"{decode(timed_out.value)}, and did not return"
        text += f"; {MOST_HANGING} jobs had hung before it, so the batch was stopped" * is_too_many
        return timed_out._replace(value=encode(text), stops_batch=is_too_many)
