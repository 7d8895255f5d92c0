"""How a job has ended, as a store records it."""

import os
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from ..redaction import redact
from ..storage.format import FAILED, encode
from .rows import Row

# A job's crash count goes up when its process dies while it runs. After two crashes the job runs with no
# other job in its process, to find out whether it is the cause. After three, it fails.
CRASHES_TO_RUN_ALONE = 2
CRASHES_TO_FAIL = 3
CRASH_TEXT = f"the process that ran it died or froze, {CRASHES_TO_FAIL} times in a row"

_MOST_CHARACTERS = 20_000  # of an error's text, and of its traceback
_OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep


Frames = list[tuple[FrameType, int]]  # each with its line's number, the outermost first


class Outcome(NamedTuple):
    """A job's state and value, with what is recorded beside them."""

    state: int
    value: str  # the result or the error's text, as JSON
    traceback: str | None = None  # as JSON
    added: Sequence[Row] = ()  # the jobs that it has added
    stops_batch: bool = False  # whether no more jobs may start

    @classmethod
    def of_error(cls, error: BaseException, frames: Frames | None = None) -> "Outcome":
        """`frames` say where a job was when it passed its time limit."""
        return cls(FAILED, encode(error_text(error)), _traceback(error, frames))


def _safe(text: str) -> str:
    text, half = redact(text), _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def error_text(error: BaseException) -> str:
    try:
        return _safe(f"{type(error).__name__}: {error}".removesuffix(": "))
    except Exception:
        return type(error).__name__


def _traceback(error: BaseException, frames: Frames | None) -> str | None:
    stack = traceback.StackSummary.extract(
        traceback.walk_tb(error.__traceback__) if frames is None else frames
    )
    if not stack:
        return None
    # The frames that lead to the handler are the same for every job.
    calls = [n for n, each in enumerate(stack) if each.filename == f"{_OWN_CODE}batch{os.sep}attempt.py"]
    stack = traceback.StackSummary.from_list(stack[calls[-1] + 1 :] if calls else stack)
    try:
        report = traceback.TracebackException.from_exception(error)
        report.stack = stack
        lines = list(report.format())
    except Exception:  # an error's own `__getattr__` may raise anything
        lines = [*stack.format(), error_text(error)]
    return encode(_safe("".join(lines)))
