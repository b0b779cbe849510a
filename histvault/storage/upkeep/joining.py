"""Bringing a store under the ledger, with whatever it holds already."""

from contextlib import suppress

from histvault.errors import Damaged
from histvault.filters.fields import IS_ARCHIVED, STORE_ID
from histvault.model.retention import Retention
from histvault.model.times import EPOCH
from histvault.storage import layout
from histvault.storage.holds import hold_bytes
from histvault.storage.ledger.summary import Summary
from histvault.storage.marker import Marker, write_marker
from histvault.storage.metadata import known_namespaces, load_checkpoints, load_namespaces
from histvault.storage.repository import Repository
from histvault.storage.stores import Store
from histvault.storage.upkeep.catching_up import catch_up
from histvault.storage.upkeep.erasure import adopt_tombstones, spread_tombstones
from histvault.storage.upkeep.sealing import seal_everything_in, seal_new_packs


async def first_summary(repo: Repository) -> Summary:
    """What the catalog knows of an archive that has no ledger yet."""
    catalog = repo.catalog
    await catalog.refresh()
    in_use = [tally.group[0] for tally in await catalog.tally(IS_ARCHIVED, [STORE_ID])]
    summary = Summary(stores=dict.fromkeys(in_use, "joining"))
    names = await known_namespaces(catalog)
    checkpoints = await load_checkpoints(catalog, names)
    for name, known in (await load_namespaces(catalog, names)).items():
        scanned = checkpoints[name].settled_until
        # Nobody can tell now whether an earlier scan left a gap.
        since = scanned if scanned > EPOCH else None
        summary = summary.with_namespace(
            name,
            id=known.id,
            retention=Retention(known.retention_seconds),
            first_scan_at=since,
            covered_from=since,
        )
    return summary


async def join_stores(repo: Repository) -> None:
    """Any process can finish what another began, and several can do it at once."""
    for store in repo.stores_in_use:
        if repo.summary.stores.get(store.id) != "joined":
            await _join(repo, store)


async def _join(repo: Repository, store: Store) -> None:
    await repo.ledger.mirror([store])
    await adopt_tombstones(repo)
    await catch_up(repo)
    await seal_new_packs(repo)
    await seal_everything_in(repo, store)
    await spread_tombstones(repo, list((await repo.ledger.inventory()).tombstones), [store])
    for seal in repo.summary.holds.values():
        with suppress(Damaged):
            await store.put(
                layout.hold_name(seal.sha256), await hold_bytes(seal, repo.stores_in_use)
            )
    await write_marker(store, Marker(repo.archive_id, store.id, has_ledger=True))
    await repo.change_summary(
        "store joined", lambda summary: summary.having(stores=summary.stores | {store.id: "joined"})
    )
    await repo.ledger.save_inventory()
