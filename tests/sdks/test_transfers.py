"""Uploads through real libraries."""

import io

from priosched import Retry, current_task

from .clients import SLOW_DOWN, s3_client


def test_slow_down_in_upload_file_spends_no_retry(make, serve, tmp_path):
    """boto3 hides the service's answer in the context of an error of its own."""
    server = serve(rule=lambda _: SLOW_DOWN if len(server.log) <= 3 else {"text": ""})
    (tmp_path / "a").write_text("a")
    upload = (
        make(1, retry=Retry(1, base=0.001)).with_options(key="s3").wrap(s3_client(server.base).upload_file)
    )
    upload(str(tmp_path / "a"), "bucket", "a")
    assert len(server.log) == 4


def test_a_file_that_flask_has_received_is_put_back_for_a_retry(make):
    from werkzeug.datastructures import FileStorage

    def upload(file):
        data = file.read()
        if current_task().attempt == 1:
            raise OSError
        return data

    sched = make(1, retry=Retry(1, base=0.001))
    assert sched.submit(upload, FileStorage(io.BytesIO(b"abc"))).result() == b"abc"
