"""Signed links. A storage service signs a link to the same file differently each time that it is asked."""

import hashlib
from urllib.parse import urlsplit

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
    ignored = {
        name for required, optional in _SIGNATURES if required <= names for name in required | optional
    }
    rest = [each for name, each in parameters if name not in ignored]
    return f"{base}?{'&'.join(rest)}" if rest else base


def source_of(url: str | None) -> str:
    """Return a hash that is the same for all links to one file, and that can be stored without a leak."""
    parts = urlsplit(without_signature(url or ""))
    return hashlib.sha256(ascii((*parts[:3], parts.query.split("&"))).encode()).hexdigest()[:16]
