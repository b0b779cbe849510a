"""Writing runs to the archive, in the one safe order: the pack, then its records."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from more_itertools import chunked

from histvault.errors import Damaged
from histvault.model.record import Record, State
from histvault.storage import layout
from histvault.storage.catalogs.base import Stored
from histvault.storage.packs.builder import PackBuilder
from histvault.storage.packs.copies import Copy
from histvault.storage.packs.format import Envelope
from histvault.storage.packs.indexing import commit_records, pointing_at
from histvault.storage.packs.reader import PackRef, read_pack
from histvault.storage.repository import Repository
from histvault.storage.stores import Store

MAX_HELD_BYTES = 32 * 1024 * 1024
MAX_HELD_RUNS = 20_000
_PUTS_AT_ONCE = 8


@dataclass
class _OpenPack:
    store: Store
    name: str
    builder: PackBuilder
    records: list[Record] = field(default_factory=list)


class PackWriter:
    """A writer that sorts runs into one pack per store, namespace and close day.

    Only a rewrite uses it directly. Everything else goes through `Packer`.
    """

    def __init__(
        self,
        repo: Repository,
        presumed: Mapping[str, Stored | None] | None = None,
        *,
        read_back: bool = False,
    ) -> None:
        self._repo, self._presumed, self._read_back = repo, presumed, read_back
        self._open: dict[tuple[object, ...], _OpenPack] = {}
        self._held_bytes = self._held_runs = 0
        self.written: list[PackRef] = []
        # The records that now point at a pack written here, by digest.
        self.committed: dict[str, Record] = {}
        # Packs written here that hold a run which was erased meanwhile.
        self.tainted: list[PackRef] = []

    async def add(self, copy: Copy) -> None:
        """Not durable until `flush`, which this calls by itself when it holds too much."""
        store, origin, entry, history, record = copy
        day = layout.Day(origin.name, entry.close_time.date())
        group = (store.id, day, origin.id, origin.server_version)
        if group not in self._open:
            self._open[group] = _OpenPack(store, layout.new_pack_name(day), PackBuilder(origin))
        target = self._open[group]
        before = target.builder.held_bytes
        target.builder.add(entry, history)
        target.records.append(record)
        self._held_bytes += target.builder.held_bytes - before
        self._held_runs += 1
        if self._held_bytes >= MAX_HELD_BYTES or self._held_runs >= MAX_HELD_RUNS:
            await self.flush()

    async def flush(self) -> None:
        packs, self._open = list(self._open.values()), {}
        self._held_bytes = self._held_runs = 0
        stored: list[tuple[PackRef, Envelope]] = []
        for some in chunked(packs, _PUTS_AT_ONCE):
            stored += await asyncio.gather(*map(self._put, some))
        records, ref_of = {}, {}
        for each, (ref, envelope) in zip(packs, stored, strict=True):
            self.written.append(ref)
            for entry, record in zip(envelope.runs, each.records, strict=True):
                digest = record.key.digest
                records[digest] = pointing_at(record, ref.store, ref.name, entry)
                ref_of[digest] = ref
        committed = await commit_records(self._repo, records, self._presumed)
        for digest, (record, _) in committed.items():
            ref = ref_of[digest]
            if record.archival.storage_path == ref.name:
                self.committed[digest] = record
            elif record.state is State.ERASED and ref not in self.tainted:
                self.tainted.append(ref)

    async def _put(self, each: _OpenPack) -> tuple[PackRef, Envelope]:
        envelope, data = each.builder.finish()
        ref = PackRef(each.store, each.name, len(data))
        await each.store.put(each.name, data)
        if self._read_back:
            pack = await read_pack(ref)
            if pack.envelope != envelope or None in pack.histories():
                raise Damaged(f"The new pack {each.name} does not read back as it was written.")
        return ref, envelope
