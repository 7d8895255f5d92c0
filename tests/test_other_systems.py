"""Windows and network drives, as far as they can be simulated here."""

import builtins
import errno
import fcntl
import os
import pathlib

from priosched import Job, Limit, batch_status, run_batch

from .support import run_script


def running_jobs_as_a_job_sees_them(store):
    def handler(job):
        return [each.id for each in batch_status(store)[0].running]

    limits = {"k": Limit(rate=100)}
    return run_batch(handler, [Job("a", key="k")], store=store, name="a", retry=0, limits=limits).results["a"]


def test_a_limit_may_allow_more_starts_than_the_clock_of_windows_has_ticks():
    (gap,) = run_script("from tests.windows_clock import main; main()", prelude="")
    assert float(gap) < 0.5


def test_a_store_opens_under_a_unc_path(tmp_path, monkeypatch):
    """Here a path may begin with two slashes too. As on Windows, its first part is then a URI's host."""
    realpath = os.path.realpath
    monkeypatch.setattr(os.path, "realpath", lambda path, **options: "/" + realpath(path, **options))
    monkeypatch.setattr(pathlib.Path, "as_uri", lambda path: f"file:{path}")
    assert running_jobs_as_a_job_sees_them(tmp_path / "jobs.db") == ["a"]


def test_on_nfs_status_works_while_a_batch_runs(tmp_path, monkeypatch):
    def flock_on_nfs(descriptor, operation):
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if operation & fcntl.LOCK_EX and is_read_only:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(descriptor, operation)

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", flock_on_nfs)
    assert running_jobs_as_a_job_sees_them(tmp_path / "jobs.db") == ["a"]


def test_on_smb_a_locked_file_is_not_used_through_a_second_descriptor(tmp_path, monkeypatch):
    def flock_on_smb(descriptor, operation):
        flock(descriptor, operation)
        locked.append(os.fstat(descriptor))

    def open_on_smb(path, *args, **options):
        if os.path.exists(path) and any(os.path.samestat(os.stat(path), each) for each in locked):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return plain_open(path, *args, **options)

    flock, plain_open, locked = fcntl.flock, open, []
    monkeypatch.setattr(fcntl, "flock", flock_on_smb)
    monkeypatch.setattr(builtins, "open", open_on_smb)
    assert running_jobs_as_a_job_sees_them(tmp_path / "jobs.db") == ["a"]
