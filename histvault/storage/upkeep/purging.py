"""Purging: rewriting every pack that holds a copy of an erased run."""

from collections.abc import Collection
from functools import partial

from histvault.errors import Damaged
from histvault.storage import layout
from histvault.storage.ledger.entry import Cause
from histvault.storage.packs.listing import PackWalk, with_seals
from histvault.storage.packs.reader import Pack, PackRef, read_packs
from histvault.storage.packs.removal import delete_leftovers
from histvault.storage.packs.rewriting import Group, Rewritten, rewrite
from histvault.storage.repository import Repository
from histvault.storage.stores.base import Store, Version
from histvault.storage.versions import delete_old_versions


async def purge(repo: Repository, prefix: str, cause: Cause) -> Rewritten:
    """Rewrite the packs under a prefix until a listing shows none with an ERASED run."""
    result = Rewritten()
    for store in repo.stores_in_use:
        # What a crash left half-written. A writer that is still alive simply writes it again.
        async for name, _ in store.list(prefix):
            if name.endswith(layout.PARTIAL_SUFFIX):
                await store.delete(name)
        async for name, _ in store.list(layout.QUARANTINE + prefix):
            result.problems.append(f"{name} in {store.location} may hold an erased run. Delete it.")
    walk = PackWalk(repo, prefix, whole=False)
    async for pack in walk:
        if await repo.catalog.has_erased(pack.digests):
            result += (rewritten := await rewrite(repo, [Group([pack.ref], pack.ref.store)], cause))
            if not (rewritten.deleted or rewritten.problems):
                walk.moved()
    result.problems += [f"{error} It may hold an erased run." for error in walk.unreadable.values()]
    result.problems += [
        f"The pack {name} may hold an erased run, and cannot be deleted. {refusal}"
        for name, refusal in (await delete_leftovers(repo)).items()
        if name.startswith(prefix)
    ]
    for store in repo.stores_in_use:
        staying = await delete_old_versions(store, prefix, partial(_version_must_go, repo, store))
        result.problems += [
            f"{name} in {store.location} may hold an erased run. {cause}"
            for name, cause in staying.items()
        ]
    return result


async def _version_must_go(repo: Repository, store: Store, version: Version) -> bool:
    if not layout.is_pack(version.name):
        return False
    data = await store.get_version(version)
    pack = Pack(PackRef(store, version.name, len(data)), data)
    if not await repo.catalog.has_erased(pack.digests):
        return False
    if version.name in (await repo.ledger.inventory()).packs:
        raise Damaged("The pack is missing, so this may be the last copy of its other runs.")
    return True


async def purge_packs(repo: Repository, refs: Collection[PackRef]) -> Rewritten:
    result = Rewritten()
    async for ref, pack in read_packs(await with_seals(repo, refs) if refs else [], whole=False):
        if isinstance(pack, Pack) and await repo.catalog.has_erased(pack.digests):
            result += await rewrite(repo, [Group([ref], ref.store)], "erased")
    return result
