"""Keeping a retry from getting a file or a generator that an earlier attempt has used up."""

import inspect
import io
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from ..core.task import Task
from ..throttle.responses import has_uploaded

# Arguments, each with where it was, or with None if it cannot be put back.
Positions = Sequence[tuple[Any, int | None]]

_ITERATOR_MODULES = ("builtins", "itertools", "_csv")  # other iterators are often cursors or pools to share
_FILE_WRAPPERS = ("_TemporaryFileWrapper", "FileStorage")  # tempfile's and Flask's, which forward all calls
_PLAIN = frozenset(map(id, (str, bytes, int, float, tuple, list, dict)))  # by id, as a type may have no hash
_ENDLESS = ("count", "cycle", "repeat")
_MOST_MEMBERS = 100  # of one list or dict, that are looked at


def _can_be_used_up(kind: Any) -> bool:
    if kind.__module__ in _ITERATOR_MODULES:
        return (hasattr(kind, "__next__") or hasattr(kind, "__anext__")) and kind.__name__ not in _ENDLESS
    return (hasattr(kind, "readable") and hasattr(kind, "seek")) or kind.__name__ in _FILE_WRAPPERS


def _consumables(values: Iterable[Any]) -> list[Any]:
    return [each for each in values if id(type(each)) not in _PLAIN and _can_be_used_up(type(each))]


def _arguments(task: Task) -> tuple[Any, ...]:
    given = task.args if task.kwargs is None else (*task.args, *task.kwargs.values())
    return (*given, *task.fn.args, *task.fn.keywords.values()) if type(task.fn) is partial else given


def consumables_of(task: Task) -> list[Any]:
    """The arguments that are files, streams or iterators. This calls none of their methods."""
    return _consumables(_arguments(task))


def _has_more(stream: Any) -> bool:
    """Whether a seekable stream has something left to read. Other threads may be using it."""
    size = len(stream.getvalue()) if hasattr(stream, "getvalue") else os.fstat(stream.fileno()).st_size
    return bool(size > stream.tell())


def _is_input(stream: Any) -> bool:
    """A file that is open for writing too, and has nothing left to read, may be a log that tasks share."""
    may_be_log = stream.writable() and stream.seekable() and not isinstance(stream, io.BytesIO)
    return bool(stream.readable() and (not may_be_log or _has_more(stream)))


def note_positions(task: Task) -> Positions:
    """Before the first attempt, find the arguments that it may use up."""
    positions = []
    for each in consumables_of(task):
        try:
            if _is_input(each):
                positions.append((each, each.tell() if each.seekable() else None))
        except Exception:  # it is a generator, or a stream that does not know where it is
            positions.append((each, None))
    return positions


def rewind(positions: Positions) -> None:
    for stream, position in positions:
        if position is not None:
            with suppress(ValueError):  # it has been closed, and reading it will say so
                stream.seek(position)


def why_used_up(task: Task, error: BaseException) -> str | None:
    """After an attempt: why another would not get what this one got, if it would not."""
    for each, position in task.positions or note_positions(task):  # it may have timed out before it began
        if position is None or each.closed:
            return (
                f"its argument of type {type(each).__name__} may be used up, and cannot be put back. "
                "Make that argument inside the function"
            )
    if has_uploaded(error):
        put_back, reachable = {id(each) for each, _ in task.positions}, _consumables(_within_reach(task))
        if any(id(each) not in put_back and _is_exhausted(each) for each in reachable):
            return "it has sent a file or a generator that is now used up. Open that inside the function"
    return None


def _is_exhausted(value: Any) -> bool:
    with suppress(Exception):
        if inspect.isgenerator(value):
            return inspect.getgeneratorstate(value) == inspect.GEN_CLOSED
        return bool(value.readable() and value.tell() and not _has_more(value))
    return False


def _within_reach(task: Task) -> list[Any]:
    """The arguments, the variables from outside that the function names, and the members of all those."""
    values = list(_arguments(task))
    with suppress(TypeError, ValueError):  # it is no Python function, or a variable has no value yet
        outside = inspect.getclosurevars(task.fn)
        values += [*outside.nonlocals.values(), *outside.globals.values(), *(task.fn.__defaults__ or ())]
    level = values
    for _ in range(2):  # as in `files={"report": (name, file)}`
        lists = (
            each.values() if type(each) is dict else each
            for each in level
            if type(each) in (dict, list, tuple)
        )
        level = [member for each in lists for member in list(islice(each, _MOST_MEMBERS))]
        values = values + level
    return values
