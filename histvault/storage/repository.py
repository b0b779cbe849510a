"""One archive's stores and catalog, checked to belong together."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from histvault.errors import (
    CatalogIncomplete,
    HistvaultError,
)
from histvault.model.rules import Policy
from histvault.settings import Settings
from histvault.storage.catalogs import Catalog
from histvault.storage.catalogs.base import Identity
from histvault.storage.metadata import NamespaceRecorder
from histvault.storage.stores import Store


@dataclass
class Repository:
    """One archive's stores and catalog, which have been checked to belong together."""

    settings: Settings
    policy: Policy
    catalog: Catalog
    stores: dict[str, Store]
    identity: Identity = field(default_factory=lambda: Identity("", "new"))

    @property
    def archive_id(self) -> str:
        return self.identity.archive_id

    @property
    def tables_path(self) -> Path:
        """Archives with stores and catalogs of their own can still share a data folder."""
        return self.settings.data_path / "tables" / quote(self.archive_id, safe="")

    @property
    def stores_in_use(self) -> list[Store]:
        """A store that is only configured gets its id, and its bucket, when first written."""
        return [store for store in self.stores.values() if store.id]

    @cached_property
    def namespace_recorder(self) -> NamespaceRecorder:
        return NamespaceRecorder(self.catalog)

    def store_with_id(self, store_id: str) -> Store:
        for store in self.stores.values():
            if store.id == store_id:
                return store
        raise HistvaultError(
            f"The archive has a store, first named {store_id!r}, that is not configured. "
            "Add it under [stores]."
        )

    async def read_identity(self) -> None:
        self.identity = await self.catalog.identity() or self.identity

    async def set_identity(self, **changes: Any) -> None:
        identity = msgspec.structs.replace(self.identity, **changes)
        await self.catalog.set_identity(identity)
        self.identity = identity

    async def require_complete_catalog(self) -> None:
        # A catalog never goes back to being rebuilt.
        if self.identity.phase == "rebuilding":
            await self.read_identity()
        if self.identity.phase == "rebuilding":
            raise CatalogIncomplete(
                "The catalog is being rebuilt, so its answers would be incomplete. "
                "If the rebuild was interrupted, run `histvault rebuild` again."
            )
