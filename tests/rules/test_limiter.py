import math

import pytest

from priosched import Limit
from priosched.rules.limiter import Limiter


@pytest.mark.parametrize(
    ("started_at", "next_at"),
    [(10, 11), (10.0005, 11), (10.5, 11.499)],
    ids=["at once", "after a wake-up", "after a long wait for a thread"],
)
def test_a_token_is_dated_from_its_reservation_unless_the_start_came_much_later(started_at, next_at):
    limiter = Limiter(Limit(rate=1))
    limiter.reserve(10)
    assert limiter.ready_at() == math.inf
    limiter.commit(started_at)
    assert limiter.ready_at() == pytest.approx(next_at, abs=1e-9)


def test_a_refund_gives_back_the_token_and_the_place():
    limiter = Limiter(Limit(rate=1, concurrency=1))
    limiter.reserve(10)
    limiter.refund()
    assert limiter.ready_at() <= 10
