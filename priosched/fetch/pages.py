"""Noticing a web page, such as a sign-in page, that a server has sent in place of a file."""

import re
from urllib.parse import unquote, urlsplit

_NOT_PAGES = (
    "zip tar gz tgz bz2 xz zst lz4 7z rar jar whl iso dmg deb rpm apk exe msi pdf epub docx pptx xls xlsx "
    "csv tsv json jsonl ndjson geojson xml parquet arrow feather avro orc h5 hdf5 nc mat npy npz pkl pickle "
    "rds db sqlite bin dat pt pth ckpt safetensors onnx gguf tfrecord "
    "jpg jpeg png gif webp tif tiff mp3 wav flac ogg mp4 mkv mov webm"
)
# A number may follow, as in the parts of a split archive.
_FILE_NAME = re.compile(rf"\.({_NOT_PAGES.replace(' ', '|')})(\.\d+)?\Z", re.IGNORECASE)
_PAGE_NAME = re.compile(r"\.x?html?\Z", re.IGNORECASE)
_HTML = re.compile(
    rb"(?=(?:\xef\xbb\xbf)?\s*<).*?<(!doctype\s+html|html|head|body|script|meta|form)[\s>]", re.I | re.S
)
_SAMPLE = 4096  # bytes


def is_page_in_place_of_file(saved_at: str, name: str, url: str) -> bool:
    """Whether the bytes at `saved_at` are HTML, although the file's name or its URL says something else."""
    if _PAGE_NAME.search(name) or not (
        _FILE_NAME.search(name) or _FILE_NAME.search(unquote(urlsplit(url).path))
    ):
        return False
    with open(saved_at, "rb") as file:
        return bool(_HTML.match(file.read(_SAMPLE)))
