import io
import json
import random
import re
import sys
from urllib.parse import urldefrag

import pytest
import requests

from priosched.fetch import ListError, read_list
from priosched.fetch.items import normal_url, resolve
from priosched.fetch.names import LAYOUTS, name_for

from ..support import run_script

ROWS = [
    ("http://h.example/a?x=1,2", "high", "año/ação €.txt"),
    ("https://h.example/b", "-2.5", ""),
    ("http://h.example/c", "", ""),
]
CLEAN = [
    (ROWS[0][0], 10, ROWS[0][2]),
    (ROWS[1][0], -2.5, name_for(ROWS[1][0])),
    (ROWS[2][0], 0, name_for(ROWS[2][0])),
]


def read(text, encoding="utf-8", **options):
    """A row that would be skipped is an error here."""
    wanted, unusable = resolve(read_list(io.BytesIO(text.encode(encoding)), **options))
    if unusable:
        raise ListError([row[:2] for row in unusable])
    return [(each.url, each.priority, each.path) for each in wanted]


def urls(text, **options):
    return [url for url, _, _ in read(text, **options)]


def table(delimiter=",", header=("url", "priority", "path"), cell='"{}"'):
    return "".join(delimiter.join(map(cell.format, row)) + "\n" for row in (header, *ROWS))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline):
    assert read(table().replace("\n", newline), encoding) == CLEAN


