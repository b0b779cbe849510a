"""Giving the runs in packs their records."""

import asyncio
from dataclasses import dataclass, field
from typing import Literal

from histvault.model.record import Record, State
from histvault.runtime.tasks import cancel_all
from histvault.storage.packs.indexing import Parsed, build_record, commit_records, pointing_at
from histvault.storage.packs.reader import Pack
from histvault.storage.repository import Repository

_RECORDS_PER_COMMIT = 2000


@dataclass
class Indexed:
    """What an indexer has done, and what it could not."""

    packs: int = 0
    copies: int = 0
    problems: list[str] = field(default_factory=list)


class Indexer:
    """The maker of records for the runs in packs. One commit overlaps the reading for the next."""

    def __init__(self, repo: Repository, *, expect_absent: bool = False) -> None:
        self._repo, self._expect_absent = repo, expect_absent
        self._records: dict[str, Record] = {}
        self._commit: asyncio.Task[object] | None = None
        self.result = Indexed()

    async def add(self, pack: Pack) -> None:
        ref, damaged = pack.ref, {}
        for key, digest, entry, history in zip(
            pack.keys, pack.digests, pack.envelope.runs, pack.histories(), strict=True
        ):
            parsed = Parsed(history or b"", outline_only=entry.unenriched)
            record = build_record(self._repo, key.namespace, entry, parsed)
            record = pointing_at(record, ref.store, ref.name, entry)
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
        self.result.copies += len(pack.keys)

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


async def compare_with_catalog(repo: Repository, pack: Pack) -> Literal["same", "lacking", "other"]:
    """Whether the catalog reflects the pack, lacks runs of it, or knows it with other contents."""
    stored, name = await repo.catalog.get(pack.digests), pack.ref.name
    is_lacking = False
    for digest, entry in zip(pack.digests, pack.envelope.runs, strict=True):
        at = stored[digest].record.archival if digest in stored else None
        if (
            at
            and at.storage_path == name
            and (at.position, at.sha256) != (entry.position, entry.sha256)
        ):
            return "other"
        is_known = at and (
            at.state is State.ERASED
            or (at.state is State.ARCHIVED and at.rank >= entry.rank_in(name))
        )
        is_lacking |= not is_known
    return "lacking" if is_lacking else "same"
