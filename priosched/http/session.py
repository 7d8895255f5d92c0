"""The Session that `as_session` returns."""

import copy
from collections.abc import Callable
from typing import Any

from requests import PreparedRequest, Request, Response, Session
from requests.adapters import BaseAdapter
from requests.hooks import dispatch_hook

from .environment import Environment
from .fork import unlock_cookies_in_child
from .interception import PlainSession, prepare_for_threads
from .spec import RequestSpec, adopt, method_name, prepare

_POSITIONAL = (
    "params", "data", "headers", "cookies", "files", "auth", "timeout", "allow_redirects", "proxies", "hooks",
    "stream", "verify", "cert", "json",
)  # fmt: skip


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
        unlock_cookies_in_child(self)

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
