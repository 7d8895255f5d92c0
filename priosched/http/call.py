"""One request as a task, through all its redirects and retries.

Each attempt sends one hop. Whenever the request has to wait, for another host's limits or for a retry, the
attempt raises, and the scheduler does the waiting without holding a worker. It raises `Requeue` whenever the
next attempt is no retry: for a redirect, a new signed link, another key or account, or a restarted download.
"""

import re
from collections.abc import Hashable, Mapping
from time import time
from typing import Any

from requests import HTTPError, PreparedRequest, RequestException, Response, TooManyRedirects
from requests.exceptions import UnrewindableBodyError

from .. import checks, clock
from ..errors import Requeue, RetryAfter
from ..keys import path_of
from ..limits.cost import check_cost
from ..policy import Operation, Retry, check_retry
from ..pool.attempt import CurrentTask, current_task
from ..scheduler import change_account
from ..throttle.headers import announcement
from ..throttle.responses import READ_METHODS, is_idempotent, was_refused
from ..throttle.retry import Account, ServiceCall, has_listed_status, is_worth_retrying, mark_final
from ..throttle.verdict import UNKNOWN, Answer, Kind, Verdict, judge, judge_error, without_effect
from . import body
from .domains import credentials_from_auth, credentials_of, normalize, with_scope
from .download import Download, StartAgain
from .errors import AttemptTimeout, BadStatus, Refused, Throttled, is_transient, verdict_without_answer
from .hop import Hop, next_hop
from .signatures import LinkSource
from .transfer import Route, Transfer

_DEFAULT_RETRY = Retry(3)
_NOT_TO_BE_REUSED = re.compile(r"\bno-(store|cache)\b(?!=)", re.IGNORECASE)


