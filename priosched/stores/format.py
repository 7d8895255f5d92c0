"""What the format of every store has in common. Values are JSON text, and never pickle."""

import json
import os
import socket
from collections.abc import Hashable
from typing import Any

from ..errors import StoreError
from ..redaction import redact

# Version 2 added the state NEEDS_RESET, and the tables and columns that each kind of store lists.
# Version 3 keeps no header's value and no URL's path in an error. On SQLite, it lists the running jobs in a
# file of their own, and the record of a download says which URL answered.
VERSION = 3

# A job's state. The next call runs a FAILED job again. A job that NEEDS_RESET has failed in a way that makes
# another run harmful: its work was done and its result is not JSON, or it kills its process.
PENDING, DONE, FAILED, NEEDS_RESET = range(4)

# A job that another job has added stands behind those of the call's list: its position is this plus its
# number.
ADDED_POSITION = 1 << 40

encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_scan = json.JSONDecoder().raw_decode


def decode(text: str) -> Any:
    return _scan(text)[0]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def decode_key(text: str) -> Hashable:
    return None if text == "null" else _tuples(decode(text))


def check_version(store: str, found: int) -> None:
    if found > VERSION:
        raise StoreError(
            f"{store} has a newer format ({found}) than this priosched reads ({VERSION}): upgrade it"
        )


def older_process_error(store: str) -> StoreError:
    return StoreError(
        f"{store} has to be moved to a newer format, and an older priosched is still working on it: "
        "let that finish or stop it, and upgrade it too"
    )


def redact_stored(error: str) -> str:
    """Redact a stored error, since older format versions kept parts of URLs and headers."""
    return encode(redact(decode(error)))


def worker_name() -> str:
    """What a store shows as the process that runs a job."""
    return f"{socket.gethostname()}:{os.getpid()}"
