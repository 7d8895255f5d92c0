"""Reading and changing a batch in a store, without running it."""

from collections.abc import Iterable, Iterator
from typing import Any

from .. import checks
from ..jobs import BatchStatus, FailedJob, JobId, RunningJob, check_id
from ..stores import Location, checked_location, module_for
from ..stores.admin import Admin, decode_error
from ..stores.format import decode, encode
from ..stores.rows import decode_result
from .config import check_name


def _admin_of(store: Location) -> Admin:
    location = checked_location("store", store)
    admin: Admin = module_for(location, "stores.sqlite.admin", "stores.postgres.admin").Admin(location)
    return admin


def batch_status(store: Location) -> list[BatchStatus]:
    """Return the counts, errors and running jobs of every batch in a store.

    This works while they run, and never writes.

    Args:
        store: The path of the SQLite file, or the `postgresql://` URL.

    Raises:
        StoreError: The store cannot be read.
    """
    return _admin_of(store).status()


class StoredBatch:
    """One batch in a store, as `open_batch` returns it. It holds no file or connection between calls.

    Args:
        store: The path of the SQLite file, or the `postgresql://` URL.
        name: The batch's name.
    """

    def __init__(self, store: Location, name: str) -> None:
        check_name(name)
        self.name = name
        self._admin = _admin_of(store)
        self._admin.check_exists(name)

    def results(self) -> Iterator[tuple[JobId, Any]]:
        """Iterate over the id and the result of every completed job, in constant memory.

        The jobs come in the order in which they were first entered. This works while the batch runs, and a
        job that completes meanwhile may or may not be included.
        """
        for id, value, _, _ in self._admin.outcomes(self.name, have_failed=False):
            yield decode(id), decode_result(id, value)

    def result(self, id: JobId) -> Any:
        """Return one job's result. A handler may call this to read the result of an earlier tier.

        Args:
            id: The job's id.

        Raises:
            KeyError: The batch has no completed job with this id.
        """
        if (value := self._admin.result(self.name, text := encode(check_id(id)))) is None:
            raise KeyError(id)
        return decode_result(text, value)

    def failures(self) -> Iterator[FailedJob]:
        """Iterate over the jobs that have failed, with their errors and tracebacks."""
        for id, error, traceback, attempts in self._admin.outcomes(self.name, have_failed=True):
            yield FailedJob(decode(id), decode_error(error), traceback and decode_error(traceback), attempts)

    def running(self) -> list[RunningJob]:
        """Return the jobs that are running now, in any process, the longest first."""
        return self._admin.running().get(self.name, [])

    def delete(self) -> None:
        """Remove the batch from the store, with all its jobs and results.

        Raises:
            StoreError: The batch is running.
        """
        self._admin.delete(self.name)

    def reset(self, ids: Iterable[JobId]) -> None:
        """Forget the outcomes of some jobs, so that the next call of `run_batch` runs them.

        Args:
            ids: The ids of the jobs, which may have completed or failed.

        Raises:
            KeyError: The batch has no job with one of these ids. Nothing is reset.
            StoreError: The batch is running.
        """
        checks.collection("ids", "a list of job ids", ids)
        self._admin.reset(self.name, [encode(check_id(id)) for id in ids])


def open_batch(store: Location, name: str) -> StoredBatch:
    """Open a batch that `run_batch` has recorded, without running it.

    Args:
        store: The path of the SQLite file, or the `postgresql://` URL.
        name: The batch's name.

    Raises:
        StoreError: The store cannot be read, or has no such batch.
    """
    return StoredBatch(store, name)
