"""Keeping a retry from getting a file or a generator that an earlier attempt has used up.

Several tasks may share one file, and take turns at it under a lock of their own. Moving that file, or even
asking where it is, would make them read the wrong bytes. So a file that another task has too is left alone,
and its tasks are not retried.
The arguments of a task with no options are not touched before it runs, as in a `ThreadPoolExecutor`.
"""

import inspect
import io
import os
import threading
from _thread import LockType
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from ..core.task import Subscriber, Task
from ..throttle.responses import has_uploaded

# Arguments, each with where it was, or with None if it cannot be put back.
Positions = list[tuple[Any, int | None]]

_ITERATOR_MODULES = ("builtins", "itertools", "_csv")  # other iterators are often cursors or pools to share
# These forward all calls to a file. The second is what Flask makes of an upload.
_FILE_WRAPPERS = (("tempfile", "_TemporaryFileWrapper"), ("werkzeug", "FileStorage"))
_ENDLESS = ("count", "cycle", "repeat")
_MOST_MEMBERS = 100  # of one list or dict, that are looked at

# For each file, a lock and the futures of the tasks that have been started with it.
_users: WeakKeyDictionary[Any, tuple[LockType, WeakSet[Subscriber]]] = WeakKeyDictionary()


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


@contextmanager
def _using(stream: Any, task: Task) -> Iterator[bool]:
    """Say whether no other task has begun with this file and not ended. None begins inside the block."""
    lock, futures = _users.setdefault(stream, (threading.Lock(), WeakSet()))
    with lock:
        futures -= [each for each in futures if each._task in (None, task)]
        is_alone = not futures
        futures.update(task.subscribers())
        yield is_alone


def _position(stream: Any) -> int:
    """A buffered file's `tell` takes no lock, and can corrupt another thread's read. Its `seek` is safe."""
    return int(stream.seek(0, os.SEEK_CUR) if hasattr(stream, "raw") else stream.tell())


def _has_more(stream: Any) -> bool:
    """Whether a seekable stream has something left to read. Other threads may be using it."""
    size = len(stream.getvalue()) if hasattr(stream, "getvalue") else os.fstat(stream.fileno()).st_size
    return bool(size > _position(stream))


def _is_input(stream: Any) -> bool:
    """A file that is open for writing too, and has nothing left to read, may be a log that tasks share."""
    may_be_log = stream.writable() and stream.seekable() and not isinstance(stream, io.BytesIO)
    return not may_be_log or _has_more(stream)


def note_positions(task: Task) -> Positions:
    """Before the first attempt, find the arguments that it may use up."""
    positions: Positions = []
    for each in _consumables(_arguments(task)):
        try:
            if each.readable():
                with _using(each, task) as is_alone:
                    if _is_input(each if is_alone else getattr(each, "buffer", each)):
                        positions.append((each, _position(each) if is_alone and each.seekable() else None))
        except Exception:  # it is a generator, or a stream that does not know where it is
            positions.append((each, None))
    return positions


def rewind(task: Task, positions: Positions) -> None:
    """Raises RuntimeError if another task has begun with one of the files since the first attempt."""
    for index, (stream, position) in enumerate(positions):
        if position is not None:
            with _using(stream, task) as is_alone, suppress(ValueError):  # reading a closed one will say so
                if not is_alone:
                    positions[index] = stream, None
                    raise RuntimeError("the task has failed, and its file cannot be put back for a retry")
                stream.seek(position)


def why_used_up(task: Task, error: BaseException) -> str | None:
    """After an attempt: why another would not get what this one got, if it would not."""
    noted = task.options.positions if task.options else None
    if noted is None and any(map(_has_been_read, _consumables(_arguments(task)))):
        return "an argument may be used up. A file is put back only for a task with an option, like retry="
    for each, position in noted or ():
        if position is None or _is_closed(each):
            return (
                f"its argument of type {type(each).__name__} may be used up or in use by another task, and "
                "cannot be put back. Make that argument inside the function"
            )
    if has_uploaded(error):
        put_back, reachable = {id(each) for each, _ in noted or ()}, _consumables(_within_reach(task))
        if any(id(each) not in put_back and _is_exhausted(each) for each in reachable):
            return "it has sent a file or a generator that is now used up. Open that inside the function"
    return None


def _is_closed(stream: Any) -> bool:
    with suppress(Exception):  # one that has been detached raises
        return bool(stream.closed)
    return True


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
