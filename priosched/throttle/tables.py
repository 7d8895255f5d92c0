"""What services and client libraries are known to report. `verdict.py` applies these tables.

A new SDK or error code is one more row here, and one more test.
"""

import re
import socket
from typing import NamedTuple

# Statuses

THROTTLING_STATUSES = frozenset({429, 529})
UNAVAILABLE_STATUSES = frozenset({500, 502, 503, 504, 520, 521, 522, 523, 524, 530})
# With these, the call may have reached the application, which may have carried it out.
STATUSES_WITH_EFFECT = frozenset({500, 504, 520, 524})
TIMEOUT_STATUSES = frozenset({504, 524})
OVERLOAD_STATUSES = frozenset({502, 503})  # some servers and proxies throttle with these
STATUSES_WITH_MEANINGFUL_BODY = frozenset({400, 403, 429})
MADE_UP_STATUSES = frozenset({408, 500})  # litellm gives these to a call that got no answer

# Error codes

PERMANENT_CODES = (
    "insufficient_quota",  # OpenAI
    "credit_balance_exhausted",  # OpenAI
    "spend_limit_exceeded",  # OpenAI
    "request_too_large",  # OpenAI
    "enforced_spend_limit_reached",  # Anthropic
)
THROTTLING_CODES = (
    "secondary_rate_limit",  # GitHub
    "rateLimitExceeded",  # Google
    "userRateLimitExceeded",  # Google
    # The rest are those that botocore's own retry rules take for throttling.
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "TransactionInProgressException",
)
RETRYABLE_CODES = ("RequestTimeout", "RequestTimeoutException")  # AWS
# These say no more than their status does, and only appear in a verdict's reason.
DESCRIPTIVE_CODES = ("rate_limit_exceeded", "rate_limit_error", "overloaded_error", "RESOURCE_EXHAUSTED")
# If an answer has several codes, the first in this order counts.
KNOWN_CODES = PERMANENT_CODES + THROTTLING_CODES + RETRYABLE_CODES + DESCRIPTIVE_CODES

# GitHub may ban an account that comes back sooner than this after a limit that states no wait.
DEFAULT_WAITS = {"secondary_rate_limit": 60.0}
# An error in the middle of a stream has the stream's status of 200. It counts as the status given here.
STREAM_ERRORS = {"overloaded_error": 529}  # Anthropic

# Bodies. These are searched as text, because the start of a long body is not valid JSON or XML.

CODE_IN_BODY = re.compile(
    r'(?:"(?:code|error_code|reason|status|type|__type)"\s*:\s*"(?:[\w.]+#)?|<Code>)(\w+)["<]'
)
# Each row has a text, the statuses with which it counts, and our code for it.
PHRASES = (
    ("secondary rate limit", (403, 429), "secondary_rate_limit"),
    ("Request too large", (429,), "request_too_large"),
    ("_spend_limit_exceeded", (429,), "spend_limit_exceeded"),
)
WAITS_IN_BODY = (
    re.compile(r'"retryDelay"\s*:\s*"([0-9]{1,9}(?:\.[0-9]+)?)s"'),  # Gemini
    re.compile(r"retry_delay \{\\n\s*seconds: ([0-9]{1,9})"),  # the same over gRPC
)

# Where an error keeps the answer. Of each list, the first field with a value of the right type counts.

STATUS_FIELDS = (
    "response.status_code",  # requests, httpx, openai, anthropic and azure-core
    "response.ResponseMetadata.HTTPStatusCode",  # botocore
    "resp.status",  # google-api-python-client
    "http_status",  # stripe and spotipy
    "response_code",  # python-gitlab
    "status_code",  # litellm
    "args.1.status_code",  # twilio, for a page of a list
)
# Many errors have fields of these names, so they count only beside one of `HTTP_CLIENT_FIELDS`.
AMBIGUOUS_STATUS_FIELDS = ("status", "code")
HTTP_CLIENT_FIELDS = (
    "headers",  # urllib, aiohttp and PyGithub
    "uri",  # twilio
    "url",  # ShopifyAPI
    "grpc_status_code",  # google-api-core
)
HEADER_FIELDS = ("response.headers", "response.ResponseMetadata.HTTPHeaders", "resp", "headers")
CODE_FIELDS = ("response.Error.Code", "code")
BODY_FIELDS = (
    "response._content",  # requests, httpx and azure-core, once the body is loaded
    "body",  # openai and anthropic
    "content",  # google-api-python-client
    "http_body",  # stripe
    "response_body",  # python-gitlab
    "_GithubException__data",  # PyGithub
    "_details",  # google-api-core
)

# boto3's `upload_file` raises this in place of the service's error, but does not say `from`.
WRAPPERS = ("S3UploadFailedError",)
CAUSE_FIELD = "inner_exception"  # azure-core sets this in place of `__cause__`

# Calls that got no answer


class ConnectionFailure(NamedTuple):
    """An error that shows that a call got no answer."""

    error: type[OSError] | str  # a class, or the exact name of one that we do not import
    reason: str
    may_have_been_sent: bool = False
    is_timeout: bool = False
    text: str = ""  # what the error's message must contain


# The names of `ssl`'s errors for a connection that has ended, as opposed to one that is not trusted.
TLS_CUT_OFF = ("SSLEOFError", "SSLZeroReturnError", "SSLSyscallError")
# The first row that fits counts.
CONNECTION_FAILURES = (
    ConnectionFailure(socket.gaierror, "name not found"),
    ConnectionFailure(ConnectionRefusedError, "connection refused"),
    ConnectionFailure("ConnectTimeout", "connection timed out"),  # requests and httpx
    ConnectionFailure("ConnectTimeoutError", "connection timed out"),  # urllib3 and botocore
    ConnectionFailure("ConnectionTimeoutError", "connection timed out"),  # aiohttp
    ConnectionFailure("ReadTimeout", "timed out", may_have_been_sent=True, is_timeout=True),
    ConnectionFailure(TimeoutError, "timed out", may_have_been_sent=True, is_timeout=True),
    ConnectionFailure(ConnectionError, "connection closed", may_have_been_sent=True),
    ConnectionFailure("ServerDisconnectedError", "connection closed", may_have_been_sent=True),  # aiohttp
    # httpx raises the same class for a broken body, which does not show an outage.
    ConnectionFailure(
        "RemoteProtocolError", "connection closed", may_have_been_sent=True, text="disconnected"
    ),
    *(ConnectionFailure(name, "connection closed", may_have_been_sent=True) for name in TLS_CUT_OFF),
)
