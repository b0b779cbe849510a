"""Where packs live."""

from pathlib import Path
from urllib.parse import unquote

from histvault.errors import BadInput, needs_extra
from histvault.settings import Settings
from histvault.storage.stores.base import Store
from histvault.storage.stores.folder import FolderStore

__all__ = ["Store", "open_store"]


def open_store(url: str, settings: Settings) -> Store:
    store = _store_at(url, settings)
    store.url = url
    return store


def _store_at(location: str, settings: Settings) -> Store:
    scheme, separator, rest = location.partition("://")
    match scheme.lower() if separator else None:
        case None:
            return FolderStore(Path(location))
        case "file":
            return FolderStore(Path(unquote(rest)))
        case "s3":
            with needs_extra("s3"):
                from histvault.storage.stores.s3 import S3Store
            return S3Store(location, cloud_credentials=settings.cloud_credentials)
        case "az" | "gs":
            with needs_extra("cloud"):
                from histvault.storage.stores.cloud import CloudStore
            return CloudStore(location, cloud_credentials=settings.cloud_credentials)
    raise BadInput(f"A store is a folder, or an s3://, az:// or gs:// URL, not {scheme}://.")
