"""Working with `requests.Session`: sending a hop through one, and the one that `as_session` returns."""

import copy
import os
import threading
import weakref
from collections.abc import Callable
from functools import lru_cache
from http.cookiejar import CookieJar
from typing import TYPE_CHECKING, Any

import requests
from requests import PreparedRequest, Request, Response, Session
from requests.adapters import BaseAdapter
from requests.hooks import dispatch_hook

from .. import checks
from .spec import Environment, RequestSpec, adopt, method_name, prepare

if TYPE_CHECKING:
    PlainSession = requests.Session
else:
    # `requests_cache.install_cache()` replaces `requests.Session` with a subclass.
    PlainSession = next(kind for kind in requests.Session.__mro__ if kind.__module__ == "requests.sessions")

_POSITIONAL = (
    "params", "data", "headers", "cookies", "files", "auth", "timeout", "allow_redirects", "proxies", "hooks",
    "stream", "verify", "cert", "json",
)  # fmt: skip
# The sessions that workers use, by their ids, since a subclass may not be hashable.
_shared: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()


def check_session(session: object) -> None:
    """Refuse a session that has code which a request scheduler would never call."""
    if not isinstance(session, PlainSession):
        raise checks.wrong_type("session", "a requests.Session", session)
    for kind in type(session).__mro__[: type(session).__mro__.index(PlainSession)]:
        # requests-cache overrides `request` only to accept more keywords.
        skipped = vars(kind).keys() & {"request", "prepare_request"}
        if skipped and not kind.__module__.startswith("requests_cache."):
            raise TypeError(
                f"session overrides {max(skipped)}(), which would be skipped: put that into send(), an auth, "
                "a hook or an adapter, or schedule the session's own methods as callables"
            )


def prepare_for_threads(session: Session) -> Session:
    """Make a session ready for all the workers to use, also in a forked child.

    The `__dict__` of the session and of its adapters is created now. Python 3.11 would create one on first
    use, and can crash if two threads do that at the same time.
    """
    for each in (session, *session.adapters.values()):
        vars(each)
    _shared[id(session)] = session
    return session


def _unlock_cookies() -> None:
    """Give each jar a new lock in a forked child, where a worker that held the old one does not exist."""
    for session in list(_shared.values()):
        vars(session.cookies)["_cookies_lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_cookies)


def bypass_cache(session: requests.Session, request: PreparedRequest) -> None:
    """Keep requests-cache away from a download that stays packed, since it stores bodies decoded."""
    if any(kind.__module__.startswith("requests_cache.") for kind in type(session).__mro__):
        request.headers["Cache-Control"] = "no-cache, no-store"


@lru_cache(64)
def _stand_in_class(kind: Any) -> type:
    def resolve_redirects(self: Any, *args: Any, **kwargs: Any) -> Any:
        """`send` asks for the next hop even if it will not follow it, and finding it would read the body."""
        return iter(()) if kwargs.get("yield_requests") else kind.resolve_redirects(self, *args, **kwargs)

    members = {
        "__slots__": ("cookies", "get_adapter"),  # slots hide the session's attributes of the same names
        "resolve_redirects": resolve_redirects,
    }
    if hasattr(kind, "__del__"):
        members["__del__"] = lambda self: None  # the end of a stand-in is not the end of its session
    return type(kind.__name__, (kind,), members)


def send_through(
    session: requests.Session,
    request: PreparedRequest,
    get_adapter: Callable[[str], BaseAdapter],
    cookies: CookieJar,
    settings: dict[str, Any],
) -> Response:
    """Call `session.send` for one hop, and return the response with its body unread.

    The session is the user's, so it must not be changed. `send` therefore runs on a stand-in that shares
    all the session's attributes, except for the adapters and the cookie jar, which are those given here.
    """
    kind: type = type(session)
    stand_in: Any = object.__new__(_stand_in_class(kind))
    stand_in.__dict__ = vars(session)
    stand_in.get_adapter, stand_in.cookies = get_adapter, cookies
    response: Response = stand_in.send(request, **{**settings, "stream": True}, allow_redirects=False)
    return response


class ScheduledSession(PlainSession):
    """A Session that sends through a scheduler. It starts as a copy of `base`, and keeps its own cookies."""

    def __init__(
        self, base: Session, send: Callable[[Session, RequestSpec], Response], environment: Environment
    ) -> None:
        super().__init__()
        for name in ("auth", "stream", "verify", "cert", "max_redirects", "trust_env"):
            setattr(self, name, getattr(base, name))
        self.headers, self.params = copy.deepcopy((base.headers, base.params))
        self.cookies.update(base.cookies)
        self.proxies, self.adapters = dict(base.proxies), copy.copy(base.adapters)
        self.hooks = {event: copy.copy(hooks) for event, hooks in base.hooks.items()}
        self._send, self._environment = send, environment
        prepare_for_threads(self)

    def mount(self, prefix: str, adapter: BaseAdapter) -> None:
        super().mount(prefix, adapter)
        prepare_for_threads(self)

    def request(self, method: str | bytes, url: Any, *args: Any, **keywords: Any) -> Response:
        if "send" in vars(self):  # a mock has been put on this very session
            return super().request(method_name(method), url, *args, **keywords)
        named = dict(zip(_POSITIONAL, args, strict=False))
        return self._send(self, prepare(self, method, url, **named, **keywords))

    def send(self, request: PreparedRequest, **settings: Any) -> Response:
        """Send a prepared request. Its hooks run on this thread, as an auth may keep its state by thread."""
        if isinstance(request, Request):
            raise ValueError("You can only send PreparedRequests.")
        bare = request.copy()
        bare.hooks = {"response": []}
        spec = adopt(self, bare, **settings)
        spec.auth = lambda prepared: prepared  # so that netrc does not replace what it has
        response = self._send(self, spec)
        return dispatch_hook("response", request.hooks, response, **self._environment.settings(spec, self))

    def close(self) -> None:
        """This does nothing, as the connections belong to the scheduler."""
