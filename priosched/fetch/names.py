"""Makes and checks file paths. Each is relative, uses forward slashes, and stays in the output folder."""

import hashlib
import re
import sys
import unicodedata
from urllib.parse import unquote, urlsplit

STATE = ".priosched"  # the folder, inside the output folder, where `fetch` keeps its state
_REPORT = re.compile(r"failed(-\d+)?\.csv")
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def folded(path: str) -> str:
    """Normalize case and Unicode, so that paths which a file system may treat as the same compare equal."""
    return unicodedata.normalize("NFC", path.casefold())


def is_report(name: str) -> bool:
    """Return whether the name is reserved for a failure report, such as `failed.csv` or `failed-2.csv`."""
    return bool(_REPORT.fullmatch(folded(name)))


def _safe_name(text: str, max_bytes: int) -> str:
    """Cut `text` to `max_bytes`, and make it safe as part of a file name on any system."""
    text = (
        re.sub(r"[^\w.-]+", "_", unicodedata.normalize("NFC", text))
        .encode()[:max_bytes]
        .decode(errors="ignore")
    )
    return _DEVICE.sub(r"\1_\2", text.strip("._-"))


def name_for(url: str) -> str:
    """Return the default path for a URL, in the form `host/name-hash.ext`.

    The path depends only on the URL, so other rows in the list cannot change it, and other URLs get different
    paths.
    """
    parts = urlsplit(url)
    last = unquote(parts.path.rstrip("/").rpartition("/")[2])
    stem, extension = re.split(r"((?:\.tar)?\.[A-Za-z0-9]{1,8}|)\Z", last[-200:], maxsplit=1)[:2]
    host = _safe_name(parts.hostname or "", 100)
    folder = host if host and not is_report(host) else f"{host}_"
    digest = hashlib.sha256(url.encode()).hexdigest()[:12]
    return f"{folder}/{_safe_name(stem, 100) or 'index'}-{digest}{extension}"


def checked(path: str) -> str:
    """Return the normal form of a path given in the list, or raise ValueError if it is unsafe or invalid."""
    parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".")]
    if re.match(r"[/\\]|[A-Za-z]:|~[/\\]", path) or ".." in parts:
        raise ValueError("the path must stay inside the output folder: no .., and nothing absolute")
    if not parts or path.endswith(("/", "\\")):
        raise ValueError("the path must end in a file's name")
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", path):
        raise ValueError("the path has a control character")
    if re.search(r";[\s\"]*[=+@-]", path):
        raise ValueError("a spreadsheet would take what follows the path's ; for a formula")
    if len(path) > 1000 or any(len(part.encode()) > 255 for part in parts):
        raise ValueError("the path is too long")
    if sys.platform == "win32" and any(re.search(r'[<>:"|?*]|[. ]$', p) or _DEVICE.match(p) for p in parts):
        raise ValueError("Windows does not allow this path")
    if folded(parts[0]) == STATE or is_report(parts[0]):
        raise ValueError(f"the name {parts[0]} is priosched's own")
    return "/".join(parts)
