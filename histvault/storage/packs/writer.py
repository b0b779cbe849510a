"""Writing runs to the archive, in the one safe order: the pack, then its records."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from more_itertools import chunked

from histvault.errors import Damaged, NotFound
from histvault.model.record import Record, State
from histvault.storage import layout
from histvault.storage.catalogs.base import Stored
from histvault.storage.ledger.inventory import Seal
from histvault.storage.packs.builder import PackBuilder
from histvault.storage.packs.copies import Copy
from histvault.storage.packs.format import MAX_RUNS_PER_PACK
from histvault.storage.packs.indexing import commit_records, pointing_at
from histvault.storage.packs.queue import announce
from histvault.storage.packs.reader import Pack, PackRef, read_pack
from histvault.storage.repository import Repository
from histvault.storage.stores import Store

MAX_HELD_BYTES = 32 * 1024 * 1024
_PUTS_AT_ONCE = 8


@dataclass
class _OpenPack:
    store: Store
    day: layout.Day
    builder: PackBuilder
    records: list[Record] = field(default_factory=list)


class Written(NamedTuple):
    """A pack that has been put."""

    ref: PackRef
    seal: Seal
    # Its runs' digests and checksums, if it was to be read back.
    pairs: list[tuple[str, str]]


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
        self._repo, self._presumed, self._checks = repo, presumed, read_back
        self._open: dict[tuple[object, ...], _OpenPack] = {}
        self._held_bytes = self._held_runs = 0
        self.written: list[Written] = []
        # The names of those that were read back and found whole.
        self.intact: set[str] = set()
        # The records that now point at a pack written here, by digest.
        self.committed: dict[str, Record] = {}
        # The records of the other runs: another copy has won, or the run was erased.
        self.superseded: dict[str, Record] = {}
        # Packs written here that hold a run which was erased meanwhile.
        self.tainted: list[PackRef] = []

    async def add(self, copy: Copy) -> None:
        """Not durable until `flush`, which this calls by itself when it holds too much."""
        store, origin, entry, history, record = copy
        assert self._repo.is_writable and store.id
        day = layout.Day(origin.name, entry.close_time.date())
        group = (store.id, day, origin.id, origin.server_version)
        if group not in self._open:
            self._open[group] = _OpenPack(store, day, PackBuilder(origin))
        target = self._open[group]
        before = target.builder.held_bytes
        target.builder.add(entry, history)
        target.records.append(record)
        self._held_bytes += target.builder.held_bytes - before
        self._held_runs += 1
        if self._held_bytes >= MAX_HELD_BYTES or self._held_runs >= MAX_RUNS_PER_PACK:
            await self.flush()

    async def flush(self) -> None:
        opened, self._open = list(self._open.values()), {}
        self._held_bytes = self._held_runs = 0
        if not opened:
            return
        packs = list(map(_finished, opened))
        await announce(self._repo.catalog, (pack.seal for pack in packs))
        for some in chunked(packs, _PUTS_AT_ONCE):
            await asyncio.gather(*map(self._put, some))
        records, written_in = {}, {}
        for each, pack in zip(opened, packs, strict=True):
            self.written.append(Written(pack.ref, pack.seal, pack.pairs if self._checks else []))
            for digest, entry, record in zip(
                pack.digests, pack.envelope.runs, each.records, strict=True
            ):
                records[digest] = pointing_at(record, each.store, pack.ref.name, entry)
                written_in[digest] = pack.ref
        committed = await commit_records(self._repo, records, self._presumed)
        for digest, (record, _) in committed.items():
            ref = written_in[digest]
            if record.archival.storage_path == ref.name:
                self.committed[digest] = record
                continue
            self.superseded[digest] = record
            if record.state is State.ERASED and ref not in self.tainted:
                self.tainted.append(ref)

    async def _put(self, pack: Pack) -> None:
        store, name = pack.ref.store, pack.ref.name
        await store.put(name, pack.data)
        if self._checks:
            # Upkeep in another process may have merged it already, and checked it in doing so.
            with suppress(NotFound):
                again = await read_pack(pack.ref._replace(seal=pack.seal))
                if again.envelope != pack.envelope or None in again.histories():
                    raise Damaged(f"The new pack {name} does not read back as it was written.")
                self.intact.add(name)


def _finished(opened: _OpenPack) -> Pack:
    envelope, data = opened.builder.finish()
    # Not sooner, or a writer that has hung would outrank the one that took over.
    name = layout.new_pack_name(opened.day)
    return Pack(PackRef(opened.store, name, len(data)), data, envelope)
