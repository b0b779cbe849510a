"""One archive's stores and catalog, checked to belong together."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import msgspec

from histvault.errors import (
    BadInput,
    CatalogIncomplete,
    CatalogLost,
    Damaged,
    HistvaultError,
    NotFound,
)
from histvault.filters.fields import STORE_ID
from histvault.filters.tree import is_in
from histvault.model.rules import Policy
from histvault.model.runs import Json
from histvault.settings import Settings
from histvault.storage import layout
from histvault.storage.catalogs import Catalog, open_catalog
from histvault.storage.catalogs.base import Identity
from histvault.storage.metadata import NamespaceRecorder
from histvault.storage.stores import Store, open_store
from histvault.storage.tombstones import apply_unseen_tombstones

# Only "write" starts a new archive, and only "rebuild" gives an existing store a new catalog.
Purpose = Literal["read", "write", "rebuild"]


class Marker(Json):
    """The object that says to which archive a store belongs."""

    archive_id: str
    store_id: str


@dataclass
class Repository:
    """One archive's stores and catalog, which have been checked to belong together."""

    settings: Settings
    policy: Policy
    catalog: Catalog
    stores: dict[str, Store]
    archive_id: str = ""
    is_complete: bool = False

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

    async def require_complete_catalog(self) -> None:
        # A catalog never goes back to being rebuilt.
        if not self.is_complete and (identity := await self.catalog.identity()):
            self.is_complete = identity.phase != "rebuilding"
        if not self.is_complete:
            raise CatalogIncomplete(
                "The catalog is being rebuilt, so its answers would be incomplete. "
                "If the rebuild was interrupted, run `histvault rebuild` again."
            )


@asynccontextmanager
async def open_repository(
    settings: Settings, purpose: Purpose = "read"
) -> AsyncIterator[Repository]:
    policy = Policy(settings)
    stores = {name: open_store(url, settings) for name, url in settings.store_locations.items()}
    catalog = open_catalog(settings)
    try:
        repo = Repository(settings, policy, catalog, stores)
        await bind(repo, purpose)
        yield repo
    finally:
        await catalog.close()


async def bind(repo: Repository, purpose: Purpose) -> None:
    """Check that the stores and the catalog are one archive's, and create what a new one lacks.

    The catalog is created first, because that is atomic, and the marker copies its id. Any
    number of processes can therefore start on an empty bucket at once.
    """
    catalog, main = repo.catalog, repo.stores["default"]
    identity, marker = await catalog.identity(), await _read_marker(main)
    if identity is None:
        identity = await _create_catalog(repo, marker, purpose)
        marker = await _read_marker(main)
    if marker is None and identity.phase == "ready" and purpose != "rebuild":
        raise BadInput(
            f"The catalog {catalog.location} belongs to an archive that is not in the store "
            f"{main.location}. Check both settings. If the store only lost its file "
            f"{layout.MARKER}, run `histvault rebuild`."
        )
    if marker is None and purpose == "rebuild":
        await _require_packs(main)
    for store in repo.stores.values():
        if found := marker if store is main else await _read_marker(store):
            _join(repo, store, found, identity)
    for name, store in repo.stores.items():
        if not store.id and purpose != "read":
            await _mark(repo, name, identity, purpose)
    if identity.phase == "new" and purpose != "read":
        await catalog.set_identity(Identity(identity.archive_id, "ready"))
    repo.archive_id = identity.archive_id
    repo.is_complete = identity.phase != "rebuilding"
    await apply_unseen_tombstones(catalog, repo.stores.values())


async def _create_catalog(repo: Repository, marker: Marker | None, purpose: Purpose) -> Identity:
    catalog, main = repo.catalog, repo.stores["default"]
    if purpose == "rebuild" and not marker:
        await _require_packs(main)
    elif purpose != "rebuild" and any([await _has_packs(each) for each in repo.stores.values()]):
        # Another process may have just created the archive, and filled it.
        if identity := await catalog.identity():
            return identity
        raise CatalogLost(
            f"The store {main.location} holds an archive, but its catalog {catalog.location} is "
            "missing. Run `histvault rebuild` to recreate it from the store."
        )
    elif purpose == "read":
        raise NotFound(f"There is no archive in {main.location} yet. Run `histvault archive`.")
    archive_id = marker.archive_id if marker else str(uuid.uuid4())
    await catalog.create(Identity(archive_id, "rebuilding" if purpose == "rebuild" else "new"))
    if not (identity := await catalog.identity()):
        raise CatalogLost(f"The catalog {catalog.location} vanished as it was created.")
    return identity


async def _mark(repo: Repository, name: str, identity: Identity, purpose: Purpose) -> None:
    """Processes that start at once must agree on a new store's id, so that is its first name."""
    store = repo.stores[name]
    if any(other.id == name for other in repo.stores.values()):
        raise BadInput(f"Another store of this archive was first named {name!r}. Pick a new name.")
    if purpose != "rebuild" and await repo.catalog.count(is_in(STORE_ID, name)):
        if marker := await _read_marker(store):
            return _join(repo, store, marker, identity)
        raise BadInput(f"The runs of the store {name!r} are not in {store.location}.")
    await store.create()
    await store.put(layout.MARKER, msgspec.json.encode(Marker(identity.archive_id, name)))
    store.id = name
    return None


def _join(repo: Repository, store: Store, marker: Marker, identity: Identity) -> None:
    if marker.archive_id != identity.archive_id:
        raise CatalogLost(
            f"The catalog {repo.catalog.location} belongs to another archive than the store "
            f"{store.location}. Name the right catalog, or a new one and run `histvault rebuild`."
        )
    for other in repo.stores.values():
        if other is not store and other.id == marker.store_id:
            raise BadInput(
                f"{other.location} and {store.location} are one store, or copies of one."
            )
    store.id = marker.store_id


async def _read_marker(store: Store) -> Marker | None:
    try:
        return msgspec.json.decode(await store.get(layout.MARKER), type=Marker)
    except NotFound:
        return None
    except msgspec.DecodeError as error:
        raise Damaged(
            f"{layout.MARKER} in {store.location} is damaged: {error}. "
            "Delete it and run `histvault rebuild`."
        ) from None


async def _has_packs(store: Store) -> bool:
    try:
        return any(layout.is_pack(name) for name, _ in await store.list(layout.PACKS))
    except NotFound:
        return False


async def _require_packs(store: Store) -> None:
    if not await _has_packs(store):
        raise NotFound(f"There is no archive in {store.location} to rebuild from.")
