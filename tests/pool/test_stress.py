import random
import threading
from collections import Counter
from concurrent.futures import wait

import pytest

from priosched import Scheduler

from ..support import PATIENCE, in_thread, until


@pytest.mark.parametrize("seed", range(8))
def test_every_future_settles_once_and_the_cap_holds(racy, seed):
    sched = Scheduler(4, max_size=50 if seed % 2 else None)
    slots, futures, settled, ran, over, aborted = threading.Semaphore(4), [], [], [], [], set()

    def task(name, fails):
        if not slots.acquire(blocking=False):
            over.append(name)
        ran.append(name)
        sum(range(200))
        slots.release()
        if fails:
            raise KeyError(name)
        return name

    def produce(producer):
        rng = random.Random(f"{seed}/{producer}")
        for n in range(3000):
            try:
                future = sched.schedule(task, rng.randrange(5), args=((producer, n), rng.random() < 0.2))
            except RuntimeError:
                return
            future.name = (producer, n)
            futures.append(future)
            future.add_done_callback(lambda future: settled.append(future.name))
            if rng.random() < 0.3:
                victim = rng.choice(futures[-20:])
                if rng.random() < 0.5:
                    sched.cancel(victim)
                    aborted.add(victim)
                else:
                    victim.cancel()

    producers = [in_thread(produce, n) for n in range(6)]
    until(lambda: len(futures) > 2000)
    sched.shutdown(cancel_futures=seed >= 4)
    for producer in producers:
        producer.join(PATIENCE)
    assert not wait(futures, 0).not_done and not over
    assert Counter(settled) == Counter(future.name for future in futures)
    runs = Counter(ran)
    for future in futures:
        if future.cancelled():
            assert runs[future.name] <= (future in aborted)
        else:
            error = future.exception()
            assert (error.args[0] if error else future.result(), runs[future.name]) == (future.name, 1)
    m = sched.metrics()
    assert m.scheduled == len(futures) == m.completed + m.failed + m.cancelled