VARIANTS = {
    "semicolons": table(";", cell="{}").replace("2.5", "2,5"),
    "tabs": table("\t", cell="{}"),
    "titles": "sep=,\nLinks from https://h.example,,\n,,\n\n" + table(),
    "case": table(header=("URL", "Priority", "PATH")).replace("high", "High"),
    "spaces": table(";", cell="  {}\xa0 "),
    "spaces before quotes": table(", "),
    "comments and blanks": table().replace("\n", '\n# a "note, http://h.example/no\n,,\n\n', 2),
    "more columns": table().replace("\n", ',"a\nnote"\n').replace('"a\nnote"', "note", 1),
    "pasted twice": table() + "\ufeff" + table(),
    "a numbered column": "#\turl\tpriority\tpath\n"
    + "".join("\t".join((f"#{n}", *r)) + "\n" for n, r in enumerate(ROWS)),
    "a commented header": "# notes\n" * 50 + "# url,priority,path\n" + table().partition("\n")[2],
    "a title that looks like a header": "Files: name, URL, size\n" + table(),
    "a note with a # line and a link": table()
    .replace("\n", ',"a\n#tag\nsee http://h/"\n')
    .replace('"a\n#tag\nsee http://h/"', "note", 1),
    "another name for the column": table(header=("Image URL", "priority", "path")),
    "another name, under a title": "Our images;;\n\n" + table(";", header=("link", "priority", "path")),
    "an unnamed index": table(header=("link", "priority", "path"))
    .replace("\n", "\n7,", 3)
    .replace('"link"', ',"link"'),
    "a huge ignored cell": table().replace("\n", f',"{"x" * 500_000}"\n').replace("x" * 500_000, "note", 1),
    "a json array": json.dumps([{"link": u, "priority": p, "path": f} for u, p, f in ROWS], indent=2),
    "a title with a link in a cell": "Source:,https://h.example/about\n" + table(),
    "another name, under a title as wide": "Photos, 2024, all\n" + table(header=("link", "priority", "path")),
    "another name, and an empty last column": table(header=("link", "priority", "path")).replace("\n", ",\n"),
    "another name, and short rows": table(header=("link", "priority", "path", "note")),
    "another name, and a numbered column": "#\tlink\tpriority\tpath\n"
    + "".join("\t".join((str(n), *r)) + "\n" for n, r in enumerate(ROWS)),
    "captions that begin with #": "title\turl\tpriority\tpath\n"
    + "".join("\t".join(("#1 Dad mug", *r)) + "\n" for r in ROWS),
    "no last newline": table().rstrip(),
    "json lines": "\n\n".join(
        json.dumps({"URL": u, "priority": p or None, "path": f, "x": {}}) for u, p, f in ROWS
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_list_as_people_save_it_gives_the_clean_result(name):
    assert read(VARIANTS[name]) == CLEAN


def test_plain_text_and_repeats():
    text = '# mine\n\n  http://h.example/a?x=1,2  # note\nHTTP://H.example:80/a?x=1,2#part\n"https://h.example/b"\n'
    assert [row[0] for row in read(text)] == [ROWS[0][0], ROWS[1][0]] and read("") == read("url\n") == []
    assert read("url\nhttp://h.example/1,2 b\n")[0][0] == "http://h.example/1,2%20b"
    assert read("url,priority,path\nhttp://h/,1\nhttp://h/,7,p\nhttp://h/,low") == [("http://h/", 7, "p")]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("http://h/\n\nh.example/SECRET", 3, "http://"),
        ("http://u:SECRET@h:port/", 1, "host or port"),
        ("http://h/\u200b", 1, "invisible"),
        ("http://h/a,5", 1, "header"),
        ("http://h/a,High\nhttp://h/b, -2", 1, "header"),
        ('title\turl\n"Heroes\thttp://h/1\n12" single\thttp://h/2', 2, "quote"),
        ('{"url": "http://h/", "path": true}', 1, "text"),
        ("url,path\nhttp://h/,a;=2+2", 2, "formula"),
        ("http://h/a\tname", 1, "header"),
        ("page,image\nhttp://h/,http://h/a.png", 2, "page, image: name one with --url-column"),
        ("url,sha256\nhttp://h/,abc", 2, "64 hexadecimal"),
        ("PK\3\4\0\0", 1, "not text"),
        ("url,priority\nhttp://h/?x=1,2,5", 2, "more cells"),
        ('url,path\nhttp://h/a,"a\nhttp://h/b,b', 2, "quote"),
        ('url,note,path\nhttp://h/a,"hi\nhttp://h/b,x\nhttp://h/c,y\n', 2, "quote"),
        ('url,note,path\nhttp://h/a,"hi\nhttp://h/b,12" single\n', 2, "quote"),
        ("http://h/Track #1.mp3", 1, "%23"),
        ("url,path\nhttp://h/Track #1.mp3,a", 2, "%23"),
        ('"http://h/a","x"', 1, "header"),
        ("url,URL\nhttp://h/,http://i/", 2, "twice"),
        ("url,priority\n,5", 2, "missing"),
        ("url,priority\nhttp://h/,urgent", 2, "critical"),
        ("url,priority\nhttp://h/,nan", 2, "priority"),
        ("url;priority\nhttp://h/;1,000", 2, "thousands"),
        ('{"url": "http://h/"}\n{"url": ', 2, "one object"),
        ('[\n"http://h/",\nx]', 3, "not JSON"),
        ('["http://h/", 5]', 2, "not a URL"),
        ('{"url": 5}', 1, "text"),
        ("url,path\nhttp://h/,a\nhttp://h/,b", 3, "another path"),
        (
            "url,path\nhttp://h/a,É\nhttp://h/b,e\u0301",
            2,
            "line 3 has the same path.*\nline 3: line 2 has the same path",
        ),
        ("url,path\nhttp://h/a,a/b\nhttp://h/b,A", 3, "folder in the path of line 2"),
        *[
            (f"url,path\nhttp://h/,{path}", 2, "inside")
            for path in ("../a", "a\\..\\..\\b", "/etc/a", "C:\\a", "~/a")
        ],
        *[(f"url,path\nhttp://h/,{path}", 2, "own") for path in ("Failed.csv", "./.priosched/jobs.db")],
        ("url,path\nhttp://h/,a/", 2, "file's name"),
        (f"url,path\nhttp://h/,{'é' * 200}", 2, "too long"),
    ],
)
def test_a_bad_row_is_named_by_its_line(text, line, cause):
    with pytest.raises(ListError, match=f"^line {line}: .*{cause}") as caught:
        read(text)
    assert "SECRET" not in str(caught.value)


