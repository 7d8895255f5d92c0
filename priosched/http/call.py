"""One request as a task, through all its redirects and retries.

Each attempt sends one hop. Whenever the request has to wait, for another host's limits or for a retry, the
attempt raises, and the scheduler does the waiting without holding a worker.
"""

import re
from collections.abc import Hashable, Mapping
from time import time
from typing import Any, NoReturn
from urllib.parse import urlsplit

from requests import HTTPError, PreparedRequest, RequestException, Response, TooManyRedirects
from requests.exceptions import UnrewindableBodyError

from .. import clock
from ..errors import Requeue, RetryAfter
from ..keys import path_of
from ..limits.cost import check_cost
from ..policy import Operation, Retry
from ..pool.attempt import CurrentTask, current_task
from ..scheduler import change_account
from ..throttle.headers import announcement
from ..throttle.retry import ServiceCall, has_listed_status, is_worth_retrying, mark_final
from ..throttle.verdict import UNKNOWN, Answer, Kind, Verdict, judge, judge_error, without_effect
from . import body
from .domains import Hosts, with_scope
from .download import Download, StartAgain
from .errors import AttemptTimeout, BadStatus, Refused, Throttled, is_transient, verdict_without_answer
from .redirects import LinkSource, next_hop
from .spec import NO_COOKIES, RequestSpec, identity_of
from .transfer import Route, Transfer

_READS = frozenset({"GET", "HEAD", "OPTIONS"})
_IDEMPOTENT = _READS | {"PUT", "DELETE"}
_DEFAULT_RETRY = Retry(3)
_NOT_TO_BE_REUSED = re.compile(r"\bno-(store|cache)\b(?!=)", re.IGNORECASE)


