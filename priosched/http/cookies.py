"""The cookies that one request carries. This file uses the private fields of `http.cookiejar.CookieJar`."""

import http.cookiejar
import threading
from http.cookiejar import Cookie, CookieJar
from typing import Any

from requests import PreparedRequest
from requests.cookies import MockRequest, RequestsCookieJar


class _NoCookies(RequestsCookieJar):
    """A jar that keeps nothing of what a server sets."""

    def extract_cookies(self, response: Any, request: Any) -> None:
        pass


NO_COOKIES = _NoCookies()


def cookies_for(jar: CookieJar, request: PreparedRequest) -> list[Cookie]:
    """The cookies of `jar` whose domain fits the request's host, whatever their path.

    A waiting request keeps only these, since a jar may hold the cookies of thousands of hosts.
    """
    private: Any = jar
    if not private._cookies:
        return []
    domains = {"": None}  # a cookie with no domain goes to any host
    for host in http.cookiejar.eff_request_host(MockRequest(request)):  # type: ignore[attr-defined]
        while host:
            domains[host] = domains[f".{host}"] = None
            host = host.partition(".")[2]
    with private._cookies_lock:
        by_path = [names for domain in domains for names in private._cookies.get(domain, {}).values()]
        return [cookie for names in by_path for cookie in names.values()]


def replace_lock(jar: CookieJar) -> None:
    """Give a jar a new lock, in a forked child, where the thread that held the old one does not exist."""
    vars(jar)["_cookies_lock"] = threading.RLock()
