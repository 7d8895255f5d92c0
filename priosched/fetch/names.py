"""Where a URL's file goes: a relative path with forward slashes, which cannot leave the output folder."""

import hashlib
import re
import sys
import unicodedata
from urllib.parse import unquote, urlsplit

STATE = ".priosched"  # our own folder, in the output folder
_REPORT = re.compile(r"failed(-\d+)?\.csv")
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def folded(path: str) -> str:
    """Equal for paths that some disk takes for the same."""
    return unicodedata.normalize("NFC", path.casefold())


def is_report(name: str) -> bool:
    return bool(_REPORT.fullmatch(folded(name)))


def _plain(text: str, most: int) -> str:
    text = (
        re.sub(r"[^\w.-]+", "_", unicodedata.normalize("NFC", text)).encode()[:most].decode(errors="ignore")
    )
    return _DEVICE.sub(r"\1_\2", text.strip("._-"))


def name_for(url: str) -> str:
    """`host/name-hash.ext`. It depends on the URL alone, so no other row can change it or claim it."""
    parts = urlsplit(url)
    last = unquote(parts.path.rstrip("/").rpartition("/")[2])
    stem, extension = re.split(r"((?:\.tar)?\.[A-Za-z0-9]{1,8}|)\Z", last[-200:], maxsplit=1)[:2]
    host = _plain(parts.hostname or "", 100)
    folder = host if host and not is_report(host) else f"{host}_"
    digest = hashlib.sha256(url.encode()).hexdigest()[:12]
    return f"{folder}/{_plain(stem, 100) or 'index'}-{digest}{extension}"


def checked(path: str) -> str:
    """A path that the list gives. Raises ValueError."""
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
