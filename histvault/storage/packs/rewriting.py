"""Rewriting packs: their live runs are written anew, and then the ledger removes them."""

from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec

from histvault.errors import Damaged, NewerFormat, NotFound, Refusal
from histvault.model.record import Record, State
from histvault.model.runs import RunKey
from histvault.storage.catalogs.base import Stored
from histvault.storage.ledger.entry import Cause, Change
from histvault.storage.packs.copies import Copy
from histvault.storage.packs.format import Entry
from histvault.storage.packs.histories import with_recorded
from histvault.storage.packs.indexing import Parsed, build_record
from histvault.storage.packs.listing import with_seals
from histvault.storage.packs.reader import Pack, PackRef, read_pack, read_packs
from histvault.storage.packs.removal import Contents, delete_leftovers, exchange
from histvault.storage.packs.writer import PackWriter
from histvault.storage.repository import Repository
from histvault.storage.stores import Store


@dataclass
class Rewritten:
    """What a rewrite did."""

    written: list[PackRef] = field(default_factory=list)
    deleted: list[PackRef] = field(default_factory=list)
    # Why packs had to stay.
    problems: list[str] = field(default_factory=list)
    # Packs that the ledger has removed, and that their store will not delete.
    undeleted: dict[str, Refusal] = field(default_factory=dict)

    def __iadd__(self, other: "Rewritten") -> "Rewritten":
        self.written += other.written
        self.deleted += other.deleted
        self.problems += other.problems
        self.undeleted |= other.undeleted
        return self


class Group(NamedTuple):
    """Packs that are to become one, and the store for it."""

    packs: Sequence[PackRef]
    target: Store


class _Verifier:
    """Knows whether the copy that a record points at is intact, reading each frame once."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self.intact_packs: set[str] = set()
        self._intact: set[tuple[str, str]] = set()

    async def check(self, records: Iterable[Record]) -> None:
        unchecked = [record for record in records if not self.is_intact(record)]
        async for record, history in with_recorded(self._repo, unchecked):
            if history is not None:
                self._intact.add((record.archival.storage_path, record.archival.checksum))

    def is_intact(self, record: Record) -> bool:
        at = record.archival
        return (
            at.storage_path in self.intact_packs or (at.storage_path, at.checksum) in self._intact
        )


def outranks(record: Record, entry: Entry, pack_name: str) -> bool:
    return record.state is State.ARCHIVED and record.archival.rank > entry.rank_in(pack_name)


async def _needed_copies(
    verifier: _Verifier, name: str, pairs: list[tuple[Entry, Record | None]]
) -> list[tuple[Entry, Record | None]]:
    """The deletion rule. A copy is spare only if its run is erased, or its record points at a
    verified copy of strictly higher rank. So the highest copy is never spare, whatever else runs.
    """
    await verifier.check(r for entry, r in pairs if r and outranks(r, entry, name))
    return [
        (entry, record)
        for entry, record in pairs
        if not record
        or not (
            record.state is State.ERASED
            or (outranks(record, entry, name) and verifier.is_intact(record))
        )
    ]


async def rewrite(repo: Repository, groups: Sequence[Group], cause: Cause) -> Rewritten:
    """Write each group's runs anew, without spare copies. One entry then removes all the packs."""
    result = Rewritten()
    while groups:
        async with repo.ledger.noting_removals() as removed:
            step = Rewrite(repo, result)
            for group in groups:
                await step.merge(group)
            await repo.commit(partial(step.plan, cause, removed))
        await repo.catalog.dequeue(step.settled)
        result.undeleted |= await delete_leftovers(repo)
        groups, cause = [Group([ref], ref.store) for ref in step.tainted], "erased"
    return result


