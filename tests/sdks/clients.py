"""One call through each real client library, to a loopback address, with the library's own retries off."""

from ..support import read_with_urllib

MESSAGES = [{"role": "user", "content": "hello"}]


def with_requests(base, timeout):
    import requests

    return lambda: requests.get(base, timeout=timeout).raise_for_status()


def with_httpx(base, timeout):
    import httpx

    return lambda: httpx.get(base, timeout=timeout).raise_for_status()


def with_urllib(base, timeout):
    return lambda: read_with_urllib(base, timeout=timeout)


def with_openai(base, timeout, max_retries=0):
    import openai

    client = openai.OpenAI(base_url=base, api_key="made-up", max_retries=max_retries, timeout=timeout)
    return lambda: client.chat.completions.create(model="m", messages=MESSAGES)


def with_anthropic(base, timeout):
    import anthropic

    client = anthropic.Anthropic(base_url=base, api_key="made-up", max_retries=0, timeout=timeout)
    return lambda: client.messages.create(model="m", max_tokens=5, messages=MESSAGES)


def s3_client(base, timeout=60, retries=None):
    import boto3
    from botocore.config import Config

    config = Config(
        retries=retries or {"total_max_attempts": 1}, read_timeout=timeout, max_pool_connections=32
    )
    credentials = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    return boto3.client("s3", endpoint_url=base, region_name="us-east-1", config=config, **credentials)


def with_boto3(base, timeout, retries=None):
    client = s3_client(base, timeout, retries)
    return lambda: client.delete_object(Bucket="bucket", Key="key")


def with_pygithub(base, timeout, **options):
    import github

    options = {"retry": None, "seconds_between_requests": 0, **options}
    client = github.Github(
        base_url=base, auth=github.Auth.Token("made-up"), timeout=max(1, int(timeout)), **options
    )
    return lambda: client.get_user("ada")


CLIENTS = [with_requests, with_httpx, with_urllib, with_openai, with_anthropic, with_boto3, with_pygithub]
SLOW_DOWN = {"status": 503, "text": "<Error><Code>SlowDown</Code><Message>Slow down.</Message></Error>"}
