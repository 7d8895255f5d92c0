"""A list of signed links that is exported again."""

import pytest

from priosched.fetch import Item, fetch, read_list

from .test_run import files

AWS = (
    "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=K{0}&X-Amz-Date=2024010{0}T000000Z&X-Amz-Expires=60"
    "&X-Amz-SignedHeaders=host&X-Amz-Signature={0}"
)
COMPLETE = {
    "AWS": AWS,
    "AWS with a session": AWS + "&X-Amz-Security-Token={0}",
    "older AWS": "AWSAccessKeyId=K&Expires={0}&Signature={0}",
    "Google Cloud": AWS.replace("Amz", "Goog"),
    "older Google Cloud": "GoogleAccessId=K&Expires={0}&Signature={0}",
    "Azure": "sv=2022-11-02&sr=b&sp=r&st={0}&se={0}&spr=https&sig={0}",
    "an Azure account": "sv=2022-11-02&ss=b&srt=o&sp=r&se={0}&sig={0}",
    "CloudFront": "Expires={0}&Signature={0}&Key-Pair-Id=K",
    "CloudFront with a policy": "Policy={0}&Signature={0}&Key-Pair-Id=K",
}


@pytest.mark.parametrize("has_paths", [False, True])
@pytest.mark.parametrize("service", COMPLETE)
def test_only_what_is_missing_is_fetched(server, tmp_path, service, has_paths):
    def export(number, names):
        query = COMPLETE[service].format(number)
        return [Item(f"{server.base}/{name}?{query}", path=name if has_paths else None) for name in names]

    first = fetch(export(1, "a"), tmp_path)
    second = fetch(export(2, "ab"), tmp_path)
    assert [arrival.path for arrival in server.log] == ["/a", "/b"]
    assert second.files[export(2, "a")[0].url] == first.files[export(1, "a")[0].url]
    assert len(files(tmp_path)) == 2


@pytest.mark.parametrize(
    "query",
    [
        "token={0}",
        "sig={0}",
        "se=1&sig={0}",
        "Expires=1&Signature={0}",
        "X-Amz-Signature={0}",
        "versionId={0}&" + AWS,
    ],
)
def test_any_other_parameter_tells_files_apart(server, tmp_path, query):
    for number in (1, 2):
        fetch([f"{server.base}/a?{query.format(number)}"], tmp_path)
    assert len(files(tmp_path)) == 2


def test_of_two_links_to_one_file_the_later_is_used(server, tmp_path):
    result = fetch([f"{server.base}/a?{AWS.format(number)}" for number in (1, 2)], tmp_path)
    assert (result.errors, [arrival.target for arrival in server.log]) == ({}, [f"/a?{AWS.format(2)}"])


def test_a_link_that_is_fetched_from_the_report_counts_for_the_next_export(server, tmp_path):
    links = [f"{server.base}/a?status=403&times=1&{AWS.format(number)}" for number in (1, 2)]
    fetch(read_list(fetch(links[:1], tmp_path).report), tmp_path)
    assert (fetch(links[1:], tmp_path).errors, len(server.log)) == ({}, 2)
