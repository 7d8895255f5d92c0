"""Where batches and shared rates are kept: a SQLite file, or a PostgreSQL database.

A store hands out jobs and records outcomes. It knows no rule about limits or pauses.
"""

import os
import re
from importlib import import_module
from typing import Any

from .. import checks
from ..errors import StoreError

Location = str | os.PathLike[str]


def checked_location(name: str, location: Location) -> str:
    """Return a store's path or URL as text. `name` is that of the argument which gave it."""
    if not isinstance(location, (str, os.PathLike)):
        raise checks.wrong_type(name, "a path or a postgresql:// URL", location)
    text = os.fspath(location)
    # A mistyped URL must not become the name of a file, and so show its password.
    is_like_a_url = re.search(r"^\s*([\w+]{2,}://|postgres\S*:)|password\s*=", text, re.I)
    if text in ("", ":memory:") or (is_like_a_url and not is_postgres(text)):
        raise ValueError(f"{name} must be the path of a file, or a URL that begins with postgresql://")
    return text


def module_for(location: str, for_sqlite: str, for_postgres: str) -> Any:
    """Import one of two modules of the package, since each kind of store is slow to import."""
    try:
        return import_module(f"priosched.{for_postgres if is_postgres(location) else for_sqlite}")
    except ModuleNotFoundError:
        if not is_postgres(location):
            raise
        raise StoreError(
            'a postgresql:// store needs the "postgres" extra: pip install ".[postgres]"'
        ) from None


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))