class Rewrite:
    """The work that leads up to one entry."""

    def __init__(self, repo: Repository, result: Rewritten, expired: Collection[str] = ()) -> None:
        """The runs with the digests in `expired` are left behind."""
        self._repo, self._result, self._expired = repo, result, expired
        self._verifier = _Verifier(repo)
        self._spare: list[Contents] = []
        self._new: dict[str, Contents] = {}
        self.tainted: list[PackRef] = []
        # The packs that need no sealing once the entry is written.
        self.settled: list[str] = []

    async def merge(self, group: Group) -> None:
        known: dict[str, Stored] = {}
        writer = PackWriter(self._repo, known, read_back=True)
        packs, carried = [], set[RunKey]()
        async for pack in self._readable(group.packs):
            packs.append(pack)
            known |= (stored := await self._repo.catalog.get(pack.digests))
            records = self._paired(pack, stored)
            needed = await _needed_copies(self._verifier, pack.ref.name, records)
            histories = pack.histories(entry for entry, _ in needed)
            for history, (entry, record) in zip(histories, needed, strict=True):
                key = entry.key_in(pack.envelope.namespace)
                if key in carried:
                    # One pack holds a run once, so a second copy of it goes into the next.
                    await writer.flush()
                    carried.clear()
                if history is not None:
                    carried.add(key)
                    await writer.add(
                        _carried(self._repo, group.target, pack, entry, history, record)
                    )
        await writer.flush()
        self._verifier.intact_packs |= writer.intact
        self.tainted += writer.tainted
        for ref, seal, pairs in writer.written:
            self._result.written.append(ref)
            self._new[ref.name] = Contents(seal, pairs)
            self.settled += [] if ref in writer.tainted else [ref.name]
        for pack in packs:
            await self._give_up(pack)

    async def _records_of(self, pack: Pack) -> list[tuple[Entry, Record | None]]:
        return self._paired(pack, await self._repo.catalog.get(pack.digests))

    def _paired(
        self, pack: Pack, stored: Mapping[str, Stored]
    ) -> list[tuple[Entry, Record | None]]:
        return [
            (entry, stored[digest].record if digest in stored else None)
            for digest, entry in zip(pack.digests, pack.envelope.runs, strict=True)
            if digest not in self._expired
        ]

    async def _readable(self, refs: Sequence[PackRef]) -> AsyncIterator[Pack]:
        cold, refs = list[PackRef](), await with_seals(self._repo, refs)
        async for ref, pack in read_packs(refs, whole=True, cold=cold):
            try:
                if not isinstance(pack, Pack):
                    raise pack
                pack.require_understood()
            except (Damaged, NewerFormat) as error:
                self._result.problems.append(str(error))
            except NotFound:
                if any(each.seal for each in await with_seals(self._repo, [ref])):
                    self._result.problems.append(f"The pack {ref.name} is missing.")
            else:
                yield pack
        self._result.problems += [f"The pack {ref.name} is in cold storage." for ref in cold]

    async def _give_up(self, pack: Pack) -> None:
        name, records = pack.ref.name, await self._records_of(pack)
        if needed := await _needed_copies(self._verifier, name, records):
            # Another process may have moved the copies on since their records were read.
            if await self._records_of(pack) != records:
                return await self._give_up(pack)
            key = needed[0][0].key_in(pack.envelope.namespace)
            self._result.problems.append(
                f"The pack {name} must stay: {len(needed)} of its runs, such as the {key}, have no "
                "intact copy elsewhere."
            )
            return None
        # The copies that take its place are sealed by the same entry, at the latest.
        sealed = (await self._repo.ledger.inventory()).packs
        for store_id, other in {
            (r.archival.store_id, r.archival.storage_path) for _, r in records if r
        }:
            if other and other not in sealed and other not in self._new:
                with suppress(NotFound, Damaged):
                    successor = await read_pack(
                        PackRef(self._repo.store_with_id(store_id), other, 0)
                    )
                    self._new[other] = Contents(successor.seal, successor.pairs)
        return self.drop(pack)

    def drop(self, pack: Pack) -> None:
        self._spare.append(Contents(pack.seal, pack.pairs))
        self._result.deleted.append(pack.ref)
        self.settled.append(pack.ref.name)

    async def plan(self, cause: Cause, removed: Collection[str]) -> Change | None:
        inventory = await self._repo.ledger.inventory()
        old = [pack for pack in self._spare if pack.seal.name not in removed]
        leaving = {pack.seal.name for pack in old}
        new = [
            pack for name, pack in self._new.items() if name not in removed and name not in leaving
        ]
        removals, seals = exchange(inventory, inventory.at.number + 1, old, new, cause)
        return Change(action=cause, added=seals, removed=removals) if old or new else None


def _carried(
    repo: Repository, target: Store, pack: Pack, entry: Entry, history: bytes, record: Record | None
) -> Copy:
    """A stored copy for a new pack, one generation above every copy that is known."""
    generation = max(entry.generation, record.archival.generation if record else 0) + 1
    entry = msgspec.structs.replace(entry, generation=generation)
    if not record or record.archival.sha256 != entry.sha256:
        parsed = Parsed(history, outline_only=entry.unenriched)
        record = build_record(repo, pack.envelope.namespace, entry, parsed)
    return Copy(target, pack.envelope.origin, entry, history, record)
