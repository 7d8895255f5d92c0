"""A list of URLs to files, resumable: `http` and `batch` put together."""

from .items import Item, ListError
from .lists import read_list
from .run import FetchResult, fetch

__all__ = ["FetchResult", "Item", "ListError", "fetch", "read_list"]
