"""Progress displays, traces and Prometheus metrics. They use only a scheduler's public hooks and metrics."""

from importlib import import_module
from typing import TYPE_CHECKING

from .timeline import trace

if TYPE_CHECKING:
    from .display import Progress
    from .prometheus import Collector
else:

    def __getattr__(name: str) -> object:
        """Import `Progress` or `Collector` on first use, because each needs an optional dependency."""
        places = {"Progress": ("display", "cli"), "Collector": ("prometheus", "prometheus")}
        if name not in places:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, extra = places[name]
        try:
            return getattr(import_module(f"{__name__}.{module}"), name)
        except ModuleNotFoundError as error:
            raise ImportError(f'{name} needs the "{extra}" extra: pip install ".[{extra}]"') from error


__all__ = ["Collector", "Progress", "trace"]
