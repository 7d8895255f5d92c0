"""Connections that another thread can abort. This is the one file that uses urllib3's private names.

Only `shutdown` on the raw descriptor wakes a thread in every phase. It is done on a duplicate, which
cannot be closed and reused meanwhile, and which leaves the TLS layer alone.
"""

import errno
import http.client
import os
import queue
import socket
import ssl
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from urllib3 import HTTPConnectionPool, PoolManager
from urllib3.connection import HTTPConnection
from urllib3.exceptions import (
    ConnectTimeoutError,
    LocationParseError,
    NameResolutionError,
    NewConnectionError,
)
from urllib3.util.connection import allowed_gai_family
from urllib3.util.wait import wait_for_write


def _clear_tls_errors() -> None:
    """Python 3.14 leaves a failed write's error in OpenSSL's queue, where the thread's next read finds it.

    A call that is refused empties the queue.
    """
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")


class Wire:
    """One attempt's hold on the connection that it uses. A context manager, on the attempt's thread."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.aborted = False
        self.connected = False  # it began a new connection
        self.sent = False  # a request may have left on one of our connections
        self.owner: object = None  # if set, it shares connections only with wires of the same owner
        self._connection: object = None
        self._descriptor = -1

    def __enter__(self) -> None:
        self._outer, _local.wire = _local.wire, self

    def __exit__(self, *exc_info: object) -> None:
        _local.wire = self._outer
        self.detach(self._connection)
        if self.aborted or exc_info[0] is not None:
            _clear_tls_errors()

    def abort(self) -> None:
        with self.lock:
            self.aborted = True
            if self._connection is not None:
                with suppress(OSError):
                    sock = socket.socket(fileno=self._descriptor)
                    try:
                        sock.shutdown(socket.SHUT_RDWR)
                    finally:
                        sock.detach()

    def attach(self, connection: Any, descriptor: int, sending: bool = False) -> None:
        self.detach(self._connection)
        with self.lock:
            if self.aborted:
                raise ConnectionAbortedError("the request was aborted")
            self._descriptor, self._connection, connection.wire = socket.dup(descriptor), connection, self
            self.sent |= sending

    def detach(self, connection: object) -> bool:
        """From now on no abort reaches the connection. True if one did."""
        with self.lock:
            if connection is None or connection is not self._connection:
                return False
            self._connection = None
            socket.close(self._descriptor)
            return self.aborted


class _Local(threading.local):
    wire: Wire | None = None


_local = _Local()


def current_owner() -> object:
    return _local.wire and _local.wire.owner


def ended_early(raw: Any) -> bool:
    """Whether a body that ends with its connection stopped in the middle of its compressed stream."""
    stream = getattr(getattr(raw, "_decoder", None), "_obj", None)
    return (
        not getattr(stream, "eof", True)
        and raw.length_remaining is None
        and not raw.chunked
        and raw.tell() > 0
    )


class _WholeLines:
    def __init__(self, file: Any) -> None:
        self.file = file

    def readline(self, limit: int) -> bytes:
        line: bytes = self.file.readline(limit)
        if line[-1:] != b"\n" and len(line) < limit:
            raise http.client.RemoteDisconnected("Remote end closed connection without a whole response")
        return line

    def close(self) -> None:
        self.file.close()


class _Response(http.client.HTTPResponse):
    """The stock one takes headers that are cut off for whole, and the result is an empty 200."""

    def begin(self) -> None:
        file = self.fp
        self.fp = _WholeLines(file)  # type: ignore[assignment]
        try:
            super().begin()
        finally:
            self.fp = self.fp and file


class _Connection(HTTPConnection):
    response_class = _Response
    wire: Wire | None = None

    def _new_conn(self) -> socket.socket:
        wire = _local.wire
        if wire is None:
            return super()._new_conn()
        wire.connected = True
        if hasattr(self, "_socks_options"):
            sock = super()._new_conn()
            wire.attach(self, sock.fileno())
            return sock
        try:
            sock = self._connect(wire)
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

    def _connect(self, wire: Wire) -> socket.socket:
        """Try each address. An abort ends only a connect that has begun, so attach comes after."""
        timeout = self.timeout if isinstance(self.timeout, (int, float)) else None
        places = socket.getaddrinfo(
            self._dns_host.strip("[]"), self.port, allowed_gai_family(), socket.SOCK_STREAM
        )
        for left, (family, kind, protocol, _, address) in enumerate(places, 1 - len(places)):
            sock = None
            try:
                sock = socket.socket(family, kind, protocol)
                for option in self.socket_options or ():
                    sock.setsockopt(*option)
                sock.setblocking(False)
                code = errno.ECONNABORTED if wire.aborted else sock.connect_ex(address)
                wire.attach(self, sock.fileno())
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
                if not left:
                    raise
        raise OSError("the host has no address")

    def request(self, *args: Any, **kwargs: Any) -> None:
        wire = _local.wire
        if wire is not None:
            if self.sock is None:
                self.connect()
            wire.attach(self, self.sock.fileno(), sending=True)
        super().request(*args, **kwargs)


class AbortablePool(HTTPConnectionPool):
    retired = False
    owner: object = None

    def _put_conn(self, conn: Any) -> None:
        # It comes back at the body's last byte, and a later abort would kill the next request on it.
        if conn is not None and conn.wire is not None:
            if conn.wire.detach(conn):
                conn.close()
            conn.wire = None
        if self.pool is not None:
            try:
                self.pool.put_nowait(conn)
            except queue.Full:
                if conn is not None:
                    conn.close()
        if self.retired:
            self.retire()

    def retire(self) -> None:
        """Close the idle connections, now and as they come back. Unlike `close`, it fails no request."""
        self.retired = True
        with suppress(queue.Empty):
            while self.pool is not None:
                if (connection := self.pool.get_nowait()) is not None:
                    connection.close()


@cache
def _abortable(pool: Any) -> type:
    """The same names as the stock classes, since error messages show them."""
    if issubclass(pool, AbortablePool):
        return pool  # type: ignore[no-any-return]
    connection = type(pool.ConnectionCls.__name__, (_Connection, pool.ConnectionCls), {})
    return type(pool.__name__, (AbortablePool, pool), {"ConnectionCls": connection})


def make_abortable(manager: PoolManager) -> None:
    # A new dict: the default one is shared by every manager in the process.
    manager.pool_classes_by_scheme = {
        scheme: _abortable(pool) for scheme, pool in manager.pool_classes_by_scheme.items()
    }
