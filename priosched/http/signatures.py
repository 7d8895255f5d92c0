"""Signed links: which file one leads to, and when a new one is needed.

A storage service signs a link to the same file differently each time that it is asked. A redirect may lead to
such a link, which can expire while the request waits for its turn.
"""

import hashlib
from dataclasses import dataclass
from urllib.parse import urlsplit

from requests import Response

from .domains import Hosts
from .hop import Hop

_REFUSALS = frozenset({400, 401, 403, 404, 410})  # what services answer to an expired link
_FRESH_SECONDS = 0.2  # a link that is used sooner than this did not expire because of our queue
_MOST_RENEWALS = 3

_V4 = ("algorithm", "credential", "date", "expires", "signedheaders", "signature")
_AWS_EXTRAS = "x-amz-security-token x-amz-content-sha256 x-amz-region-set"
# GitHub adds `jwt` to its links to Azure.
_AZURE_EXTRAS = "sp st se sip spr ses sdd skoid sktid skt ske sks skv saoid suoid scid jwt"
# For each way of signing: the parameters that a link must all have, and those that it may have as well.
# One such name alone proves nothing, since `sig` or `policy` may just as well say which file is meant.
_SIGNATURES = [
    (frozenset(required.split()), frozenset(optional.split()))
    for required, optional in (
        (" ".join(f"x-amz-{name}" for name in _V4), _AWS_EXTRAS),
        ("awsaccesskeyid expires signature", _AWS_EXTRAS),
        (" ".join(f"x-goog-{name}" for name in _V4), ""),
        ("googleaccessid expires signature", ""),
        ("keyname expires signature", "urlprefix"),  # Google Cloud CDN
        ("sv sr sp se sig", _AZURE_EXTRAS),
        ("sv sr si sig", _AZURE_EXTRAS),
        ("sv ss srt sp se sig", _AZURE_EXTRAS),
        ("key-pair-id expires signature", "hash-algorithm"),  # CloudFront
        ("key-pair-id policy signature", "expires hash-algorithm"),
    )
]


def without_signature(url: str) -> str:
    """Return the URL without its signature, if it has a complete one. The result identifies the file."""
    base, _, query = url.partition("?")
    if "sig" not in query.lower():
        return url
    parameters = [(each.partition("=")[0].lower(), each) for each in query.split("&")]
    names = {name for name, _ in parameters}
    ignored = set().union(*(required | optional for required, optional in _SIGNATURES if required <= names))
    rest = [each for name, each in parameters if name not in ignored]
    return f"{base}?{'&'.join(rest)}" if rest else base


def source_of(url: str | None) -> str:
    """Return a hash that is the same for all links to one file, and that can be stored without a leak."""
    parts = urlsplit(without_signature(url or ""))
    return hashlib.sha256(ascii((*parts[:3], parts.query.split("&"))).encode()).hexdigest()[:16]


@dataclass(slots=True)
class LinkSource:
    """The first GET or HEAD of a request that was redirected. Sending it again gives a new link."""

    hop: Hop
    earlier_hops: int
    hosts: Hosts
    issued_at: float = 0  # when it was last answered
    refusal: Response | None = None  # the answer to the previous link
    renewals: int = 0

    def needs_renewal(self, response: Response, sent_at: float, host: str) -> bool:
        """Take note of a later hop's response, and say whether it may mean that the link has expired.

        A new link can expire too, while other transfers take the host's slots. So a renewal counts towards
        the bound only if the host has accepted no other request while this link waited.
        """
        if response.status_code < 300:
            self.hosts.note_accepted_link(host)
        if response.status_code not in _REFUSALS or sent_at - self.issued_at < _FRESH_SECONDS:
            return False
        if not self.hosts.has_accepted_link(host, since=self.issued_at):
            self.renewals += 1
        self.refusal = response
        return self.renewals <= _MOST_RENEWALS
