"""One attempt at a job: calling the handler, and saying what the store is to record."""

from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any, NamedTuple

from ..errors import RetryAfter, is_final
from ..policy import Retry
from ..pool.current import current_task
from ..rules.http_errors import answer_in, causes
from .conversion import encode, encode_result
from .plan import Handler, Plan
from .rows import DONE, FAILED, UNSTORABLE, Row, error_text

_RETRIED_CLIENT_ERRORS = (408, 409, 425)


class Outcome(NamedTuple):
    """How a job has ended."""

    state: int
    value: str  # the result or the error's text, as JSON


def outcome_of_result(result: object, plan: Plan) -> Outcome:
    try:
        return Outcome(DONE, encode_result(result))
    except Exception as error:  # also from the user's own `model_dump`
        why = error_text(error)
    advice = f"Its work was done, so it runs again only after: {plan.reset_command}"
    return Outcome(UNSTORABLE, encode(f"its result is not JSON ({why}). {advice}"))


def outcome_of_error(error: BaseException) -> Outcome:
    return Outcome(FAILED, encode(error_text(error)))


def is_retried(retry: Retry, error: BaseException) -> bool:
    """Whether a job that raised `error` is to run again, if it has retries left."""
    if retry.on is not None:
        return isinstance(error, RetryAfter) or retry.selects(error)
    for cause in causes(error, implicit_too=True):
        if is_final(cause) or is_final(getattr(cause, "response", None)):
            return False
    answer = None if isinstance(error, RetryAfter) else answer_in(error)
    if answer is not None and 400 <= answer.status < 500:
        return answer.status in _RETRIED_CLIENT_ERRORS or answer.is_throttling
    return isinstance(error, Exception)


def call(
    handler: Handler,
    row: Row,
    plan: Plan,
    record: Callable[[Outcome], object],
    cut_short: Callable[[], object],
) -> object:
    """Run one job and `record` its result, or return a coroutine that will. The handler's errors are raised.

    If the job saw its cancel signal, its result may be partial and its error a mere effect of the signal.
    Then `cut_short` is called instead.
    """
    task = current_task()
    assert task is not None

    def conclude(result: object, error: BaseException | None) -> None:
        if task.saw_cancel or (error is not None and task.cancelled):
            cut_short()
        elif error is not None:
            raise error
        else:
            record(outcome_of_result(result, plan))

    async def finish(coroutine: Coroutine[Any, Any, object]) -> None:
        try:
            result = await coroutine
        except BaseException as error:
            return conclude(None, error)
        conclude(result, None)

    try:
        result = handler(row.job())
    except BaseException as error:
        conclude(None, error)
    else:
        if isinstance(result, CoroutineType):
            return finish(result)
        conclude(result, None)
    return None
