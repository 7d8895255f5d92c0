"""What setup.cfg declares."""

import configparser
import re
import sys

from .support import ROOT
from .test_architecture import SOURCES, imports

SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")


def test_every_imported_package_is_declared():
    extras = SETUP["options.extras_require"]
    lists = [
        SETUP["options"]["install_requires"],
        *(extras[name] for name in ("cli", "postgres", "prometheus")),
    ]
    declared = {name.replace("-", "_") for name in re.findall(r"^[\w-]+", "\n".join(lists), re.MULTILINE)}
    imported = {name.partition(".")[0] for path in SOURCES for name in imports(path)}
    imported.remove("typing_extensions")  # only type checkers import it, and they bring their own copy
    assert imported - declared - sys.stdlib_module_names == {"priosched"}


def test_no_minor_release_of_a_required_package_blocks_an_install():
    assert re.findall(r"<\d+\.[\d.]+", SETUP["options"]["install_requires"]) == []
