"""The import rules of docs/architecture.md."""

import ast
import importlib.util

import pytest

import priosched

from .support import ROOT, run_script

FLOORS = {
    **dict.fromkeys(("checks", "errors", "events", "metrics", "policy", "rules"), 0),
    **{"core": 1, "pool": 2, "scheduler": 3, "http": 4, "batch": 4, "observe": 4, "fetch": 5},
    **dict.fromkeys(("cli", "__main__"), 6),
}
PURE = {"__future__", "collections", "contextvars", "heapq", "itertools", "math", "types", "typing"}
SOURCES = sorted(set((ROOT / "priosched").rglob("*.py")) - {ROOT / "priosched/__init__.py"})


def imports(path):
    """Each imported name, in full."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_down(path):
    here = path.relative_to(ROOT / "priosched").parts[0].removesuffix(".py")
    for name in imports(path):
        top, there, *_ = [*name.split("."), ""]
        if top != "priosched":
            assert here != "core" or top in PURE or name == "concurrent.futures.CancelledError", name
        elif there != here:
            assert FLOORS[there] < FLOORS[here] or FLOORS[there] == FLOORS[here] in (0, 6), name
            if FLOORS[here] > FLOORS["scheduler"] and there in ("core", "pool"):
                assert name.rpartition(".")[2] in priosched.__all__, f"{name} is not public"


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_nothing_above_the_scheduler_reaches_into_it(path):
    here = path.relative_to(ROOT / "priosched").parts[0].removesuffix(".py")
    attributes = {
        node.attr for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)
    }
    assert FLOORS[here] <= FLOORS["scheduler"] or "_pool" not in attributes


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, priosched; print(sorted({'requests', 'sqlite3', 'asyncio'} & set(sys.modules)))"
    assert run_script(script, prelude="") == ["[]"]
