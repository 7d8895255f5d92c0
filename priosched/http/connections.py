"""Our subclasses of urllib3's pools and connections, and of `http.client`'s response.

They use those libraries' private names, for two purposes. One is to let another thread abort a request. The
other is to find where a response begins and ends, in the cases that `http.client` gets wrong.
"""

import errno
import http.client
import os
import re
import socket
import ssl
import sys
import threading
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from http.client import HTTPMessage
from typing import TYPE_CHECKING, Any

from requests.adapters import BaseAdapter
from urllib3 import HTTPConnectionPool, PoolManager
from urllib3.exceptions import (
    ConnectTimeoutError,
    LocationParseError,
    NameResolutionError,
    NewConnectionError,
)
from urllib3.util.connection import allowed_gai_family
from urllib3.util.wait import wait_for_write

from .descriptors import budget

if TYPE_CHECKING:
    from urllib3.connection import HTTPConnection
else:
    HTTPConnection = object  # vcrpy may have replaced the real class just now, so it is mixed in later

# A header's name, and its value, which goes on in the next line if that begins with a space or a tab.
_HEADER = re.compile(r"^([!-9;-~]+):[ \t]*([^\r\n]*(?:\r?\n[ \t][^\r\n]*)*)", re.MULTILINE)
_current_handle: "ContextVar[AbortHandle | None]" = ContextVar("current_abort_handle", default=None)


def _clear_tls_errors() -> None:
    """Python 3.14 leaves a failed write's error in OpenSSL's queue, where the thread's next read finds it.

    A call that is refused empties the queue.
    """
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")


