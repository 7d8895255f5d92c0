"""What the format of every store has in common. Values are JSON text, and never pickle."""

import json
from collections.abc import Hashable
from typing import Any

from ..errors import StoreError
from ..rules.redaction import redact

VERSION = 2

# A job's state. The next call runs a FAILED job again. An UNSTORABLE job has failed because its result is
# not JSON; its work was done, so it runs again only after a reset.
PENDING, DONE, FAILED, UNSTORABLE = range(4)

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


def redact_stored(error: str) -> str:
    """Redact a stored error, since format version 1 kept the queries and passwords of URLs."""
    return encode(redact(decode(error)))
