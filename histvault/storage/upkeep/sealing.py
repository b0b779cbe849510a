"""Sealing: entering packs into the ledger, some time after they were written."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta

from more_itertools import chunked

from histvault.errors import Damaged, NotFound
from histvault.filters.fields import IS_ARCHIVED, STORAGE_PATH, STORE_ID
from histvault.filters.tree import all_of, is_in
from histvault.model.times import now
from histvault.storage import layout
from histvault.storage.catalogs.base import QUEUE_PAGE_SIZE
from histvault.storage.ledger.entry import Change
from histvault.storage.ledger.inventory import Coverage, Seal
from histvault.storage.ledger.summary import Damage, Fault
from histvault.storage.packs.indexer import Indexer, compare_with_catalog
from histvault.storage.packs.listing import arrived, list_packs, with_seals
from histvault.storage.packs.queue import announced
from histvault.storage.packs.reader import Pack, PackRef, read_pack, read_packs
from histvault.storage.packs.rewriting import Rewritten
from histvault.storage.repository import Repository
from histvault.storage.stores import Store
from histvault.storage.upkeep.coverage import changed_coverage
from histvault.storage.upkeep.purging import purge_packs

_SEALS_PER_ENTRY = 10_000
# A pack that was announced this long ago is taken never to come. If it does, `verify` seals it.
_PATIENCE = timedelta(days=1)


async def seal_new_packs(repo: Repository, *, sparingly: bool = False) -> Rewritten:
    """Seal the packs that were announced, as their writers made them, and note the coverage."""
    result = Rewritten()
    while True:
        coverage = await changed_coverage(repo)
        async with repo.ledger.noting_removals() as removed:
            waiting = await announced(repo.catalog)
            seals = await arrived(repo, waiting.values())
            await commit_seals(repo, seals, removed, coverage)
        result += await _purge_latecomers(repo, seals)
        given_up = [
            name
            for name, each in waiting.items()
            if each.time < now() - _PATIENCE and repo.has_store(each.seal.store)
        ]
        await repo.catalog.dequeue(done := {*(seal.name for seal in seals), *given_up})
        if len(waiting) < QUEUE_PAGE_SIZE or not done:
            await repo.ledger.save_inventory(sparingly=sparingly)
            return result


async def _purge_latecomers(repo: Repository, seals: Sequence[Seal]) -> Rewritten:
    """A writer purges a run that was erased while it wrote it, unless it crashes first."""
    tombstones = (await repo.ledger.inventory()).tombstones.values() if seals else ()
    erased_in = {prefix for tombstone in tombstones for prefix in tombstone.prefixes}
    suspects = [
        PackRef(repo.store_with_id(seal.store), seal.name, seal.size)
        for seal in seals
        if erased_in & {layout.day_prefix_of(seal.name), layout.namespace_prefix_of(seal.name)}
    ]
    return await purge_packs(repo, suspects)


async def commit_seals(
    repo: Repository,
    seals: Sequence[Seal],
    removed: Collection[str],
    coverage: Mapping[str, Coverage] = {},
) -> None:
    for some in list(chunked(seals, _SEALS_PER_ENTRY)) or [[]] * bool(coverage):

        async def plan(some: list[Seal] = some) -> Change | None:
            inventory = await repo.ledger.inventory()
            new = [
                seal
                for seal in some
                if seal.name not in inventory.packs and seal.name not in removed
            ]
            news = {
                name: each
                for name, each in coverage.items()
                if inventory.coverage.get(name) != each
            }
            damaged = repo.summary.with_damage(
                *(
                    Damage(
                        Fault.UNREADABLE_PACK if seal.size else Fault.MISSING_PACK,
                        seal.store,
                        seal.name,
                        seal.runs,
                    )
                    for seal in new
                    if not seal.envelope_sha256
                )
            )
            summary = None if damaged == repo.summary else damaged
            return (
                Change(action="sealed", added=new, coverage=news, summary=summary)
                if new or news
                else None
            )

        await repo.commit(plan)


async def unsealed_packs(repo: Repository, stores: Iterable[Store]) -> list[PackRef]:
    """By a listing of every pack, which finds those that nobody announced to this catalog."""
    return [ref for ref in await with_seals(repo, await list_packs(stores)) if not ref.seal]


async def examine(repo: Repository, refs: Iterable[PackRef]) -> list[Seal]:
    """The seals of these packs, once the catalog has their runs and does not contradict them."""
    seals = []
    async with Indexer(repo) as indexer:
        async for ref, pack in read_packs(refs, whole=False):
            if isinstance(pack, NotFound):
                continue
            verdict = await compare_with_catalog(repo, pack) if isinstance(pack, Pack) else "other"
            if verdict == "lacking":
                with suppress(NotFound, Damaged):
                    await indexer.add(await read_pack(ref))
            seals.append(
                pack.seal
                if isinstance(pack, Pack) and verdict != "other"
                else await seal_as_damaged(repo, ref)
            )
    return seals


async def seal_as_damaged(repo: Repository, ref: PackRef) -> Seal:
    """No pack matches this seal, so the damage is remembered until it is dealt with."""
    await repo.catalog.refresh()
    runs = await repo.catalog.count(all_of(IS_ARCHIVED, is_in(STORAGE_PATH, ref.name)))
    return Seal(ref.store.id, ref.name, ref.size, runs)


async def seal_everything_in(repo: Repository, store: Store) -> None:
    """For a store that joins the ledger with packs, or that the catalog knows to lack some."""
    async with repo.ledger.noting_removals() as removed:
        await commit_seals(repo, await examine(repo, await unsealed_packs(repo, [store])), removed)
        await repo.catalog.refresh()
        in_store = all_of(IS_ARCHIVED, is_in(STORE_ID, store.id))
        tallies = await repo.catalog.tally(in_store, [STORAGE_PATH])
        sealed, missing = (await repo.ledger.inventory()).packs, []
        for (name,), runs, _ in tallies:
            try:
                if name not in sealed:
                    await store.get(name, 0, 1)
            except NotFound:
                missing.append(Seal(store.id, name, 0, runs))
        await commit_seals(repo, missing, removed)