class AbortHandle:
    """Lets another thread abort one attempt. The attempt uses it as a context manager, on its own thread.

    Only `shutdown` on the raw descriptor wakes a thread in every phase. It leaves the TLS layer alone.
    The descriptor must not be closed and reused meanwhile, so the handle has a file on the socket. While the
    connection is being made it has a duplicate instead, because TLS then replaces the socket object.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.aborted = False
        self.connected = False  # whether the attempt has begun to open a connection
        self.sent = False  # whether a request may have left on one of our connections
        self.owner: object = None  # if this is set, only attempts with the same owner share connections
        self._connection: object = None
        self.descriptors = 0  # how many its socket takes just now
        self._file: Any = None  # or the duplicate

    def __enter__(self) -> None:
        self._token = _current_handle.set(self)

    def __exit__(self, *exc_info: object) -> None:
        _current_handle.reset(self._token)
        self.detach(self._connection)
        if self.aborted or exc_info[0] is not None:
            _clear_tls_errors()

    def abort(self) -> None:
        with self.lock:
            self.aborted = True
            if self._connection is not None:
                with suppress(OSError):
                    sock = socket.socket(fileno=self._file.fileno())
                    try:
                        sock.shutdown(socket.SHUT_RDWR)
                    finally:
                        sock.detach()

    def raise_if_aborted(self) -> None:
        if self.aborted:
            raise CancelledError

    def attach(self, connection: Any, sock: socket.socket, sending: bool = False) -> None:
        self.detach(self._connection)
        with self.lock:
            if self.aborted:
                raise ConnectionAbortedError("the request was aborted")
            self._file, self.descriptors = (sock.makefile("rb", 0), 1) if sending else (sock.dup(), 2)
            self._connection, connection.handle = connection, self
            self.sent |= sending

    def detach(self, connection: object) -> bool:
        """Put the connection out of reach of any later abort. True if an abort has reached it already."""
        with self.lock:
            if connection is None or connection is not self._connection:
                return False
            self._connection, self.descriptors = None, 0
            self._file.close()
            return self.aborted


def current_owner() -> object:
    handle = _current_handle.get()
    return handle and handle.owner


def is_interim(status: int) -> bool:
    """Whether another response to the same request follows one with this status."""
    return 100 <= status < 200 and status != 101  # which switches to another protocol


def _read_headers(file: Any) -> HTTPMessage:
    """Read the headers. `http.client` would not notice a cut, and would parse them slowly, as an email."""
    lines = http.client._read_headers(file)  # type: ignore[attr-defined]
    if not lines[-1]:
        raise http.client.RemoteDisconnected("Remote end closed connection without a whole response")
    headers = HTTPMessage()
    for name, value in _HEADER.findall(b"".join(lines).decode("latin-1")):
        headers.set_raw(name, value)
    return headers


class _FinalResponse(http.client.HTTPResponse):
    """A response that has all its headers, and leaves nothing on the connection for the next request."""

    def begin(self) -> None:
        """Read the status and the headers of the final response, and work out where its body ends."""
        while True:
            version, status, reason = self._read_status()  # type: ignore[attr-defined]
            self.headers = self.msg = headers = _read_headers(self.fp)
            if not is_interim(status):
                break
        if not version.startswith(("HTTP/1.", "HTTP/0.9")):
            raise http.client.UnknownProtocol(version)
        if self.debuglevel > 0:
            print(*(f"header: {name}: {value}" for name, value in headers.items()), sep="\n")
        self.code, self.status, self.reason = status, status, reason.strip()
        self.version = 10 if version in ("HTTP/1.0", "HTTP/0.9") else 11
        self.chunked = headers.get("Transfer-Encoding", "").lower() == "chunked"
        self.length = self.chunk_left = None
        stated = headers.get("Content-Length", "")
        if status < 200 or status in (204, 304) or self._method == "HEAD":  # type: ignore[attr-defined]
            self.length = 0
        elif not self.chunked:
            with suppress(ValueError):
                self.length = int(stated) if int(stated) >= 0 else None
        says_close = self._check_close()  # type: ignore[attr-defined]
        ends_with_connection = self.length is None and not self.chunked
        # After these, the server may send bytes that are not part of any response that we read.
        has_unread_bytes = status == 101 or (status == 204 and stated not in ("", "0"))
        self.will_close = says_close or ends_with_connection or has_unread_bytes

    def flush(self) -> None:
        """This does nothing, so that two threads can close the response at once.

        A connection goes back to its pool at the body's last byte, and any thread may then close it. That
        closes this response too, while its reader may be doing the same. `close` calls `flush`, and the
        inherited one would raise ValueError in the slower thread.
        """


class _Connection(HTTPConnection):
    """A connection that attaches its socket to the calling attempt's `AbortHandle`."""

    response_class = _FinalResponse
    handle: AbortHandle | None = None
    _body_bytes = 0
    _body_overran = False  # the server will take the surplus for another request, and answer it

    def is_reusable(self) -> bool:
        """Whether this idle connection is open, and has nothing to read that could pass for an answer."""
        try:
            return self.is_connected and not (isinstance(self.sock, ssl.SSLSocket) and self.sock.pending())
        except (OSError, ValueError, TypeError, AttributeError):  # another thread has just closed it
            return False

    def _new_conn(self) -> socket.socket:
        handle = _current_handle.get()
        if handle is None:
            return super()._new_conn()
        handle.connected = True
        if hasattr(self, "_socks_options"):
            sock = super()._new_conn()
            handle.attach(self, sock)
            return sock
        try:
            sock = self._connect(handle)
        except UnicodeError:
            raise LocationParseError(f"{self.host!r}, label empty or too long") from None
        except socket.gaierror as error:
            raise NameResolutionError(self.host, self, error) from error
        except TimeoutError as error:
            raise ConnectTimeoutError(self, f"no connection to {self.host} in {self.timeout} s") from error
        except OSError as error:
            raise NewConnectionError(self, f"Failed to establish a new connection: {error}") from error
        sys.audit("http.client.connect", self, self.host, self.port)
        return sock

    def _connect(self, handle: AbortHandle) -> socket.socket:
        """Try each address. A socket is attached once its connect has begun, since only then can it abort."""
        timeout = self.timeout if isinstance(self.timeout, (int, float)) else None
        host = self._dns_host.strip("[]")
        places = socket.getaddrinfo(host, self.port, allowed_gai_family(), socket.SOCK_STREAM)
        for number, (family, kind, protocol, _, address) in enumerate(places, 1):
            sock = None
            try:
                sock = socket.socket(family, kind, protocol)
                for option in self.socket_options or ():
                    sock.setsockopt(*option)
                sock.setblocking(False)
                code = errno.ECONNABORTED if handle.aborted else sock.connect_ex(address)
                handle.attach(self, sock)
                if code in (errno.EINPROGRESS, errno.EWOULDBLOCK):
                    if not wait_for_write(sock, timeout):
                        raise TimeoutError("timed out")
                    code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if code:
                    raise OSError(code, os.strerror(code))
                sock.settimeout(timeout)
                return sock
            except OSError:
                if sock is not None:
                    sock.close()
                if number == len(places):
                    raise
        raise OSError("the host has no address")

    def request(self, *args: Any, **kwargs: Any) -> None:
        handle = _current_handle.get()
        if handle is not None:
            if self.sock is None:
                self.connect()
            handle.attach(self, self.sock, sending=True)
        super().request(*args, **kwargs)
        declared = (kwargs.get("headers") or {}).get("Content-Length")
        self._body_overran = declared is not None and declared != str(self._body_bytes)

    def endheaders(self, *args: Any, **kwargs: Any) -> None:
        super().endheaders(*args, **kwargs)
        self._body_bytes = 0

    def send(self, data: Any) -> None:
        self._body_bytes += len(data)
        super().send(data)


