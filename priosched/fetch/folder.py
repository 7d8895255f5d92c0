"""The output folder, and what the store records about each file. Only complete downloads are moved in."""

import csv
import errno
import hashlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..policy import TIER_NAMES
from . import names
from .items import Unusable, Wanted

# The endings of the two files of a download that can be resumed.
PARTIAL_SUFFIX, VERSION_SUFFIX = ".part", ".version"
_REPORT_HEADER = ("url", "priority", "path", "error", "sha256")


class Record(NamedTuple):
    """The result of a finished download. Format version 1 kept nothing, and version 2 the first three."""

    sha256: str | None = None
    etag: str | None = None
    last_modified: str | None = None
    source: str | None = None  # a hash of the URL that sent the file, after any redirects
    path: str | None = None  # only if the file has kept a name from an older version, and not its id's

    def conditions(self) -> dict[str, str]:
        """The headers that ask for the file only if it is no longer this version."""
        if self.etag:
            return {"If-None-Match": self.etag}
        return {"If-Modified-Since": self.last_modified} if self.last_modified else {}


def _id(path: str, url: str) -> str:
    return f"{path} {hashlib.sha256(url.encode()).hexdigest()[:16]}"


def job_id(wanted: Wanted) -> str:
    """Return the job's id: its path and a hash of its URL, which stays the same when a link is signed again.

    The id does not contain the URL itself, because ids are printed and a URL may hold a secret.
    """
    return _id(wanted.path, wanted.unsigned_url)


def older_job_id(wanted: Wanted, layout: str) -> str:
    """Return the id that format versions 1 and 2 gave the same row. Their hashes included the signature."""
    path = wanted.path if wanted.has_own_path else names.older_name(layout, wanted.url)
    return _id(path, wanted.url)


def path_in(id: str) -> str:
    return id.rpartition(" ")[0]


def sha256_of(path: str | Path) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def store_of(folder: str | os.PathLike[str]) -> str:
    """The path of the store in which an output folder's downloads are recorded."""
    return os.path.join(folder, names.STATE, "jobs.db")


