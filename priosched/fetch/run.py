"""The `fetch` function. It records each URL as a batch job, and downloads it with a `RequestScheduler`."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from .. import checks
from ..batch.local import OnProgress, open_local_batch
from ..http import RequestScheduler
from ..http.descriptors import downloads_that_fit
from ..http.domains import Hosts, normalize_limits
from ..policy import MAX_PAUSE, Limit, LimitOrList, Limits, LimitTable, Retry, check_changes
from ..redaction import logger
from ..scheduler import Scheduler
from .downloads import Downloads
from .folder import Folder, job_id
from .headers import HostHeaders
from .items import Item, ListError, resolve
from .names import LAYOUTS

_LARGEST_ERROR_PAGE = 1 << 20
_LONGEST_TIMEOUT = 2_000_000  # seconds; a socket takes no more milliseconds than fit in 31 bits
_STORE_DESCRIPTORS = 12  # enough for the files that the job store and the limit store keep open


@dataclass(frozen=True)
class FetchResult:
    """The outcome of a `fetch` call.

    Attributes:
        total: How many distinct URLs the list has, together with its rows that cannot be used.
        fetched: How many files this call downloaded. Files from earlier calls are not counted.
        files: For each URL whose file is present, the file's path relative to the output folder.
        errors: For each other URL, the reason why it failed. A row that has no URL of its own is under "line
            N".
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
    layout: Literal["hash", "tree", "flat"] = "hash",
    update: bool = False,
    allow_html: bool = False,
    max_size: int | None = None,
    max_pause: float = MAX_PAUSE,
    max_outage: float | None = None,
    headers: Mapping[str, str] | None = None,
    headers_for: Mapping[str, Mapping[str, str]] | None = None,
    on_progress: OnProgress | None = None,
    observe: Callable[[Scheduler], AbstractContextManager[object]] = nullcontext,
) -> FetchResult:
    """Download each URL whose file is not yet in `out`, the most urgent first.

    Call it again to resume. A file appears only when it is complete, and `fetch` never overwrites a file that
    it did not download. A failed download does not raise, and nor does a row that cannot be used: the result
    reports them.

    Args:
        urls: The URLs, as text or as `Item` objects. To read them from a file, pass `read_list(path)`. A
            repeated URL is fetched once, at its highest priority. Links that differ only in a cloud service's
            signature count as the same URL, also from one call to the next.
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
        layout: How a row with no `path` is named. "hash" gives `host/name-hash.ext`, "tree" gives
            `host/the/url/path`, and "flat" gives the last segment of the URL's path.
        update: Whether to ask again for the finished files, and replace those that have changed on the
            server. Files then get the server's modification time.
        allow_html: Whether to save a web page under a name such as `data.zip`. By default that row fails,
            since the page is usually a sign-in page or an error.
        max_size: The most bytes that a file may have. A larger one fails.
        max_pause: The most seconds for which a host's downloads wait when it throttles them.
        max_outage: The most seconds for which a host's downloads wait when it is down. 0 means no wait. With
            None, it depends on how many files remain: usually a minute for a few, and up to an hour.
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
        ListError: The list cannot be read, none of its rows can be used, or over 100,000 cannot. Nothing was
            downloaded.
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
    silence, max_time = checks.time_limit("timeout", timeout), checks.time_limit("max_time", max_time)
    host_headers = HostHeaders(headers or {}, headers_for or {})
    # Run no more downloads than there are file descriptors for. A download that had to wait for a
    # descriptor would use up its `max_time` while it waited.
    concurrency = min(checks.count("concurrency", concurrency), downloads_that_fit(_STORE_DESCRIPTORS))
    settings = check_changes(retry=retry, max_pause=max_pause, max_outage=max_outage)
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    max_size = None if max_size is None else checks.count("max_size", max_size, least=0)
    usable, unusable = resolve(urls, layout)
    wanted = {job_id(each): each for each in usable}
    origins = {each.origin for each in usable}
    host_headers.check(origins)
    if unusable:
        logger.warning("these rows of the list are skipped:\n%s", ListError([row[:2] for row in unusable]))
    # Each job gets the key that its request will have.
    hosts = Hosts()
    hosts.note_limits(capped)
    keys = {origin: hosts.key(origin, None, past_pause=True) for origin in origins}
    for name in capped.keys() - keys.values():
        logger.warning("no URL in the list has the host %s, so its limit can apply only to redirects", name)
    jobs = ((id, each.priority, keys[each.origin]) for id, each in wanted.items())
    folder = Folder(out)
    all_limits: dict[str, Any] = {"limits": capped, "default_limit": Limit(concurrency=cap)}
    settings["limit_store"] = folder.store if LimitTable(limits=capped).has_rates() else None
    with open_local_batch(folder.store, "fetch", jobs, concurrency, on_progress, **all_limits) as batch:
        http = RequestScheduler(concurrency, "fetch", max_bytes=_LARGEST_ERROR_PAGE, **all_limits, **settings)
        get = partial(http.get, timeout=silence and min(silence, _LONGEST_TIMEOUT), attempt_timeout=max_time)
        downloads = Downloads(get, folder, wanted, host_headers, layout, update, allow_html, max_size)
        with folder.staging_in_use():
            batch.prepare(downloads)
            with observe(http):
                errors = batch.run(http)
            failures = [(each, errors[id]) for id, each in wanted.items() if id in errors]
            report = folder.report(failures, unusable) if wanted else None
    files = {each.url: downloads.path_of(id) for id, each in wanted.items() if id not in errors}
    reasons = {each.url: why for each, why in failures}
    for row in unusable:
        is_free = row.url and row.url not in files and row.url not in reasons
        reasons[row.url if is_free else f"line {row.line}"] = f"line {row.line}: {row.cause}"
    return FetchResult(len(wanted) + len(unusable), len(downloads.fetched), files, reasons, report)


def _with_cap(limits: Limits, cap: int) -> Limits:
    return limits if any(limit.concurrency for limit in limits) else (*limits, Limit(concurrency=cap))
