"""One request as a task. Each attempt sends one hop, and raises to have the scheduler do the waiting."""

from collections.abc import Hashable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic
from typing import Any

from requests import PreparedRequest, RequestException, Response, Session, TooManyRedirects
from requests.auth import HTTPDigestAuth
from requests.cookies import extract_cookies_to_jar
from requests.exceptions import ChunkedEncodingError, ContentDecodingError, UnrewindableBodyError
from requests.hooks import dispatch_hook
from requests.utils import rewind_body

from ..errors import Requeue, RetryAfter
from ..policy import LONGEST_RETRY_AFTER, Operation, Retry
from ..pool.attempt import current_task
from . import body
from .domains import Domains
from .draft import Draft
from .environment import Environment
from .errors import RETRIED_STATUSES, AttemptTimeout, BadStatus, Refused, Throttled, may_pass
from .redirects import next_hop
from .throttle import Sending, Throttle, retry_after
from .transport import Transport, is_stock
from .wire import Wire

READS = frozenset({"GET", "HEAD", "OPTIONS"})
_IDEMPOTENT = READS | {"PUT", "DELETE"}
_DEFAULT_RETRY = Retry(3)


@dataclass(frozen=True)
class Shared:
    """What all the requests of one scheduler use."""

    transport: Transport
    environment: Environment
    domains: Domains
    throttle: Throttle
    max_bytes: float


