"""The `fetch` function. It records each URL as a batch job, and downloads it with a `RequestScheduler`."""

import hashlib
import logging
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import checks
from ..batch.local import OnProgress, open_local_batch
from ..batch.values import Job
from ..errors import RetryAfter, TaskTimeout
from ..http import RequestScheduler
from ..http.body import is_gzip_name
from ..http.descriptors import downloads_that_fit
from ..http.domains import Domains, Origin, normalize_limits
from ..policy import (
    MAX_OUTAGE,
    MAX_PAUSE,
    Limit,
    LimitOrList,
    Limits,
    LimitTable,
    Retry,
    check_changes,
)
from ..rules.feedback import RefusedTooLong
from ..scheduler import Scheduler
from .folder import Folder
from .headers import HostHeaders
from .items import Item, Wanted, resolve

_LARGEST_ERROR_PAGE = 1 << 20
_MAX_SCHEDULED = 3000  # roughly how many requests are handed to the scheduler at a time

logger = logging.getLogger("priosched")


@dataclass(frozen=True)
class FetchResult:
    """The outcome of a `fetch` call.

    Attributes:
        total: How many distinct URLs the list has.
        fetched: How many files this call downloaded. Files from earlier calls are not counted.
        files: For each URL whose file is present, the file's path relative to the output folder.
        errors: For each other URL, the reason why it failed.
        report: The path of the CSV file that lists the failures, or None if there were none.
    """

    total: int
    fetched: int
    files: dict[str, str]
    errors: dict[str, str]
    report: Path | None


def fetch(
    urls: Iterable[Item | str],
    out: str | os.PathLike[str],
    *,
    concurrency: int = 16,
    per_host: int = 6,
    limits: Mapping[str, LimitOrList] | None = None,
    retry: Retry | int = 3,
    timeout: float | None = None,
    max_time: float | None = None,
    max_pause: float = MAX_PAUSE,
    max_outage: float = MAX_OUTAGE,
    headers: Mapping[str, str] | None = None,
    headers_for: Mapping[str, Mapping[str, str]] | None = None,
    on_progress: OnProgress | None = None,
    observe: Callable[[Scheduler], AbstractContextManager[object]] = nullcontext,
) -> FetchResult:
    """Download each URL whose file is not yet in `out`, the most urgent first.

    Call it again to resume. A file appears only when it is complete, and `fetch` never overwrites a file that
    it did not download. A failed download does not raise: the result reports it.

    Args:
        urls: The URLs, as text or as `Item` objects. To read them from a file, pass `read_list(path)`. A
            repeated URL is fetched once, at its highest priority.
        out: The output folder. It is created if it does not exist.
        concurrency: How many downloads run at once. Fewer run if the limit on open files is too low.
        per_host: How many downloads run at once from one host.
        limits: A `Limit`, or a list of them, for each host that it names. A host whose limits set no
            `concurrency` uses `per_host`. Spending is recorded in the output folder, so a second call gets no
            fresh quota.
        retry: How a failed request is retried: a `Retry`, or a number of retries.
        timeout: How many seconds of silence from the server end an attempt. The default is 10 to connect, and
            then 60.
        max_time: How many seconds one attempt may take in all. None means no limit.
        max_pause: The most seconds for which a host's downloads wait when it throttles them.
        max_outage: The most seconds for which a host's downloads wait when it is down.
        headers: Headers to send with every URL. If the list has several hosts, only `User-Agent`, `Referer`,
            `Range` and the `Accept` headers are allowed, so that credentials do not reach the wrong host.
        headers_for: Headers for each host that it names. The name "*" means every host.
        on_progress: It is called with a `BatchProgress` before the first download and after each one. An
            exception from it is logged.
        observe: It is called with the scheduler, and returns a context manager inside which the downloads
            run. Use it to attach `trace` or `Progress`.

    Returns:
        The files that are present, and the reason for each failure.

    Raises:
        ListError: The list has invalid rows. Nothing was downloaded.
        OSError: The output folder cannot be created or written.
        StoreError: The record of finished downloads cannot be opened or written.
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, or a header is not allowed.
    """
    if isinstance(urls, (str, bytes, os.PathLike)):
        raise TypeError("urls must be an iterable of URLs or Items: for a file, pass read_list(path)")
    cap = checks.count("per_host", per_host)
    given = check_changes(limits=normalize_limits(limits))["limits"]
    capped = {host: _with_cap(its, cap) for host, its in given.items() if its is not None}
    if any(limit.unit for its in capped.values() for limit in its):
        raise ValueError("the limits of fetch count downloads, so they cannot have a unit")
    options = {
        "timeout": checks.time_limit("timeout", timeout),
        "attempt_timeout": checks.time_limit("max_time", max_time),
    }
    host_headers = HostHeaders(headers or {}, headers_for or {})
    # Run no more downloads than there are file descriptors for. A download that had to wait for a
    # descriptor would use up its `max_time` while it waited.
    concurrency = min(checks.count("concurrency", concurrency), downloads_that_fit())
    settings = check_changes(retry=retry, max_pause=max_pause, max_outage=max_outage)
    wanted = {_job_id(each): each for each in resolve(urls)}
    host_headers.check(each.url for each in wanted.values())
    folder = Folder(out)
    limit_store = folder.store if LimitTable(limits=capped).has_rates() else None
    with open_local_batch(
        folder.store, "fetch", _jobs(wanted, capped), concurrency=concurrency, limits=capped,
        default_limit=Limit(concurrency=cap), window=_MAX_SCHEDULED, on_progress=on_progress,
    ) as batch:  # fmt: skip
        http = RequestScheduler(
            concurrency, "fetch", limits=capped, default_limit=Limit(concurrency=cap), limit_store=limit_store,
            max_bytes=_LARGEST_ERROR_PAGE, **settings,
        )  # fmt: skip
        batch.forget(lambda id: not folder.has(id.rpartition(" ")[0]))
        folder.clear_staging()
        try:
            folder.staging.mkdir(exist_ok=True)
            before = batch.report_stored()
            with observe(http):
                result = batch.run(http, _Downloads(http, folder, wanted, host_headers, options))
            errors = result.errors | dict.fromkeys(result.skipped, "it was cancelled")
            failures = [(each, errors[id]) for id, each in wanted.items() if id in errors]
            report = folder.report(failures) if wanted else None
        finally:
            folder.clear_staging()
    files = {each.url: each.path for id, each in wanted.items() if id not in errors}
    return FetchResult(
        len(wanted), len(files) - before.completed, files, {w.url: why for w, why in failures}, report
    )


