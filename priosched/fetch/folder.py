"""The output folder: files that arrive whole, over nothing that is there, and the list of failures."""

import csv
import errno
import hashlib
import io
import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..batch.values import TIER_NAMES
from . import names
from .items import Wanted


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root = Path(os.path.realpath(path))
        state = self.root / names.STATE
        state.mkdir(mode=0o700, parents=True, exist_ok=True)  # the store has the URLs, and so their tokens
        self.store = str(state / "jobs.db")
        self.staging = state / "incoming"
        self._reports = state / "reports"  # the digests of the lists of failures that we wrote

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def has(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self.root, path))

    def check_free(self, path: str) -> str:
        """The full path, if nothing is there and no link leads it out of the folder."""
        full = os.path.join(self.root, path)
        if not os.path.join(os.path.realpath(os.path.dirname(full)), "").startswith(
            os.path.join(self.root, "")
        ):
            raise PermissionError(errno.EPERM, "a link in its path leads out of the output folder")
        if os.path.lexists(full):
            raise FileExistsError(errno.EEXIST, "a file that this URL did not bring is in the way")
        return full

    def place(self, staged: str, full: str) -> None:
        os.makedirs(os.path.dirname(full), exist_ok=True)
        try:
            os.link(staged, full)  # unlike a rename, it never replaces
        except OSError:
            if os.path.lexists(full):
                raise
            os.rename(staged, full)  # a disk with no hard links
        else:
            os.unlink(staged)

    def report(self, failures: Iterable[tuple[Wanted, str]]) -> Path | None:
        """Replace our last list of failures. One that is not as we wrote it stays, beside the new one."""
        ours = self._reports.read_text().split() if self._reports.exists() else []
        for path in self.root.glob("failed*.csv"):
            if names.is_report(path.name) and path.is_file() and _digest(path.read_bytes()) in ours:
                path.unlink()
        rows = [_cells(*failure) for failure in failures]
        if not rows:
            return None
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows([("url", "priority", "path", "error"), *rows])
        data, staged = text.getvalue().encode("utf-8-sig"), self.staging / "failed"
        self._reports.write_text(_digest(data))
        staged.write_bytes(data)
        paths = (self.root / f"failed{f'-{n}' * (n > 1)}.csv" for n in itertools.count(1))
        path = next(path for path in paths if not os.path.lexists(path))
        self.place(str(staged), str(path))
        return path


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _cells(wanted: Wanted, error: str) -> tuple[str, ...]:
    """None begins as a formula does, nor has a part that would where `;` divides the cells."""
    path = "" if wanted.path == names.name_for(wanted.url) else wanted.path
    priority = TIER_NAMES.get(wanted.priority) or repr(float(wanted.priority))
    priority = priority + "0" if priority[-4:-3] == "." else priority.removesuffix(".0")  # not as thousands
    return (
        wanted.url,
        priority,
        path if path[:1].isalnum() or not path else f"./{path}",
        error.replace(";", ","),
    )
