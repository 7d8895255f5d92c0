"""HTTP through a scheduler, on `requests`."""

from .client import RequestScheduler
from .errors import ResponseTooLarge

__all__ = ["RequestScheduler", "ResponseTooLarge"]
