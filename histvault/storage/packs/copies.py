"""Making a run's next copy, from a fresh history or from a copy that is stored."""

from typing import NamedTuple

import msgspec

from histvault.enrich.attributes import needed_declarations
from histvault.model.close_event import CloseEvent
from histvault.model.record import Record, State
from histvault.model.runs import Namespace
from histvault.model.times import now
from histvault.storage.packs.format import Entry
from histvault.storage.packs.histories import PackFinder
from histvault.storage.packs.indexing import Parsed, build_record
from histvault.storage.repository import Repository
from histvault.storage.stores import Store


class Copy(NamedTuple):
    """A run's history on its way into a pack, with its entry and its record."""

    store: Store
    origin: Namespace
    entry: Entry
    history: bytes
    record: Record


def fresh_copy(
    repo: Repository,
    origin: Namespace,
    hints: CloseEvent,
    parsed: Parsed,
    current: Record | None,
    *,
    converted: bool = False,
    pending: bytes = b"",
) -> Copy:
    outline, archived_at, events = parsed.outline, now(), parsed.events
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
        converted=converted,
        attributes=needed_declarations(events, origin.attributes)
        if origin.attributes and events and events.all
        else {},
        listed=hints.listed,
        pending=pending,
        unenriched=parsed.outline_only,
    )
    return next_copy(repo, origin, entry, parsed, current)


def next_copy(
    repo: Repository, origin: Namespace, entry: Entry, parsed: Parsed, current: Record | None
) -> Copy:
    """A copy that succeeds the archived one in its store, or else goes where policy says."""
    record = build_record(repo, origin.name, entry, parsed)
    generation = entry.generation
    if current and current.state is State.ARCHIVED:
        generation = max(generation, current.archival.generation + 1)
        store = repo.store_with_id(current.archival.store_id)
    else:
        rule = repo.policy.rule_for(origin.name, record.workflow_type, record.status)
        store = repo.store_named(rule.store)
    entry = msgspec.structs.replace(entry, generation=generation, sla_limit_ms=record.sla_limit_ms)
    return Copy(store, origin, entry, parsed.history, record)


async def stored_copy(repo: Repository, finder: PackFinder, current: Record) -> Copy | None:
    """The run's best intact copy in any store, enriched anew."""
    if not (best := await finder.best_copy(current)):
        return None
    (pack, entry), history = best
    pack.require_understood()
    entry = msgspec.structs.replace(entry, generation=entry.generation + 1, archived_at=now())
    parsed = Parsed(history, outline_only=entry.unenriched)
    return next_copy(repo, pack.envelope.origin, entry, parsed, current)
