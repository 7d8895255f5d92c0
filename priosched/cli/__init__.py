"""The `priosched` command. It parses arguments, calls the library, and prints progress and messages."""

import sys
from importlib.util import find_spec


def main() -> None:
    """Run the command, or exit with installation advice if the "cli" extra is missing."""
    if not (find_spec("click") and find_spec("rich")):
        sys.exit(
            'The priosched command needs the "cli" extra. In the project\'s folder: pip install ".[cli]"'
        )
    try:
        from .commands import priosched
    except KeyboardInterrupt:
        sys.exit(130)
    priosched(prog_name="priosched")
