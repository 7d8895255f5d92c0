"""Keeping a retry from getting a file or a generator that an earlier attempt has used up.

Each attempt notes where its files are, and the next attempt puts them back. Several tasks may share one file,
and take turns at it under a lock of their own. Moving that file, or even asking where it is, would make them
read the wrong bytes. So a file is put back only if no other attempt has had it since its place was noted.

The arguments of a task with no options are not touched before it runs, as in a `ThreadPoolExecutor`.
"""

import inspect
import io
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from ..core.task import Task
from ..throttle.responses import has_uploaded

_ITERATOR_MODULES = ("builtins", "itertools", "_csv")  # other iterators are often cursors or pools to share
# These forward all calls to a file. The second is what Flask makes of an upload.
_FILE_WRAPPERS = (("tempfile", "_TemporaryFileWrapper"), ("werkzeug", "FileStorage"))
_ENDLESS = ("count", "cycle", "repeat")
_MOST_MEMBERS = 100  # of one list or dict, that are looked at


class _Users:
    """The attempts that have been given one file. They are numbered in the order in which they began."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.running: set[int] = set()
        self.latest = 0


_users: WeakKeyDictionary[Any, _Users] = WeakKeyDictionary()


class Mark:
    """Where an argument was when an attempt began. `release` is to be called when its function returns."""

    failure: BaseException | None = None  # the error with which that attempt has ended

    def __init__(self, value: Any) -> None:
        self.value = value
        self.is_input = self._may_have_moved = True
        self._position: int | None = None
        self._users = users = _Users()
        with suppress(TypeError):  # it cannot be hashed, or has no weak references
            self._users = users = _users.setdefault(value, users)
        with users.lock, suppress(Exception):  # it is a generator, or does not know where it is
            is_alone = not users.running
            self._number = users.latest = users.latest + 1
            users.running.add(self._number)
            self.is_input = _is_input(value if is_alone else getattr(value, "buffer", value))
            if is_alone and self.is_input and value.seekable():
                self._position = _position(value)

    def can_go_back(self) -> bool:
        with suppress(Exception):  # a stream that has been detached raises
            return self._position is not None and self._users.latest == self._number and not self.value.closed
        return False

    def release(self) -> None:
        with self._users.lock, suppress(Exception):
            self._users.running.discard(self._number)
            self._may_have_moved = not self.can_go_back() or _position(self.value) != self._position

    def go_back(self) -> None:
        """Raises RuntimeError if the file has been closed, or used by another task, during the backoff."""
        with self._users.lock:
            if self.is_input and self._may_have_moved:
                if not self.can_go_back():
                    raise RuntimeError(
                        "the task has failed, and its file cannot be put back"
                    ) from self.failure
                self.value.seek(self._position)


@lru_cache(256)
def _can_be_used_up(kind: Any) -> bool:
    if kind.__module__ in _ITERATOR_MODULES:
        return (hasattr(kind, "__next__") or hasattr(kind, "__anext__")) and kind.__name__ not in _ENDLESS
    return issubclass(kind, io.IOBase) or (kind.__module__.partition(".")[0], kind.__name__) in _FILE_WRAPPERS


def _consumables(values: Iterable[Any]) -> list[Any]:
    found = []
    for each in values:
        kind: Any = type(each)
        if type(kind).__hash__ is not None and _can_be_used_up(kind):
            found.append(each)
    return found


def _arguments(task: Task) -> tuple[Any, ...]:
    given = task.args if task.kwargs is None else (*task.args, *task.kwargs.values())
    return (*given, *task.fn.args, *task.fn.keywords.values()) if type(task.fn) is partial else given


def _position(stream: Any) -> int:
    """A buffered file's `tell` takes no lock, and can corrupt another thread's read. Its `seek` is safe."""
    return int(stream.seek(0, os.SEEK_CUR) if hasattr(stream, "raw") else stream.tell())


def _has_more(stream: Any) -> bool:
    """Whether a seekable stream has something left to read. Other threads may be using it."""
    inner = getattr(stream, "_file", stream)  # a `SpooledTemporaryFile` would go to disk for `fileno`
    inner = getattr(inner, "buffer", inner)
    size = len(inner.getvalue()) if hasattr(inner, "getvalue") else os.fstat(inner.fileno()).st_size
    return bool(size > _position(stream))


def _is_input(stream: Any) -> bool:
    """A file that is open for writing too, and has nothing left to read, may be a log that tasks share."""
    may_be_log = stream.writable() and stream.seekable() and not isinstance(stream, io.BytesIO)
    return bool(stream.readable() and (not may_be_log or _has_more(stream)))


def prepare(task: Task, earlier: list[Mark] | None) -> list[Mark]:
    """Before an attempt, put back what an earlier one has read, and find the arguments that it may use up."""
    for mark in earlier or ():
        mark.go_back()
    values = _consumables(_arguments(task))
    # A file that is passed twice gets one mark, or the attempt would seem to share it with another.
    return values and [Mark(each) for each in {id(each): each for each in values}.values()]


def why_used_up(task: Task, error: BaseException) -> str | None:
    """After an attempt: why another would not get what this one got, if it would not."""
    marks = task.options.marks if task.options else None
    if marks is None and any(map(_has_been_read, _consumables(_arguments(task)))):
        return "an argument may be used up. A file is put back only for a task with an option, like retry="
    inputs = [mark for mark in marks or () if mark.is_input]
    for mark in inputs:
        mark.failure = error
        if not mark.can_go_back():
            return (
                f"its argument of type {type(mark.value).__name__} may be used up or in use by another task, "
                "and cannot be put back. Make that argument inside the function"
            )
    if has_uploaded(error):
        put_back, reachable = {id(mark.value) for mark in inputs}, _consumables(_within_reach(task))
        if any(id(each) not in put_back and _is_exhausted(each) for each in reachable):
            return "it has sent a file or a generator that is now used up. Open that inside the function"
    return None


def _has_been_read(value: Any) -> bool:
    try:
        return bool(value.readable() and _position(value))
    except Exception:
        return True


def _is_exhausted(value: Any) -> bool:
    with suppress(Exception):
        if inspect.isgenerator(value):
            return inspect.getgeneratorstate(value) == inspect.GEN_CLOSED
        return bool(value.readable() and _position(value) and not _has_more(value))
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
