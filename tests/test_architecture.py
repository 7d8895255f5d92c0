"""The rules of docs/architecture.md."""

import ast
import functools
import graphlib
import importlib
import importlib.util
import inspect
import re
from dataclasses import fields, is_dataclass

import priosched

from .support import ROOT, run_script

LAYERS = [
    "checks clock errors events keys metrics policy redaction sizes",
    "limits",
    "throttle jobs",
    "core stores",
    "pool",
    "preset",
    "scheduler",
    "http batch observe",
    "fetch resumable_map",
    "cli __main__",
]
LAYER_OF = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
PURE = {"collections", "contextvars", "dataclasses", "enum", "functools", "heapq", "itertools", "math"}
PURE |= {"types", "typing"}
SOURCES = sorted(set((ROOT / "priosched").rglob("*.py")) - {ROOT / "priosched/__init__.py"})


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


def may_import(here, name):
    top, there, *_ = [*name.split("."), ""]
    last = name.rpartition(".")[2]
    if top != "priosched":
        return here != "core" or top in PURE or name == "concurrent.futures.CancelledError"
    if there == here:
        return True
    if LAYER_OF[here] > LAYER_OF["scheduler"] and there in ("core", "pool"):
        return last in priosched.__all__
    is_beside = LAYER_OF[there] == LAYER_OF[here] in (0, len(LAYERS) - 1)
    return (LAYER_OF[there] < LAYER_OF[here] or is_beside) and not last.startswith("_")


def test_imports_point_down_and_never_in_a_circle():
    found = [(path, name) for path in SOURCES for name in imports(path)]
    assert [(path, name) for path, name in found if not may_import(package_of(path), name)] == []
    graphlib.TopologicalSorter({module_of(path): imported_modules(path) for path in SOURCES}).prepare()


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


def private_members_of_other_layers(path):
    """The private names that a file uses, although only another layer defines them."""
    own, others = set(), set()
    for source in SOURCES:
        is_same_layer = LAYER_OF[package_of(source)] == LAYER_OF[package_of(path)]
        (own if is_same_layer else others).update(private_members(source))
    exempt = ("self", "raw")  # `raw` is an object of another library
    used = {node.attr for node in nodes(path, ast.Attribute) if getattr(node.value, "id", "") not in exempt}
    if LAYER_OF[package_of(path)] > LAYER_OF["scheduler"]:  # a subclass could inherit the scheduler's pool
        used |= {node.attr for node in nodes(path, ast.Attribute)} & {"_pool"}
    return used & (others - own)


def test_no_layer_reaches_into_anothers_private_fields():
    assert [(path, name) for path in SOURCES for name in private_members_of_other_layers(path)] == []


def test_only_the_monitor_has_the_schedulers_lock_and_conditions():
    users = [
        path.name
        for path in (ROOT / "priosched/pool").glob("*.py")
        if re.search(r"\._lock\b|\bCondition\(", path.read_text())
    ]
    assert users == ["monitor.py"]


def test_only_one_file_imports_pgqueuer():
    users = [path.name for path in SOURCES if any(name.startswith("pgqueuer") for name in imports(path))]
    assert users == ["queue.py"]


def test_fetch_uses_only_the_named_interface_of_batch():
    used = {name for path in SOURCES if package_of(path) == "fetch" for name in imported_modules(path)}
    assert {name for name in used if ".batch" in name} == {"priosched.batch.local"}


def test_every_class_says_what_it_is_for():
    classes = [kind for path in SOURCES for kind in nodes(path, ast.ClassDef)]
    assert [kind.name for kind in classes if not ast.get_docstring(kind)] == []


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


def undocumented_parts(thing):
    text, function = inspect.getdoc(thing), vars(thing).get("__init__") if inspect.isclass(thing) else thing
    if not text:
        return ["the whole"]
    if is_dataclass(thing):
        arguments = [field.name for field in fields(thing) if not is_private(field.name)]
    else:
        arguments = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    return [each for each in arguments if each != "self" and not re.search(rf"\b{each}\b[^\n]*:", text)]


def test_each_public_docstring_explains_each_argument():
    assert [(name, part) for name, thing in public_callables() for part in undocumented_parts(thing)] == []


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, priosched; print(sorted({'requests', 'sqlite3', 'asyncio'} & set(sys.modules)))"
    assert run_script(script, prelude="") == ["[]"]
