"""Signed links that expire while a redirected request waits for its turn."""

import itertools
from dataclasses import dataclass

from requests import Response

from .spec import RequestSpec

_REFUSALS = frozenset({400, 401, 403, 404, 410})  # what services answer to an expired link
_FRESH_SECONDS = 0.2  # a link that is used sooner than this did not expire because of our queue
_MOST_FRUITLESS_RENEWALS = 3
_MOST_HOSTS = 4096


class AcceptedLinks:
    """Notes when each host last accepted a redirected request."""

    def __init__(self) -> None:
        self._clock = itertools.count(1)
        self._latest: dict[str, int] = {}

    def note(self, host: str) -> None:
        if len(self._latest) > _MOST_HOSTS:
            self._latest = {}
        self._latest[host] = next(self._clock)

    def latest(self, host: str) -> int:
        """A number that changes whenever the host accepts one."""
        return self._latest.get(host, 0)


@dataclass(slots=True)
class LinkSource:
    """The first GET or HEAD of a request that was redirected. SendRecord it again gives a new link."""

    spec: RequestSpec
    earlier_hops: int
    issued_at: float = 0  # when it was last answered
    refusal: Response | None = None  # the answer to the previous link
    fruitless_renewals: int = 0
    accepted_before: int = 0

    def should_renew(self, response: Response, sent_at: float, accepted: int) -> bool:
        """Whether `response` may mean that the link expired. `accepted` is from `AcceptedLinks.latest`.

        A new link can expire too, while other transfers take the host's slots. So a renewal counts
        against the bound only if the host has accepted nothing since the one before.
        """
        if response.status_code not in _REFUSALS or sent_at - self.issued_at < _FRESH_SECONDS:
            return False
        self.fruitless_renewals += accepted == self.accepted_before
        self.refusal, self.accepted_before = response, accepted
        return self.fruitless_renewals <= _MOST_FRUITLESS_RENEWALS
