"""Making a run's next copy, from a fresh history or from a copy that is stored."""

from contextlib import suppress
from typing import NamedTuple

import msgspec

from histvault.enrich.attributes import needed_declarations
from histvault.errors import Damaged, NotFound
from histvault.model.close_event import CloseEvent
from histvault.model.record import Record, State
from histvault.model.runs import Namespace
from histvault.model.times import now
from histvault.storage.packs.format import Entry
from histvault.storage.packs.indexing import Parsed, build_record
from histvault.storage.packs.reader import PackFinder, fetch_copy
from histvault.storage.repository import Repository
from histvault.storage.stores import Store


class Copy(NamedTuple):
    store: Store
    origin: Namespace
    entry: Entry
    history: bytes
    record: Record


def fresh_copy(
    repo: Repository, origin: Namespace, hints: CloseEvent, parsed: Parsed, current: Record | None
) -> Copy:
    outline, archived_at = parsed.outline, now()
    ended = outline.last_event_time if outline.status else None
    entry = Entry(
        workflow_id=hints.workflow_id,
        run_id=hints.run_id,
        close_time=ended or hints.close_time or outline.last_event_time or archived_at,
        archived_at=archived_at,
        failover_version=outline.failover_version,
        incomplete=not outline.whole,
        workflow_type=hints.workflow_type,
        status=None if outline.status else hints.status,
        history_size_bytes=hints.history_size_bytes,
        unenriched=parsed.outline_only,
    )
    if origin.attributes and parsed.events and parsed.events.all:
        entry.attributes = needed_declarations(parsed.events, origin.attributes)
    return next_copy(repo, origin, entry, parsed, current)


def next_copy(
    repo: Repository, origin: Namespace, entry: Entry, parsed: Parsed, current: Record | None
) -> Copy:
    """A copy that succeeds the archived one in its store, or else goes where policy says."""
    record = build_record(repo, origin.name, entry, parsed)
    if current and current.state is State.ARCHIVED:
        entry.generation = max(entry.generation, current.archival.generation + 1)
        store = repo.store_with_id(current.archival.store_id)
    else:
        store = repo.stores[
            repo.policy.rule_for(origin.name, record.workflow_type, record.status).store
        ]
    return Copy(store, origin, entry, parsed.history, record)


async def stored_copy(repo: Repository, finder: PackFinder, current: Record) -> Copy | None:
    """The run's best intact copy in any store, enriched anew."""
    while True:
        moved = False
        for found in await finder.copies_of(current):
            with suppress(Damaged):
                try:
                    history = await fetch_copy(found)
                except NotFound:
                    moved = True
                    continue
                changes = {"generation": found.entry.generation + 1, "archived_at": now()}
                entry = msgspec.structs.replace(found.entry, **changes)
                parsed = Parsed(history, outline_only=entry.unenriched)
                return next_copy(repo, found.origin, entry, parsed, current)
        if not moved:
            return None
        finder.forget()
