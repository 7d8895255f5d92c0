"""Makes untrusted text safe to print on a terminal."""


def printable(text: str) -> str:
    """Replace each unprintable character, such as a terminal control code, with its backslash escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
