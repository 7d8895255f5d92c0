"""How keys nest: a tuple is inside each of its prefixes, and a tuple of one stands for its one part."""

from collections.abc import Hashable

from . import checks

MOST_PARTS = 100
# The hidden key under which the tasks that have retries and no key learn together. It is inside the key None.
NO_KEY: Hashable = object()


def canonical(key: Hashable) -> Hashable:
    """The one spelling of a key, under which its limits and pauses are kept."""
    while isinstance(key, tuple) and len(key) == 1 and key[0] is not None:
        key = key[0]
    return key


def path_of(key: Hashable) -> list[Hashable]:
    """The key, followed by each key that it is inside, the outermost last."""
    if key is NO_KEY:
        return [NO_KEY, None]
    path = [key := canonical(key)]
    while isinstance(key, tuple) and len(key) > 1:
        path.append(key := canonical(key[:-1]))
    return path


def check_key(name: str, key: Hashable) -> Hashable:
    if isinstance(key, tuple) and len(key) > MOST_PARTS:
        raise ValueError(f"{name} must be a tuple of at most {MOST_PARTS} parts, not {len(key):,}")
    return checks.hashable(name, key)


def check_storable(key: object) -> None:
    """Accept only keys that can be stored as JSON and read back as an equal value."""
    if isinstance(key, tuple):
        for part in key:
            check_storable(part)
        check_key("key", key)
    elif not isinstance(key, (str, int, type(None))):
        raise checks.wrong_type("a key in a store", "text, a whole number or a tuple of them", key)
