"""A job's error as a store records it: its text and its traceback, cut short and with no secret."""

import os
import traceback
from types import FrameType

from ..redaction import redact
from ..stores.format import FAILED, encode
from ..stores.rows import Outcome

_MOST_CHARACTERS = 20_000  # of an error's text, and of its traceback
_OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep


Frames = list[tuple[FrameType, int]]  # each with its line's number, the outermost first


def failure_of(error: BaseException, frames: Frames | None = None) -> Outcome:
    """`frames` say where a job was when it passed its time limit."""
    return Outcome(FAILED, encode(error_text(error)), _traceback(error, frames))


def _safe(text: str) -> str:
    text, half = redact(text), _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def error_text(error: BaseException) -> str:
    try:
        return _safe(f"{type(error).__name__}: {error}".removesuffix(": "))
    except Exception:
        return type(error).__name__


def _traceback(error: BaseException, frames: Frames | None) -> str | None:
    walk = traceback.walk_tb(error.__traceback__) if frames is None else frames
    if not (stack := traceback.StackSummary.extract(walk)):
        return None
    # The frames that lead to the handler are the same for every job.
    calls = [n for n, each in enumerate(stack) if each.filename == f"{_OWN_CODE}batch{os.sep}handler.py"]
    stack = traceback.StackSummary.from_list(stack[calls[-1] + 1 :] if calls else stack)
    try:
        report = traceback.TracebackException.from_exception(error)
        report.stack = stack
        lines = list(report.format())
    except Exception:  # an error's own `__getattr__` may raise anything
        lines = [*stack.format(), error_text(error)]
    return encode(_safe("".join(lines)))
