import math

from priosched.throttle.headers import Announcement, Quota, announcement


def test_requests_in_flight_count_against_what_remains():
    (quota := Quota()).note(Announcement(3, 59), started_at=0, now=1)
    assert [quota.ready_at(in_flight) for in_flight in (2, 3, 4)] == [-math.inf, 60, math.inf]


def test_an_answer_that_was_overtaken_does_not_raise_what_remains():
    (quota := Quota()).note(Announcement(3, 59), started_at=0, now=1)
    quota.note(Announcement(9, 58), started_at=0.5, now=2)
    assert quota.remaining == 3


def test_a_later_answer_shows_that_the_quota_has_refilled():
    (quota := Quota()).note(Announcement(3, 59), started_at=0, now=1)
    quota.note(Announcement(9, 59), started_at=1.5, now=2)
    assert quota.remaining == 9


def test_after_a_reset_no_more_start_than_a_longer_quota_allows():
    announced = announcement({"ratelimit": '"second";r=0;t=1, "hour";r=2;t=3000'}, 0)
    (quota := Quota()).note(Announcement(9, 1), started_at=0, now=0)
    quota.note(announced, started_at=0, now=0)
    assert [quota.ready_at(in_flight) for in_flight in (1, 2)] == [1, math.inf]