class Call(ServiceCall):
    """The task for one request. Hooks find the request's `method`, `url` and `download` on it."""

    timeout_error = AttemptTimeout
    abandon_on_interrupt = failure_is_final = True

    def __init__(
        self,
        hosts: Hosts,
        route: Route,
        spec: RequestSpec,
        domain: Hashable = None,
        scope: Hashable = None,
        retry: Retry | None = None,
        download: Download | None = None,
    ) -> None:
        self.method, self.url = spec.request.method, spec.request.url
        self._hosts = hosts
        self._route = route
        self._spec = spec  # the hop that is to be sent next
        self._first_origin = spec.origin
        self._domain = domain
        self._scope = scope
        self._own_retry = retry
        self.download = download
        self.account = route.accounts.of(spec)
        self._verdict: Verdict | None = None  # on the status of the latest attempt
        self._history: list[Response] = []
        self._transfer: Transfer | None = None  # the latest attempt
        self._has_waited_for_port = False  # whether this hop has waited out a pause of its `host:port`
        self._is_body_used = False
        self._authorized: PreparedRequest | None = None  # as the latest attempt has sent it
        self._link_source: LinkSource | None = None

    @property
    def __name__(self) -> str:
        """This is all that a log or a trace may say about a request."""
        return f"{self.method} {self._first_origin.scheme}://{self._first_origin.host}"

    def __repr__(self) -> str:
        return f"<{self.__name__}>"

    @property
    def _retry(self) -> Retry:
        return self._own_retry or self._hosts.retry or _DEFAULT_RETRY

    @property
    def _is_throttled(self) -> bool:
        return self._verdict is not None and self._verdict.kind is Kind.THROTTLED

    def key(self) -> Hashable:
        """The key under which the next hop is to wait."""
        origin = self._spec.origin
        if self._domain is not None and origin.host == self._first_origin.host:
            return with_scope(self._domain, self._scope)
        return self._hosts.key(origin, self._scope, self._has_waited_for_port)

    def identity(self, key: Hashable, dedupe_key: Hashable, options: Mapping[str, Any]) -> Hashable:
        """A value that is equal for requests that may be sent as one, or None if this one may join no other.

        `key` and `options` are those with which it is scheduled, and `dedupe_key` is the user's.
        """
        if self.download is not None or (dedupe_key is None and self.method not in ("GET", "HEAD")):
            return None
        session = self._route.settings_from
        if (request := identity_of(self._spec, session, dedupe_key)) is None:
            return None
        # Each of these three parts is False if it does not apply to the request.
        last_write = self.method in _READS and self._hosts.last_write(
            self._spec.origin.host, path_of(key)[-1]
        )
        cookies_go_to = self._route.cookies is not NO_COOKIES and session
        scheduling = dedupe_key is None and (
            (
                self._domain,
                self._scope,
                self._own_retry,
                options.get("delay"),
                options.get("attempt_timeout"),
            ),
            *check_cost(options.get("cost", 1)).items(),
        )
        return Call, request, last_write, cookies_go_to, scheduling

    def __call__(self) -> Response:
        spec, earlier = self._spec, self._transfer
        if earlier is not None and earlier.response is not None and spec.stream:
            earlier.response.close()  # it was left unread in case no retry followed
        # This is set before the task can be signalled, so that `retry_policy` aborts only this attempt.
        self._transfer = transfer = Transfer(self._route, spec, self._history, self.download)
        self._verdict = self.announcement = None
        self.was_answered = False
        task = current_task()
        assert task is not None
        self._has_waited_for_port |= task.key == with_scope(spec.origin.with_port, self._scope)
        # The hop's key may have changed while it waited, because its port was paused or given limits.
        if task.key != (key := self.key()):
            raise Requeue(key)
        try:
            response = self._run(transfer, task)
        except StartAgain:
            raise Requeue(key) from None
        except RequestException as error:
            if transfer.response is not None and self._verdict and self._is_throttled:
                raise Refused(transfer.response, self._verdict.seconds or 0) from error
            raise
        return self._conclude(response, transfer)

    def _run(self, transfer: Transfer, task: CurrentTask) -> Response:
        task.on_cancel(transfer.abort_handle.abort)
        try:
            return transfer.run(self._is_body_used, self._saves_a_gzip_file(), self._check_account)
        finally:
            self._is_body_used |= transfer.may_have_been_sent
            if transfer.response is not None:
                self._judge(transfer.response)
            if self._spec.request.method not in _READS:
                self._hosts.note_write(self._spec.origin.host, path_of(task.key)[-1])

    def _check_account(self, authorized: PreparedRequest) -> None:
        """If the request turns out to be another account's, it may have to wait for that account."""
        self._authorized = authorized
        if (account := self._route.accounts.of(self._spec, authorized)) != self.account:
            self.account = account
            if not change_account(even_if_held=False):
                raise Requeue(current_task().key)

    def _saves_a_gzip_file(self) -> bool:
        """Whether the name of the file, or of its URL, says that it is to be saved still packed."""
        if self.download is None:
            return False
        paths = (urlsplit(url or "").path for url in (self.url, self._spec.request.url))
        return any(path.lower().endswith((".gz", ".tgz")) for path in (self.download.name, *paths))

    def _judge(self, response: Response) -> None:
        """Read what the answer says. With no retries, a quota's headers are ignored."""
        self._hosts.note_answer(self._spec.origin.host)
        self.was_answered = True
        if self._route.accounts.note_answer(self._spec, response):
            self.account = self._route.accounts.of(self._spec, self._authorized)
            change_account(even_if_held=True)
        retry, status = self._retry, response.status_code or 0
        if retry.retries or status != 403:
            loaded = None if self._spec.stream else response._content
            self._verdict = judge(Answer(status, response.headers, body=loaded), retry.statuses, time())
        is_from_cache = getattr(response, "from_cache", False) or response.headers.get("Age", "0") != "0"
        if retry.retries and not is_from_cache:
            self.announcement = announcement(response.headers, time())

    def _conclude(self, response: Response, transfer: Transfer) -> Response:
        """Return the caller's response, or raise to have another hop or attempt follow."""
        spec, source = self._spec, self._link_source
        mark_final(response)  # for the error that the caller's `raise_for_status()` makes of it
        if self._history:
            response.history = list(self._history)
        # If a signed link may have expired, the request that gave the link is sent again.
        if source is not None and spec is not source.spec and not self._is_throttled:
            assert transfer.sent_at is not None
            if source.needs_renewal(response, transfer.sent_at, spec.origin.host):
                del self._history[source.earlier_hops :]
                self._requeue_with(source.spec)
        if response.is_redirect and response.headers["location"]:
            if not spec.allow_redirects:
                response._next = next_hop(spec, response.request, response, self._route.cookies).request
            else:
                hop = self._hop_after(response)
                if source is None or source.refusal is None or source.refusal.url != hop.request.url:
                    self._requeue_for_redirect(response, hop)
                response = source.refusal  # the link has not changed, so it had not expired
        self.cacheable = self._may_be_kept(response)
        if (verdict := self._verdict) is not None and self._is_throttled:
            raise Throttled(response, verdict.seconds or 0)
        if verdict is not None and verdict.kind is not Kind.PERMANENT:
            raise BadStatus(response)
        return response

    def _hop_after(self, redirect: Response) -> RequestSpec:
        most = self._route.settings_from.max_redirects
        if len(self._history) >= most:
            raise TooManyRedirects(f"Exceeded {most} redirects.", response=redirect)
        hop = next_hop(self._spec, self._spec.request, redirect, self._route.cookies)
        if not hop.can_rewind:
            raise UnrewindableBodyError("a redirect asks for the body again, and it cannot be rewound")
        return hop

    def _requeue_for_redirect(self, redirect: Response, hop: RequestSpec) -> NoReturn:
        spec = self._spec
        if self._link_source is None and spec.request.method in _READS and spec.can_rewind:
            self._link_source = LinkSource(spec, len(self._history), self._hosts)
        if self._link_source is not None and self._link_source.spec is spec:
            self._link_source.issued_at = clock.now()
        self._history.append(redirect)
        self._requeue_with(hop)

    def _requeue_with(self, hop: RequestSpec) -> NoReturn:
        self._spec, self._has_waited_for_port, self.account = hop, False, self._route.accounts.of(hop)
        raise Requeue(self.key())

    def _may_be_kept(self, response: Response) -> bool:
        """Whether `dedupe_ttl` may serve this response again."""
        return (
            response.status_code < 400
            and self._spec.origin.host == self._first_origin.host  # a write to that host would not outdate it
            and not any(_forbids_reuse(each.headers) for each in (*self._history, response))
            and not _forbids_reuse(self._spec.request.headers)
        )

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        retry = retry or _DEFAULT_RETRY
        if isinstance(error, AttemptTimeout) and self._transfer is not None:
            # It may still run, and must send nothing once this is decided.
            self._transfer.abort_handle.abort()
        return (
            retry if retry.retries and self._may_send_again(error) and self._selects(retry, error) else None
        )

    def _selects(self, retry: Retry, error: BaseException) -> bool:
        """Whether the error is of a kind that is retried."""
        if isinstance(error, RetryAfter) or has_listed_status(error, retry):
            return True
        if retry.on is not None:
            return retry.selects(error)
        if self._transfer is not None and self._transfer.is_in_auth:
            return is_worth_retrying(error, retry)
        if isinstance(error, HTTPError):  # it is ours, or a hook's, which may be about a request of its own
            return bool(self._verdict or judge_error(error, retry.statuses, time()))
        return is_transient(error)

    def _may_send_again(self, error: BaseException) -> bool:
        transfer, request = self._transfer, self._spec.request
        if transfer is None or not transfer.may_have_been_sent:
            return True
        # A 503 proves no refusal, as it may come from a proxy whose server has carried the request out.
        is_503 = transfer.response is not None and transfer.response.status_code == 503
        is_401 = isinstance(error, BadStatus) and error.result.status_code == 401
        was_refused = _is_hooks_retry_after(error) or is_401 or (self._is_throttled and not is_503)
        is_safe = request.method in _IDEMPOTENT or was_refused or "Idempotency-Key" in request.headers
        return is_safe and self._spec.can_rewind

    def verdict_on(self, error: BaseException, policy: Retry | None) -> Verdict | None:
        if _is_hooks_retry_after(error):
            return judge_error(error, (), time())
        if self._transfer is not None and self._transfer.response is not None:
            verdict = self._verdict
        elif self._transfer is not None and self._transfer.is_in_auth:
            verdict = judge_error(error, self._retry.statuses, time()) or UNKNOWN
        else:
            verdict = verdict_without_answer(error)
            if self._hosts.has_answered(self._spec.origin.host):
                verdict = verdict._replace(is_unresolved=False)
        if verdict is None or not (self._retry.retries or verdict.kind is Kind.THROTTLED):
            return without_effect(verdict)
        # A request is sent again only if `_may_send_again` finds that a second effect would do no harm.
        return verdict._replace(may_have_had_effect=False)

    def is_retry_free(self) -> bool:
        return self.download is not None and self.download.has_advanced

    def on_giving_up(self) -> None:
        if self.download is not None:
            self.download.give_up()

    def share(self, result: Response) -> Response:
        return body.clone(result)


def _is_hooks_retry_after(error: BaseException) -> bool:
    return isinstance(error, RetryAfter) and not isinstance(error, Refused)


def _forbids_reuse(headers: Mapping[str, Any]) -> bool:
    return bool(_NOT_TO_BE_REUSED.search(str(headers.get("Cache-Control", ""))))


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