def _with_cap(limits: Limits, cap: int) -> Limits:
    return limits if any(limit.concurrency for limit in limits) else (*limits, Limit(concurrency=cap))


def _jobs(wanted: dict[str, Wanted], limited: Mapping[Hashable, object]) -> Iterator[Job]:
    """Yield a job for each URL, with the key that its request will have. Then warn about unused limits."""
    domains, unused = Domains(limited), set(limited)
    for id, each in wanted.items():
        unused.discard(key := domains.key(Origin.of(each.url), None, past_pause=True))
        yield Job(id, priority=each.priority, key=key)
    for name in unused:
        logger.warning("no URL in the list has the host %s, so its limit can apply only to redirects", name)


def _job_id(wanted: Wanted) -> str:
    """Return the job's id: its path and a hash of its URL.

    The id does not contain the URL itself, because `priosched status` prints ids and a URL may hold a secret.
    """
    return f"{wanted.path} {hashlib.sha256(wanted.url.encode()).hexdigest()[:16]}"


def _reason(error: BaseException) -> str:
    """Describe an error in a few words. The text contains no part of a URL, which may hold a secret."""
    response = getattr(error, "response", None)
    if response is not None and response.status_code >= 400:
        return f"HTTP {response.status_code}"
    if isinstance(error, RefusedTooLong):
        return str(error)
    if isinstance(error, (RetryAfter, TaskTimeout)):
        return (
            f"the host says to {error}"
            if isinstance(error, RetryAfter)
            else "it took longer than the time limit"
        )
    cause: BaseException | None = error
    while cause is not None and not getattr(cause, "strerror", None):
        cause = cause.__cause__ or cause.__context__
    name = type(error).__name__
    return name if cause is None else f"{name}: {cause.strerror}"  # type: ignore[attr-defined]


@dataclass
class _Downloads:
    """Starts each job's download, and moves the finished file into the output folder.

    A file is downloaded into the staging folder, then its success is recorded, and only then is it moved.
    Because of this order, a file in the output folder that has no record was not written by `fetch`.
    """

    http: RequestScheduler
    folder: Folder
    wanted: dict[str, Wanted]
    headers: HostHeaders
    options: dict[str, Any]

    def schedule(self, id: str, number: int) -> Future[Any]:
        wanted = self.wanted[id]
        try:
            self.folder.check_free(wanted.path)
        except OSError as error:
            refused: Future[Any] = Future()
            refused.set_exception(error)
            return refused
        headers, staged = self.headers.for_url(wanted.url), self._staged(number, wanted)
        return self.http.get(
            wanted.url, priority=wanted.priority, id=id, to=staged, headers=headers, **self.options
        )

    def _staged(self, number: int, wanted: Wanted) -> str:
        """Return the path in the staging folder for a download.

        A gzip file's path ends in `.gz`, because that ending tells the request not to decompress the file.
        """
        return os.path.join(self.folder.staging, f"{number}.gz" if is_gzip_name(wanted.path) else str(number))

    def finish(
        self, id: str, number: int, future: Future[Any], record_success: Callable[[], bool]
    ) -> str | None:
        """Record a successful download and move its file. Return why it failed, or None if it did not."""
        if (error := future.exception()) is not None:
            return _reason(error)
        wanted, status = self.wanted[id], future.result().status_code
        # A 202 means that the file is not ready, and a 206 that this is only a part of it.
        is_unfinished = status == 202 or (status == 206 and "Range" not in self.headers.for_url(wanted.url))
        if not 200 <= status < 300 or is_unfinished:
            return f"HTTP {status}"
        staged = self._staged(number, wanted)
        try:
            full = self.folder.check_free(wanted.path)
            if record_success():
                self.folder.place(staged, full)
        except OSError as fault:
            with suppress(OSError):
                os.unlink(staged)
            return _reason(fault)
        return None
