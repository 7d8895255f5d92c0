"""A store's URL and its options, and errors that do not show its password.

asyncpg knows only some of the options that psql accepts. Each of the others is either carried out here or
refused by name, so that none is dropped in silence.
"""

import os
import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode

import asyncpg

from ... import checks
from ...errors import StoreError
from ..format import VERSION

# Options that asyncpg lacks, each with the values that ask for no more than asyncpg does anyway.
_SUPPORTED_VALUES: dict[str, tuple[str, ...]] = {
    "channel_binding": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "hostaddr": (),
    "load_balance_hosts": ("disable",),
    "replication": ("0", "false", "no", "off"),
    "require_auth": (),
    "requirepeer": (),
    "sslcertmode": ("allow",),
    "sslcompression": ("0",),
    "sslcrldir": (),
    "sslsni": ("1",),
}
_OPTION_ADVICE = {
    "channel_binding": " To be sure of the server, replace it with sslmode=verify-full&sslrootcert=system."
}
# psql takes an option from its variable if the URL does not have it. asyncpg reads the others itself.
_VARIABLES = {
    name: f"PG{name.replace('_', '').upper()}"
    for name in (*_SUPPORTED_VALUES, "options", "requiressl", "sslmode", "sslrootcert")
} | {"application_name": "PGAPPNAME", "connect_timeout": "PGCONNECT_TIMEOUT"}
_TCP_OPTIONS = {
    "keepalives_count": "TCP_KEEPCNT",
    "keepalives_idle": "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}


def _supported_options(given: dict[str, str]) -> dict[str, str]:
    """Add the options from the environment, and refuse or leave out those that asyncpg lacks."""
    inherited = {name: os.environ.get(variable, "") for name, variable in _VARIABLES.items()}
    options = {name: value for name, value in (inherited | given).items() if value}
    for name, supported in _SUPPORTED_VALUES.items():
        if name in options and (value := options.pop(name)) not in supported:
            source = "the store's URL" if name in given else _VARIABLES[name]
            raise ValueError(
                f"{name}={value}, from {source}, is not supported by the PostgreSQL driver that "
                f"priosched uses.{_OPTION_ADVICE.get(name, '')}"
            )
    options.pop("client_encoding", None)  # asyncpg always uses UTF-8, and hands us text
    options.setdefault("application_name", options.pop("fallback_application_name", f"priosched-{VERSION}"))
    _translate_tls(options)
    return options


def _pop_number(options: dict[str, str], name: str, default: int) -> int:
    try:
        return int(options.pop(name, default))
    except ValueError:
        raise ValueError(f"{name}, in the store's URL, must be a whole number") from None


def _pop_tcp(options: dict[str, str]) -> list[tuple[int, int, int]]:
    """The arguments of each `setsockopt` for a TCP connection."""
    settings = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(_pop_number(options, "keepalives", 1) != 0))]
    for name, constant in _TCP_OPTIONS.items():
        # As in psql, 0 is the system's default, and a system that lacks the option ignores it.
        if (value := _pop_number(options, name, 0)) > 0 and hasattr(socket, constant):
            settings.append((socket.IPPROTO_TCP, getattr(socket, constant), value))
    return settings


def _translate_tls(options: dict[str, str]) -> None:
    if options.get("ssl") == "true":
        del options["ssl"]
        options["requiressl"] = "1"
    if options.pop("requiressl", None) == "1" and not options.get("sslmode", "").startswith("verify"):
        options["sslmode"] = "require"
    if options.get("sslrootcert") == "system":
        if options.setdefault("sslmode", "verify-full") != "verify-full":
            raise ValueError("sslrootcert=system, in the store's URL, needs sslmode=verify-full")
        if not (bundle := ssl.get_default_verify_paths().cafile):
            raise ValueError("sslrootcert=system, in the store's URL, found no CA file: give a file's path")
        options["sslrootcert"] = bundle


DRIVER_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)


# By SQLSTATE.
_ADVICE = {
    "42501": ". The user needs the privileges CREATE and TEMPORARY on the database, "
    "and all on the schema priosched",
    "57014": ". If the server's statement_timeout is the cause, raise it for this user",
}


class Address:
    """A checked `postgresql://` URL. Its `repr` has no password."""

    def __init__(self, url: str) -> None:
        base, _, query = url.partition("?")
        login, _, host = base.partition("://")[2].rpartition("@")
        has_bare_question_mark = "@" in query and not login and "/" not in host  # in the password
        if has_bare_question_mark or re.search(r"[/#@\[\]]|[^ -~]", login):
            raise ValueError(
                "in the store's URL, percent-encode the special characters of the user and password"
            )
        if "=" in host:
            raise ValueError("in the store's URL, options come after a ?")
        given = parse_qsl(query.replace("+", "%2B"), keep_blank_values=True)  # a + is no space here
        options = _supported_options(dict(given))
        try:
            self.takeover = checks.positive("takeover", float(options.pop("takeover", 10)))
        except ValueError:
            raise ValueError("takeover, in the store's URL, must be a number of seconds") from None
        self._connect_timeout = max(0, _pop_number(options, "connect_timeout", 10)) or None
        self._socket_options = _pop_tcp(options)
        self._dsn = f"{base}?{urlencode(options)}"
        password = login.partition(":")[2]
        self._secrets = {password, unquote(password), options.get("password"), options.get("sslpassword")}
        self._display_name = f"PostgreSQL at {host}"

    async def connect(self, **settings: Any) -> Any:
        """Return a new connection of asyncpg's."""
        try:
            raw = await asyncpg.connect(self._dsn, timeout=self._connect_timeout, **settings)
        except (ValueError, OverflowError) as error:
            if isinstance(error, (OSError, asyncpg.ClientConfigurationError)):  # these name their cause
                raise
            raise StoreError("the store's URL is not a valid PostgreSQL URL") from None
        except TimeoutError:
            raise TimeoutError(
                f"no connection within the connect_timeout of {self._connect_timeout} s"
            ) from None
        sock = raw._transport.get_extra_info("socket")
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            for option in self._socket_options:
                sock.setsockopt(*option)
        return raw

    def describe(self, error: BaseException) -> str:
        text = str(error) or type(error).__name__
        text += _ADVICE.get(getattr(error, "sqlstate", ""), "")
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return f"{self._display_name}: {text}"

    @contextmanager
    def as_store_error(self) -> Iterator[None]:
        try:
            yield
        except DRIVER_ERRORS as error:
            raise StoreError(self.describe(error)) from None

    def __repr__(self) -> str:
        return self._display_name
