"""These tests need the `sdks` extra. They are skipped without it, unless PRIOSCHED_TEST_SDKS is set."""

import os
from importlib.util import find_spec

import pytest

MODULES = """anthropic azure boto3 flask github gitlab googleapiclient gunicorn httpx ipykernel openai pandas
    shopify spotipy stripe twilio"""


@pytest.fixture(autouse=True)
def needs_the_sdks(monkeypatch):
    if not all(map(find_spec, MODULES.split())):
        (pytest.fail if os.environ.get("PRIOSCHED_TEST_SDKS") else pytest.skip)('it needs the "sdks" extra')
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
