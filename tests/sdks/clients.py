"""One call through each real client library, to a loopback address, with the library's own retries off."""

from contextlib import closing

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


def with_stripe(base, timeout):
    import stripe

    client = stripe.StripeClient(
        "sk_test_made_up",
        base_addresses={"api": base},
        max_network_retries=0,
        http_client=stripe.RequestsClient(timeout=timeout),
    )
    return lambda: client.v1.payment_intents.create({"amount": 500, "currency": "usd"})


def twilio_client(base, timeout):
    from twilio.http.http_client import TwilioHttpClient
    from twilio.rest import Client

    client = Client("ACmadeup", "made-up", http_client=TwilioHttpClient(timeout=timeout))
    client.api.base_url = base
    return client


def with_twilio(base, timeout):
    client = twilio_client(base, timeout)
    return lambda: client.messages.create(to="+15550100", from_="+15550101", body="hello")


def with_spotipy(base, timeout):
    import requests
    import spotipy

    # With a session of its own making, spotipy reports any 5xx as a 429, and drops the headers.
    client = spotipy.Spotify(auth="made-up", requests_session=requests.Session(), requests_timeout=timeout)
    client.prefix = f"{base}/"
    return client.me


def with_gitlab(base, timeout):
    import gitlab

    client = gitlab.Gitlab(base, private_token="made-up", timeout=timeout)
    return lambda: client.projects.get(1, obey_rate_limit=False)


def with_google_client(base, timeout):
    import httplib2
    from googleapiclient.http import HttpRequest
    from googleapiclient.model import JsonModel

    def call():
        with closing(httplib2.Http(timeout=timeout)) as http:  # it cannot be shared between threads
            return HttpRequest(http, JsonModel().response, base).execute()

    return call


def with_google_core(base, timeout):
    import requests
    from google.api_core.exceptions import from_http_response

    def call():
        if not (response := requests.get(base, timeout=timeout)).ok:
            raise from_http_response(response)

    return call


def with_azure(base, timeout):
    from azure.core import PipelineClient
    from azure.core.rest import HttpRequest

    client = PipelineClient(base, policies=[])
    return lambda: client.send_request(HttpRequest("GET", base), read_timeout=timeout).raise_for_status()


def with_shopify(base, timeout):
    from shopify.base import ShopifyConnection

    return lambda: ShopifyConnection(base, timeout=timeout).get("/shop.json")


WITHOUT_HEADERS = [with_twilio, with_gitlab]  # their errors do not keep the answer's headers
CLIENTS = [
    *(with_requests, with_httpx, with_urllib, with_openai, with_anthropic, with_boto3, with_pygithub),
    *(with_stripe, with_spotipy, with_google_client, with_google_core, with_azure, with_shopify),
    *WITHOUT_HEADERS,
]
SLOW_DOWN = {"status": 503, "text": "<Error><Code>SlowDown</Code><Message>Slow down.</Message></Error>"}


def success_for(client):
    """The plan for an answer that the client accepts."""
    return {"text": ""} if client is with_boto3 else {"json": {"id": 1}}
