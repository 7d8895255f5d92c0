"""Makes and checks file paths. Each is relative, uses forward slashes, and stays in the output folder."""

import hashlib
import os
import re
import sys
import unicodedata
from functools import lru_cache
from urllib.parse import unquote, unquote_to_bytes, urlsplit

STATE = ".priosched"  # the folder, inside the output folder, where `fetch` keeps its state
LONGEST_PATH = 1000  # characters
MOST_CACHED = 1 << 16  # how many hosts have their normal form and their folder remembered
_REPORT = re.compile(r"failed(-\d+)?\.csv")
_JOINERS = "\u200c\u200d"  # they are invisible, and part of the spelling of many Persian and Indian words
_DATA_EXTENSIONS = (
    "zip z01 tar gz tgz bz2 xz zst lz4 7z rar jar whl iso dmg deb rpm apk exe msi pdf epub doc docx ppt pptx "
    "xls xlsx csv tsv json jsonl ndjson geojson xml sql parquet arrow feather avro orc h5 hdf5 nc mat npy "
    "npz pkl pickle rds db sqlite bin dat pt pth ckpt safetensors onnx gguf tfrecord fasta fastq vcf bam "
    "jpg jpeg png gif webp tif tiff mp3 wav flac ogg mp4 mkv mov webm"
)
# The end of the name of an archive, a document, or a data or media file. A split archive adds a counter.
DATA_NAME = re.compile(rf"\.({_DATA_EXTENSIONS.replace(' ', '|')})(\.\d+|\.a[a-z])?\Z", re.IGNORECASE)
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_UNSAFE = re.compile(r"[^\w.-]+")
_EXTENSION = re.compile(r"\.(tar\.)?[A-Za-z0-9]{1,8}\Z")


def folded(path: str) -> str:
    """Normalize case and Unicode, so that paths which a file system may treat as the same compare equal."""
    return unicodedata.normalize("NFC", path.casefold())


def is_report(name: str) -> bool:
    """Return whether the name is reserved for a failure report, such as `failed.csv` or `failed-2.csv`."""
    return bool(_REPORT.fullmatch(folded(name)))


def _safe_name(text: str, max_bytes: int) -> str:
    """Cut `text` to `max_bytes`, and make it safe as part of a file name on any system."""
    text = _UNSAFE.sub("_", unicodedata.normalize("NFC", text))
    return _without_devices(text.encode()[:max_bytes].decode(errors="ignore").strip("._-"))


def _without_devices(text: str) -> str:
    """Windows takes a name such as `con` or `con.txt` for a device. So such a word gets an underscore."""
    return ".".join([f"{part}_" if _DEVICE.search(part[-4:]) else part for part in text.split(".")])


def _split(url: str) -> tuple[str, str]:
    """Return a normal URL's host as a folder's name, and its path without the first slash."""
    _, _, authority, path = url.partition("?")[0].split("/", 3)
    return _folder_of(authority), path


@lru_cache(MOST_CACHED)
def _folder_of(authority: str) -> str:
    name = _safe_name(urlsplit(f"//{authority}").hostname or "", 100)
    return name if name and not is_report(name) else f"{name}_"


def _readable_name(segment: str) -> str:
    """A segment of a URL's path as a file's name.

    Only what some system would refuse or misread is replaced or cut off. Two segments could then have the
    same name, so a name that had to be changed gets a hash of its segment.
    """
    text = unicodedata.normalize("NFC", unquote(segment))
    text = "".join(char if char.isprintable() or char in _JOINERS else "_" for char in text)
    text = re.sub(r'[/\\<>:"|?*;]', "_", text).strip(" ").rstrip(". ") or "_"
    stem, extension = os.path.splitext(text) if len(os.path.splitext(text)[1]) <= 10 else (text, "")
    stem = _without_devices(stem.encode()[:200].decode(errors="ignore"))
    if stem + extension != unicodedata.normalize("NFC", unquote(segment, errors="surrogateescape")):
        stem += _hash_of(segment)
    return stem + extension


def _hash_of(segment: str) -> str:
    return f"~{hashlib.sha256(unquote_to_bytes(segment)).hexdigest()[:8]}"


def older_name(layout: str, url: str) -> str:
    """The name that format versions 1 and 2 gave a URL. They added no hash to a changed segment."""
    name = LAYOUTS[layout](url)
    for segment in urlsplit(url).path.split("/") if "~" in name else ():
        name = name.replace(_hash_of(segment), "")
    return name


def _tree_name(url: str) -> str:
    host, path = _split(url)
    *folders, last = path.split("/")
    return "/".join([host, *map(_readable_name, [*filter(None, folders), last or "index"])])


def _flat_name(url: str) -> str:
    """A name such as `.profile` or `-rf` could do harm in the folder that the user works in."""
    name = _readable_name(urlsplit(url).path.rstrip("/").rpartition("/")[2] or "index")
    return f"_{name}" if name[0] in ".-~" or is_report(name) else name


def name_for(url: str) -> str:
    """Return the default path for a URL, in the form `host/name-hash.ext`.

    The path depends only on the URL, so other rows in the list cannot change it, and other URLs get different
    paths.
    """
    host, path = _split(url)
    last = unquote(path.rstrip("/").rpartition("/")[2])[-200:]
    cut = match.start() if (match := _EXTENSION.search(last)) else len(last)
    digest = hashlib.sha256(url.encode()).hexdigest()[:12]
    return f"{host}/{_safe_name(last[:cut], 100) or 'index'}-{digest}{last[cut:]}"


# How a row with no path gets one.
LAYOUTS = {"hash": name_for, "tree": _tree_name, "flat": _flat_name}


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
    if len(path) > LONGEST_PATH or any(len(part.encode()) > 255 for part in parts):
        raise ValueError("the path is too long")
    if sys.platform == "win32" and any(re.search(r'[<>:"|?*]|[. ]$', p) or _DEVICE.match(p) for p in parts):
        raise ValueError("Windows does not allow this path")
    if folded(parts[0]) == STATE or is_report(parts[0]):
        raise ValueError(f"the name {parts[0]} is priosched's own")
    return "/".join(parts)
