"""The adapter: a pool for each host and a TLS context for each identity, which a forked child renews."""

import os
import re
import ssl
import threading
import weakref
from collections.abc import Hashable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from requests import PreparedRequest, Response
from requests.adapters import BaseAdapter, HTTPAdapter
from requests.exceptions import SSLError
from requests.structures import CaseInsensitiveDict
from requests.utils import get_encoding_from_headers, select_proxy
from urllib3 import util

from . import connections
from .descriptors import budget
from .domains import MOST_HOSTS

_ORDINARY_URL = re.compile(r"\w+://[^/?#]*(/(?!/)[^#\s]*)(?<!\?)")  # its group is the path with the query
_transports: "weakref.WeakSet[Transport]" = weakref.WeakSet()


def _after_fork() -> None:
    """Drop the parent's pools, since two processes on one connection would read each other's answers."""
    budget.reset()
    for transport in list(_transports):
        transport.start_empty()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _is_stock(adapter: BaseAdapter) -> bool:
    """Whether an adapter differs from a Session's default in nothing but the size of its pools."""
    return (
        type(adapter) is HTTPAdapter
        and not adapter.max_retries.total
        and adapter.max_retries.total is not None
        and adapter.poolmanager.connection_pool_kw.keys() <= {"maxsize", "block"}
        and not adapter.poolmanager.connection_pool_kw.get("block")
        and "send" not in vars(adapter)
    )


def _identity(cert: Any) -> Hashable:
    """The paths and modification times of a client certificate, so that a renewed one is loaded again."""
    paths = (cert,) if isinstance(cert, (str, bytes, os.PathLike)) else tuple(cert or ())
    return tuple(
        (path, os.stat(path).st_mtime_ns if path and os.path.exists(path) else None) for path in paths
    )


class Transport(HTTPAdapter):
    """Takes the place of a session's default adapters, with connections that can be aborted."""

    def __init__(self) -> None:
        super().__init__()
        self.start_empty()
        _transports.add(self)
        budget.measure()

    def start_empty(self) -> None:
        self._lock = threading.Lock()  # it is held to make a pool, so that a TLS context is loaded only once
        self._pools: dict[Hashable, connections.AbortablePool] = {}
        self._context = lru_cache(64)(_load_context)

    def instead_of(self, adapter: BaseAdapter) -> BaseAdapter:
        """The adapter to send through, given the one that the session has for the URL."""
        if _is_stock(adapter) and not connections.are_replaced():
            return self
        connections.use_final_responses(adapter)
        return adapter

    def get_connection_with_tls_context(
        self, request: PreparedRequest, verify: Any, proxies: Any = None, cert: Any = None
    ) -> connections.AbortablePool:
        url = request.url or ""
        proxy = select_proxy(url, proxies) if proxies else None
        owner = connections.current_owner()
        key = (*re.split("[/?#]", url, maxsplit=3)[:3], proxy, verify, cert and _identity(cert), id(owner))
        with self._lock:
            if (pool := self._pools.get(key)) is None:
                if len(self._pools) > MOST_HOSTS:
                    self.close()
                pool = self._pools[key] = self._new_pool(request, verify, proxy, cert)
                connections.make_abortable(pool, owner)
            return pool

    def _new_pool(self, request: PreparedRequest, verify: Any, proxy: str | None, cert: Any) -> Any:
        # An adapter keeps what it has made, so each pool comes from a new one.
        maker = HTTPAdapter(pool_maxsize=1)
        pool: Any = maker.get_connection_with_tls_context(request, verify, {"all": proxy or ""}, cert)
        files = SimpleNamespace(ca_certs=None, ca_cert_dir=None, cert_file=None, key_file=None)
        maker.cert_verify(files, request.url or "", verify, cert)
        if (proxy or "").lower().startswith("https") or util.IS_PYOPENSSL:
            # Each connection makes its own context from these. urllib3 needs them for a proxy's own
            # handshake, and pyOpenSSL does not let urllib3 configure a context that has been used before.
            vars(pool).update(vars(files))
        elif pool.scheme == "https":
            # With the files named too, each connection would load them into the context again.
            pool.ca_certs = pool.ca_cert_dir = pool.cert_file = pool.key_file = None
            pool.cert_reqs = files.cert_reqs
            try:
                pool.conn_kw["ssl_context"] = self._context(_identity(cert), **vars(files))
            except ssl.SSLError as error:
                raise SSLError(error, request=request) from error
        return pool

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """This does nothing, as `_new_pool` has done it once for the pool."""

    def request_url(self, request: PreparedRequest, proxies: Any) -> str:
        """With no proxy and an ordinary path, the base class would only take longer to say the same."""
        match = None if proxies else _ORDINARY_URL.fullmatch(request.url or "")
        return match[1] if match else super().request_url(request, proxies)

    def build_response(self, req: PreparedRequest, resp: Any) -> Response:
        if "set-cookie" in resp.headers or "set-cookie2" in resp.headers:
            return super().build_response(req, resp)
        response = Response()  # what the base class does, without its slow search for cookies
        response.status_code, response.reason, response.raw = resp.status, resp.reason, resp
        response.headers = CaseInsensitiveDict(resp.headers.itermerged())
        response.encoding = get_encoding_from_headers(response.headers)
        response.url, response.request, response.connection = req.url or "", req, self
        return response

    def close(self) -> None:
        """This takes no lock, as a finalizer may call it under the lock."""
        pools, self._pools = self._pools, {}
        for pool in list(pools.values()):
            pool.retire()


def _load_context(
    identity: Hashable, cert_reqs: str, ca_certs: Any, ca_cert_dir: Any, cert_file: Any, key_file: Any
) -> ssl.SSLContext:
    context = util.create_urllib3_context(cert_reqs=util.resolve_cert_reqs(cert_reqs))
    if ca_certs or ca_cert_dir:
        context.load_verify_locations(ca_certs, ca_cert_dir)
    if cert_file:
        context.load_cert_chain(cert_file, key_file)
    # urllib3 sets the protocols again for each new connection. OpenSSL then frees the old list, which another
    # worker may be copying into its handshake. So they are set once here, and the later calls do nothing.
    context.set_alpn_protocols(util.ALPN_PROTOCOLS)
    context.set_alpn_protocols = lambda alpn_protocols: None  # type: ignore[method-assign]
    return context
