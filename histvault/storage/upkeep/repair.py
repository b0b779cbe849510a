"""Mending what verification found: from the ledger, another copy, or else Temporal."""

import shlex
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress

import msgspec
from more_itertools import chunked, map_reduce

from histvault.errors import Damaged, NotFound
from histvault.model.close_event import CloseEvent
from histvault.model.record import Record, State
from histvault.model.runs import RunKey
from histvault.model.times import now
from histvault.storage import layout
from histvault.storage.holds import hold_bytes
from histvault.storage.ledger.entry import Cause, Change
from histvault.storage.ledger.inventory import Seal, hash_of_runs
from histvault.storage.ledger.summary import PACK_IS_UNUSABLE, Fault, Summary
from histvault.storage.marker import Marker, write_marker
from histvault.storage.packs.copies import Copy, stored_copy
from histvault.storage.packs.histories import PackFinder, with_recorded
from histvault.storage.packs.indexer import Indexer
from histvault.storage.packs.packer import Packer
from histvault.storage.packs.reader import PackRef, read_pack, read_sealed
from histvault.storage.packs.removal import Contents, delete_leftovers, exchange
from histvault.storage.packs.rewriting import Group, rewrite
from histvault.storage.repository import Repository
from histvault.storage.stores import Store
from histvault.storage.tombstones import (
    MAX_RUNS_PER_TOMBSTONE,
    ErasedRuns,
    Tombstone,
    decode_tombstone,
)
from histvault.storage.upkeep import salvage
from histvault.storage.upkeep.erasure import (
    adopt_tombstones,
    finish_erasures,
    record_tombstone,
    tombstone_bytes,
)
from histvault.storage.upkeep.sealing import seal_new_packs
from histvault.storage.upkeep.verify import Problem, records_in

Refetch = Callable[[list[CloseEvent]], Awaitable[None]]

_OF_A_PACKS_BYTES = (*PACK_IS_UNUSABLE, Fault.DAMAGED, Fault.DAMAGED_SPARE)


