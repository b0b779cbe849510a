"""Where records and checkpoints live."""

from pathlib import Path

from histvault.errors import BadInput, needs_extra
from histvault.settings import Settings
from histvault.storage.catalogs.base import Catalog

__all__ = ["Catalog", "open_catalog"]


def open_catalog(settings: Settings) -> Catalog:
    location = settings.catalog_location
    if location.startswith(("http://", "https://")):
        with needs_extra("opensearch"):
            from histvault.storage.catalogs.opensearch import OpenSearchCatalog

            return OpenSearchCatalog(location, settings)
    if "://" in location:
        raise BadInput("A catalog is the path of a SQLite file, or OpenSearch's http(s):// URL.")
    from histvault.storage.catalogs.sqlite import SqliteCatalog

    return SqliteCatalog(Path(location))
