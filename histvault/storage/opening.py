"""Opening an archive: checking that its stores, its ledger and its catalog belong together."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

from histvault.errors import (
    BadInput,
    CatalogIncomplete,
    CatalogLost,
    HistvaultError,
    NotFound,
    ServiceError,
)
from histvault.model.link import START
from histvault.model.rules import Policy
from histvault.runtime.tasks import run_all
from histvault.settings import Settings
from histvault.storage import layout
from histvault.storage.catalogs import open_catalog
from histvault.storage.catalogs.base import Identity
from histvault.storage.ledger.chain import BrokenLedger
from histvault.storage.ledger.checking import start_at_last_entry, start_copy
from histvault.storage.marker import Marker, holds_anything, read_marker
from histvault.storage.repository import Repository
from histvault.storage.stores import open_store
from histvault.storage.tables import forget_deleted_runs
from histvault.storage.tombstones import apply_unseen_tombstones

_WATCH_SECONDS = 2

# "update" is for adding runs to an archive, "write" may also start a new one, and "rebuild" may
# give it a new catalog. Upkeep opens it to read, and calls `prepare_to_write` once it has to.
Purpose = Literal["read", "update", "write", "rebuild"]


def check_rules_and_fields(settings: Settings) -> None:
    """Raises BadInput for what is well formed, and yet could never work."""
    Policy(settings.rules or ()).require_stores(settings.store_locations)
    if settings.fields:
        from histvault.enrich.payload_fields import compile_fields

        compile_fields(tuple(settings.fields))


@asynccontextmanager
async def open_repository(
    settings: Settings, purpose: Purpose = "read"
) -> AsyncIterator[Repository]:
    check_rules_and_fields(settings)
    stores = {name: open_store(url, settings) for name, url in settings.store_locations.items()}
    catalog = open_catalog(settings)
    try:
        repo = Repository(settings, catalog, stores)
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
            # A pipeline that waits to gather runs need not look much more often than it works.
            await asyncio.sleep(
                max(_WATCH_SECONDS, (purpose == "write") * settings.poll_seconds / 2)
            )
            try:
                with suppress(ServiceError):
                    await synchronize(repo)
            except HistvaultError as error:
                raise CatalogLost(str(error)) from None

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
            is_the_works_own = is_open and not isinstance(
                error, CatalogLost | CatalogIncomplete | ServiceError | BrokenLedger
            )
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
    # What writes is imported when needed, so that a search starts without Temporal's messages.
    if purpose == "rebuild":
        from histvault.storage.recovery import bind_for_rebuild

        return await bind_for_rebuild(repo)
    catalog, main = repo.catalog, repo.stores["default"]
    identity, marker = await catalog.identity(), await read_marker(main)
    if identity is None:
        identity = await _create_catalog(repo, marker, purpose)
        marker = await read_marker(main)
    if marker is None and identity.phase == "ready":
        raise BadInput(
            f"The catalog {catalog.location} belongs to an archive that is not in the store "
            f"{main.location}. Check both settings. If the store only lost its file "
            f"{layout.MARKER}, run `histvault rebuild`."
        )
    repo.identity = identity
    for store in repo.stores.values():
        if found := marker if store is main else await read_marker(store):
            repo.take_in(store, found)
    if marker:
        await _open_ledger(repo, marker)
    if not repo.ledger.exists:
        await apply_unseen_tombstones(catalog, repo.stores_in_use)
    await _follow(repo)
    if purpose != "read":
        from histvault.storage.writing import prepare_to_write

        await prepare_to_write(repo, adds_runs=True)
    return None


async def _create_catalog(repo: Repository, marker: Marker | None, purpose: Purpose) -> Identity:
    main = repo.stores["default"]
    if (marker and marker.has_ledger) or any(
        [await holds_anything(each) for each in repo.stores.values()]
    ):
        # Another process may have just created the archive, and filled it.
        if identity := await repo.catalog.identity():
            return identity
        raise CatalogLost(
            f"The store {main.location} holds an archive, but its catalog {repo.catalog.location} "
            "is missing. Run `histvault rebuild` to recreate it from the store."
        )
    if purpose != "write":
        raise NotFound(f"There is no archive in {main.location} yet. Run `histvault archive`.")
    return await repo.create_catalog(marker.archive_id if marker else str(uuid.uuid4()), "new")


async def _open_ledger(repo: Repository, marker: Marker) -> None:
    """From where the catalog last saw it end, so that opening never lists it."""
    ledger, main, seen = repo.ledger, repo.stores["default"], repo.identity.seen
    if marker.copy:
        return await start_copy(ledger, main, marker.copy)
    if seen == START:
        await start_at_last_entry(ledger, main, tolerant=False)
    else:
        # The default store's copy of the ledger may lag, if another store is its home.
        for store in repo.stores_in_use:
            with suppress(BrokenLedger):
                await ledger.start_at(store, seen)
                break
    if not ledger.exists and (marker.has_ledger or seen != START):
        raise BrokenLedger(main, max(1, seen.number))
    await ledger.refresh()
    if ledger.summary.home != ledger.store.id and repo.has_store(ledger.summary.home):
        await ledger.start_at(repo.store_with_id(ledger.summary.home), ledger.head)
        await ledger.refresh()
    return None


async def synchronize(repo: Repository) -> None:
    """For a process that keeps the archive open: learn what others have done to it."""
    await repo.read_identity()
    if repo.is_copy:
        main = repo.stores["default"]
        if not ((marker := await read_marker(main)) and marker.copy):
            raise CatalogLost(f"The store {main.location} is no longer a copy.")
        if marker.copy.until != repo.ledger.head:
            await start_copy(repo.ledger, main, marker.copy)
    await repo.ledger.refresh()
    await _follow(repo)


async def _follow(repo: Repository) -> None:
    if not repo.ledger.exists:
        return
    await repo.require_own_ledger()
    if repo.identity.phase == "ready" and repo.identity.seen != repo.ledger.head:
        from histvault.storage.upkeep.catching_up import catch_up

        await catch_up(repo)
    await forget_deleted_runs(repo.tables_path, repo.ledger)
    return
