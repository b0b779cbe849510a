"""Recreating the catalog from the stores alone."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from histvault.errors import Damaged
from histvault.model.record import Record
from histvault.runtime.tasks import cancel_all
from histvault.storage.catalogs.base import Identity
from histvault.storage.packs import format as pack
from histvault.storage.packs.indexing import Parsed, build_record, commit_records, point_at
from histvault.storage.packs.reader import PackRef, list_packs, with_contents
from histvault.storage.repository import Repository
from histvault.storage.tombstones import list_tombstones, mark_erased, read_tombstone

_RECORDS_PER_COMMIT = 2000
# Consumers index their own packs, so listing need not go on for as long as they write.
_LISTINGS = 5


@dataclass
class Rebuilt:
    """What a rebuild indexed, and what it could not."""

    packs: int = 0
    copies: int = 0
    problems: list[str] = field(default_factory=list)


class Indexer:
    """The maker of records for the runs in packs. One commit overlaps the reading for the next."""

    def __init__(self, repo: Repository, *, expect_absent: bool = False) -> None:
        self._repo, self._expect_absent = repo, expect_absent
        self._records: dict[str, Record] = {}
        self._commit: asyncio.Task[object] | None = None
        self.result = Rebuilt()

    async def add(self, ref: PackRef, data: bytes) -> None:
        try:
            envelope = pack.read_envelope(ref.name, data)
        except Damaged as error:
            self.result.problems.append(str(error))
            return
        damaged = {}
        for entry, history in pack.read_histories(data, envelope.runs):
            key = entry.key_in(envelope.namespace)
            parsed = Parsed(history or b"", outline_only=entry.unenriched)
            record = build_record(self._repo, key.namespace, entry, parsed)
            point_at(record, ref.store, ref.name, entry)
            digest = key.digest
            if history is None:
                self.result.problems.append(f"The {key} is damaged in the pack {ref.name}.")
                damaged[digest] = record.reduced("the stored history is damaged")
                continue
            if digest in self._records or len(self._records) >= _RECORDS_PER_COMMIT:
                await self._start_commit()
            self._records[digest] = record
            if not len(self._records) % 100:
                await asyncio.sleep(0)
        # Recorded all the same, so that the run is known to be damaged instead of unknown.
        await commit_records(self._repo, damaged)
        self.result.packs += 1
        self.result.copies += len(envelope.runs)

    async def _start_commit(self) -> None:
        if self._commit:
            await self._commit
        records, self._records = self._records, {}
        presumed = dict.fromkeys(records) if self._expect_absent else None
        committing = commit_records(self._repo, records, presumed, re_enrich=True)
        self._commit = asyncio.create_task(committing)

    async def __aenter__(self) -> "Indexer":
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                await self._start_commit()
                assert self._commit
                await self._commit
        finally:
            await cancel_all([self._commit] if self._commit else [])


async def rebuild(repo: Repository, progress: Callable[[int], None] = lambda _: None) -> Rebuilt:
    """Merges by rank, so consumers may write meanwhile, and it can simply be run again."""
    identity = await repo.catalog.identity()
    assert identity
    for name, store in (await list_tombstones(repo.stores.values())).items():
        for runs in (await read_tombstone(store, name)).runs:
            await mark_erased(repo.catalog, runs)
    seen: set[PackRef] = set()
    listings, moved = 0, False
    async with Indexer(repo, expect_absent=identity.phase == "rebuilding") as indexer:
        while moved or listings < _LISTINGS:
            new = [ref for ref in await list_packs(repo.stores.values()) if ref not in seen]
            if not new:
                break
            seen.update(new)
            listings, moved = listings + 1, False
            async for ref, data in with_contents(new):
                # A pack that upkeep deleted has a successor, which the next listing shows.
                moved |= data is None
                if data is not None:
                    await indexer.add(ref, data)
                    progress(1)
    await repo.catalog.refresh()
    await repo.catalog.set_identity(Identity(identity.archive_id, "ready"))
    return indexer.result
