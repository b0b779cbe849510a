"""The only way a pack leaves a store: its live runs are written anew, then it is deleted."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from histvault.errors import Damaged, NotFound
from histvault.model.record import Record, State
from histvault.model.runs import RunKey
from histvault.storage.packs import format as pack
from histvault.storage.packs.format import Entry, Envelope
from histvault.storage.packs.indexing import Parsed, build_record
from histvault.storage.packs.packer import Packer
from histvault.storage.packs.reader import PackRef, with_recorded
from histvault.storage.repository import Repository
from histvault.storage.stores import Store


@dataclass
class Rewritten:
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
    repo: Repository, verifier: _Verifier, ref: PackRef, envelope: Envelope
) -> list[tuple[Entry, Record | None]]:
    """The deletion rule. A copy is spare only if its run is erased, or its record points at a
    verified copy of strictly higher rank. So the highest copy is never spare, whatever else runs.
    """
    entries = [(entry.key_in(envelope.namespace).digest, entry) for entry in envelope.runs]
    stored = await repo.catalog.get([digest for digest, _ in entries])
    pairs = [(entry, stored[d].record if d in stored else None) for d, entry in entries]
    await verifier.check(r for entry, r in pairs if r and outranks(r, entry, ref.name))
    return [
        (entry, record)
        for entry, record in pairs
        if not record
        or not (
            record.state is State.ERASED
            or (outranks(record, entry, ref.name) and verifier.is_intact(record))
        )
    ]


async def rewrite(repo: Repository, packs: Sequence[PackRef], target: Store) -> Rewritten:
    """Merge packs into new ones in `target`, without spare copies, and delete them."""
    result, verifier = Rewritten(), _Verifier(repo)
    while packs:
        packer = Packer(repo, read_back=True)
        envelopes, carried = {}, set[RunKey]()
        for ref in packs:
            try:
                data = await ref.store.get(ref.name)
                envelopes[ref] = envelope = pack.read_envelope(ref.name, data)
            except NotFound:
                continue
            except Damaged as error:
                result.problems.append(str(error))
                continue
            needed = await _needed_copies(repo, verifier, ref, envelope)
            histories = pack.read_histories(data, [entry for entry, _ in needed])
            for (entry, history), (_, record) in zip(histories, needed, strict=True):
                key = entry.key_in(envelope.namespace)
                if key in carried:
                    # One pack holds a run once, so a second copy of it goes into the next.
                    await packer.flush()
                    carried.clear()
                if history is not None:
                    carried.add(key)
                    await _carry(repo, packer, target, envelope, entry, history, record)
        await packer.flush()
        result.written += packer.written
        verifier.intact_packs |= {ref.name for ref in packer.written}
        for ref, envelope in envelopes.items():
            if needed := await _needed_copies(repo, verifier, ref, envelope):
                key = needed[0][0].key_in(envelope.namespace)
                result.problems.append(
                    f"The pack {ref.name} must stay: {len(needed)} of its runs, such as the {key}, "
                    "have no intact copy elsewhere."
                )
            else:
                await ref.store.delete(ref.name)
                result.deleted.append(ref)
        packs = packer.tainted
    return result


async def purge_tainted(repo: Repository, packer: Packer) -> None:
    """Every user of a packer ends with this, in case a run was erased while it was written."""
    for ref in packer.tainted:
        await rewrite(repo, [ref], ref.store)


async def _carry(
    repo: Repository,
    packer: Packer,
    target: Store,
    envelope: Envelope,
    entry: Entry,
    history: bytes,
    record: Record | None,
) -> None:
    """Add a stored copy to a new pack, one generation above every copy that is known."""
    generation = max(entry.generation, record.archival.generation if record else 0) + 1
    entry = msgspec.structs.replace(entry, generation=generation)
    if record and record.archival.sha256 == entry.sha256:
        record = msgspec.structs.replace(record)
    else:
        parsed = Parsed(history, outline_only=entry.unenriched)
        record = build_record(repo, envelope.namespace, entry, parsed)
    await packer.add(target, envelope.origin, entry, history, record)