class AbortablePool(HTTPConnectionPool):
    """The connections to one host. The descriptor budget counts the idle ones, and may close them."""

    idle: list[_Connection]  # the most recently used last; the budget may have closed some of them
    owner: object  # the pool keeps its owner alive, since the owner's id is a part of the pool's key
    retired = False

    def _get_conn(self, timeout: float | None = None) -> Any:
        while True:
            try:
                connection = self.idle.pop()
            except IndexError:
                return self._new_conn()
            if budget.take_idle(connection):
                if connection.is_reusable():
                    return connection
                connection.close()

    def _put_conn(self, conn: Any) -> None:
        if conn is None:
            return
        # The connection comes back at the body's last byte. A later abort would end the next request on it.
        aborted = conn.handle is not None and conn.handle.detach(conn)
        conn.handle = None
        if aborted or conn._body_overran or conn.sock is None:
            conn.close()
            return
        budget.add_idle(conn)
        self.idle.append(conn)
        if self.retired:
            self.retire()

    def retire(self) -> None:
        """Close the idle connections, now and as they come back. Unlike `close`, it fails no request."""
        self.retired = True
        for connection in self.idle.copy():
            budget.close_idle(connection)


@cache
def _mixed(mixin: type, base: Any) -> Any:
    """Return a subclass of `base` that has the mixin. It keeps its name, which error messages show."""
    if not isinstance(base, type) or issubclass(base, mixin):
        return base
    return type(base.__name__, (mixin, base), {})


def make_abortable(pool: Any, owner: object) -> None:
    """Turn a new pool of urllib3's into an `AbortablePool`."""
    pool.__class__ = _mixed(AbortablePool, pool.__class__)
    pool.ConnectionCls, pool.idle, pool.owner = _mixed(_Connection, pool.ConnectionCls), [], owner


class _FinalResponsePool(HTTPConnectionPool):
    """A mixin for a pool, whose new connections then use `_FinalResponse`."""

    def _new_conn(self) -> Any:
        connection: Any = super()._new_conn()
        connection.response_class = _FinalResponse
        return connection


def use_final_responses(adapter: BaseAdapter) -> None:
    """Make the connections of a user's own `HTTPAdapter` read responses as ours do."""
    of_proxies = list(getattr(adapter, "proxy_manager", {}).values())
    for manager in (getattr(adapter, "poolmanager", None), *of_proxies):
        if isinstance(manager, PoolManager):
            stock = manager.pool_classes_by_scheme
            corrected = {scheme: _mixed(_FinalResponsePool, pool) for scheme, pool in stock.items()}
            if corrected != stock:
                manager.pool_classes_by_scheme = corrected
                manager.clear()


def are_replaced() -> bool:
    """Whether a library such as vcrpy has put its own connection class into urllib3's pools."""
    return HTTPConnectionPool.ConnectionCls.__module__ != "urllib3.connection"
