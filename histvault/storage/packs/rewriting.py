"""The only way a pack leaves a store: its live runs are written anew, then it is deleted."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from histvault.errors import Damaged, NewerFormat, NotFound
from histvault.model.record import Record, State
from histvault.model.runs import RunKey
from histvault.storage.packs.copies import Copy
from histvault.storage.packs.format import Entry
from histvault.storage.packs.histories import with_recorded
from histvault.storage.packs.indexing import Parsed, build_record
from histvault.storage.packs.reader import Pack, PackRef, read_pack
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

    def __iadd__(self, other: "Rewritten") -> "Rewritten":
        self.written += other.written
        self.deleted += other.deleted
        self.problems += other.problems
        return self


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
    repo: Repository, verifier: _Verifier, pack: Pack
) -> list[tuple[Entry, Record | None]]:
    """The deletion rule. A copy is spare only if its run is erased, or its record points at a
    verified copy of strictly higher rank. So the highest copy is never spare, whatever else runs.
    """
    stored, name = await repo.catalog.get(pack.digests), pack.ref.name
    pairs = [
        (entry, stored[digest].record if digest in stored else None)
        for digest, entry in zip(pack.digests, pack.envelope.runs, strict=True)
    ]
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


async def rewrite(repo: Repository, refs: Sequence[PackRef], target: Store) -> Rewritten:
    """Merge packs into new ones in `target`, without spare copies, and delete them."""
    result, verifier = Rewritten(), _Verifier(repo)
    while refs:
        writer = PackWriter(repo, read_back=True)
        packs, carried = [], set[RunKey]()
        for ref in refs:
            try:
                pack = await read_pack(ref)
                pack.require_understood()
            except NotFound:
                continue
            except (Damaged, NewerFormat) as error:
                result.problems.append(str(error))
                continue
            packs.append(pack)
            needed = await _needed_copies(repo, verifier, pack)
            histories = pack.histories(entry for entry, _ in needed)
            for history, (entry, record) in zip(histories, needed, strict=True):
                key = entry.key_in(pack.envelope.namespace)
                if key in carried:
                    # One pack holds a run once, so a second copy of it goes into the next.
                    await writer.flush()
                    carried.clear()
                if history is not None:
                    carried.add(key)
                    await writer.add(_carried(repo, target, pack, entry, history, record))
        await writer.flush()
        result.written += writer.written
        verifier.intact_packs |= {ref.name for ref in writer.written}
        for pack in packs:
            if needed := await _needed_copies(repo, verifier, pack):
                key = needed[0][0].key_in(pack.envelope.namespace)
                result.problems.append(
                    f"The pack {pack.ref.name} must stay: {len(needed)} of its runs, such as the "
                    f"{key}, have no intact copy elsewhere."
                )
            else:
                await pack.ref.store.delete(pack.ref.name)
                result.deleted.append(pack.ref)
        refs = writer.tainted
    return result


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
