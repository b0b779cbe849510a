"""Writing runs to the archive, in the one safe order: the pack, then its records."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from histvault.errors import Damaged
from histvault.model.record import Record, State
from histvault.model.runs import Namespace
from histvault.storage import layout
from histvault.storage.catalogs.base import Stored
from histvault.storage.packs import format as pack
from histvault.storage.packs.format import Entry, PackWriter
from histvault.storage.packs.indexing import commit_records, point_at
from histvault.storage.packs.reader import PackRef
from histvault.storage.repository import Repository
from histvault.storage.stores import Store

MAX_HELD_BYTES = 32 * 1024 * 1024
MAX_HELD_RUNS = 20_000
_PUTS_AT_ONCE = 8


@dataclass
class _OpenPack:
    store: Store
    name: str
    writer: PackWriter
    records: list[Record] = field(default_factory=list)


class Packer:
    """Sorts runs into one pack per store, namespace and close day."""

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
        # Packs written here that hold a run which was erased meanwhile. The caller purges them.
        self.tainted: list[PackRef] = []

    async def add(
        self, store: Store, origin: Namespace, entry: Entry, history: bytes, record: Record
    ) -> None:
        """Not durable until `flush`, which this calls by itself when it holds too much."""
        day = layout.Day(origin.name, entry.close_time.date())
        group = (store.id, day, origin.id, origin.server_version)
        if group not in self._open:
            self._open[group] = _OpenPack(store, layout.new_pack_name(day), PackWriter(origin))
        target = self._open[group]
        before = target.writer.held_bytes
        target.writer.add(entry, history)
        target.records.append(record)
        self._held_bytes += target.writer.held_bytes - before
        self._held_runs += 1
        if self._held_bytes >= MAX_HELD_BYTES or self._held_runs >= MAX_HELD_RUNS:
            await self.flush()

    async def flush(self) -> None:
        packs, self._open = list(self._open.values()), {}
        self._held_bytes = self._held_runs = 0
        refs: list[PackRef] = []
        for start in range(0, len(packs), _PUTS_AT_ONCE):
            refs += await asyncio.gather(*map(self._put, packs[start : start + _PUTS_AT_ONCE]))
        self.written += refs
        records, ref_of = {}, {}
        for each, ref in zip(packs, refs, strict=True):
            for entry, record in zip(each.writer.envelope.runs, each.records, strict=True):
                digest = record.key.digest
                records[digest], ref_of[digest] = point_at(record, ref.store, ref.name, entry), ref
        for digest, (record, _) in (
            await commit_records(self._repo, records, self._presumed)
        ).items():
            ref = ref_of[digest]
            if record.archival.storage_path == ref.name:
                self.committed[digest] = record
            elif record.state is State.ERASED and ref not in self.tainted:
                self.tainted.append(ref)

    async def _put(self, each: _OpenPack) -> PackRef:
        data = each.writer.finish()
        await each.store.put(each.name, data)
        if self._read_back:
            stored = await each.store.get(each.name)
            runs = pack.read_envelope(each.name, stored).runs
            intact = all(history is not None for _, history in pack.read_histories(stored, runs))
            if not intact or runs != each.writer.envelope.runs:
                raise Damaged(f"The new pack {each.name} does not read back as it was written.")
        return PackRef(each.store, each.name, len(data))
