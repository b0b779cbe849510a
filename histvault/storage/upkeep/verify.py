"""Checking every checksum, and that the stores and the catalog agree both ways."""

import math
import random
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field
from enum import StrEnum

from histvault.errors import Damaged, NotFound
from histvault.filters.fields import IS_ARCHIVED, STORAGE_PATH, STORE_ID
from histvault.filters.tree import all_of, is_in
from histvault.model.rank import quality_of
from histvault.model.record import WAITING_STATES, Record, State
from histvault.model.runs import RunKey
from histvault.model.times import now
from histvault.storage.metadata import LastVerification, save_verification
from histvault.storage.packs.format import Entry
from histvault.storage.packs.histories import read_recorded
from histvault.storage.packs.listing import list_packs
from histvault.storage.packs.reader import Pack, PackRef, read_packs
from histvault.storage.repository import Repository
from histvault.storage.stores import Store

_PACKS_PER_SEARCH = 200


class Fault(StrEnum):
    """A kind of problem that verification finds."""

    DAMAGED = "damaged"
    DAMAGED_SPARE = "damagedSpareCopy"
    UNREADABLE_PACK = "unreadablePack"
    UNREACHABLE = "recordWithoutCopy"
    UNINDEXED = "copyWithoutRecord"
    NOT_ERASED = "erasedRunStillStored"


EXPLANATION = {
    Fault.DAMAGED: "the checksums of these runs do not match",
    Fault.DAMAGED_SPARE: "spare copies of these runs are damaged",
    Fault.UNREADABLE_PACK: "its envelope cannot be read",
    Fault.UNREACHABLE: "the catalog points here for these runs, but they cannot be read",
    Fault.UNINDEXED: "the catalog lacks these runs, or has them wrong",
    Fault.NOT_ERASED: "it still holds erased runs",
}


@dataclass
class Problem:
    """One fault of one stored object, with the runs that it affects."""

    fault: Fault
    store: Store
    pack: str
    runs: list[RunKey] = field(default_factory=list)


class Verification:
    """One check of the archive. It holds one pack at a time, and one number per pack."""

    def __init__(self, repo: Repository, progress: Callable[[int], None] = lambda _: None) -> None:
        self._repo, self._progress = repo, progress
        self.packs = self.copies = self.bytes = 0
        # For each pack: how many records rightly point at it, or None if it was not checked.
        self._pointed_at: dict[tuple[str, str], int | None] = {}
        self._reported: set[tuple[str, RunKey]] = set()

    async def problems(
        self, share: float = 1, only: Collection[tuple[str, str]] | None = None
    ) -> AsyncIterator[Problem]:
        """Checks a share of the packs, or `only` some, and that no pack is missing."""
        await self._repo.require_complete_catalog()
        refs = await list_packs(self._repo.stores.values())
        self._pointed_at = {(ref.store.id, ref.name): None for ref in refs}
        chosen = refs if share >= 1 else random.sample(refs, math.ceil(len(refs) * share))
        if only is not None:
            chosen = [ref for ref in refs if (ref.store.id, ref.name) in only]
        async for ref, pack in read_packs(chosen, whole=True):
            if not isinstance(pack, NotFound):
                for problem in await self._check_pack(ref, pack):
                    yield problem
            self._progress(1)
        async for problem in self._check_catalog():
            yield problem

    async def save_result(self, problems: list[Problem]) -> None:
        """For the producer to export, since this process ends before anything could scrape it."""
        await save_verification(self._repo.catalog, LastVerification(now(), len(problems)))

    async def _check_pack(self, ref: PackRef, pack: Pack | Damaged) -> list[Problem]:
        self.packs += 1
        self.bytes += ref.size
        if isinstance(pack, Damaged):
            runs = [record.key async for record in self._records_in([(ref.store.id, ref.name)])]
            return [Problem(Fault.UNREADABLE_PACK, ref.store, ref.name, runs)]
        self.copies += len(pack.keys)
        stored = await self._repo.catalog.get(pack.digests)
        faults: dict[Fault, list[RunKey]] = {}
        pointing = 0
        for key, digest, entry, history in zip(
            pack.keys, pack.digests, pack.envelope.runs, pack.histories(), strict=True
        ):
            record = stored[digest].record if digest in stored else None
            is_here = record is not None and record.archival.storage_path == ref.name
            pointing += is_here
            if fault := _fault_of(ref, entry, record, intact=history is not None):
                # An erased run is not named.
                faults.setdefault(fault, []).extend([] if fault is Fault.NOT_ERASED else [key])
                self._reported.add((ref.name, key))
        self._pointed_at[ref.store.id, ref.name] = pointing
        return [Problem(fault, ref.store, ref.name, runs) for fault, runs in faults.items()]

    async def _check_catalog(self) -> AsyncIterator[Problem]:
        await self._repo.catalog.refresh()
        doubtful = [
            group
            for group, count, _ in await self._repo.catalog.tally(
                IS_ARCHIVED, [STORE_ID, STORAGE_PATH]
            )
            if self._pointed_at.get(group, 0) not in (None, count)
        ]
        # Archiving and upkeep also make counts differ, so the runs themselves decide.
        for start in range(0, len(doubtful), _PACKS_PER_SEARCH):
            unreachable: dict[tuple[str, str], list[RunKey]] = {}
            async for record in self._records_in(doubtful[start : start + _PACKS_PER_SEARCH]):
                at = record.archival
                if (at.storage_path, record.key) not in self._reported and not await self._reads(
                    record
                ):
                    unreachable.setdefault((at.store_id, at.storage_path), []).append(record.key)
            for (store_id, name), runs in unreachable.items():
                yield Problem(Fault.UNREACHABLE, self._repo.store_with_id(store_id), name, runs)

    async def _records_in(self, packs: list[tuple[str, ...]]) -> AsyncIterator[Record]:
        where = all_of(IS_ARCHIVED, is_in(STORAGE_PATH, *(name for _, name in packs)))
        async for records in self._repo.catalog.scan(where):
            for record in records:
                yield record

    async def _reads(self, record: Record) -> bool:
        try:
            await read_recorded(self._repo, record)
        except (NotFound, Damaged):
            digest = record.key.digest
            latest = (await self._repo.catalog.get([digest]))[digest].record
            return latest.archival.storage_path != record.archival.storage_path
        return True


def _fault_of(ref: PackRef, entry: Entry, record: Record | None, *, intact: bool) -> Fault | None:
    if record and record.state is State.ERASED:
        return Fault.NOT_ERASED
    if record is None or record.state is not State.ARCHIVED:
        if not intact:
            return Fault.DAMAGED
        # A run that is on its way has a pack before it has its record.
        return None if record and record.state in WAITING_STATES else Fault.UNINDEXED
    at = record.archival
    if at.storage_path == ref.name:
        if not intact:
            return Fault.DAMAGED
        return (
            None if (at.position, at.sha256) == (entry.position, entry.sha256) else Fault.UNINDEXED
        )
    if not intact:
        return Fault.DAMAGED_SPARE
    return Fault.UNINDEXED if quality_of(entry) > quality_of(at) else None
