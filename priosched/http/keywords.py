"""The keywords of `RequestScheduler` and of its methods, for type checkers and editors.

A method's own parameters cannot also be among its typed keywords, so the verbs have several sets.
"""

import os
from collections.abc import Callable, Hashable, Mapping
from http.cookiejar import CookieJar
from typing import Any, TypedDict

from requests import PreparedRequest
from urllib3 import Timeout

from ..limits.cost import CostArgument
from ..policy import ChangeableSettings, OnFull, Priority, Retry
from ..stores import Location
from .download import Download


class SchedulerSettings(ChangeableSettings, total=False):
    """The keywords that `RequestScheduler` passes on to `Scheduler`."""

    max_workers: int | None
    limit_store: Location | None
    on_full: OnFull
    aging: float
    fair: bool
    max_abandoned: int


class _EveryVerb(TypedDict, total=False):
    """The keywords of `RequestScheduler.request`, apart from `params`, `data` and `json`."""

    headers: Mapping[str, str | bytes | None] | None
    cookies: CookieJar | Mapping[str, str] | None
    files: Any
    auth: tuple[str | bytes, str | bytes] | Callable[[PreparedRequest], PreparedRequest] | None
    timeout: float | tuple[float | None, float | None] | Timeout | None
    allow_redirects: bool
    proxies: Mapping[str, str | None] | None
    hooks: Mapping[str, Any] | None
    stream: bool | None
    verify: bool | str | None
    cert: str | tuple[str, str] | None

    priority: Priority
    id: Hashable
    domain: Hashable
    scope: Hashable
    cost: CostArgument
    dedupe: bool | None
    dedupe_key: Hashable
    retry: Retry | int | None
    delay: float
    attempt_timeout: float | None
    total_timeout: float | None
    to: str | os.PathLike[str] | Download | None


class GetOptions(_EveryVerb, total=False):
    """The keywords of `get`."""

    data: Any
    json: Any


class PostOptions(_EveryVerb, total=False):
    """The keywords of `post`."""

    params: Any


class PutOptions(PostOptions, total=False):
    """The keywords of `put` and `patch`."""

    json: Any


class AllOptions(PutOptions, total=False):
    """The keywords of `request`, and of the verbs whose only parameter is the URL."""

    data: Any
