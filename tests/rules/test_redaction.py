import pytest

from priosched.rules.redaction import redact


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("404 for url: https://h/a?key=S", "404 for url: https://h/a?..."),
        ("with url: /a?S (Caused by x)", "with url: /a?... (Caused by x)"),
        ("for url 'https://u:S@h:8/a?k=S&b=1'.", "for url 'https://h:8/a?...'."),
        ("postgresql://u:S/S?S@h/db", "postgresql://h/db"),
        ("https://TOKEN@h/a#access_token=S", "https://h/a#..."),
        ("'/a?q=two words&key=S'", "'/a?...'"),
        ("/a?q=two words&key=S", "/a?... words&..."),
        ("no adapter for 'u:S@h/a'", "no adapter for 'h/a'"),
        ("example.com?S", "example.com?..."),
        ('{"url": "https://h/?k=S","code": 1}', '{"url": "https://h/?...","code": 1}'),
        ("example.com?key=S", "example.com?..."),
    ],
)
def test_secrets_are_removed(text, redacted):
    assert redact(text) == redacted
    assert redact(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    ["Did you mean a/b?", "https://h:8/@ada/x#top", "ada@example.com", "WHERE a=? AND b=?", "R&D: 1/2"],
)
def test_other_text_stays(text):
    assert redact(text) == text


def test_a_url_whose_slashes_are_escaped_as_in_json_loses_its_password():
    assert "SECRET" not in redact(r'{"url": "https:\/\/me:SECRET@example.com\/a"}')
