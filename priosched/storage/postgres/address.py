"""A store's URL, and errors that do not show its password."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote, urlencode

import asyncpg

from ...errors import StoreError
from .options import Options

DRIVER_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)


# By SQLSTATE.
_ADVICE = {
    "42501": ". The user needs the privileges CREATE and TEMPORARY on the database, "
    "and all on the schema priosched",
    "57014": ". If the server's statement_timeout is the cause, raise it for this user",
}


class Address:
    """A checked `postgresql://` URL. Its `repr` has no password."""

    def __init__(self, url: str) -> None:
        base, _, query = url.partition("?")
        login, _, host = base.partition("://")[2].rpartition("@")
        has_bare_question_mark = "@" in query and not login and "/" not in host  # in the password
        if has_bare_question_mark or re.search(r"[/#@\[\]]|[^ -~]", login):
            raise ValueError(
                "in the store's URL, percent-encode the special characters of the user and password"
            )
        if "=" in host:
            raise ValueError("in the store's URL, options come after a ?")
        options = dict(
            parse_qsl(query.replace("+", "%2B"), keep_blank_values=True)
        )  # a + is not a space here
        self.options = Options.parse(options)
        self.takeover = self.options.takeover
        self.dsn = f"{base}?{urlencode(self.options.for_asyncpg)}"
        password = login.partition(":")[2]
        self._secrets = {password, unquote(password), options.get("password"), options.get("sslpassword")}
        self._display_name = f"PostgreSQL at {host}"

    def describe(self, error: BaseException) -> str:
        text = str(error) or type(error).__name__
        text += _ADVICE.get(getattr(error, "sqlstate", ""), "")
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return f"{self._display_name}: {text}"

    @contextmanager
    def as_store_error(self) -> Iterator[None]:
        try:
            yield
        except DRIVER_ERRORS as error:
            raise StoreError(self.describe(error)) from None

    def __repr__(self) -> str:
        return self._display_name
