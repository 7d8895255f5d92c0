"""`RequestScheduler`: it turns the arguments of a request into a task."""

import inspect
import math
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Unpack

import requests
from requests import RequestException, Response, Session

from .. import checks
from ..policy import Priority, SettingChanges, check_changes, check_priority
from ..scheduler import Scheduler
from ..throttle.retry import LatestRequest
from .call import Call, Unsendable
from .domains import Hosts, normalize, normalize_limits, refuse_wildcard
from .download import Download
from .hop import NO_COOKIES, Hop, method_name, prepare
from .keywords import AllOptions, GetOptions, PostOptions, PutOptions, SchedulerSettings
from .session import Environment, ScheduledSession, check_session, prepare_for_threads, refuse_unknown
from .transfer import Route
from .transport import Transport

# The options of a request that `Scheduler.schedule` takes as they are.
_SCHEDULING = ("priority", "id", "cost", "retry", "delay", "attempt_timeout", "total_timeout")


class RequestScheduler(Scheduler):
    """A `Scheduler` that sends HTTP requests, with each host as a key.

    Args:
        concurrency: How many requests and tasks run at once.
        thread_name_prefix: The start of the names of its threads.
        initializer: A function that each worker thread calls when it starts.
        initargs: The arguments for `initializer`.
        session: A `requests.Session` whose headers, auth, cookies, adapters and other settings apply to every
            request. Without one, no cookie outlives its request.
        dedupe: Whether identical GET and HEAD requests that are in flight together are sent once.
        max_bytes: The largest decoded body that is read into memory, or None for any size.
        settings: The other settings of `Scheduler`. The keys of `limits` are host names. Requests are retried
            three times unless `retry` says otherwise. `default_limit` applies to a host across all its
            scopes.
    """

    default_limit_covers_inner_keys = True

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
        **settings: Unpack[SchedulerSettings],
    ) -> None:
        if session is not None:
            check_session(session)
            prepare_for_threads(session)
        self._max_bytes = math.inf if max_bytes is None else checks.count("max_bytes", max_bytes, least=0)
        limits, retry = settings.pop("limits", None), settings.pop("retry", None)
        super().__init__(concurrency, thread_name_prefix, initializer, initargs, **settings)
        self._given_session = session
        self._own_session: Session | None = None
        self._dedupe = dedupe
        self._hosts, self._transport, self._environment = Hosts(), Transport(), Environment()
        weakref.finalize(self, self._transport.close).atexit = False
        self.configure(limits=limits, retry=retry)

    @property
    def _session(self) -> Session:
        """The user's session, or else one of the class that `requests.get` would use at this moment."""
        if self._given_session is not None:
            return self._given_session
        if type(self._own_session) is not requests.Session:  # requests-cache replaces the class
            session = prepare_for_threads(requests.Session())
            session.cookies = NO_COOKIES
            self._own_session = session
        return self._own_session

    def request(
        self, method: str | bytes, url: str | bytes, **options: Unpack[AllOptions]
    ) -> Future[Response]:
        """Schedule a request, and return a future of its `requests.Response`.

        A final 404 or 500 is a response like any other. Every error of the request, a bad URL included, comes
        from the future.

        Args:
            method: The HTTP method.
            url: The URL.
            options: The keywords of `requests.request`, such as `headers` and `timeout`, and those below.

        Keyword Args:
            priority: A larger number is more urgent.
            id: A name by which `cancel` and `reprioritize` can find the request.
            domain: The key whose limits apply, in place of the URL's host.
            scope: A label for an endpoint or a tenant. The request's key is then `(host, scope)`, which may
                have limits and pauses of its own beside the host's. It is logged and stored, so never use a
                secret.
            cost: How many permits each attempt and each hop spends, as for `schedule`.
            dedupe: Whether it may join an identical request. By default, the scheduler's setting decides.
            dedupe_key: Requests with the same value count as identical, whatever their URL and body. Their
                method and credentials must still be the same.
            retry: A `Retry`, or a number of retries, in place of the scheduler's.
            delay: The seconds to wait before it may be sent.
            attempt_timeout: The most seconds that one attempt may take.
            total_timeout: The most seconds from this call to the outcome.
            to: A path to which a 2xx body is streamed, in place of being read into memory. If the transfer is
                cut, a retry asks for only the rest.
        """
        refuse_unknown(options, AllOptions.__optional_keys__)
        method, to = method_name(method), options.get("to")
        if to is not None:
            if not isinstance(to, (str, os.PathLike, Download)):
                raise checks.wrong_type("to", "a path", to)
            if options.get("stream") or method == "HEAD":
                raise ValueError("to= needs a body to save: it goes with neither stream=True nor HEAD")
            to = to if isinstance(to, Download) else Download(os.path.abspath(to))
        try:
            hop = prepare(self._session, method, url, options)
        except RequestException as error:
            unsendable = Unsendable(method, url, error)
            priority, id = options.get("priority", 0), options.get("id")
            return super().schedule(unsendable, priority, id=id, total_timeout=options.get("total_timeout"))
        return self._send(hop, to, options)

    def _send(self, hop: Hop, download: Download | None, options: Mapping[str, Any]) -> Future[Response]:
        """Schedule a request's task. `options` are the keywords of `request`."""
        route = Route(self._hosts, self._transport, self._environment, self._session, self._max_bytes)
        call = Call(route, hop, download, options)
        if (dedupe := options.get("dedupe")) is None:
            dedupe = self._dedupe or options.get("dedupe_key") is not None
        key = call.key()
        identity = call.identity(key, options) if dedupe else None
        scheduling = {name: options[name] for name in _SCHEDULING if name in options}
        future: Future[Response] = super().schedule(call, key=key, dedupe_key=identity, **scheduling)
        if download is not None:
            future.add_done_callback(download.on_settled)
        LatestRequest.note(future)
        return future

    def get(self, url: str | bytes, params: Any = None, **options: Unpack[GetOptions]) -> Future[Response]:
        """Schedule a GET request.

        Args:
            url: The URL.
            params: What to put into the URL's query.
            options: The keywords of `request`.
        """
        return self.request("GET", url, params=params, **options)

    def head(self, url: str | bytes, **options: Unpack[AllOptions]) -> Future[Response]:
        """Schedule a HEAD request. Redirects are not followed by default.

        Args:
            url: The URL.
            options: The keywords of `request`.
        """
        options.setdefault("allow_redirects", False)
        return self.request("HEAD", url, **options)

    def options(self, url: str | bytes, **options: Unpack[AllOptions]) -> Future[Response]:
        """Schedule an OPTIONS request.

        Args:
            url: The URL.
            options: The keywords of `request`.
        """
        return self.request("OPTIONS", url, **options)

    def post(
        self, url: str | bytes, data: Any = None, json: Any = None, **options: Unpack[PostOptions]
    ) -> Future[Response]:
        """Schedule a POST request.

        Args:
            url: The URL.
            data: The body: a dict for a form, or text, bytes or a file.
            json: An object to send as a JSON body.
            options: The keywords of `request`.
        """
        return self.request("POST", url, data=data, json=json, **options)

    def put(self, url: str | bytes, data: Any = None, **options: Unpack[PutOptions]) -> Future[Response]:
        """Schedule a PUT request.

        Args:
            url: The URL.
            data: The body: a dict for a form, or text, bytes or a file.
            options: The keywords of `request`.
        """
        return self.request("PUT", url, data=data, **options)

    def patch(self, url: str | bytes, data: Any = None, **options: Unpack[PutOptions]) -> Future[Response]:
        """Schedule a PATCH request.

        Args:
            url: The URL.
            data: The body: a dict for a form, or text, bytes or a file.
            options: The keywords of `request`.
        """
        return self.request("PATCH", url, data=data, **options)

    def delete(self, url: str | bytes, **options: Unpack[AllOptions]) -> Future[Response]:
        """Schedule a DELETE request.

        Args:
            url: The URL.
            options: The keywords of `request`.
        """
        return self.request("DELETE", url, **options)

    def as_session(self, priority: Priority = 0) -> Session:
        """Return a Session whose blocking calls go through this scheduler, for libraries that take one.

        Args:
            priority: The priority of all its requests.
        """
        priority = check_priority("priority", priority)

        def send(hop: Hop) -> Response:
            future = self._send(hop, None, {"priority": priority})
            try:
                return future.result()
            except BaseException:
                self.cancel(future)
                raise

        return ScheduledSession(self._session, send, self._environment)

    if not TYPE_CHECKING:  # type checkers are to see the signature of the base class

        def schedule(self, task: Any, priority: Priority = 0, *, key: Hashable = None, **options: Any) -> Any:
            return super().schedule(task, priority, key=normalize(key), **options)

        schedule.__doc__ = Scheduler.schedule.__doc__
        schedule.__signature__ = inspect.signature(Scheduler.schedule)

    def pause(self, *, key: Hashable = None, seconds: float | None = None) -> None:
        refuse_wildcard(key)
        super().pause(key=normalize(key), seconds=seconds)
        self._hosts.pause(normalize(key), seconds)

    def resume(self, *, key: Hashable = None) -> None:
        self._hosts.resume(checks.hashable("key", normalize(key)))
        super().resume(key=normalize(key))

    def configure(self, **changes: Unpack[SettingChanges]) -> None:
        if "limits" in changes:
            changes["limits"] = normalize_limits(changes["limits"])
        checked = check_changes(**changes)
        self._hosts.note_limits(checked.get("limits", {}))
        self._hosts.retry = checked.get("retry", self._hosts.retry)
        super().configure(**changes)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        if wait:
            self._transport.close()