def test_every_bad_row_is_named_at_once():
    with pytest.raises(ListError, match="and 10 more") as caught:
        read("url,priority\n" + "nonsense\nhttp://h/,1,2\n" * 15)
    assert [line for line, _ in caught.value.problems] == list(range(2, 32))


@pytest.mark.parametrize("bad", ["nonsense", "http://h/,1,2"], ids=["by fetch", "by read_list"])
def test_a_list_with_too_many_bad_rows_is_refused_and_not_read_to_its_end(bad):
    with pytest.raises(ListError, match="a list with over 100,000 such rows is refused") as caught:
        resolve(read_list(io.BytesIO(("url,priority\nhttp://h/\n" + f"{bad}\n" * 150_000).encode())))
    assert len(caught.value.problems) == 100_001


def test_a_list_with_as_many_bad_rows_as_are_allowed_is_used():
    wanted, unusable = resolve(["nonsense"] * 100_000 + ["http://h/"])
    assert (len(wanted), len(unusable)) == (1, 100_000)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a limit on memory")
def test_millions_of_bad_rows_are_refused_within_a_bounded_memory(tmp_path):
    (tmp_path / "list").write_text("nonsense\n" * 4_900_000)
    script = """
        import resource
        from priosched.fetch import ListError, fetch, read_list
        resource.setrlimit(resource.RLIMIT_AS, (400_000_000, 400_000_000))
        try:
            fetch(read_list(sys.argv[1] + "/list"), sys.argv[1])
        except ListError as error:
            say(error.problems[0])
    """
    assert "must begin with http://" in run_script(script, tmp_path)[0]


def test_a_url_is_spelled_as_requests_spells_it():
    """Names and ids have a hash of this spelling, and earlier releases took it from requests."""
    pieces = [
        *map(chr, range(32, 127)),
        *"//..??##%%;é東",
        "%41",
        "%7e",
        "%2f",
        "%2E",
        "%c3%A9",
        "%25",
        "/../",
    ]
    chance = random.Random(0)
    for _ in range(20_000):
        url = "HTTP://Ü:p@É.example:81" + chance.choice("/?#\\") + "".join(chance.choices(pieces, k=6))
        (request := requests.PreparedRequest()).prepare_url(url, None)
        assert normal_url(url)[0] == urldefrag(request.url).url, url


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://Example.com/docs/My%20Report.pdf?token=x", "example.com/My_Report-HASH.pdf"),
        ("http://h/", "h/index-HASH"),
        ("http://h/a/b.tar.gz", "h/b-HASH.tar.gz"),
        ("http://h/..%2F..%2F.bashrc", "h/index-HASH.bashrc"),
        ("http://con/-rf%00%5Cx", "con_/rf_x-HASH"),
        ("http://[::1]:8/caf%C3%A9", "1/café-HASH"),
        ("http://h/" + "x" * 999, f"h/{'x' * 100}-HASH"),
    ],
)
def test_a_name_is_readable_and_harmless(url, name):
    before, _, after = name.partition("HASH")
    assert name_for(url)[: len(before)] + name_for(url)[len(before) + 12 :] == before + after


def test_names_differ_for_urls_that_differ_only_in_case_or_query():
    assert len({name_for(f"http://h/{tail}").lower() for tail in ("a", "A", "a?1", "a/", "b/a")}) == 5


@pytest.mark.parametrize(
    "lines",
    [
        ["https://h.example/a.jpg", "https://h.example/img/flat,220x200,075,t.jpg"],
        ["https://h.example/map/@48.85,2.35", "https://h.example/items?ids=1,2"],
        ["https://h.example/wiki/Paris,_Texas"],
        ["https://h.example/a,1", "https://h.example/b;high", "https://h.example/c,https://i.example/"],
    ],
)
@pytest.mark.parametrize("header", ["", "Links\n"])
def test_a_line_of_a_plain_list_is_one_url_whatever_commas_it_has(lines, header):
    assert urls(header + "\n".join(lines)) == lines
    assert urls(json.dumps(lines)) == lines


