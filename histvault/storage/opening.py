"""Opening an archive: checking that its stores and its catalog belong together."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

import msgspec

from histvault.errors import (
    BadInput,
    CatalogLost,
    Damaged,
    HistvaultError,
    NotFound,
    ServiceError,
)
from histvault.filters.fields import STORE_ID
from histvault.filters.tree import is_in
from histvault.model.record import RECORD_VERSION
from histvault.model.rules import Policy
from histvault.model.runs import Json
from histvault.runtime.tasks import run_all
from histvault.settings import Settings
from histvault.storage import layout
from histvault.storage.catalogs import open_catalog
from histvault.storage.catalogs.base import Identity
from histvault.storage.repository import Repository
from histvault.storage.stores import Store, open_store
from histvault.storage.tombstones import apply_unseen_tombstones

_WATCH_SECONDS = 2
# Only "write" starts a new archive, and only "rebuild" gives an existing store a new catalog.
Purpose = Literal["read", "write", "rebuild"]


class Marker(Json):
    """The object that says to which archive a store belongs."""

    archive_id: str
    store_id: str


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


async def keep_open(
    settings: Settings,
    purpose: Purpose,
    work: Callable[[Repository], Awaitable[None]],
    has_started: Callable[[], bool],
    on_close: Callable[[HistvaultError], None],
) -> None:
    """Runs a service's work until cancelled, and anew whenever the catalog has been replaced.

    What goes wrong before `has_started` is raised. After that it waits for the archive to open.
    """
    from histvault.runtime.logs import log

    async def watch(repo: Repository) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with suppress(ServiceError):
                await repo.read_identity()

    last_cause = ""
    while True:
        is_open = False
        try:
            async with open_repository(settings, purpose) as repo:
                is_open = True
                where = {"store": repo.stores["default"].location, "catalog": repo.catalog.location}
                log.info("opened the archive", **where)
                await run_all([work(repo), watch(repo)])
        except HistvaultError as error:
            is_the_works_own = is_open and not isinstance(error, CatalogLost | ServiceError)
            if is_the_works_own or not (last_cause or has_started()):
                raise
            on_close(error)
            if last_cause != (last_cause := str(error)):
                log.error("waiting until the archive can be opened again", cause=last_cause)
        await asyncio.sleep(_WATCH_SECONDS)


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
    repo.identity = identity
    if purpose != "read":
        await catalog.upgrade()
        if identity.phase == "new":
            await repo.set_identity(phase="ready")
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
    await catalog.create(
        Identity(archive_id, "rebuilding" if purpose == "rebuild" else "new", RECORD_VERSION)
    )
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
        async for name, _ in store.list(layout.PACKS):
            if layout.is_pack(name):
                return True
    except NotFound:
        pass
    return False


async def _require_packs(store: Store) -> None:
    if not await _has_packs(store):
        raise NotFound(f"There is no archive in {store.location} to rebuild from.")
