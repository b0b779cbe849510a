"""Opening an archive that has lost parts of itself, for a rebuild or a repair."""

import uuid
from collections.abc import Sequence

from histvault.errors import BadInput, Damaged, NotFound
from histvault.model.link import START
from histvault.model.times import now
from histvault.settings import Settings
from histvault.storage import layout
from histvault.storage.catalogs import open_catalog
from histvault.storage.catalogs.base import Identity
from histvault.storage.ledger.chain import read_entry
from histvault.storage.ledger.checking import mend, replay, start_at_last_entry, start_copy
from histvault.storage.ledger.entry import Change
from histvault.storage.ledger.inventory import Coverage
from histvault.storage.ledger.summary import Damage, Fault, Gap, with_rules
from histvault.storage.marker import Marker, create_marker, holds_anything, read_marker
from histvault.storage.places import remember_places
from histvault.storage.repository import Repository
from histvault.storage.stores import Store, open_store
from histvault.storage.upkeep.copying import open_copy
from histvault.storage.writing import claim_ledger


async def bind_for_rebuild(repo: Repository) -> None:
    """Every refusal comes before the catalog is created or takes over."""
    main, identity = repo.stores["default"], await repo.catalog.identity()
    markers = {store: await read_marker(store) for store in repo.stores.values()}
    occupied = [store for store, marker in markers.items() if marker or await holds_anything(store)]
    if main not in occupied:
        raise NotFound(f"There is no archive in {main.location} to rebuild from.")
    ids = [each.archive_id for each in (identity, *markers.values()) if each]
    repo.identity = identity or Identity(next(iter(ids), ""), "rebuilding")
    for store, marker in markers.items():
        if marker:
            repo.take_in(store, marker)
    await _open_ledger(repo, occupied, markers[main])
    if not ids:
        repo.identity = Identity(repo.summary.archive_id or str(uuid.uuid4()), "rebuilding")
    if repo.summary.archive_id not in ("", repo.archive_id):
        raise Damaged(
            f"The ledger in {main.location} is of another archive than its {layout.MARKER} or the "
            "catalog."
        )
    unmarked = [store for store in occupied if not store.id]
    for name, store in repo.stores.items():
        if store in unmarked:
            store.id = await _former_id(repo, name, store)
        elif not (store.id or repo.ledger.exists):
            raise BadInput(
                f"The store {name!r} is not in {store.location}. Check that its disk is mounted. "
                "If it is new, leave it out of the settings until the rebuild is done."
            )
    await repo.require_all_stores()
    for store in unmarked:
        has_joined = repo.summary.stores.get(store.id) == "joined"
        repo.take_in(
            store, await create_marker(store, Marker(repo.archive_id, store.id, has_joined))
        )
    await _take_over(
        repo, is_new=identity is None, had_ledger=any(m and m.has_ledger for m in markers.values())
    )


async def _open_ledger(repo: Repository, occupied: list[Store], marker: Marker | None) -> None:
    ledger, main = repo.ledger, repo.stores["default"]
    if marker and marker.copy:
        await start_copy(ledger, main, marker.copy)
    else:
        if len(occupied) > 1:
            await mend(occupied, {}, repo.identity.seen)
        await start_at_last_entry(ledger, main, tolerant=True)
        if ledger.summary.home != main.id and repo.has_store(ledger.summary.home):
            await start_at_last_entry(
                ledger, repo.store_with_id(ledger.summary.home), tolerant=True
            )
    if ledger.exists:
        mirrors = [store for store in occupied if store is not ledger.store]
        inventory, broken = await replay(ledger, mirrors, thorough=True)
        ledger.adopt_inventory(inventory)
        repo.ledger_damage = [
            Damage(Fault.LEDGER, store.id, layout.entry_name(number)) for store, number in broken
        ]


async def _former_id(repo: Repository, name: str, store: Store) -> str:
    """Of a store that has lost its marker."""
    sealed = (await repo.ledger.inventory()).packs
    async for pack, _ in store.list(layout.PACKS):
        if pack in sealed and not repo.has_store(sealed[pack].store):
            return sealed[pack].store
    home = repo.summary.home
    return home if name == "default" and home and not repo.has_store(home) else name


async def _take_over(repo: Repository, *, is_new: bool, had_ledger: bool) -> None:
    ledger, seen = repo.ledger, repo.identity.seen
    if is_new:
        repo.identity = await repo.create_catalog(repo.archive_id, "rebuilding")
    await repo.catalog.upgrade()
    await repo.read_identity()
    stored = (
        await read_entry(ledger.store, seen.number)
        if 0 < seen.number <= ledger.head.number
        else None
    )
    is_ahead = seen != START and not (stored and stored.link == seen)
    if is_ahead or (had_ledger and not ledger.exists):
        name = layout.entry_name(max(1, seen.number))
        repo.ledger_damage.append(Damage(Fault.LEDGER_CUT, ledger.store.id, name))
    is_another = (
        ledger.exists and not repo.is_copy and repo.summary.catalog_id != repo.identity.catalog_id
    )
    if is_ahead or is_another or repo.identity.phase == "new":
        await repo.set_identity(phase="rebuilding", seen=START)
    await remember_places(repo, afresh=True)
    if repo.is_copy:
        return

    async def plan() -> Change | None:
        summary = with_rules(repo.summary, repo.settings).with_damage(*repo.ledger_damage)
        summary = summary.having(
            archive_id=repo.archive_id,
            catalog_id=repo.identity.catalog_id,
            home=summary.home or ledger.store.id,
        )
        forgotten = {}
        if summary.catalog_id != repo.summary.catalog_id:
            # Only the old catalog had the records of lost runs, so only their number is left.
            forgotten = {
                name: each
                for name, each in (await ledger.inventory()).coverage.items()
                if each.lost_runs
            }
        gaps = [
            Gap(
                name,
                min(each.first_loss or each.until, each.until),
                max(each.first_loss or each.until, each.until),
                "lost",
                now(),
                each.lost_runs,
            )
            for name, each in forgotten.items()
        ]
        summary = summary.having(gaps=(*summary.gaps, *gaps))
        coverage = {name: Coverage(each.until) for name, each in forgotten.items()}
        return (
            None
            if summary == repo.summary
            else Change(action="rebuild", summary=summary, coverage=coverage)
        )

    if not ledger.exists or repo.summary.home:
        await claim_ledger(repo)
    repo.is_writable = True
    await repo.commit(plan)


async def mend_ledger(settings: Settings, copies: Sequence[Store]) -> list[int]:
    """From the archive's other stores and from its copies. Returns the entries that were mended."""
    stores = [open_store(location, settings) for location in settings.store_locations.values()]
    catalog = open_catalog(settings)
    try:
        identity = await catalog.identity()
    finally:
        await catalog.close()
    markers = {store: marker for store in stores if (marker := await read_marker(store))}
    if (
        not identity
        or stores[0] not in markers
        or any(each.archive_id != identity.archive_id for each in markers.values())
    ):
        return []
    sources = {}
    for copy in copies:
        if (marker := await open_copy(identity.archive_id, copy)) and marker.copy:
            sources[copy] = marker.copy.until.number
    return await mend(list(markers), sources, identity.seen)