class Folder:
    """The output folder of a `fetch` call, with its job store, staging folder and failure report."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root = Path(os.path.realpath(path))
        state = self.root / names.STATE
        # Only the owner may read this folder, because its files can hold URLs that contain access tokens.
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.store = store_of(self.root)
        self.staging = state / "incoming"
        self._reports = state / "reports"  # holds the digest of the last failure report written

    @contextmanager
    def staging_in_use(self) -> Iterator[None]:
        """Make the staging folder, and tidy it before and after. Only the holder of the store's lock may."""
        self._tidy_staging()
        self.staging.mkdir(exist_ok=True)
        self.left_over = set(os.listdir(self.staging))  # the names of the files that earlier runs have left
        try:
            yield
        finally:
            self._tidy_staging()

    def _tidy_staging(self) -> None:
        """Delete all that is in the staging folder, but for the partial files that a later run can resume."""
        with suppress(OSError):
            for name in os.listdir(self.staging):
                stem = os.path.join(self.staging, name.partition(".")[0])
                is_complete, is_partial = os.path.exists(stem), os.path.exists(stem + PARTIAL_SUFFIX)
                if not (is_complete or is_partial) or not os.path.exists(stem + VERSION_SUFFIX):
                    os.unlink(self.staging / name)
                elif not is_partial:
                    os.rename(stem, stem + PARTIAL_SUFFIX)  # it was complete, but had not been checked yet
            self.staging.rmdir()

    def has(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self.root, path))

    def full_path(self, path: str, must_be_free: bool) -> str:
        """Return the full path for a file.

        Raises:
            PermissionError: A symbolic link in the path leads out of the output folder.
            FileExistsError: Something exists at the path, and `must_be_free` is true.
        """
        full = os.path.join(self.root, path)
        parent = os.path.realpath(os.path.dirname(full))
        if not os.path.join(parent, "").startswith(os.path.join(self.root, "")):
            raise PermissionError(errno.EPERM, "a link in its path leads out of the output folder")
        if must_be_free and os.path.lexists(full):
            raise FileExistsError(errno.EEXIST, "a file is in the way that was not downloaded from this URL")
        return full

    def place(self, staged: str, full: str) -> None:
        """Move a complete file from the staging folder to the path `full`, without overwriting anything."""
        if not os.path.isdir(parent := os.path.dirname(full)):  # this is a third of the work of `makedirs`
            os.makedirs(parent, exist_ok=True)
        try:
            os.link(staged, full)  # unlike a rename, a link fails if the target exists
        except OSError:
            if os.path.lexists(full):
                raise
            os.rename(staged, full)  # the file system may not support hard links
        else:
            os.unlink(staged)

    def set_aside(self, full: str) -> str:
        """Keep a copy of a file that is about to be replaced, and return the copy's path."""
        (replaced := self.root / names.STATE / "replaced").mkdir(exist_ok=True)
        return shutil.copy2(full, tempfile.mkdtemp(prefix="", dir=replaced))

    def report(self, failures: list[tuple[Wanted, str]], unusable: list[Unusable]) -> Path | None:
        """Write the failures to a CSV file and return its path, or return None if there are none.

        The previous report is deleted, unless the user has edited it. An edited report is kept, and the new
        one takes the next free name, such as `failed-2.csv`.
        """
        ours = self._reports.read_text().split() if self._reports.exists() else []
        for path in self.root.glob("failed*.csv"):
            if names.is_report(path.name) and path.is_file() and sha256_of(path) in ours:
                path.unlink()
        rows = [*(_report_row(*failure) for failure in failures), *map(_unusable_row, unusable)]
        if not rows:
            return None
        staged, width = self.staging / "failed", 5 if any(row[4] for row in rows) else 4
        staged.touch(0o600)  # the URLs in it may hold tokens
        with staged.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows(row[:width] for row in [_REPORT_HEADER, *rows])
        self._reports.write_text(sha256_of(staged))
        paths = (self.root / f"failed{f'-{n}' * (n > 1)}.csv" for n in itertools.count(1))
        path = next(path for path in paths if not os.path.lexists(path))
        self.place(str(staged), str(path))
        return path


def _report_row(wanted: Wanted, error: str) -> tuple[str, ...]:
    """Return the cells of one row of the failure report, made safe to open in a spreadsheet.

    No cell begins like a formula. That holds even if the spreadsheet splits cells at `;`.
    """
    path = "" if wanted.path == names.name_for(wanted.unsigned_url) else wanted.path
    priority = TIER_NAMES.get(wanted.priority) or repr(float(wanted.priority))
    # A priority such as 1.234 gets a fourth decimal, so that its point is not read as a thousands separator.
    priority = priority + "0" if priority[-4:-3] == "." else priority.removesuffix(".0")
    path = path if path[:1].isalnum() or not path else f"./{path}"
    return wanted.url, priority, path, _as_cell(error), wanted.sha256 or ""


def _unusable_row(row: Unusable) -> tuple[str, ...]:
    if (wanted := row.wanted) is not None:
        # A path that the layout has made is left out, so that another layout can give the row a free one.
        path = wanted.path if wanted.has_own_path else ""
        return _report_row(replace(wanted, path=path), f"line {row.line}: {row.cause}")
    # This row must stay unusable if the report is used as a list, or it would be fetched without its other
    # cells. Its URL is the user's text as it came, and so is left out unless it is clearly harmless.
    url = row.url if re.fullmatch(r'[a-z]{2,10}://[^\s;"]{1,2000}', row.url) and row.url.isprintable() else ""
    return "", "", "", _as_cell(f"line {row.line}: {row.cause}{f' ({url})' if url else ''}"), ""


def _as_cell(error: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in error).replace(";", ",")
