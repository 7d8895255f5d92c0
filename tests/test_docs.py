"""Every Python example in the manual runs, each in a process and a folder of its own."""

import importlib
import re

import pytest

from .support import ROOT, Child

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M), 1)
}


@pytest.fixture
def environment(serve, ca):
    """A proxy that leads every host to a loopback server."""
    token = {"json": {"access_token": "made-up"}}
    proxy = serve(tunnel_to=serve(tls=True, rule=lambda arrival: token if arrival.path == "/token" else {}))
    return {"HTTPS_PROXY": proxy.base, "HTTP_PROXY": proxy.base, "REQUESTS_CA_BUNDLE": ca.path}


def run_example(name, folder, environment):
    (folder / "example.py").write_text(EXAMPLES[name])
    main = "import runpy; runpy.run_path('example.py', run_name='__main__')"
    child = Child(main, prelude="", cwd=folder, env=environment)
    output = child.finish()
    assert child.returncode == 0 and "Traceback" not in child.errors, child.errors
    return output


# `sdks/test_recipes.py` runs the recipes, each against a server that answers as its service does.
@pytest.mark.parametrize("name", [name for name in EXAMPLES if not name.startswith("recipes")])
def test_an_example_runs(name, tmp_path, environment, request):
    if "PRIOSCHED_STORE" in EXAMPLES[name]:
        environment["PRIOSCHED_STORE"] = request.getfixturevalue("database")
    run_example(name, tmp_path, environment)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.parametrize("package", ["priosched", "priosched.fetch", "priosched.observe"])
def test_the_reference_has_every_public_name(package):
    module, reference = importlib.import_module(package), (ROOT / "docs/reference.md").read_text()
    assert [name for name in module.__all__ if not (getattr(module, name) and f"`{name}" in reference)] == []
