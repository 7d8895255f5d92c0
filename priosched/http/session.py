"""Working with `requests.Session`: its settings, sending a hop through it, and `as_session`'s subclass."""

import copy
import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import requests
from requests import PreparedRequest, Request, Response, Session
from requests.adapters import BaseAdapter
from requests.hooks import dispatch_hook
from requests.sessions import merge_setting
from requests.utils import get_environ_proxies, get_netrc_auth

from .. import checks
from .domains import MOST_HOSTS
from .hop import Hop, method_name, prepare

if TYPE_CHECKING:
    PlainSession = requests.Session
else:
    # `requests_cache.install_cache()` replaces `requests.Session` with a subclass.
    PlainSession = next(kind for kind in requests.Session.__mro__ if kind.__module__ == "requests.sessions")

# The parameters of `Session.request` that follow the URL, in their order.
_KEYWORDS = (
    "params", "data", "headers", "cookies", "files", "auth", "timeout", "allow_redirects", "proxies", "hooks",
    "stream", "verify", "cert", "json",
)  # fmt: skip
# The sessions that workers use, by their ids, since a subclass may not be hashable.
_shared: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()


def refuse_unknown(keywords: Iterable[str], known: Container[str]) -> None:
    for name in keywords:
        if name not in known:
            raise TypeError(f"request() got an unexpected keyword argument {name!r}")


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


class Environment:
    """The environment's proxies, CA bundle and netrc. Each is looked up only once, as that is slow."""

    def __init__(self) -> None:
        self._bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        self._proxies = lru_cache(MOST_HOSTS)(get_environ_proxies)
        self.netrc = lru_cache(MOST_HOSTS)(get_netrc_auth)

    def settings(self, hop: Hop) -> dict[str, Any]:
        """The keywords for `send`. As in requests, the call beats the environment, and that the session."""
        session, proxies, verify = hop.session, hop.proxies, hop.verify
        if session.trust_env and hop.origin.port:
            proxies = self._proxies(hop.origin.url, proxies.get("no_proxy")) | proxies
            if verify is True or verify is None:
                verify = self._bundle or verify
        return {
            "timeout": hop.timeout,
            "stream": hop.stream,
            "proxies": merge_setting(proxies, session.proxies) if proxies or session.proxies else {},
            "verify": session.verify if verify is None else verify,
            "cert": hop.cert,
        }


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


def stand_in_for(session: Session, get_adapter: Callable[[str], BaseAdapter], cookies: Any) -> Session:
    """Return an object that shares all the session's attributes, except for its adapters and its cookie jar.

    The session is the user's, so it must not be changed. A hop is therefore sent by the stand-in's `send`.
    """
    kind: type = type(session)
    stand_in: Session = object.__new__(_stand_in_class(kind))
    stand_in.__dict__ = vars(session)
    stand_in.get_adapter, stand_in.cookies = get_adapter, cookies  # type: ignore[method-assign, assignment]
    return stand_in


class ScheduledSession(PlainSession):
    """A Session that sends through a scheduler. It starts as a copy of `base`, and keeps its own cookies."""

    def __init__(self, base: Session, send: Callable[[Hop], Response], environment: Environment) -> None:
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
        refuse_unknown(keywords, _KEYWORDS[len(args) :])
        keywords.update(zip(_KEYWORDS, args, strict=False))
        return self._send(prepare(self, method_name(method), url, keywords))

    def send(self, request: PreparedRequest, **settings: Any) -> Response:
        """Send a prepared request. Its hooks run on this thread, as an auth may keep its state by thread."""
        if isinstance(request, Request):
            raise ValueError("You can only send PreparedRequests.")
        refuse_unknown(settings, _KEYWORDS)
        bare = request.copy()
        bare.hooks = {"response": []}
        # The auth changes nothing. It is there so that netrc does not replace the request's credentials.
        hop = Hop(self, bare, lambda prepared: prepared, **settings)
        return dispatch_hook("response", request.hooks, self._send(hop), **self._environment.settings(hop))

    def close(self) -> None:
        """This does nothing, as the connections belong to the scheduler."""