def test_a_column_of_urls_that_is_named_path_does_not_name_the_files():
    assert read("id,path\n1,http://h/a") == [("http://h/a", 0, name_for("http://h/a"))]


def test_url_column_chooses_among_several():
    assert urls("page,Image\nhttp://h/,http://h/a.png", url_column="IMAGE") == ["http://h/a.png"]
    with pytest.raises(ListError, match="no column is named typo"):
        urls("page,n\nhttp://h/,1", url_column="typo")


def test_a_code_page_that_was_assumed_is_named_and_another_may_be_given(caplog):
    data = "url,path\nhttp://h/,отчёт".encode("cp1251")
    assert next(read_list(io.BytesIO(data), encoding="cp1251")).path == data[19:].decode("cp1251")
    assert caplog.text == ""
    next(read_list(io.BytesIO(data)))
    assert "was read as cp1252" in caplog.text
    with pytest.raises(ValueError, match="'klingon' is unknown"):
        next(read_list(io.BytesIO(data), encoding="klingon"))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a limit on memory")
@pytest.mark.parametrize(
    ("command", "message"), [("cat /dev/zero", "256 MB"), ("yes", "over 5,000,000 lines")]
)
def test_an_endless_list_is_refused_within_a_bounded_memory(command, message):
    script = """
        import resource, subprocess
        from priosched.fetch import ListError, read_list
        source = subprocess.Popen(sys.argv[1].split(), stdout=subprocess.PIPE)
        resource.setrlimit(resource.RLIMIT_AS, (400_000_000, 400_000_000))
        try:
            next(read_list(source.stdout))
        except ListError as error:
            say(error)
        source.kill()
    """
    assert message in run_script(script, command)[0]


@pytest.mark.parametrize("filler", ["\t", " ", ",", '"', "\r", "1", ";1."])
@pytest.mark.parametrize("template", ["http://h/{}x", "x{}x\nhttp://h/", "url,priority\nhttp://h/,1{}x"])
def test_a_long_run_of_one_character_ends_in_an_answer(filler, template):
    """With work that grew with the square of the length, this would pass the tests' time limit."""
    try:
        assert len(read(template.format(filler * 400_000))) == 1
    except ListError as error:
        assert error.problems


@pytest.mark.parametrize(
    ("path", "tree", "flat"),
    [
        ("/a/My%20Report.pdf?x=1", "h/a/My Report.pdf", "My Report.pdf"),
        ("/docs/", "h/docs/index", "docs"),
        ("/हिन्दी/ที่นี่.txt", "h/हिन्दी/ที่นี่.txt", "ที่นี่.txt"),
        ("/%2E%2E%2F/..%5C.profile", "h/.._~/.._~.profile", "_.._~.profile"),
        ("/con/failed.csv", "h/con_~/failed.csv", "_failed.csv"),
        ("/a%00%1B;=1/" + "é" * 300 + ".tar", f"h/a___=1~/{'é' * 100}~.tar", f"{'é' * 100}~.tar"),
    ],
)
def test_the_other_layouts_keep_names_readable_and_harmless(path, tree, flat):
    made = [LAYOUTS[layout](f"http://h:81{path}") for layout in ("tree", "flat")]
    assert [re.sub(r"~[0-9a-f]{8}", "~", name) for name in made] == [tree, flat]


