"""Sending a hop through `Session.send`, where mocks, caches, tracers and subclasses intercept requests."""

from collections.abc import Callable
from functools import lru_cache
from http.cookiejar import CookieJar
from typing import TYPE_CHECKING, Any

import requests
from requests import PreparedRequest, Response
from requests.adapters import BaseAdapter

from .. import checks

if TYPE_CHECKING:
    PlainSession = requests.Session
else:
    # `requests_cache.install_cache()` replaces `requests.Session` with a subclass.
    PlainSession = next(kind for kind in requests.Session.__mro__ if kind.__module__ == "requests.sessions")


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


def prepare_for_threads(session: requests.Session) -> requests.Session:
    """Create the `__dict__` of a session and of its adapters now, since every worker is going to read them.

    Python 3.11 would create one on first use, and can crash if two threads do that at the same time.
    """
    for each in (session, *session.adapters.values()):
        vars(each)
    return session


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
