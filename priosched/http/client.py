"""`RequestScheduler`: the public face of HTTP."""

import math
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import requests
from requests import RequestException, Response, Session

from .. import checks
from ..policy import Retry, check_changes, check_retry
from ..rules.final import LatestRequest
from ..scheduler import Scheduler
from .adaptive import AdaptiveLimiter
from .call import READS, Call, ClientState, Unsendable
from .domains import Domains, normalize, normalize_limits
from .environment import Environment
from .fork import unlock_cookies_in_child
from .interception import check_session
from .links import AcceptedLinks
from .session import ScheduledSession
from .spec import RequestSpec, identity, method_name, prepare
from .transport import Transport


class RequestScheduler(Scheduler):
    """A `Scheduler` that sends requests, with each host as a key."""

    def __init__(
        self,
        concurrency: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        session: Session | None = None,
        dedupe: bool = True,
        max_bytes: int | None = 1 << 30,
        **settings: Any,
    ) -> None:
        if session is not None:
            check_session(session)
        most = math.inf if max_bytes is None else checks.count("max_bytes", max_bytes, least=0)
        limits = {name: settings.pop(name, None) for name in ("limits", "default_limit")}
        super().__init__(concurrency, thread_name_prefix, initializer, initargs, **settings)
        self._given_session = session
        self._own_session: Session | None = None
        self._dedupe = dedupe
        me = weakref.proxy(self)  # or a dropped scheduler would wait for the garbage collector

        def configure(**changes: Any) -> None:
            if dropped.alive:
                Scheduler.configure(me, **changes)

        transport, limiter = Transport(), AdaptiveLimiter(configure)
        dropped = weakref.finalize(self, transport.close)
        dropped.atexit = False
        self._client = ClientState(
            transport, Environment(), Domains(limiter.limits), limiter, AcceptedLinks(), most
        )
        self.configure(**limits)
        if session is not None:
            unlock_cookies_in_child(session)

    @property
    def _session(self) -> Session:
        """The user's session, or else one of the class that `requests.get` would use at this moment."""
        if self._given_session is not None:
            return self._given_session
        if type(self._own_session) is not requests.Session:  # requests-cache replaces the class
            self._own_session = requests.Session()
        return self._own_session

    def request(
        self,
        method: str | bytes,
        url: str | bytes,
        *,
        priority: float = 0,
        id: Hashable = None,
        domain: Hashable = None,
        dedupe: bool | None = None,
        dedupe_key: Hashable = None,
        retry: Retry | int | None = None,
        delay: float = 0,
        attempt_timeout: float | None = None,
        total_timeout: float | None = None,
        to: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> Future[Response]:
        """Schedule a request. `keywords` are those of `requests.request`."""
        method, session = method_name(method), self._session
        if to is not None:
            if not isinstance(to, (str, os.PathLike)):
                raise checks.wrong_type("to", "a path", to)
            if keywords.get("stream") or method == "HEAD":
                raise ValueError("to= needs a body to save: it goes with neither stream=True nor HEAD")
            to = os.path.abspath(to)
        try:
            spec = prepare(session, method, url, **keywords)
        except RequestException as error:
            return super().schedule(
                Unsendable(method, url, error), priority, id=id, total_timeout=total_timeout
            )
        return self._send(
            session, spec, priority, normalize(checks.hashable("domain", domain)), to, dedupe,
            checks.hashable("dedupe_key", dedupe_key), id, total_timeout,
            retry=check_retry("retry", retry), delay=checks.non_negative("delay", delay),
            attempt_timeout=checks.time_limit("attempt_timeout", attempt_timeout),
        )  # fmt: skip

    def _send(
        self,
        session: Session,
        spec: RequestSpec,
        priority: float,
        domain: Hashable = None,
        to: str | None = None,
        dedupe: bool | None = None,
        stand_in: Hashable = None,
        id: Hashable = None,
        total_timeout: float | None = None,
        **options: Any,
    ) -> Future[Response]:
        method = spec.request.method
        is_blocking = isinstance(session, ScheduledSession)
        keeps_cookies = is_blocking or self._given_session is not None
        sender = self._session if is_blocking else session
        call = Call(self._client, session, sender, keeps_cookies, spec, domain, to)
        key, same = call.key(), None
        if dedupe is None:
            dedupe = self._dedupe or stand_in is not None
        if dedupe and to is None and (stand_in is not None or method in ("GET", "HEAD")):
            same = identity(spec, session, stand_in)
        if same is not None:
            written = method in READS and self._client.domains.last_write(spec.origin.host, key)
            jar = keeps_cookies and session  # an answer's cookies go into one jar only
            same = (Call, same, written, jar, stand_in is None and (domain, *options.values()))
        future = super().schedule(
            call, priority, id=id, key=key, dedupe_key=same, total_timeout=total_timeout, **options
        )
        LatestRequest.note(future)
        return future

    def get(self, url: str | bytes, params: Any = None, **options: Any) -> Future[Response]:
        return self.request("GET", url, params=params, **options)

    def head(self, url: str | bytes, **options: Any) -> Future[Response]:
        return self.request("HEAD", url, **{"allow_redirects": False, **options})

    def options(self, url: str | bytes, **options: Any) -> Future[Response]:
        return self.request("OPTIONS", url, **options)

    def post(self, url: str | bytes, data: Any = None, json: Any = None, **options: Any) -> Future[Response]:
        return self.request("POST", url, data=data, json=json, **options)

    def put(self, url: str | bytes, data: Any = None, **options: Any) -> Future[Response]:
        return self.request("PUT", url, data=data, **options)

    def patch(self, url: str | bytes, data: Any = None, **options: Any) -> Future[Response]:
        return self.request("PATCH", url, data=data, **options)

    def delete(self, url: str | bytes, **options: Any) -> Future[Response]:
        return self.request("DELETE", url, **options)

    def as_session(self, priority: float = 0) -> Session:
        """A Session whose blocking calls go through this scheduler, for libraries that take one."""
        priority = checks.number("priority", priority)

        def send(session: Session, spec: RequestSpec) -> Response:
            future = self._send(session, spec, priority)
            try:
                return future.result()
            except BaseException:
                self.cancel(future)
                raise

        return ScheduledSession(self._session, send, self._client.environment)

    if not TYPE_CHECKING:  # which keeps the signature of the base class

        def schedule(self, task: Any, priority: float = 0, *, key: Hashable = None, **options: Any) -> Any:
            return super().schedule(task, priority, key=normalize(key), **options)

    def pause(self, *, key: Hashable = None, seconds: float | None = None) -> None:
        super().pause(key=normalize(key), seconds=seconds)
        self._client.domains.pause(normalize(key), seconds)

    def resume(self, *, key: Hashable = None) -> None:
        self._client.domains.resume(checks.hashable("key", normalize(key)))
        super().resume(key=normalize(key))

    def configure(self, **changes: Any) -> None:
        if "limits" in changes:
            changes["limits"] = normalize_limits(changes["limits"])
        checked = check_changes(**changes)
        self._client.limiter.configure(changes | {"limits": checked.get("limits", {})})

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        if wait:
            self._client.transport.close()
