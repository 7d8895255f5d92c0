"""The rules of docs/architecture.md."""

import ast
import functools
import graphlib
import importlib
import importlib.util
import inspect
import re
from dataclasses import fields, is_dataclass

import pytest

import priosched

from .support import ROOT, run_script

LAYERS = {
    **dict.fromkeys(
        (
            "checks",
            "clock",
            "errors",
            "events",
            "keys",
            "metrics",
            "policy",
            "priorities",
            "redaction",
            "sizes",
        ),
        0,
    ),
    **{
        "rules": 1,
        "core": 2,
        "storage": 2,
        "pool": 3,
        "preset": 4,
        "scheduler": 5,
        "http": 6,
        "batch": 6,
        "observe": 6,
        "fetch": 7,
    },
    **dict.fromkeys(("cli", "__main__"), 8),
}
PURE = {"collections", "contextvars", "enum", "heapq", "itertools", "math", "types", "typing"}
SOURCES = sorted(set((ROOT / "priosched").rglob("*.py")) - {ROOT / "priosched/__init__.py"})
each_source = pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))


def nodes(path, *kinds):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def package_of(path):
    return path.relative_to(ROOT / "priosched").parts[0].removesuffix(".py")


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports(path):
    """Each imported name in full, wherever in the file it is imported."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in nodes(path, ast.Import, ast.ImportFrom):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        else:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imported_modules(path):
    modules = set(map(module_of, SOURCES))
    return {name if name in modules else name.rpartition(".")[0] for name in imports(path)} & modules


@each_source
def test_imports_point_down(path):
    here = package_of(path)
    for name in imports(path):
        top, there, *_ = [*name.split("."), ""]
        if top != "priosched":
            assert here != "core" or top in PURE or name == "concurrent.futures.CancelledError", name
        elif there != here:
            assert LAYERS[there] < LAYERS[here] or LAYERS[there] == LAYERS[here] in (0, 8), name
            assert not name.rpartition(".")[2].startswith("_"), name
            if LAYERS[here] > LAYERS["scheduler"] and there in ("core", "pool"):
                assert name.rpartition(".")[2] in priosched.__all__, f"{name} is not public"


def test_there_is_no_import_circle():
    graph = {module_of(path): imported_modules(path) for path in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@functools.cache
def private_members(path):
    """The private names that a file gives to its classes and objects."""
    names = {node.attr for node in nodes(path, ast.Attribute) if isinstance(node.ctx, ast.Store)}
    for statement in (statement for kind in nodes(path, ast.ClassDef) for statement in kind.body):
        targets = [getattr(statement, "target", None), *getattr(statement, "targets", ())]
        names |= {getattr(statement, "name", ""), *(getattr(target, "id", "") for target in targets)}
    return set(filter(is_private, names))


@each_source
def test_no_layer_reaches_into_anothers_private_fields(path):
    own, others = set(), set()
    for source in SOURCES:
        is_same_layer = LAYERS[package_of(source)] == LAYERS[package_of(path)]
        (own if is_same_layer else others).update(private_members(source))
    exempt = ("self", "raw")  # `raw` is an object of another library
    used = {node.attr for node in nodes(path, ast.Attribute) if getattr(node.value, "id", "") not in exempt}
    inherited = {node.attr for node in nodes(path, ast.Attribute)} & {"_pool"}
    assert used & (others - own) == set()
    assert LAYERS[package_of(path)] <= LAYERS["scheduler"] or not inherited


def test_only_the_monitor_has_the_schedulers_lock_and_conditions():
    users = [
        path.name
        for path in (ROOT / "priosched/pool").glob("*.py")
        if re.search(r"\._lock\b|\bCondition\(", path.read_text())
    ]
    assert users == ["monitor.py"]


def test_only_one_file_knows_pgqueuer():
    pattern = r"import pgqueuer|from pgqueuer|(FROM|UPDATE|ON) queue(_log)?\b"
    assert [path.name for path in SOURCES if re.search(pattern, path.read_text())] == ["queue.py"]


def test_fetch_uses_only_the_named_interface_of_batch():
    used = {name for path in SOURCES if package_of(path) == "fetch" for name in imported_modules(path)}
    assert {name for name in used if ".batch" in name} == {"priosched.batch.local", "priosched.batch.values"}


@each_source
def test_every_class_says_what_it_is_for(path):
    assert [kind.name for kind in nodes(path, ast.ClassDef) if not ast.get_docstring(kind)] == []


def public_callables():
    for package in ("priosched", "priosched.fetch", "priosched.observe"):
        module = importlib.import_module(package)
        for name in module.__all__:
            yield name, (thing := getattr(module, name))
            for member in vars(thing) if inspect.isclass(thing) else ():
                if not member.startswith("_") and isinstance(
                    vars(thing)[member], (property, type(is_private))
                ):
                    yield f"{name}.{member}", getattr(thing, member)


@pytest.mark.parametrize(
    ("name", "thing"), list(public_callables()), ids=lambda value: value if isinstance(value, str) else ""
)
def test_a_public_docstring_explains_each_argument(name, thing):
    text, function = inspect.getdoc(thing), vars(thing).get("__init__") if inspect.isclass(thing) else thing
    if is_dataclass(thing):
        arguments = [field.name for field in fields(thing)]
    else:
        arguments = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    assert text
    assert [each for each in arguments if each != "self" and not re.search(rf"\b{each}\b[^\n]*:", text)] == []


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, priosched; print(sorted({'requests', 'sqlite3', 'asyncio'} & set(sys.modules)))"
    assert run_script(script, prelude="") == ["[]"]
