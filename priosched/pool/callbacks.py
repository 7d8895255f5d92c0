"""Threads that run user code for a thread that must not run it itself, such as the timer."""

from collections import deque

from .. import clock
from .lifecycle import Lifecycle, Phase
from .monitor import Job, Monitor
from .thread import SchedulerThread


class CallbackThreads:
    """A queue of jobs, with threads that are started when it needs them. Call its methods under the lock."""

    def __init__(
        self, monitor: Monitor, lifecycle: Lifecycle, name: str, max_threads: float, keep_alive: float
    ) -> None:
        self._monitor = monitor
        self._lifecycle = lifecycle
        self._name = name
        self._max_threads = max_threads
        self._keep_alive = keep_alive  # the seconds after which an idle thread ends
        self._jobs: deque[Job] = deque()
        self._job_available = monitor.new_wait_queue()
        self.threads: list[_CallbackThread] = []

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        self.ensure_threads()

    def ensure_threads(self) -> None:
        """Wake or start a thread for the next job, if possible. That thread does the same for the rest."""
        if not self._jobs:
            return
        self._job_available.wake_one()
        if all(thread.is_busy for thread in self.threads) and len(self.threads) < self._max_threads:
            thread = _CallbackThread(self, self._monitor, self._name)
            try:
                thread.start()
            except RuntimeError:
                return
            self.threads.append(thread)

    def is_idle(self) -> bool:
        return not self._jobs and not any(thread.is_busy for thread in self.threads)

    def has_jobs_but_no_thread(self) -> bool:
        """Whether there are jobs, and no thread could be started for them."""
        return bool(self._jobs) and not self.threads

    def take_jobs_with_no_thread(self) -> list[Job]:
        """Remove the jobs that have no thread, for a worker to run."""
        return [self._jobs.popleft() for _ in range(len(self._jobs) if self.has_jobs_but_no_thread() else 0)]

    def wake_all(self) -> None:
        self._job_available.wake_all()

    def serve(self, thread: "_CallbackThread") -> None:
        """The loop of each thread. This is the one method that is called outside the lock."""
        # A thread is missing from the list if it has retired, or if Ctrl-C interrupted its start.
        while thread.monitor is not None and thread in self._monitor.read_locked(self.threads.copy):
            if job := self._monitor.transact(self._take, thread):
                job()
                del job
            elif thread in self.threads:
                self._job_available.sleep(lambda: self._time_to_sleep(thread, clock.now()))

    def _take(self, thread: "_CallbackThread", now: float) -> Job | None:
        if thread.is_busy:
            thread.idle_since = now
        thread.is_busy = bool(self._jobs)
        if self._jobs:
            job = self._jobs.popleft()
            self.ensure_threads()
            return job
        if self._time_to_sleep(thread, now) <= 0:
            self.threads.remove(thread)
        return None

    def _time_to_sleep(self, thread: "_CallbackThread", now: float) -> float:
        if self._jobs or self._lifecycle.phase is Phase.FINISHED:
            return 0
        return thread.idle_since + self._keep_alive - now


class _CallbackThread(SchedulerThread):
    """One of the threads of a `CallbackThreads`."""

    def __init__(self, owner: CallbackThreads, monitor: Monitor, name: str) -> None:
        super().__init__(monitor, name)
        self._owner = owner
        self.is_busy = False
        self.idle_since = clock.now()

    def serve(self) -> None:
        self._owner.serve(self)

    def may_run_callbacks(self) -> bool:
        return self.is_busy
