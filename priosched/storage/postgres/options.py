"""The options of a `postgresql://` URL. asyncpg knows only some of those that psql accepts.

Each of the others is either carried out here or refused by name, so that none is dropped in silence.
"""

import os
import socket
import ssl
from dataclasses import dataclass

from ... import checks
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
_ADVICE = {
    "channel_binding": " To be sure of the server, replace it with sslmode=verify-full&sslrootcert=system."
}
# psql takes an option from its variable if the URL does not have it. asyncpg reads the others itself.
_VARIABLES = {
    "application_name": "PGAPPNAME",
    "channel_binding": "PGCHANNELBINDING",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "gssencmode": "PGGSSENCMODE",
    "hostaddr": "PGHOSTADDR",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "requiressl": "PGREQUIRESSL",
    "sslcertmode": "PGSSLCERTMODE",
    "sslcrldir": "PGSSLCRLDIR",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
}
_TCP_OPTIONS = {
    "keepalives_count": "TCP_KEEPCNT",
    "keepalives_idle": "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}


@dataclass(frozen=True)
class Options:
    """A URL's options, divided by who carries them out."""

    takeover: float
    connect_timeout: float | None
    socket_options: list[tuple[int, int, int]]  # the arguments of `setsockopt`, for a TCP connection
    for_asyncpg: dict[str, str]

    @classmethod
    def parse(cls, given: dict[str, str]) -> "Options":
        inherited = {name: os.environ.get(variable, "") for name, variable in _VARIABLES.items()}
        options = {name: value for name, value in (inherited | given).items() if value}
        for name, supported in _SUPPORTED_VALUES.items():
            if name in options and (value := options.pop(name)) not in supported:
                source = "the store's URL" if name in given else _VARIABLES[name]
                raise ValueError(
                    f"{name}={value}, from {source}, is not supported by the PostgreSQL driver that "
                    f"priosched uses.{_ADVICE.get(name, '')}"
                )
        try:
            takeover = checks.positive("takeover", float(options.pop("takeover", 10)))
        except ValueError:
            raise ValueError("takeover, in the store's URL, must be a number of seconds") from None
        options.pop("client_encoding", None)  # asyncpg always uses UTF-8, and hands us text
        options.setdefault(
            "application_name", options.pop("fallback_application_name", f"priosched-{VERSION}")
        )
        _translate_tls(options)
        connect_timeout = _pop_number(options, "connect_timeout", 10)
        return cls(takeover, connect_timeout if connect_timeout > 0 else None, _pop_tcp(options), options)


def _pop_number(options: dict[str, str], name: str, default: int) -> int:
    try:
        return int(options.pop(name, default))
    except ValueError:
        raise ValueError(f"{name}, in the store's URL, must be a whole number") from None


def _pop_tcp(options: dict[str, str]) -> list[tuple[int, int, int]]:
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
