"""State that a forked child must not inherit: locks that other threads held, and open connections."""

import os
import weakref
from typing import Protocol

from requests import Session

from .cookies import replace_lock
from .descriptors import budget


class Resettable(Protocol):
    """Something that has such state."""

    def after_fork(self) -> None: ...


_registered: weakref.WeakSet[Resettable] = weakref.WeakSet()
_sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()


def reset_in_child(owner: Resettable) -> None:
    """Have `owner.after_fork()` called in every forked child, for as long as `owner` lives."""
    _registered.add(owner)


def unlock_cookies_in_child(session: Session) -> None:
    """Keep a session usable in a child that was forked while a worker was storing cookies."""
    _sessions[id(session)] = session


def _after_fork() -> None:
    for session in list(_sessions.values()):
        replace_lock(session.cookies)
    budget.reset()
    for owner in list(_registered):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
