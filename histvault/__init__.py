"""A searchable archive for Temporal workflow histories."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from histvault.errors import HistvaultError
    from histvault.storage.archive import Archive
    from histvault.storage.searching import Search

__all__ = ["Archive", "HistvaultError", "Search"]
_MODULES = {"Archive": "storage.archive", "Search": "storage.searching", "HistvaultError": "errors"}


def __getattr__(name: str) -> Any:
    # On demand, because the command line imports this package first of all.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