class Repair:
    """One attempt to mend an archive. Verifying again tells what is left."""

    def __init__(self, repo: Repository, copies: Sequence[Store], refetch: Refetch) -> None:
        self._repo, self._copies, self._refetch = repo, copies, refetch
        # Advice for what only the operator can decide.
        self.advice: list[str] = []

    async def mend(self, problem: Problem) -> None:
        repo, store, name = self._repo, problem.store, problem.name
        inventory = await repo.ledger.inventory()
        seal = inventory.packs.get(name)
        ref = PackRef(store, name, seal.size if seal else 0, seal)
        if problem.fault is Fault.TOMBSTONE and name in inventory.tombstones:
            with suppress(Damaged):
                await store.put(name, await tombstone_bytes(repo, name))
        elif problem.fault is Fault.HOLD:
            for hold in repo.summary.holds.values():
                with suppress(Damaged):
                    data = await hold_bytes(hold, (*repo.stores_in_use, *self._copies))
                    await store.put(layout.hold_name(hold.sha256), data)
        elif problem.fault in _OF_A_PACKS_BYTES and await self._restore(ref):
            await self._index(ref)
        elif repo.is_writable and problem.fault in PACK_IS_UNUSABLE and seal:
            await self._replace(ref, seal)
        elif problem.fault is Fault.UNINDEXED:
            await self._index(ref)
        elif repo.is_writable and layout.is_pack(name):
            await self._rewrite(ref, problem)
        elif repo.is_writable and problem.fault is Fault.MARKER:
            await write_marker(store, Marker(repo.archive_id, store.id, has_ledger=True))
        elif repo.is_writable and problem.fault is Fault.UNRECORDED_ERASURE:
            await _record_erasures(repo)

    async def finish(self) -> None:
        if self._repo.is_writable:
            await finish_erasures(self._repo)
            await seal_new_packs(self._repo)

    async def _restore(self, ref: PackRef) -> bool:
        for copy in self._copies if ref.seal else ():
            with suppress(NotFound, Damaged):
                await ref.store.put(ref.name, await read_sealed(ref._replace(store=copy)))
                return True
        return False

    async def _index(self, ref: PackRef) -> None:
        async with Indexer(self._repo) as indexer:
            with suppress(NotFound, Damaged):
                await indexer.add(await read_pack(ref))

    async def _rewrite(self, ref: PackRef, problem: Problem) -> None:
        if problem.fault is Fault.DAMAGED:
            await self._index(ref)
        if problem.fault in (Fault.DAMAGED, Fault.UNREACHABLE):
            await self._replace_copies(ref, problem.runs)
        await rewrite(self._repo, [Group([ref], ref.store)], "mended")

    async def _still_in(self, ref: PackRef, keys: Iterable[RunKey]) -> list[Record]:
        stored = await self._repo.catalog.get([key.digest for key in keys])
        return [
            each.record for each in stored.values() if each.record.archival.storage_path == ref.name
        ]

    async def _replace_copies(self, ref: PackRef, keys: Collection[RunKey]) -> None:
        """Give each run that the catalog looks for in this pack a copy elsewhere."""
        repo, records = self._repo, await self._still_in(ref, keys)
        finder = PackFinder(repo, set(keys), self._copies)
        async with Packer(repo, read_back=True) as packer:
            for record in records:
                if copy := await salvage.by_its_record(repo, record) or await stored_copy(
                    repo, finder, record
                ):
                    await packer.add(copy)
        if remaining := await self._still_in(ref, keys):
            await self._refetch(list(map(CloseEvent.due_for, remaining)))

    async def _replace(self, ref: PackRef, seal: Seal) -> None:
        """For a pack whose word on its runs is worthless. It goes once all are accounted for."""
        repo, data = self._repo, await ref.store.get_if_there(ref.name)
        await repo.catalog.refresh()
        records = sorted([each async for each in records_in(repo, [ref.name])], key=_order_in_pack)
        claimed = salvage.claimed_keys(ref, data or b"")
        legible = list(salvage.by_their_events(repo, ref.name, data or b""))
        older = await salvage.in_older_packs(repo, ref.name, self._copies)
        recorded = [(record.key.digest, record.archival.sha256) for record in records]
        lists = recorded, salvage.pairs_of(legible), salvage.pairs_of(older)
        # The seal tells a true list of the pack's runs from any other.
        pairs = next((each for each in lists if hash_of_runs(each) == seal.runs_sha256), [])
        is_vouched_for = set(lists[1]) <= set(pairs) or not (seal.runs_sha256 or claimed)
        await self._add_lacking([*older, *(legible if is_vouched_for else ())])
        await self._replace_copies(ref, [record.key for record in records])
        keys = {
            *(record.key for record in records),
            *(claimed or (copy.record.key for copy in legible)),
        }
        digests = {digest for digest, _ in pairs} or {key.digest for key in keys}
        safe = await self._safe(ref, digests)
        if unknown := [
            key for key in keys.difference(r.key for r in records) if key.digest not in safe
        ]:
            await self._refetch(
                [CloseEvent(**key._asdict(), due=True, immediate=True) for key in unknown]
            )
            safe = await self._safe(ref, digests)
        if safe == digests and len(safe) >= seal.runs > 0:
            await seal_new_packs(repo)
            await give_up(repo, ref, Contents(seal, pairs), "mended")
        elif legible and not is_vouched_for and claimed is None:
            self.advice.append(
                f"{len(legible):,} histories in {ref.name} can still be read, but nothing shows "
                "that they are unchanged. To take them all the same: zstd -dc PACK | histvault "
                f"import -n {shlex.quote(layout.namespace_of(ref.name))} -"
            )

    async def _add_lacking(self, copies: Sequence[Copy]) -> None:
        stored = await self._repo.catalog.get([copy.record.key.digest for copy in copies])
        settled = {
            d for d, each in stored.items() if each.record.state in (State.ARCHIVED, State.ERASED)
        }
        async with Packer(self._repo, read_back=True) as packer:
            for copy in copies:
                if (digest := copy.record.key.digest) not in settled:
                    settled.add(digest)
                    await packer.add(copy)

    async def _safe(self, ref: PackRef, digests: Collection[str]) -> set[str]:
        """Those that are erased, or that can be read from another pack."""
        stored = await self._repo.catalog.get(digests)
        archived = [each.record for each in stored.values() if each.record.state is State.ARCHIVED]
        elsewhere = (record for record in archived if record.archival.storage_path != ref.name)
        erased = {digest for digest, each in stored.items() if each.record.state is State.ERASED}
        return erased | {
            record.key.digest
            async for record, history in with_recorded(self._repo, elsewhere)
            if history
        }


def _order_in_pack(record: Record) -> tuple[int, int]:
    position = record.archival.position
    assert position
    return position.frame_offset, position.offset


async def give_up(
    repo: Repository,
    ref: PackRef,
    contents: Contents,
    cause: Cause,
    change: Callable[[Summary], Summary] | None = None,
) -> None:
    """Remove a damaged pack. Nobody can tell what else it holds, so its bytes are set aside."""
    set_aside = []
    if (data := await ref.store.get_if_there(ref.name)) is not None:
        await ref.store.put(name := layout.QUARANTINE + ref.name, data)
        set_aside = [name]

    async def plan() -> Change | None:
        inventory = await repo.ledger.inventory()
        if ref.name in inventory.leftovers:
            return None
        removed, _ = exchange(inventory, inventory.at.number + 1, [contents], [], cause)
        summary = change and change(repo.summary)
        return Change(action=cause, removed=removed, set_aside=set_aside, summary=summary)

    await repo.commit(plan)
    await delete_leftovers(repo)


async def _record_erasures(repo: Repository) -> None:
    """Of tombstones that the ledger lacks, and of ERASED records that no tombstone lists."""
    await adopt_tombstones(repo)
    erased = await repo.catalog.erased()
    await repo.ledger.refresh()
    for name in list((await repo.ledger.inventory()).tombstones):
        for runs in decode_tombstone(name, await tombstone_bytes(repo, name)).runs:
            for digest in runs.digests:
                erased.pop(digest, None)
    for namespace, digests in map_reduce(erased, erased.__getitem__).items():
        for some in chunked(digests, MAX_RUNS_PER_TOMBSTONE):
            tombstone = Tombstone(now(), "erased", [ErasedRuns(namespace, [], some)])
            await record_tombstone(repo, tombstone.new_name(), msgspec.json.encode(tombstone))
