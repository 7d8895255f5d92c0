"""Chooses the headers for each host, so that one host's credentials are not sent to other hosts."""

import re
from collections.abc import Collection, Hashable, Mapping

from requests.structures import CaseInsensitiveDict

from .. import checks
from ..http.domains import Origin, normalize
from ..redaction import logger

EVERY_HOST = "*"
_USER_AGENT = "priosched/0.3.0"  # some sites refuse the one that requests sends
_HARMLESS = re.compile(r"user-agent|referer|range|accept.*", re.IGNORECASE)
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_VALUE = re.compile(r"(?!\s)[\t -~\x80-\xff]*")


def _checked(headers: Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(headers, Mapping):
        raise checks.wrong_type("headers", "a mapping from names to values", headers)
    # The error identifies a header by its position, because its name or its value may be a secret.
    for number, (name, value) in enumerate(headers.items(), 1):
        if not (_NAME.fullmatch(name) and _VALUE.fullmatch(value)):
            raise ValueError(f"header {number} has a character that HTTP does not allow")
    return headers


class HostHeaders:
    """Holds the `headers` and `headers_for` arguments of `fetch`, and picks the headers for each URL."""

    def __init__(self, common: Mapping[str, str], by_host: Mapping[str, Mapping[str, str]]) -> None:
        if not isinstance(by_host, Mapping):
            raise checks.wrong_type("headers_for", "a mapping from hosts to headers", by_host)
        self._common = _checked(common)
        self._by_host: dict[Hashable, dict[str, str]] = {}
        for host, headers in by_host.items():
            if host != EVERY_HOST and "*" in host:
                raise ValueError(f"the host {host!r} has a wildcard: name each host, or * alone for all")
            self._by_host.setdefault(normalize(host), {}).update(_checked(headers))

    def check(self, origins: Collection[Origin]) -> None:
        """Raise ValueError if a common header that may be a secret would be sent to several hosts.

        It also logs a warning for each host in `headers_for` that none of the URLs has.
        """
        hosts = {origin.host for origin in origins}
        risky = [name for name in self._common if not _HARMLESS.fullmatch(name)]
        if risky and len(hosts) > 1:
            raise ValueError(
                f"the header {risky[0]} would go to all {len(hosts):,} hosts in the list. Name the host that "
                f'it is for, or * for all: --header-for HOST "{risky[0]}: ...", or headers_for= in Python'
            )
        for name in self._by_host.keys() - {EVERY_HOST, *hosts, *(origin.with_port for origin in origins)}:
            logger.warning("no URL in the list has the host %s, so its headers are not sent", name)

    def for_origin(self, origin: Origin) -> CaseInsensitiveDict[str]:
        """Return the headers to send to a URL that has this origin.

        If a header is given more than once, the most specific wins: host and port, then host, then "*", then
        the common headers.
        """
        # Ask for no compression. Fewer servers then label an already compressed file as gzip-encoded.
        headers = CaseInsensitiveDict({"Accept-Encoding": "identity", "User-Agent": _USER_AGENT})
        headers.update(self._common)
        for name in (EVERY_HOST, origin.host, origin.with_port):
            headers.update(self._by_host.get(name, {}))
        return headers
