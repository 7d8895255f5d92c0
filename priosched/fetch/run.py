"""`fetch`: the batch store's jobs, driven through a request scheduler."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import requests

from .. import checks
from ..batch.intake import take_in
from ..batch.plan import OnProgress, logger, stopping_on_error, tell
from ..batch.rows import DONE, FAILED, Row, decode, encode
from ..batch.sqlite.driver import Driver
from ..batch.sqlite.store import Records
from ..batch.values import Job
from ..errors import RetryAfter, TaskTimeout
from ..http import RequestScheduler
from ..http.body import is_gzip_name
from ..http.descriptors import downloads_that_fit
from ..http.domains import Domains, Origin, normal_limits
from ..policy import Limit, Retry, check_changes
from ..scheduler import Scheduler
from .folder import Folder
from .headers import HostHeaders
from .items import Item, Wanted, resolve

_LARGEST_ERROR_PAGE = 1 << 20


@dataclass(frozen=True)
class FetchResult:
    total: int  # distinct URLs
    fetched: int  # by this call
    files: dict[str, str]  # for each URL whose file is there, its path in the output folder
    errors: dict[str, str]  # for each other URL, why not
    report: Path | None  # the list of failures, if there were any


def fetch(
    urls: Iterable[Item | str],
    out: str | os.PathLike[str],
    *,
    concurrency: int = 16,
    per_host: int = 6,
    limits: Mapping[str, Limit] | None = None,
    retry: Retry | int = 3,
    timeout: float | None = None,
    max_time: float | None = None,
    headers: Mapping[str, str] | None = None,
    headers_for: Mapping[str, Mapping[str, str]] | None = None,
    on_progress: OnProgress | None = None,
    observe: Callable[[Scheduler], AbstractContextManager[object]] = nullcontext,
) -> FetchResult:
    """Fetch each URL whose file is not yet in `out`. `observe(scheduler)` is entered around the work."""
    if isinstance(urls, (str, bytes, os.PathLike)):
        raise TypeError("urls must be an iterable of URLs or Items: for a file, pass read_list(path)")
    cap = checks.count("per_host", per_host)
    capped = {
        host: replace(limit, concurrency=limit.concurrency or cap)
        for host, limit in check_changes(limits=limits)["limits"].items()
        if limit is not None
    }
    options = {
        "timeout": checks.time_limit("timeout", timeout),
        "attempt_timeout": checks.time_limit("max_time", max_time),
    }
    host_headers = HostHeaders(headers or {}, headers_for or {})
    # A transfer that waited for descriptors would use up its `max_time` meanwhile.
    concurrency = min(checks.count("concurrency", concurrency), downloads_that_fit())
    http = RequestScheduler(
        concurrency, "fetch", limits=capped, default_limit=Limit(concurrency=cap), retry=retry,
        max_bytes=_LARGEST_ERROR_PAGE,
    )  # fmt: skip
    wanted = {_job_id(each): each for each in resolve(urls)}
    host_headers.check(each.url for each in wanted.values())
    folder = Folder(out)
    with Records(folder.store, "fetch") as records:
        with take_in(_jobs(wanted, normal_limits(capped))) as jobs:
            records.enter(jobs)
        records.forget(lambda id: not folder.has(id.rpartition(" ")[0]))
        folder.clear_staging()
        try:
            folder.staging.mkdir(exist_ok=True)
            fetcher = _Fetcher(
                http, min(cap, concurrency), folder, wanted, host_headers, options, records, on_progress
            )
            before = fetcher.completed
            tell(on_progress, len(wanted), before, 0)
            with observe(http), stopping_on_error(http):
                fetcher.run()
                result = records.result()
                errors = result.errors | dict.fromkeys(result.skipped, "it was cancelled")
                failures = [(each, errors[id]) for id, each in wanted.items() if id in errors]
                report = folder.report(failures) if wanted else None
        finally:
            folder.clear_staging()
    files = {each.url: each.path for id, each in wanted.items() if id not in errors}
    return FetchResult(len(wanted), len(files) - before, files, {w.url: why for w, why in failures}, report)


def _jobs(wanted: dict[str, Wanted], limited: Mapping[Hashable, object]) -> Iterator[Job]:
    """Each under the key that its request will have."""
    domains, unused = Domains(limited), set(limited)
    for id, each in wanted.items():
        unused.discard(key := domains.key(Origin.of(each.url), past_pause=True))
        yield Job(id, priority=each.priority, key=key)
    for name in unused:
        logger.warning("no URL in the list has the host %s, so its limit can apply only to redirects", name)


def _job_id(wanted: Wanted) -> str:
    """It shows in `priosched status`, so it has the path and not the URL."""
    return f"{wanted.path} {hashlib.sha256(wanted.url.encode()).hexdigest()[:16]}"


def _reason(error: BaseException) -> str:
    """In a few words, and with no part of a URL."""
    response = getattr(error, "response", None)
    if response is not None and response.status_code >= 400:
        return f"HTTP {response.status_code}"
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


class _Fetcher(Driver):
    """A file is recorded first and put in place second. So one that has no record is not ours."""

    window = 3000

    def __init__(
        self,
        http: RequestScheduler,
        per_host: int,
        folder: Folder,
        wanted: dict[str, Wanted],
        headers: HostHeaders,
        options: dict[str, Any],
        records: Records,
        on_progress: OnProgress | None,
    ) -> None:
        super().__init__(records, http, len(wanted), on_progress)
        self.http, self.folder, self.wanted, self.options = http, folder, wanted, options
        self.per_host, self.headers = per_host, headers

    def at_once(self, key: Hashable) -> int:
        return self.per_host

    def schedule(self, number: int, row: Row) -> Future[Any]:
        wanted = self.wanted[decode(row.id)]
        try:
            self.folder.check_free(wanted.path)
        except OSError as error:
            refused: Future[Any] = Future()
            refused.set_exception(error)
            return refused
        return self.http.get(
            wanted.url,
            priority=wanted.priority,
            id=decode(row.id),
            to=self._staged(number, wanted),
            headers=self.headers.for_url(wanted.url),
            **self.options,
        )

    def _staged(self, number: int, wanted: Wanted) -> str:
        """A gzip file's name keeps its ending, by which the request knows to leave the file packed."""
        return os.path.join(self.folder.staging, f"{number}.gz" if is_gzip_name(wanted.path) else str(number))

    def settled(self, number: int, row: Row, future: Future[Any]) -> None:
        error = future.exception()
        why = _reason(error) if error is not None else self._keep(number, row, future.result())
        if why is not None:
            self.records.record((number, FAILED, None, encode(why)))
        self.count(DONE if why is None else FAILED)

    def _keep(self, number: int, row: Row, response: requests.Response) -> str | None:
        wanted = self.wanted[decode(row.id)]
        # A 202 means that the file is not ready, and a 206 that this is only a part of it.
        unfinished = (202,) if "Range" in self.headers.for_url(wanted.url) else (202, 206)
        if not 200 <= response.status_code < 300 or response.status_code in unfinished:
            return f"HTTP {response.status_code}"
        try:
            full = self.folder.check_free(wanted.path)
            self.records.record((number, DONE, None, "null"))
            self.folder.place(self._staged(number, wanted), full)
        except OSError as error:
            with suppress(OSError):
                os.unlink(self._staged(number, wanted))
            return _reason(error)
        return None
