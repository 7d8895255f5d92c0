"""One request as a task. Each attempt sends one hop, and raises to have the scheduler do the waiting."""

import re
from collections.abc import Hashable, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass
from time import monotonic
from typing import Any, NoReturn
from urllib.parse import urlsplit

import requests
from requests import PreparedRequest, RequestException, Response, Session, TooManyRedirects
from requests.adapters import BaseAdapter
from requests.auth import HTTPDigestAuth
from requests.exceptions import ChunkedEncodingError, ContentDecodingError, UnrewindableBodyError
from requests.utils import rewind_body

from ..errors import Requeue, RetryAfter
from ..policy import Operation, Retry
from ..pool.current import current_task
from ..rules.final import mark_final
from ..rules.retry import LONGEST_PAUSE
from . import body
from .abort import AbortHandle
from .adaptive import AdaptiveLimiter, SendRecord, retry_after
from .cookies import NoCookies
from .decoding import check_while_decoding
from .descriptors import PER_DOWNLOAD, PER_REQUEST, budget
from .domains import Domains
from .environment import Environment
from .errors import (
    RETRIED_STATUSES,
    AttemptTimeout,
    BadStatus,
    Refused,
    Throttled,
    is_out_of_descriptors,
    is_transient,
)
from .framing import is_interim
from .interception import send_through
from .links import AcceptedLinks, LinkSource
from .redirects import next_hop
from .spec import RequestSpec
from .transport import Transport

READS = frozenset({"GET", "HEAD", "OPTIONS"})
_IDEMPOTENT = READS | {"PUT", "DELETE"}
_DEFAULT_RETRY = Retry(3)
_NO_COOKIES = NoCookies()
_NOT_TO_BE_REUSED = re.compile(r"\bno-(store|cache)\b(?!=)", re.IGNORECASE)


@dataclass(frozen=True)
class ClientState:
    """What all the requests of one scheduler use."""

    transport: Transport
    environment: Environment
    domains: Domains
    limiter: AdaptiveLimiter
    accepted_links: AcceptedLinks
    max_bytes: float


