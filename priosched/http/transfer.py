"""One attempt at one hop of a request: applying its auth, sending it, and receiving the response's body."""

from collections.abc import Callable
from typing import NamedTuple

import requests
from requests import PreparedRequest, Response, Session
from requests.adapters import BaseAdapter
from requests.auth import HTTPDigestAuth
from requests.exceptions import ChunkedEncodingError, ContentDecodingError
from requests.utils import rewind_body

from .. import clock
from ..throttle.tables import STATUSES_WITH_MEANINGFUL_BODY
from . import body
from .connections import AbortHandle, is_interim
from .descriptors import PER_DOWNLOAD, PER_REQUEST, budget
from .domains import Hosts
from .download import Download
from .errors import is_out_of_descriptors
from .hop import Hop
from .session import Environment, bypass_cache, stand_in_for
from .transport import Transport


class Route(NamedTuple):
    """What a request uses of its scheduler."""

    hosts: Hosts
    transport: Transport
    environment: Environment
    sender: Session  # its `send` is called; it differs from a hop's session only for `as_session`
    max_bytes: float


class Transfer:
    """One attempt. Afterwards, its fields say how far it got, which decides whether it may be repeated."""

    def __init__(self, route: Route, hop: Hop, history: list[Response], download: Download | None) -> None:
        self._route = route
        self._hop = hop
        self._history = history
        self._download = download
        self._uses_other_adapter = False
        self.abort_handle = AbortHandle()
        self.is_in_auth = False  # whether it has got no further than calling a user's auth
        self.sent_at: float | None = None  # when the request was given to the session
        self.response: Response | None = None  # it is set even if a hook or the body then fails

    @property
    def may_have_been_sent(self) -> bool:
        """A user's adapter or a mock uses none of our connections, so it may have sent anything."""
        return self.sent_at is not None and (self.abort_handle.sent or not self.abort_handle.connected)

    @property
    def _keeps_gzip(self) -> bool:
        return self._download is not None and self._download.stays_packed

    def run(self, before_sending: Callable[[PreparedRequest], None]) -> Response:
        """Send the hop, and read the body into memory or into the download's file.

        `before_sending` is given the request once its auth has been applied.
        """
        handle = self.abort_handle
        needed = PER_DOWNLOAD if self._download else PER_REQUEST
        try:
            with budget.reserve(needed, self._count_open, handle.raise_if_aborted), handle:
                before_sending(request := self._authorized())
                self.response = self._send(request)
                self._receive(self.response)
                handle.raise_if_aborted()  # a body that ends with its connection would pass for whole
                return self.response
        except BaseException as error:
            if self.response is not None:
                self.response.close()
            if is_out_of_descriptors(error):
                budget.note_shortage()
            raise

    def _count_open(self) -> int:
        """How many descriptors this attempt has open. A user's own adapter is assumed to have one socket."""
        sockets = self.abort_handle.descriptors or int(self._uses_other_adapter)
        return sockets + (self._download is not None and self._download.has_open_file)

    def _authorized(self) -> PreparedRequest:
        """A copy of the hop's request, with its auth applied. It has only the hooks that the auth added."""
        hop, is_redirected = self._hop, bool(self._history)
        request = hop.request.copy()
        request.hooks = {"response": []}
        position, tell = request._body_position, getattr(request.body, "tell", None)
        if isinstance(position, int) and tell is not None and tell() != position:
            rewind_body(request)
        if self._download is not None:
            self._download.begin_attempt(request)
        auth = hop.auth
        if hop.session.trust_env and (not auth or is_redirected):
            auth = self._route.environment.netrc(hop.origin.url) or auth
        if auth := auth or hop.url_auth:
            self.is_in_auth = callable(auth)
            request.prepare_auth(auth)
            self.is_in_auth = False
        if isinstance(auth, HTTPDigestAuth) and is_redirected:
            request.headers.pop("Authorization", None)  # it answers another URL's challenge
        if request.hooks["response"] and type(auth) is not HTTPDigestAuth:
            self.abort_handle.owner = auth  # a handshake, such as NTLM's, may log the connection in
        return request

    def _send(self, request: PreparedRequest) -> Response:
        route, hooks = self._route, request.hooks["response"]
        with self.abort_handle.lock:  # so that a timeout either prevents the sending or knows of it
            self.abort_handle.raise_if_aborted()
            self.sent_at = clock.now()
        if self._keeps_gzip:
            bypass_cache(route.sender, request)
        from_auth, from_user = list(hooks), self._hop.request.hooks["response"]
        # An auth's hook may send the request again, and return the new response in place of the first.
        hooks[:] = [self._on_arrival, *from_auth, self._on_answer, *from_user]
        try:
            settings = route.environment.settings(self._hop) | {"stream": True, "allow_redirects": False}
            return stand_in_for(route.sender, self._get_adapter, self._hop.jar).send(request, **settings)
        finally:
            hooks[:] = [*from_auth, *from_user]  # the response keeps the request, and may be pickled

    def _get_adapter(self, url: str) -> BaseAdapter:
        adapter = self._route.transport.instead_of(self._hop.session.get_adapter(url))
        self._uses_other_adapter = adapter is not self._route.transport
        return adapter

    def _on_arrival(self, response: Response, **settings: object) -> None:
        """A response hook that runs before anybody can read the body."""
        self.response, status = response, response.status_code or 0
        if is_interim(status):
            # Only an adapter that we could not correct returns one. The connection is closed on this error.
            raise requests.ConnectionError(f"the adapter took status {status} for the answer")
        body.check_while_decoding(response.raw, keep_gzip=self._keeps_gzip and 200 <= status < 300)

    def _on_answer(self, response: Response, **settings: object) -> None:
        """A response hook that runs after those of the auth, and before the user's."""
        if response is not self.response:
            self._on_arrival(response)
        if self._download is not None:
            self._download.check_answer(response)
        # A user's hook may raise, and the body may be all that says what the status means.
        if self._hop.request.hooks["response"] and response.status_code in STATUSES_WITH_MEANINGFUL_BODY:
            self._receive(response)

    def _receive(self, response: Response) -> None:
        used = sum(len(earlier.content or b"") for earlier in self._history)
        if self._download is not None and self._download.takes(response):
            self._download.save(response, self.abort_handle)
        elif response.is_redirect:
            try:
                body.read(response, self._route.max_bytes, used)
            except (ChunkedEncodingError, ContentDecodingError):  # only its Location matters
                response.close()
                response._content, response._content_consumed = b"", True
        elif not self._hop.stream:
            body.read(response, self._route.max_bytes, used)
