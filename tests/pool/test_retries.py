import pytest

from priosched import Limit, Provisional, Requeue, Retry, RetryAfter, TaskTimeout, current_task

from ..support import PATIENCE, PRELUDE, Flaky, fail, run_script, until

QUICK = Retry(2, base=0.001)


def test_retries_are_off_unless_asked_for_and_the_last_error_stands(make):
    errors = [OSError(n) for n in range(4)]
    assert make(1).schedule(Flaky(*errors)).exception() is errors[0]
    sched = make(1, retry=QUICK)
    assert sched.schedule(Flaky(*errors)).exception() is errors[2]
    assert sched.schedule(Flaky(*errors), retry=0).exception() is errors[0]
    assert sched.schedule(Flaky(*errors), retry=Retry(4, base=0)).result() == "ok"
    assert isinstance(sched.schedule(Flaky(SystemExit())).exception(), SystemExit)


def test_a_retry_waits_out_its_backoff(make):
    flaky = Flaky(OSError(), OSError())
    make(1).schedule(flaky, retry=Retry(base=0.02, jitter=0)).result()
    assert flaky.times[1] - flaky.times[0] >= 0.02 and flaky.times[2] - flaky.times[1] >= 0.04


def test_backoff_holds_no_worker_and_can_be_cancelled(make):
    sched = make(1)
    backing_off = sched.schedule(Flaky(OSError()), retry=Retry(base=100))
    assert sched.submit(int).result(PATIENCE) == 0
    assert sched.size == 1 and not backing_off.running() and backing_off.cancel()


def test_a_retry_keeps_its_place_in_line(blocked, gate):
    sched, ran, flaky = blocked(), [], Flaky(OSError())
    sched.schedule(lambda: (ran.append("first"), flaky()), retry=Retry(base=0))
    sched.submit(ran.append, "second")
    gate.open()
    sched.join()
    assert ran == ["first", "first", "second"]


def test_a_predicate_that_raises_ends_the_retries_with_the_tasks_own_error(make, caplog):
    future = make(1).schedule(Flaky(OSError()), retry=Retry(on=lambda error: 1 / 0))
    assert isinstance(future.exception(), OSError) and "ZeroDivisionError" in caplog.text


def test_retry_after_pauses_the_whole_key_and_no_other(blocked, gate):
    sched, first, second = blocked(), Flaky(RetryAfter(0.05)), Flaky()
    sched.schedule(first, key="k")
    sched.schedule(second, key="k")
    gate.open()
    sched.join()
    assert second.times[0] >= first.times[1] >= first.times[0] + 0.05
    sched.schedule(Flaky(RetryAfter(500)), key="k")
    sched.schedule(Flaky(RetryAfter(500)))
    assert [sched.schedule(int, key=key).result(PATIENCE) for key in (None, "other")] == [0, 0]
    assert sched.size == 2


def test_retry_after_goes_again_ten_times_and_spends_no_retry(make):
    sched, again = make(1), [RetryAfter(0)] * 10
    assert sched.schedule(Flaky(*again, OSError()), retry=Retry(1, base=0)).result() == "ok"
    assert isinstance(sched.schedule(Flaky(*again, RetryAfter(0)), retry=5).exception(), RetryAfter)


def test_a_long_retry_after_fails_the_keys_tasks_until_resume(blocked, gate):
    sched, never = blocked(), Flaky()
    futures = [sched.schedule(Flaky(RetryAfter(7201)), key="k"), sched.schedule(never, key="k")]
    gate.open()
    sched.join()
    futures.append(sched.schedule(never, key="k"))
    assert all(7100 < future.exception(0).seconds <= 7201 for future in futures) and not never.times
    sched.resume(key="k")
    assert sched.schedule(never, key="k").result() == "ok"


def test_requeue_moves_a_task_with_its_id_and_time_limit(make, clock):
    sched, seen = make(1, limits={"slow": Limit(rate=1, per=3600)}), []

    def hop():
        seen.append((current_task().id, current_task().key, current_task().attempt))
        raise Requeue("slow")

    future = sched.schedule(hop, id="it", key="first", total_timeout=0.5)
    until(lambda: len(seen) >= 2)
    clock.advance(0.5)
    assert isinstance(future.exception(PATIENCE), TaskTimeout)
    assert seen == [("it", "first", 1), ("it", "slow", 2)]


def test_a_provisional_result_is_retried_and_then_delivered(make):
    flaky = Flaky(*(Provisional(n) for n in range(5)))
    assert make(1).schedule(flaky, retry=QUICK).result() == 2


@pytest.mark.parametrize("cancel", [False, True])
def test_configure_and_shutdown_race_with_backoff(make, racy, cancel):
    for n in range(40):
        sched = make(3, retry=Retry(3, base=0.0005))
        futures = [sched.schedule(fail, args=(OSError(),), key=k % 3) for k in range(12)]
        until(lambda sched=sched: sched.metrics().retried)
        sched.configure(
            concurrency=1 + n % 4, limits={0: Limit(rate=5000)}, default_limit=Limit(concurrency=1)
        )
        sched.shutdown(cancel_futures=cancel)
        assert all(
            (cancel and future.cancelled()) or isinstance(future.exception(0), OSError) for future in futures
        )
        assert (sched.size, sched.pending) == (0, 0) and (cancel or sched.metrics().retried == 36)


@pytest.mark.parametrize("base", [RetryAfter, Requeue])
def test_a_malformed_steering_exception_fails_only_its_task(make, base):
    class Careless(base):
        def __init__(self):
            self.seconds, self.key = "1", []

    sched = make(1)
    assert isinstance(sched.schedule(fail, args=(Careless(),), key="k").exception(PATIENCE), TypeError)
    assert sched.schedule(int, key="k").result(PATIENCE) == 0


def test_a_long_retry_after_is_not_rounded_up_on_a_machine_that_has_just_booted():
    script = """
        from priosched import RetryAfter
        def refuse():
            raise RetryAfter(601)
        import logging; logging.disable()
        sched = Scheduler(1, max_pause=600)
        sched.schedule(refuse, key="k").exception()
        say(sched.schedule(int, key="k").exception().seconds <= 601)
    """
    frozen_clock = "import time; time.perf_counter = lambda: 423.4\n"
    assert 423.4 + 601 - 423.4 > 601
    assert run_script(script, prelude=frozen_clock + PRELUDE) == ["True"]
