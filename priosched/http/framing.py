"""Where a response begins and ends on its connection, in the cases that `http.client` gets wrong."""

from functools import cache
from http.client import CONTINUE, NO_CONTENT, SWITCHING_PROTOCOLS, HTTPResponse, RemoteDisconnected
from typing import Any

from requests.adapters import BaseAdapter
from urllib3 import HTTPConnectionPool, PoolManager


def is_interim(status: int) -> bool:
    """Whether another response to the same request follows one with this status."""
    return 100 <= status < 200 and status != SWITCHING_PROTOCOLS


class _WholeLines:
    """A reader that raises if the connection closes in the middle of a line."""

    def __init__(self, file: Any) -> None:
        self.file = file

    def readline(self, limit: int) -> bytes:
        line: bytes = self.file.readline(limit)
        if line[-1:] != b"\n" and len(line) < limit:
            raise RemoteDisconnected("Remote end closed connection without a whole response")
        return line

    def close(self) -> None:
        self.file.close()


class FinalResponse(HTTPResponse):
    """A response that has all its headers, and leaves nothing on the connection for the next request."""

    def begin(self) -> None:
        file = self.fp
        self.fp = _WholeLines(file)  # type: ignore[assignment]
        try:
            super().begin()
        finally:
            self.fp = self.fp and file
        # After these, the server may send bytes that are not part of any response that we read.
        has_unread_body = self.status == NO_CONTENT and self.getheader("Content-Length", "0") != "0"
        if has_unread_body or self.status == SWITCHING_PROTOCOLS:
            self.will_close = True

    def flush(self) -> None:
        """This does nothing, so that two threads can close the response at once.

        A connection goes back to its pool at the body's last byte, and any thread may then close it. That
        closes this response too, while its reader may be doing the same. `close` calls `flush`, and the
        inherited one would raise ValueError in the slower thread.
        """

    def _read_status(self) -> tuple[str, int, str]:
        """`begin` skips only responses with status 100, so every interim one is reported as that."""
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, CONTINUE if is_interim(status) else status, reason


class _FinalResponsePool(HTTPConnectionPool):
    """A mixin for a pool, whose new connections then use `FinalResponse`."""

    def _new_conn(self) -> Any:
        connection: Any = super()._new_conn()
        connection.response_class = FinalResponse
        return connection


@cache
def _with_final_responses(pool: Any) -> Any:
    if not isinstance(pool, type) or issubclass(pool, _FinalResponsePool):
        return pool
    return type(pool.__name__, (_FinalResponsePool, pool), {})


def use_final_responses(adapter: BaseAdapter) -> None:
    """Make the connections of a user's own `HTTPAdapter` read responses as ours do."""
    of_proxies = list(getattr(adapter, "proxy_manager", {}).values())
    for manager in (getattr(adapter, "poolmanager", None), *of_proxies):
        if isinstance(manager, PoolManager):
            stock = manager.pool_classes_by_scheme
            corrected = {scheme: _with_final_responses(pool) for scheme, pool in stock.items()}
            if corrected != stock:
                manager.pool_classes_by_scheme = corrected
                manager.clear()
