"""Recreating the catalog from the stores alone."""

import uuid
from collections.abc import Callable

from histvault.errors import Damaged
from histvault.model.record import RECORD_VERSION
from histvault.storage.ledger.inventory import Seal
from histvault.storage.ledger.summary import Damage, Fault, Summary
from histvault.storage.metadata import REBUILD
from histvault.storage.packs.indexer import Indexed, Indexer, compare_with_catalog
from histvault.storage.packs.listing import PackWalk
from histvault.storage.packs.reader import Altered
from histvault.storage.repository import Repository
from histvault.storage.tombstones import (
    apply_tombstone,
    decode_tombstone,
    list_tombstones,
    read_tombstone,
)
from histvault.storage.upkeep.catching_up import catch_up
from histvault.storage.upkeep.erasure import adopt_tombstones, tombstone_bytes
from histvault.storage.upkeep.joining import join_stores
from histvault.storage.upkeep.sealing import commit_seals, seal_as_damaged, seal_new_packs
from histvault.storage.upkeep.verify import fault_of, record_damage


async def rebuild(repo: Repository, progress: Callable[[int], None] = lambda _: None) -> Indexed:
    """Merges by rank, so consumers may write meanwhile, and it can simply be run again."""
    ledger, is_new = repo.ledger, repo.identity.phase == "rebuilding"
    if repo.is_writable:
        await adopt_tombstones(repo)
    if repo.is_writable and not is_new:
        await seal_new_packs(repo)
    await repo.catalog.set_metadata(REBUILD, uuid.uuid4().hex.encode())
    async with ledger.noting_removals() as removed:
        inventory = await ledger.inventory()
        head, expected = inventory.at, dict(inventory.packs)
        damage = [*repo.ledger_damage, *await _apply_tombstones(repo)]
        walk, seals, ids = PackWalk(repo, whole=True), list[Seal](), {}
        async with Indexer(repo, expect_absent=is_new) as indexer:
            async for pack in walk:
                ref, failures = pack.ref, len(indexer.result.problems)
                expected.pop(ref.name, None)
                if not (ref.seal or is_new) and await compare_with_catalog(repo, pack) == "other":
                    walk.unreadable[ref] = Altered(
                        f"The catalog knows the pack {ref.name} otherwise."
                    )
                    continue
                await indexer.add(pack)
                seals += [] if ref.seal else [pack.seal]
                if failures := len(indexer.result.problems) - failures:
                    damage.append(Damage(Fault.DAMAGED, ref.store.id, ref.name, failures))
                if pack.envelope.namespace_id:
                    ids[pack.envelope.namespace] = pack.envelope.namespace_id
                progress(1)
        for ref, error in walk.unreadable.items():
            expected.pop(ref.name, None)
            seals += [] if ref.seal else [await seal_as_damaged(repo, ref)]
            damage.append(
                Damage(fault_of(error), ref.store.id, ref.name, (ref.seal or seals[-1]).runs)
            )
        await ledger.refresh()
        damage += [
            Damage(Fault.MISSING_PACK, repo.store_with_id(seal.store).id, name, seal.runs)
            for name, seal in expected.items()
            if name not in removed
        ]
        if repo.is_writable:
            await commit_seals(repo, seals, removed)
            await repo.change_summary("namespaces found", lambda summary: _with_ids(summary, ids))
    await record_damage(repo, damage)
    await repo.catalog.refresh()
    await repo.catalog.set_metadata(REBUILD, uuid.uuid4().hex.encode())
    await repo.set_identity(
        phase="ready", record_version=RECORD_VERSION, fields=repo.settings.fields, seen=head
    )
    await catch_up(repo)
    if repo.is_writable:
        await join_stores(repo)
    await ledger.save_inventory()
    indexer.result.problems += [str(each) for each in damage if each.fault is not Fault.DAMAGED]
    return indexer.result


async def _apply_tombstones(repo: Repository) -> list[Damage]:
    recorded, damage = set((await repo.ledger.inventory()).tombstones), []
    listed = await list_tombstones(repo.stores_in_use)
    for name in sorted({*recorded, *listed}):
        try:
            data = await (
                tombstone_bytes(repo, name)
                if name in recorded
                else read_tombstone(name, listed[name])
            )
            await apply_tombstone(repo.catalog, decode_tombstone(name, data or b""))
        except Damaged:
            damage.append(Damage(Fault.TOMBSTONE, listed.get(name, repo.stores_in_use)[0].id, name))
    return damage


def _with_ids(summary: Summary, ids: dict[str, str]) -> Summary:
    """An earlier release's archive has its namespaces' ids only in its packs."""
    for name, namespace_id in ids.items():
        if not summary.namespace(name).id:
            summary = summary.with_namespace(name, id=namespace_id)
    return summary
