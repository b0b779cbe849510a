"""Getting runs back out of a pack whose own word on them is lost or cannot be trusted."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from histvault.enrich.summary import own_run_id
from histvault.errors import Damaged, NotFound
from histvault.model.close_event import CloseEvent
from histvault.model.listing import listed_among
from histvault.model.record import Record
from histvault.model.runs import DeclaredAttribute, Namespace, RunKey
from histvault.storage import layout
from histvault.storage.packs.copies import Copy, fresh_copy, next_copy
from histvault.storage.packs.format import Entry, checksum_of
from histvault.storage.packs.histories import read_recorded
from histvault.storage.packs.indexing import UNENRICHED, Parsed
from histvault.storage.packs.listing import PackWalk, list_packs
from histvault.storage.packs.reader import Pack, PackRef, legible_histories, read_packs
from histvault.storage.repository import Repository
from histvault.storage.stores import Store


def pairs_of(copies: Iterable[Copy]) -> list[tuple[str, str]]:
    return [(copy.record.key.digest, checksum_of(copy.history)) for copy in copies]


async def by_its_record(repo: Repository, record: Record) -> Copy | None:
    """A record knows where its history lies, even when the pack's envelope is lost."""
    try:
        history = await read_recorded(repo, record)
    except (NotFound, Damaged):
        return None
    at, types = record.archival, record.search_attribute_types
    assert record.close_time and at.archived_at
    entry = Entry(
        workflow_id=record.workflow_id,
        run_id=record.run_id,
        close_time=record.close_time,
        archived_at=at.archived_at,
        failover_version=at.failover_version,
        incomplete=at.incomplete,
        converted=at.converted,
        workflow_type=record.workflow_type,
        status=record.status,
        history_size_bytes=record.history_size_bytes,
        sla_limit_ms=record.sla_limit_ms,
        attributes={name: DeclaredAttribute(name, kind) for name, kind in types.items()},
        listed=listed_among(record.search_attributes) if record.has_listing else None,
        unenriched=at.minimal == UNENRICHED,
    )
    parsed = Parsed(history, outline_only=entry.unenriched)
    return next_copy(repo, Namespace(record.namespace), entry, parsed, record)


def by_their_events(repo: Repository, name: str, data: bytes) -> Iterator[Copy]:
    """A history names its own run, so a pack's intact frames need no envelope."""
    namespace = layout.namespace_of(name)
    origin = Namespace(namespace, repo.summary.namespace(namespace).id)
    for history in legible_histories(data):
        parsed = Parsed(history)
        if parsed.events and parsed.events.has_start:
            started = parsed.events.all[0].workflow_execution_started_event_attributes
            key = RunKey(namespace, started.workflow_id, own_run_id(parsed.events))
            if all(key):
                yield fresh_copy(repo, origin, CloseEvent(*key), parsed, None)


async def in_older_packs(repo: Repository, name: str, copies: Sequence[Store]) -> list[Copy]:
    """What a copy that is behind holds of a pack's day, and no intact pack of the archive does."""
    prefix, found = layout.day_prefix_of(name), {}
    if not (refs := await list_packs(copies, prefix)):
        return []
    held = {pair async for pack in PackWalk(repo, prefix, whole=False) for pair in pack.pairs}
    async for _, pack in read_packs(refs, whole=True):
        if isinstance(pack, Pack):
            pack.require_understood()
            for pair, entry, history in zip(
                pack.pairs, pack.envelope.runs, pack.histories(), strict=True
            ):
                if history is not None and pair not in held:
                    parsed = Parsed(history, outline_only=entry.unenriched)
                    found[pair[0]] = next_copy(repo, pack.envelope.origin, entry, parsed, None)
    return list(found.values())


def claimed_keys(ref: PackRef, data: bytes) -> list[RunKey] | None:
    """The runs that an altered pack says it holds, or None if its envelope cannot be read."""
    with suppress(Damaged):
        return Pack(ref._replace(size=len(data), seal=None), data).keys
    return None
