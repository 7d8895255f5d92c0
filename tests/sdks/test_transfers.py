"""boto3's `upload_file` hides the service's answer in the context of an error of its own."""

from priosched import Retry

from .clients import SLOW_DOWN, s3_client


def test_slow_down_in_upload_file_spends_no_retry(make, serve, tmp_path):
    server = serve(rule=lambda _: SLOW_DOWN if len(server.log) <= 3 else {"text": ""})
    (tmp_path / "a").write_text("a")
    upload = (
        make(1, retry=Retry(1, base=0.001)).with_options(key="s3").wrap(s3_client(server.base).upload_file)
    )
    upload(str(tmp_path / "a"), "bucket", "a")
    assert len(server.log) == 4
