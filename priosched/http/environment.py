"""Settings from the environment: proxies, the CA bundle and netrc."""

import os
from functools import lru_cache
from typing import Any

from requests import Session
from requests.sessions import merge_setting
from requests.utils import get_environ_proxies, get_netrc_auth

from .domains import Origin
from .spec import RequestSpec

_MOST_HOSTS = 4096


def _proxies(origin: Origin, no_proxy: str | None) -> dict[str, str]:
    return get_environ_proxies(f"{origin.scheme}://{origin.with_port}", no_proxy)


def _netrc(origin: Origin) -> tuple[str, str] | None:
    return get_netrc_auth(f"{origin.scheme}://{origin.with_port}")


class Environment:
    """Looks each setting up once, because that would otherwise be a third of a request's CPU time."""

    def __init__(self) -> None:
        self._bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        self._proxies = lru_cache(_MOST_HOSTS)(_proxies)
        self.netrc = lru_cache(_MOST_HOSTS)(_netrc)

    def settings(self, spec: RequestSpec, session: Session) -> dict[str, Any]:
        """The keywords for `send`. As in requests, the call beats the environment, and that the session."""
        proxies, verify = spec.proxies, spec.verify
        if session.trust_env and spec.origin.port:
            proxies = self._proxies(spec.origin, proxies.get("no_proxy")) | proxies
            if verify is True or verify is None:
                verify = self._bundle or verify
        return {
            "timeout": spec.timeout,
            "stream": spec.stream,
            "proxies": merge_setting(proxies, session.proxies) if proxies or session.proxies else {},
            "verify": session.verify if verify is None else verify,
            "cert": spec.cert,
        }
