"""A searchable archive for Temporal workflow histories."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from histvault.errors import HistvaultError
    from histvault.model.runs import RunKey
    from histvault.producers.rerun import Rerun
    from histvault.retrieval.archive import Archive
    from histvault.retrieval.searching import Search

__all__ = ["Archive", "HistvaultError", "Rerun", "RunKey", "Search"]
_MODULES = {
    "Archive": "retrieval.archive",
    "Rerun": "producers.rerun",
    "RunKey": "model.runs",
    "Search": "retrieval.searching",
    "HistvaultError": "errors",
}


def __getattr__(name: str) -> Any:
    # On demand, because the command line imports this package first of all.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