GROUPS = {"apple": ["http://h/a0.zip", "http://h/a1.zip"], "bench": ["http://h/b0.zip"]}


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (json.dumps(GROUPS, indent=2), "array of URLs"),
        (json.dumps(GROUPS), "array of URLs"),
        ('{"files": [\n{"url": "http://h/a"},\n{"url": "http://h/b"}\n]}', "array of URLs"),
        ("http://h/a.pdf first.pdf\nhttp://h/get?id=2 second.pdf", "url,path"),
        ("http://h/a.pdf first.pdf", "url,path"),
        ("http://h/17 first\nhttp://h/18 second", "url,path"),
        ("url name\nhttp://h/a.pdf first.pdf\nhttp://h/b.pdf second.pdf", "url,path"),
        ("http://h/a\tfirst\nhttp://h/b\tsecond", "url,path"),
        ("http://h/a.pdf,first.pdf\nhttp://h/b.pdf,second.pdf", "url,path"),
        ("http://h/a.pdf?sig=1,first.pdf\nhttp://h/get?id=2,second.pdf", "url,path"),
        ('{"next": "http://h/2", "results": ["http://h/a.zip"]}', "array of URLs"),
        ("models,http://h/a.bin\nfonts,http://h/b.ttf", "add a header"),
        ('"models";"http://h/a.bin"\n"fonts";"http://h/b.ttf"', "add a header"),
        ("a.bin http://h/1\nb.bin http://h/2", "add a header"),
    ],
)
def test_a_list_of_another_shape_is_refused_whole_with_one_message(text, advice):
    with pytest.raises(ListError, match=advice) as caught:
        next(read_list(io.BytesIO(text.encode())))
    assert len(caught.value.problems) == 1


def test_one_line_with_a_name_after_its_url_is_a_bad_row():
    with pytest.raises(ListError, match=r"^line 2: [^\n]*more than a URL[^\n]*$"):
        read("http://h/a\nhttp://h/b.pdf name.pdf\nhttp://h/c")


@pytest.mark.parametrize(
    "text",
    [
        "http://h/My Report.pdf",
        "http://h/a\nhttp://h/My Report.pdf\nhttp://h/search?q=two words",
        "http://h/a\nhttp://h/get?file=My Report.pdf\nhttp://h/Node.js Guide.pdf\nhttp://h/St.Louis map.pdf",
        "http://h/a?fields=user.name,user.id\nhttp://h/b?fields=user.name,user.id",
        "link\nhttp://h/My Report.pdf\nhttp://h/Your Report.pdf",
        "url\nhttp://h/a.b c.pdf\nhttp://h/a.b d.pdf",
        "http://h/a.pdf;jsessionid=1\nhttp://h/b.pdf;jsessionid=1",
    ],
)
def test_a_space_or_a_semicolon_may_still_be_part_of_a_url(text):
    assert urls(text) == [line.replace(" ", "%20") for line in text.splitlines() if "://" in line]


NAMED = "file_name\tcdn_link\npart_000.tar\thttp://h/Zx81kq.tar?sig=abc\n"


def test_path_column_names_the_files(caplog):
    assert read(NAMED, path_column="File_Name") == [("http://h/Zx81kq.tar?sig=abc", 0, "part_000.tar")]
    assert caplog.text == ""


def test_a_path_column_that_is_missing_is_refused():
    with pytest.raises(ListError, match="the columns are: file_name, cdn_link"):
        read(NAMED, path_column="typo")


@pytest.mark.parametrize(
    ("text", "is_named"),
    [
        (NAMED, True),
        ("name,url\na.pdf,http://h/1", True),
        ("name,url\nAda Lovelace,http://h/1", False),
        ("file_name,path,url\na.pdf,b.pdf,http://h/1", False),
    ],
)
def test_an_unused_column_is_named_if_it_seems_to_name_the_files(caplog, text, is_named):
    read(text)
    assert ("--path-column" in caplog.text) == is_named


def test_the_command_that_wrote_a_report_can_read_it_with_the_same_path_column():
    assert read("url,priority,path,error\nhttp://h/,0,a,HTTP 404", path_column="file_name")[0][2] == "a"


def test_a_list_that_begins_with_two_boms_keeps_its_first_row():
    file = io.BytesIO("\ufeff\ufeffhttps://h.example/a\nhttps://h.example/b\n".encode())
    assert [item.url for item in read_list(file)] == ["https://h.example/a", "https://h.example/b"]
