"""Signed links that expire while a redirected request waits for its turn."""

import math
from dataclasses import dataclass

from requests import Response

from .. import clock
from .spec import RequestSpec

_REFUSALS = frozenset({400, 401, 403, 404, 410})  # what services answer to an expired link
_FRESH_SECONDS = 0.2  # a link that is used sooner than this did not expire because of our queue
_MOST_RENEWALS = 3
_MOST_HOSTS = 4096


class AcceptedLinks:
    """When each host last accepted a redirected request."""

    def __init__(self) -> None:
        self._accepted_at: dict[str, float] = {}

    def note(self, host: str) -> None:
        if len(self._accepted_at) > _MOST_HOSTS:
            self._accepted_at = {}
        self._accepted_at[host] = clock.now()

    def any_since(self, host: str, since: float) -> bool:
        return self._accepted_at.get(host, -math.inf) > since


@dataclass(slots=True)
class LinkSource:
    """The first GET or HEAD of a request that was redirected. Sending it again gives a new link."""

    spec: RequestSpec
    earlier_hops: int
    accepted: AcceptedLinks
    issued_at: float = 0  # when it was last answered
    refusal: Response | None = None  # the answer to the previous link
    renewals: int = 0

    def needs_renewal(self, response: Response, sent_at: float, host: str) -> bool:
        """Take note of a later hop's response, and say whether it may mean that the link has expired.

        A new link can expire too, while other transfers take the host's slots. So a renewal counts towards
        the bound only if the host has accepted no other request while this link waited.
        """
        if response.status_code < 300:
            self.accepted.note(host)
        if response.status_code not in _REFUSALS or sent_at - self.issued_at < _FRESH_SECONDS:
            return False
        if not self.accepted.any_since(host, self.issued_at):
            self.renewals += 1
        self.refusal = response
        return self.renewals <= _MOST_RENEWALS