class Exchange(Operation):
    timeout_error = AttemptTimeout
    abandon_on_interrupt = True

    def __init__(
        self,
        shared: Shared,
        session: Session,
        keeps_cookies: bool,
        draft: Draft,
        domain: Hashable,
        to: str | None,
    ) -> None:
        self.method, self.url = draft.request.method, draft.request.url
        self._shared = shared
        self._session = session
        self._keeps_cookies = keeps_cookies
        self._draft = draft
        self._first = draft.origin
        self._domain = domain
        self._to = to
        self._history: list[Response] = []
        self._past_pause = False  # this hop has waited under its `host:port`
        self._wire = Wire()
        self._handed_over = False  # this attempt has reached an adapter
        self._body_used = False
        self._unread: Response | None = None  # a streamed answer, which is the caller's if no retry follows
        self._status = 0  # of this attempt's answer

    @property
    def __name__(self) -> str:
        """All that a log or a trace may say of it."""
        return f"{self.method} {self._first.scheme}://{self._first.host}"

    def __repr__(self) -> str:
        return f"<{self.__name__}>"

    def key(self) -> Hashable:
        origin = self._draft.origin
        if self._domain is not None and origin.host == self._first.host:
            return self._domain
        return self._shared.domains.key(origin, self._past_pause)

    def __call__(self) -> Response:
        # Before `current_task`, so that `retry_policy` finds this wire or the task is signalled already.
        self._wire = wire = Wire()
        self._handed_over, self._status = False, 0
        if self._unread is not None:
            self._unread.close()
        task, draft = current_task(), self._draft
        assert task is not None
        self._past_pause |= task.key == draft.origin.with_port
        if task.key != (key := self.key()):
            raise Requeue(key)
        task.on_cancel(wire.abort)
        download = None if self._to is None else body.Download(self._to, wire)
        if download is not None:
            task.on_cancel(download.discard)
        try:
            with wire:
                response = self._transfer(draft, key, download)
        finally:
            if draft.request.method not in READS:
                self._shared.domains.note_write(draft.origin.host, key)
            if wire.connected:
                self._shared.transport.trim()
        return self._conclude(response, draft)

    def _authorized(self, draft: Draft) -> PreparedRequest:
        request, hooks = draft.request.copy(), draft.request.hooks["response"]
        request.hooks = {"response": list(hooks)}  # an auth may add its own
        if self._body_used and request._body_position is not None:
            rewind_body(request)
        auth = draft.auth
        if self._session.trust_env and (not auth or self._history):
            auth = self._shared.environment.netrc(draft.origin) or auth
        if auth := auth or draft.url_auth:
            request.prepare_auth(auth)
        if len(request.hooks["response"]) > len(hooks) and type(auth) is not HTTPDigestAuth:
            self._wire.owner = auth  # a handshake, such as NTLM's, may log the connection in
        return request

    def _transfer(self, draft: Draft, key: Hashable, download: body.Download | None) -> Response:
        shared, session, wire = self._shared, self._session, self._wire
        request, settings = self._authorized(draft), shared.environment.settings(draft, session)
        adapter = session.get_adapter(request.url or "")
        with wire.lock:
            if wire.aborted:
                raise CancelledError
            self._handed_over = True
        sending = shared.throttle.sending(key, monotonic())
        try:
            response = (shared.transport if is_stock(adapter) else adapter).send(request, **settings)
        finally:
            self._body_used |= wire.sent or not wire.connected
        response.elapsed = timedelta(seconds=monotonic() - sending.time)
        try:
            try:
                response = dispatch_hook("response", request.hooks, response, **settings)
            finally:
                self._take_note(response, sending)
            self._receive(response, draft, download)
            if wire.aborted:  # a body that ends with its connection would pass for whole
                raise CancelledError
        except BaseException as error:
            response.close()
            if (pause := _pause(response)) is not None and isinstance(error, RequestException):
                raise Refused(response, pause) from error
            raise
        return response

    def _take_note(self, response: Response, sending: Sending) -> None:
        self._status = response.status_code
        if self._status != 429:
            self._shared.throttle.accepted(sending, monotonic())
        elif (pause := _pause(response) or 0) <= LONGEST_RETRY_AFTER:
            self._shared.throttle.refused(sending, pause, monotonic())
        if self._keeps_cookies:
            for each in (*response.history, response):
                if "set-cookie" in each.headers:
                    extract_cookies_to_jar(self._session.cookies, each.request, each.raw)

    def _receive(self, response: Response, draft: Draft, download: body.Download | None) -> None:
        if download is not None and 200 <= response.status_code < 300:
            download.save(response)
        elif response.is_redirect:
            try:
                body.read(response, self._shared.max_bytes)
            except (ChunkedEncodingError, ContentDecodingError):  # only its Location matters
                response.close()
                response._content, response._content_consumed = b"", True
        elif draft.stream:
            self._unread = response if response.status_code in RETRIED_STATUSES else None
        else:
            body.read(response, self._shared.max_bytes)

    def _conclude(self, response: Response, draft: Draft) -> Response:
        if response.is_redirect and response.headers["location"]:
            if draft.allow_redirects:
                self._follow(response, draft)
            response._next = next_hop(draft, response.request, response).request
        if self._history:
            response.history = list(self._history)
        # A write to another host would not outdate it.
        self.cacheable = response.status_code < 400 and draft.origin.host == self._first.host
        if (pause := _pause(response)) is not None:
            raise Throttled(response, pause)
        if response.status_code in RETRIED_STATUSES:
            raise BadStatus(response)
        return response

    def _follow(self, response: Response, draft: Draft) -> None:
        if len(self._history) >= self._session.max_redirects:
            response.history = list(self._history)
            raise TooManyRedirects(f"Exceeded {self._session.max_redirects} redirects.", response=response)
        hop = next_hop(draft, draft.request, response)
        if not hop.can_rewind:
            raise UnrewindableBodyError("a redirect asks for the body again, and it cannot be rewound")
        self._history.append(response)
        self._draft, self._past_pause = hop, False
        raise Requeue(self.key())

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        retry = retry or _DEFAULT_RETRY
        if isinstance(error, AttemptTimeout):
            self._wire.abort()  # it may still run, and must send nothing once this is decided
        if not retry.retries or not self._may_send_again():
            return None
        if isinstance(error, RetryAfter):
            return retry
        return retry if (may_pass(error) if retry.on is None else retry.selects(error)) else None

    def _may_send_again(self) -> bool:
        wire, request = self._wire, self._draft.request
        if not self._handed_over or (wire.connected and not wire.sent):
            return True
        safe = request.method in _IDEMPOTENT or self._status == 429 or "Idempotency-Key" in request.headers
        return safe and self._draft.can_rewind

    def share(self, result: Response) -> Response:
        return body.clone(result)


def _pause(response: Response) -> float | None:
    """How long this answer asks its host to be left alone, if it does."""
    if response.status_code not in (429, 503):
        return None
    seconds = retry_after(response.headers)
    return 1.0 if seconds is None and response.status_code == 429 else seconds


class Unsendable(Operation):
    """A request that `requests` would not prepare. Its future fails, as for any other error of a request."""

    def __init__(self, method: str, url: Any, error: Exception) -> None:
        self.method, self.url, self.__name__ = method, url, f"{method} request"
        self._error = error

    def __call__(self) -> Response:
        raise self._error

    def retry_policy(self, retry: Retry | None, error: BaseException) -> None:
        return None
