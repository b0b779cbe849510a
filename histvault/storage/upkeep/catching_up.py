"""Bringing a catalog that is behind the ledger up to date, as one restored from a backup is."""

from collections.abc import Iterable
from contextlib import suppress
from operator import itemgetter

from more_itertools import map_reduce

from histvault.errors import CatalogIncomplete, Damaged, NotFound, Refusal
from histvault.filters.fields import IS_ARCHIVED, STORAGE_PATH, closed_on, select
from histvault.filters.tree import Filter, all_of, is_in
from histvault.model.record import Record
from histvault.storage import layout
from histvault.storage.ledger.inventory import Seal
from histvault.storage.packs.indexer import Indexer, compare_with_catalog
from histvault.storage.packs.listing import sealed_ref
from histvault.storage.packs.queue import announce, announced
from histvault.storage.packs.reader import Pack, read_pack, read_packs
from histvault.storage.repository import Repository
from histvault.storage.tombstones import apply_tombstone
from histvault.storage.upkeep.sealing import examine, unsealed_packs


async def catch_up(repo: Repository) -> None:
    """It writes only what the catalog lacks, so a reader needs no rights if that is nothing."""
    ledger = repo.ledger
    try:
        while True:
            head = ledger.head
            if await _apply_entries(repo):
                break
            await ledger.refresh()
    except Refusal as refusal:
        raise CatalogIncomplete(
            f"The catalog {repo.catalog.location} is behind the store, and cannot be brought up to "
            f"date from here. Run any command with the right to write to it. {refusal}"
        ) from None
    with suppress(Refusal):
        await repo.catalog.refresh()
        await repo.read_identity()
        if repo.identity.phase == "ready" and repo.identity.seen.number < head.number:
            await repo.set_identity(seen=head)


async def _apply_entries(repo: Repository) -> bool:
    """False if upkeep has moved a pack meanwhile, so that later entries are needed too."""
    ledger, added, expired = repo.ledger, dict[str, Seal](), list[tuple[str, str]]()
    async for entry, _, _ in ledger.entries(repo.identity.seen, ledger.head):
        for tombstone in entry.erasures().values():
            await apply_tombstone(repo.catalog, tombstone)
        if entry.number not in ledger.own_entries:
            added |= {seal.name: seal for seal in entry.added if seal.envelope_sha256}
        for removal in entry.removed:
            added.pop(removal.name, None)
            expired += [(entry.expiry.namespace, removal.name)] if entry.expiry else []
    async with Indexer(repo) as indexer:
        async for ref, pack in read_packs(
            (sealed_ref(repo, seal) for seal in added.values()), whole=False
        ):
            try:
                if not isinstance(pack, Pack):
                    raise pack
                if await compare_with_catalog(repo, pack) == "lacking":
                    await indexer.add(await read_pack(ref))
            except (NotFound, Damaged) as error:
                await ledger.refresh()
                if ref.name not in (await ledger.inventory()).packs:
                    return False
                await repo.catalog.refresh()
                if not await repo.catalog.count(is_in(STORAGE_PATH, ref.name)):
                    raise CatalogIncomplete(
                        f"The catalog {repo.catalog.location} is behind the store, which is "
                        f"damaged. {error} Run `histvault rebuild`."
                    ) from None
    # Each run that stays has its record in another pack by now.
    for (namespace, day), packs in map_reduce(
        expired, lambda each: (each[0], layout.date_of(each[1])), itemgetter(1)
    ).items():
        await delete_records(
            repo,
            all_of(IS_ARCHIVED, select([namespace]), closed_on(day), is_in(STORAGE_PATH, *packs)),
        )
    if indexer.result.packs:
        # Its queue of packs that wait to be sealed is as old as its records.
        unsealed = await unsealed_packs(repo, repo.stores_in_use)
        known = await announced(repo.catalog)
        found = await examine(repo, (ref for ref in unsealed if ref.name not in known))
        await announce(repo.catalog, found)
    return True


async def delete_records(repo: Repository, where: Filter) -> None:
    await repo.catalog.refresh()
    async for records in repo.catalog.scan(where):
        await delete_unchanged(repo, records)


async def delete_unchanged(repo: Repository, records: Iterable[Record]) -> None:
    seen = {record.key.digest: record for record in records}
    stored = await repo.catalog.get(seen)
    await repo.catalog.delete(
        {digest: each for digest, each in stored.items() if each.record == seen[digest]}
    )
