"""Download a list of URLs to files, and resume after an interruption. It is built on `http` and `batch`."""

from .items import Item, ListError
from .lists import read_list
from .run import FetchResult, fetch

__all__ = ["FetchResult", "Item", "ListError", "fetch", "read_list"]