class Call(Operation):
    timeout_error = AttemptTimeout
    abandon_on_interrupt = failure_is_final = True

    def __init__(
        self,
        client: ClientState,
        session: Session,
        sender: Session,
        keeps_cookies: bool,
        spec: RequestSpec,
        domain: Hashable,
        to: str | None,
    ) -> None:
        self.method, self.url = spec.request.method, spec.request.url
        self._client = client
        self._session = session
        self._sender = sender  # whose `send` is called; `session` gives the settings and the cookies
        self._keeps_cookies = keeps_cookies
        self._spec = spec
        self._first = spec.origin
        self._domain = domain
        self._to = to
        self._history: list[Response] = []
        self._past_pause = False  # this hop has waited under its `host:port`
        self._abort_handle = AbortHandle()
        self._handed_over = False  # this attempt has reached an adapter
        self._body_used = False
        self._unread: Response | None = None  # a streamed answer, which is the caller's if no retry follows
        self._status = 0  # of this attempt's answer
        self._arrived: Response | None = None  # this attempt's answer, before the user's hooks
        self._link_source: LinkSource | None = None

    @property
    def __name__(self) -> str:
        """All that a log or a trace may say of it."""
        return f"{self.method} {self._first.scheme}://{self._first.host}"

    def __repr__(self) -> str:
        return f"<{self.__name__}>"

    def key(self) -> Hashable:
        origin = self._spec.origin
        if self._domain is not None and origin.host == self._first.host:
            return self._domain
        return self._client.domains.key(origin, self._past_pause)

    def __call__(self) -> Response:
        # Before `current_task`, so that `retry_policy` finds this handle or the task is signalled already.
        self._abort_handle = handle = AbortHandle()
        self._handed_over, self._status = False, 0
        if self._unread is not None:
            self._unread.close()
        task, spec = current_task(), self._spec
        assert task is not None
        self._past_pause |= task.key == spec.origin.with_port
        if task.key != (key := self.key()):
            raise Requeue(key)
        task.on_cancel(handle.abort)
        download = None if self._to is None else body.Download(self._to, handle)
        if download is not None:
            task.on_cancel(download.discard)
        try:
            with budget.reserve(PER_DOWNLOAD if download else PER_REQUEST, lambda: handle.aborted), handle:
                sent_at = monotonic()
                response = self._transfer(spec, key, download)
        except OSError as error:
            if is_out_of_descriptors(error):  # the rest of the program has opened more since the last count
                budget.close_oldest(keep=0)
                budget.measure()
            raise
        finally:
            if spec.request.method not in READS:
                self._client.domains.note_write(spec.origin.host, key)
        return self._conclude(response, spec, sent_at)

    def _authorized(self, spec: RequestSpec) -> PreparedRequest:
        """A copy of the hop's request, with its auth applied. It has only the hooks that the auth added."""
        request = spec.request.copy()
        request.hooks = {"response": []}
        if self._body_used and request._body_position is not None:
            rewind_body(request)
        auth = spec.auth
        if self._session.trust_env and (not auth or self._history):
            auth = self._client.environment.netrc(spec.origin) or auth
        if auth := auth or spec.url_auth:
            request.prepare_auth(auth)
        if isinstance(auth, HTTPDigestAuth) and self._history:
            request.headers.pop("Authorization", None)  # it answers another URL's challenge
        if request.hooks["response"] and type(auth) is not HTTPDigestAuth:
            self._abort_handle.owner = auth  # a handshake, such as NTLM's, may log the connection in
        return request

    def _transfer(self, spec: RequestSpec, key: Hashable, download: body.Download | None) -> Response:
        request, handle = self._authorized(spec), self._abort_handle
        with handle.lock:
            if handle.aborted:
                raise CancelledError
            self._handed_over = True
        sending, response = self._client.limiter.sending(key, monotonic()), None
        try:
            try:
                response = self._send(request, spec)
            finally:
                self._body_used |= handle.sent or not handle.connected
                response, self._arrived = self._arrived if response is None else response, None
                if response is not None:
                    self._take_note(response, sending)
            assert response is not None
            self._receive(response, spec, download)
            if handle.aborted:  # a body that ends with its connection would pass for whole
                raise CancelledError
        except BaseException as error:
            if response is not None:
                response.close()
                if (pause := _pause(response)) is not None and isinstance(error, RequestException):
                    raise Refused(response, pause) from error
            raise
        return response

    def _send(self, request: PreparedRequest, spec: RequestSpec) -> Response:
        session, hooks = self._session, request.hooks["response"]
        from_auth, from_user = list(hooks), spec.request.hooks["response"]
        # An auth's hook may send the request again, and return the new response in place of the first.
        hooks[:] = [self._on_arrival, *from_auth, self._on_arrival, *from_user]
        try:
            settings = self._client.environment.settings(spec, session)
            cookies = session.cookies if self._keeps_cookies else _NO_COOKIES
            return send_through(self._sender, request, self._get_adapter, cookies, settings)
        finally:
            hooks[:] = [*from_auth, *from_user]  # the response keeps the request, and may be pickled

    def _get_adapter(self, url: str) -> BaseAdapter:
        return self._client.transport.instead_of(self._session.get_adapter(url))

    def _on_arrival(self, response: Response, **settings: object) -> None:
        """A response hook that runs before anybody can read the body."""
        self._arrived = response
        if is_interim(response.status_code or 0):
            # Only an adapter that we could not correct returns one. The connection is closed on this error.
            raise requests.ConnectionError(f"the adapter took status {response.status_code} for the answer")
        check_while_decoding(response.raw, keep_gzip=self._saves_a_gzip_file(response))

    def _saves_a_gzip_file(self, response: Response) -> bool:
        if self._to is None or not 200 <= response.status_code < 300:
            return False
        paths = (urlsplit(url or "").path for url in (self.url, self._spec.request.url))
        return any(map(body.is_gzip_name, (self._to, *paths)))

    def _take_note(self, response: Response, sending: SendRecord) -> None:
        self._status = response.status_code
        if self._status != 429:
            self._client.limiter.accepted(sending, monotonic())
        elif (pause := _pause(response) or 0) <= LONGEST_PAUSE:
            self._client.limiter.refused(sending, pause, monotonic())

    def _receive(self, response: Response, spec: RequestSpec, download: body.Download | None) -> None:
        used = sum(len(earlier.content or b"") for earlier in self._history)
        if download is not None and 200 <= response.status_code < 300:
            download.save(response)
        elif response.is_redirect:
            try:
                body.read(response, self._client.max_bytes, used)
            except (ChunkedEncodingError, ContentDecodingError):  # only its Location matters
                response.close()
                response._content, response._content_consumed = b"", True
        elif spec.stream:
            self._unread = response if response.status_code in RETRIED_STATUSES else None
        else:
            body.read(response, self._client.max_bytes, used)

    def _conclude(self, response: Response, spec: RequestSpec, sent_at: float) -> Response:
        mark_final(response)  # for the error that the caller's `raise_for_status()` makes of it
        if self._history:
            response.history = list(self._history)
        if self._link_source is not None:
            self._renew_link_if_expired(self._link_source, response, spec, sent_at)
        if response.is_redirect and response.headers["location"]:
            if spec.allow_redirects:
                return self._follow(response, spec)
            response._next = next_hop(spec, response.request, response, self._session.cookies).request
        self.cacheable = (
            response.status_code < 400
            and spec.origin.host == self._first.host  # a write to another host would not outdate it
            and not any(_forbids_reuse(each.headers) for each in (*self._history, response))
            and not _forbids_reuse(spec.request.headers)
        )
        if (pause := _pause(response)) is not None:
            raise Throttled(response, pause)
        if response.status_code in RETRIED_STATUSES:
            raise BadStatus(response)
        return response

    def _follow(self, response: Response, spec: RequestSpec) -> Response:
        """Queue the next hop. This returns only if that hop has been refused before, with that refusal."""
        if len(self._history) >= self._session.max_redirects:
            raise TooManyRedirects(f"Exceeded {self._session.max_redirects} redirects.", response=response)
        hop = next_hop(spec, spec.request, response, self._session.cookies)
        if not hop.can_rewind:
            raise UnrewindableBodyError("a redirect asks for the body again, and it cannot be rewound")
        source = self._link_source
        if source is None and spec.request.method in READS and spec.can_rewind:
            source = self._link_source = LinkSource(spec, len(self._history))
        if source is not None:
            if source.refusal is not None and source.refusal.url == hop.request.url:
                self.cacheable = False
                return source.refusal  # the link has not changed, so it had not expired
            if source.spec is spec:
                source.issued_at = monotonic()
        self._history.append(response)
        self._queue_hop(hop)

    def _renew_link_if_expired(
        self, source: LinkSource, response: Response, spec: RequestSpec, sent_at: float
    ) -> None:
        if spec is source.spec:
            return
        accepted, host = self._client.accepted_links, spec.origin.host
        if response.status_code < 300:
            accepted.note(host)
        elif source.should_renew(response, sent_at, accepted.latest(host)):
            del self._history[source.earlier_hops :]
            self._queue_hop(source.spec)

    def _queue_hop(self, hop: RequestSpec) -> NoReturn:
        self._spec, self._past_pause = hop, False
        raise Requeue(self.key())

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        retry = retry or _DEFAULT_RETRY
        if isinstance(error, AttemptTimeout):
            self._abort_handle.abort()  # it may still run, and must send nothing once this is decided
        if not retry.retries or not self._may_send_again():
            return None
        if isinstance(error, RetryAfter):
            return retry
        return retry if (is_transient(error) if retry.on is None else retry.selects(error)) else None

    def _may_send_again(self) -> bool:
        handle, request = self._abort_handle, self._spec.request
        if not self._handed_over or (handle.connected and not handle.sent):
            return True
        safe = request.method in _IDEMPOTENT or self._status == 429 or "Idempotency-Key" in request.headers
        return safe and self._spec.can_rewind

    def share(self, result: Response) -> Response:
        return body.clone(result)


def _forbids_reuse(headers: Mapping[str, Any]) -> bool:
    return bool(_NOT_TO_BE_REUSED.search(str(headers.get("Cache-Control", ""))))


def _pause(response: Response) -> float | None:
    """How long this answer asks its host to be left alone, if it does."""
    if response.status_code not in (429, 503):
        return None
    seconds = retry_after(response.headers)
    return 1.0 if seconds is None and response.status_code == 429 else seconds


class Unsendable(Operation):
    """A request that `requests` would not prepare. Its future fails, as for any other error of a request."""

    failure_is_final = True

    def __init__(self, method: str, url: Any, error: Exception) -> None:
        self.method, self.url, self.__name__ = method, url, f"{method} request"
        self._error = error

    def __call__(self) -> Response:
        raise self._error

    def retry_policy(self, retry: Retry | None, error: BaseException) -> None:
        return None
