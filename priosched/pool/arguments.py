"""Keeping a retry from getting an argument that an earlier attempt has used up, such as a file."""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from ..core.task import Task


@lru_cache(256)
def _can_be_used_up(kind: type) -> bool:
    """Other iterators than the built-in ones are left out, since those are often counters or cursors."""
    if kind.__module__ == "builtins":
        return hasattr(kind, "__next__") or hasattr(kind, "__anext__")
    return issubclass(kind, io.IOBase) or kind.__name__ == "_TemporaryFileWrapper"


def _consumables(task: Task) -> Iterator[Any]:
    arguments = task.args if task.kwargs is None else (*task.args, *task.kwargs.values())
    if type(task.fn) is partial:
        arguments = (*arguments, *task.fn.args, *task.fn.keywords.values())
    for each in arguments:
        if _can_be_used_up(type(each)):  # type: ignore[arg-type]
            yield each


def _is_input(stream: Any) -> bool:
    """A file that is open for writing too, and has nothing left to read, may be a log that tasks share."""
    if isinstance(stream, (io.BytesIO, io.StringIO)) or not (stream.writable() and stream.seekable()):
        return bool(stream.readable())
    return bool(stream.readable() and os.fstat(stream.fileno()).st_size > stream.tell())


def note_positions(task: Task) -> list[tuple[Any, int | None]]:
    """Each argument that the next attempt may use up, with its position, or None if it cannot be put back."""
    positions: list[tuple[Any, int | None]] = []
    for each in _consumables(task):
        try:
            if _is_input(each):
                positions.append((each, each.tell() if each.seekable() else None))
        except Exception:  # it is a generator, or a stream that does not know where it is
            positions.append((each, None))
    return positions


def rewind(positions: list[tuple[Any, int | None]]) -> None:
    for stream, position in positions:
        if position is not None:
            with suppress(ValueError):  # it has been closed, and reading it will say so
                stream.seek(position)


def why_used_up(task: Task) -> str | None:
    """After an attempt: why the task's arguments do not allow another, if they do not."""
    positions = task.options.positions if task.options else None
    if positions is None:  # a task with no options has not noted them, and so can put nothing back
        positions = [(each, at) for each, at in note_positions(task) if at != 0]
        if positions and all(at is not None for _, at in positions):
            return "it has read from a file that it was given. Give it retry=, and the file is put back"
    for each, position in positions:
        if position is None or each.closed:
            return (
                f"its argument of type {type(each).__name__} may be used up, and cannot be put back. "
                "Make that argument inside the function"
            )
    return None
