"""What the format of every store has in common. Values are JSON text, and never pickle."""

import dataclasses
import datetime
import inspect
import json
import os
import socket
from collections.abc import Callable, Hashable
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, cast
from uuid import UUID

from .. import checks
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

MOST_LEVELS = 200  # far enough below Python's recursion limit that any caller can decode it
MOST_BYTES = 100_000_000

_SCALARS = (str, int, float, type(None))

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_encode_with_nan = json.JSONEncoder(separators=(",", ":")).encode
_scan = json.JSONDecoder().raw_decode


def encode(value: object) -> str:
    return repr(value) if type(value) is int else _encode(value)  # the encoder is slow to set up for a number


def decode(text: str) -> Any:
    return _scan(text)[0]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


@lru_cache(1024)
def decode_key(text: str) -> Hashable:
    return cast(Hashable, _tuples(decode(text)))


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


def convert(value: Any) -> Any:
    """What stands for a value that JSON has no type for. That may need converting in its turn."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if type(value).__name__ == "NAType":  # pandas' missing value
        return None
    if isinstance(value, (Decimal, UUID)):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, (set, frozenset)):
        members = [_plain(member, convert) for member in value]
        try:
            return sorted(members)
        except TypeError:
            return sorted(members, key=encode)
    if hasattr(value, "model_dump"):
        return _dump(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.tolist() if hasattr(value, "tolist") else _only_numpy_scalars(value)


def _dump(model: Any) -> Any:
    if "mode" not in inspect.signature(model.model_dump).parameters:
        return model.model_dump()
    # pydantic converts more types than we do, but it would merge two keys in silence. So check those first.
    with suppress(TypeError):
        _plain(model.model_dump(), lambda part: part.value if isinstance(part, Enum) else str(part))
    return model.model_dump(mode="json")


def _only_numpy_scalars(value: object) -> Any:
    if type(plain := checks.from_numpy(value)) is not type(value):
        return plain
    raise TypeError(f"JSON has no type for a value of type {type(value).__name__}")


def _plain(value: Any, converter: Callable[[Any], Any], depth: int = 0) -> Any:
    """The value in JSON's own types. `converter` is called for each part that has another type."""
    if isinstance(value, _SCALARS):
        return value
    if not isinstance(value, (list, tuple, dict)):
        return _plain(converter(value), converter, depth)
    if depth >= MOST_LEVELS:
        raise ValueError(f"it is nested more than {MOST_LEVELS} levels deep, or contains itself")
    if not isinstance(value, dict):
        return [_plain(item, converter, depth + 1) for item in value]
    members = {}
    for key, item in value.items():
        name = key if type(key) is str else _member_name(_plain(key, converter))
        if name in members:
            raise ValueError(f"two keys of one dict would both become {name!r}")
        members[name] = _plain(item, converter, depth + 1)
    return members


def _within_size(text: str) -> str:
    if len(text) > MOST_BYTES:
        raise ValueError(
            f"it has {len(text):,} bytes as JSON, and the most is {MOST_BYTES:,}: save it to a file instead"
        )
    return text


def _member_name(key: object) -> str:
    if not isinstance(key, _SCALARS):
        raise TypeError("the keys of a dict must be text or numbers")
    return str.__str__(key) if isinstance(key, str) else encode(key)


def encode_data(data: object) -> str:
    """A job's data must be JSON as it is, because the handler gets it back as JSON decodes it."""
    return _within_size(encode(_plain(data, _only_numpy_scalars)))


def encode_result(result: object, allows_nan: bool) -> str:
    to_text = _encode_with_nan if allows_nan else encode
    return "null" if result is None else _within_size(to_text(_plain(result, convert)))