class Call(ServiceCall):
    """The task for one request. Hooks find the request's `method`, `url` and `download` on it."""

    timeout_error = AttemptTimeout
    abandon_on_interrupt = failure_is_final = True
    account: Account

    def __init__(self, route: Route, hop: Hop, download: Download | None, options: Mapping[str, Any]) -> None:
        """`options` are the keywords of `RequestScheduler.request`."""
        self.method, self.url, self.download = hop.request.method, hop.request.url, download
        self._route, self._hosts = route, route.hosts
        self._first_origin = hop.origin
        self._domain = normalize(checks.hashable("domain", options.get("domain")))
        self._scope = checks.hashable("scope", options.get("scope"))
        self._own_retry = check_retry("retry", options.get("retry"))
        self._verdict: Verdict | None = None  # on the status of the latest attempt
        self._history: list[Response] = []
        self._transfer: Transfer | None = None  # the latest attempt
        self._link_source: LinkSource | None = None
        self._begin(hop)

    def _begin(self, hop: Hop) -> None:
        """Make this the hop that the next attempt sends."""
        self._hop = hop
        self._has_waited_for_port = False  # whether it has waited out a pause of its `host:port`
        self.account = self._hosts.account(credentials_of(hop.request, hop.login), hop.request.url or "")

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
        origin = self._hop.origin
        if self._domain is not None and origin.host == self._first_origin.host:
            return with_scope(self._domain, self._scope)
        return self._hosts.key(origin, self._scope, self._has_waited_for_port)

    def identity(self, key: Hashable, options: Mapping[str, Any]) -> Hashable:
        """A value that is equal for requests that may be sent as one, or None if it may join no other."""
        dedupe_key = checks.hashable("dedupe_key", options.get("dedupe_key"))
        if self.download is not None or (request := self._hop.identity(dedupe_key)) is None:
            return None
        identity: tuple[object, ...] = (Call, request)
        if self.method in READ_METHODS:
            identity += tuple(map(self._hosts.last_write, self._domains(key)))
        if dedupe_key is None:
            identity += (self._domain, self._scope, self._own_retry, options.get("delay", 0))
            identity += (options.get("attempt_timeout"), *check_cost(options.get("cost", 1)).items())
        try:
            hash(identity)
        except TypeError:
            return None
        return identity

    def _domains(self, key: Hashable) -> tuple[Hashable, Hashable]:
        """A read sees the earlier writes to its host, and those that had the same outermost key."""
        return self._hop.origin.host, path_of(key)[-1]

    def __call__(self) -> Response:
        hop, earlier = self._hop, self._transfer
        if earlier is not None and earlier.response is not None and hop.stream:
            earlier.response.close()  # it was left unread in case no retry followed
        # This is set before the task can be signalled, so that `retry_policy` aborts only this attempt.
        self._transfer = transfer = Transfer(self._route, hop, self._history, self.download)
        self._verdict = self.announcement = None
        self.was_answered = False
        task = current_task()
        assert task is not None
        self._has_waited_for_port |= task.key == with_scope(hop.origin.with_port, self._scope)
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
            return transfer.run(self._check_account)
        finally:
            if transfer.response is not None:
                self._judge(transfer.response)
            if self._hop.request.method not in READ_METHODS:
                self._hosts.note_write(*self._domains(task.key))

    def _check_account(self, authorized: PreparedRequest) -> None:
        """If the request turns out to be another account's, it may have to wait for that account.

        Only now is it known what a user's auth sends. Its quota may also have been learned while it waited.
        """
        request, credentials = self._hop.request, self.account.digest
        if callable(self._hop.login):
            credentials = credentials_from_auth(request, authorized)
        if (account := self._hosts.account(credentials, request.url or "")) != self.account:
            self.account = account
            if not change_account(even_if_held=False):
                raise Requeue(current_task().key)

    def _judge(self, response: Response) -> None:
        """Read what the answer says. With no retries, a quota's headers are ignored."""
        self._hosts.note_answer(self._hop.origin.host)
        self.was_answered = True
        if (quota := response.headers.get("X-RateLimit-Resource", "core")) != "core":
            self._hosts.note_quota(self._hop.request.url or "", quota)
            self.account = self.account._replace(quota=quota)
            change_account(even_if_held=True)
        retry, status = self._retry, response.status_code or 0
        if retry.retries or status != 403:
            loaded = None if self._hop.stream else response._content
            self._verdict = judge(Answer(status, response.headers, body=loaded), retry.statuses, time())
        is_from_cache = getattr(response, "from_cache", False) or response.headers.get("Age", "0") != "0"
        if retry.retries and not is_from_cache:
            self.announcement = announcement(response.headers, time())

    def _conclude(self, response: Response, transfer: Transfer) -> Response:
        """Return the caller's response, or raise to have another hop or attempt follow."""
        hop, source = self._hop, self._link_source
        mark_final(response)  # for the error that the caller's `raise_for_status()` makes of it
        if self._history:
            response.history = list(self._history)
        # If a signed link may have expired, the request that gave the link is sent again.
        if source is not None and hop is not source.hop and not self._is_throttled:
            assert transfer.sent_at is not None
            if source.needs_renewal(response, transfer.sent_at, hop.origin.host):
                del self._history[source.earlier_hops :]
                self._begin(source.hop)
                raise Requeue(self.key())
        if response.is_redirect and response.headers["location"]:
            if hop.allow_redirects:
                response = self._follow(response)
            else:
                response._next = next_hop(hop, response.request, response).request
        self.cacheable = self._may_be_kept(response)
        if (verdict := self._verdict) is not None and self._is_throttled:
            raise Throttled(response, verdict.seconds or 0)
        if verdict is not None and verdict.kind is not Kind.PERMANENT:
            raise BadStatus(response)
        return response

    def _follow(self, redirect: Response) -> Response:
        """Raise `Requeue` for the next hop. If its link has been refused already, return the refusal."""
        hop, source = self._hop, self._link_source
        if len(self._history) >= (most := hop.session.max_redirects):
            raise TooManyRedirects(f"Exceeded {most} redirects.", response=redirect)
        new = next_hop(hop, hop.request, redirect)
        if not new.can_rewind:
            raise UnrewindableBodyError("a redirect asks for the body again, and it cannot be rewound")
        if source is not None and source.refusal is not None and source.refusal.url == new.request.url:
            return source.refusal  # the link has not changed, so it had not expired
        if source is None and hop.request.method in READ_METHODS and hop.can_rewind:
            source = self._link_source = LinkSource(hop, len(self._history), self._hosts)
        if source is not None and source.hop is hop:
            source.issued_at = clock.now()
        self._history.append(redirect)
        self._begin(new)
        raise Requeue(self.key())

    def _may_be_kept(self, response: Response) -> bool:
        """Whether `dedupe_ttl` may serve this response again."""
        return (
            response.status_code < 400
            and self._hop.origin.host == self._first_origin.host  # a write to that host would not outdate it
            and not any(_forbids_reuse(each.headers) for each in (*self._history, response))
            and not _forbids_reuse(self._hop.request.headers)
        )

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        retry = retry or _DEFAULT_RETRY
        if isinstance(error, AttemptTimeout) and self._transfer is not None:
            # It may still run, and must send nothing once this is decided.
            self._transfer.abort_handle.abort()
        return super().retry_policy(retry, error) if retry.retries and self._may_send_again(error) else None

    def is_retried_by_default(self, error: BaseException, retry: Retry) -> bool:
        if isinstance(error, RetryAfter) or has_listed_status(error, retry):
            return True
        if self._transfer is not None and self._transfer.is_in_auth:
            return is_worth_retrying(error, retry)
        if isinstance(error, HTTPError):  # it is ours, or a hook's, which may be about a request of its own
            return bool(self._verdict or judge_error(error, retry.statuses, time()))
        return is_transient(error)

    def _may_send_again(self, error: BaseException) -> bool:
        transfer, request = self._transfer, self._hop.request
        if transfer is None or not transfer.may_have_been_sent:
            return True
        response = transfer.response
        is_refused = response is not None and was_refused(response.status_code, self._verdict)
        return (is_refused or _is_hooks_retry_after(error) or is_idempotent(request)) and self._hop.can_rewind

    def verdict_on(self, error: BaseException, policy: Retry | None) -> Verdict | None:
        if _is_hooks_retry_after(error):
            return judge_error(error, (), time())
        if self._transfer is not None and self._transfer.response is not None:
            verdict = self._verdict
        elif self._transfer is not None and self._transfer.is_in_auth:
            verdict = judge_error(error, self._retry.statuses, time()) or UNKNOWN
        else:
            verdict = verdict_without_answer(error)
            if self._hosts.has_answered(self._hop.origin.host):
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
