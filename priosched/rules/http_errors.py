"""Reading the HTTP status and headers from the error of any client library, without importing the library."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_LONGEST_CHAIN = 20
# boto3's `upload_file` raises this in place of the service's error, but does not say `from`.
_WRAPPERS = ("S3UploadFailedError",)


class Answer(NamedTuple):
    """What a service said when it refused a call."""

    status: int
    headers: Mapping[str, str]  # with names in lower case
    aws_code: str | None = None


def causes(error: BaseException, implicit_too: bool = False) -> Iterator[BaseException]:
    """The error, and those that it was raised from. With `implicit_too`, also those being handled then."""
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):  # a chain may be a circle
        if link is None:
            return
        yield link
        follows_context = implicit_too or type(link).__name__ in _WRAPPERS
        link = link.__context__ if link.__cause__ is None and follows_context else link.__cause__


def answer_in(error: BaseException) -> Answer | None:
    """The HTTP answer that this error, or one that it was raised from, reports."""
    return next(filter(None, map(_answer_of, causes(error))), None)


def _answer_of(error: BaseException) -> Answer | None:
    """The HTTP answer that this error itself reports."""
    try:
        return _read_answer(error)
    except Exception:  # it is another library's error, whose fields may be anything
        return None


def _read_answer(error: BaseException) -> Answer | None:
    response: Any = getattr(error, "response", None)
    aws_code = None
    if isinstance(response, Mapping):  # botocore
        metadata, aws_code = response.get("ResponseMetadata", {}), response.get("Error", {}).get("Code")
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
    elif hasattr(response, "status_code"):  # requests, httpx, openai and anthropic
        status, headers = response.status_code, getattr(response, "headers", None)
    elif hasattr(error, "headers"):  # urllib, aiohttp and PyGithub
        status, headers = getattr(error, "status", None), error.headers
    else:
        return None
    if not (isinstance(status, int) and 100 <= status < 600):
        return None
    pairs = headers.items() if headers is not None and hasattr(headers, "items") else ()
    return Answer(status, {str(name).lower(): str(value).strip() for name, value in pairs}, aws_code)
