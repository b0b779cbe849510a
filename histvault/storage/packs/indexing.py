"""From a stored copy to its record, and from there into the catalog."""

from collections.abc import Mapping
from functools import partial

import msgspec

from histvault.enrich.events import Events, Outline, read_outline
from histvault.enrich.payload_fields import compile_fields
from histvault.enrich.summary import Beside, enrich
from histvault.model.record import RECORD_VERSION, Archival, Record, State
from histvault.model.times import MILLISECOND
from histvault.storage.catalogs.base import Stored
from histvault.storage.packs.format import FORMAT_VERSION, Entry
from histvault.storage.repository import Repository
from histvault.storage.stores import Store

UNENRICHED = "enriching this run ended the process before"


class Parsed:
    """A history, parsed as far as it can be. Nothing in it can raise."""

    def __init__(self, history: bytes, *, outline_only: bool = False) -> None:
        self.history, self.outline_only = history, outline_only
        self.events: Events | None = None
        self.problem = UNENRICHED
        if not outline_only:
            try:
                self.events = Events(history)
            except Exception as error:
                self.problem = f"the history cannot be parsed: {type(error).__name__}"
        self.outline: Outline = self.events.outline if self.events else read_outline(history)


def build_record(repo: Repository, namespace: str, entry: Entry, parsed: Parsed) -> Record:
    """The record of a copy, but for where it lies."""
    record = Record(
        namespace=namespace,
        workflow_id=entry.workflow_id,
        run_id=entry.run_id,
        workflow_type=entry.workflow_type,
        status=parsed.outline.status or entry.status,
        close_time=entry.close_time,
        history_length=parsed.outline.length,
        history_size_bytes=entry.history_size_bytes or len(parsed.history),
        archival=Archival(State.ARCHIVED),
    )
    if parsed.events is None:
        return record.reduced(parsed.problem)
    beside = Beside(entry.attributes, entry.listed, compile_fields(tuple(repo.settings.fields)))
    try:
        parsed.events.add_pending(entry.pending)
        record = enrich(record, parsed.events, beside, repo.settings)
    except Exception as error:
        # Only the kind of error is kept: its text could quote a payload.
        return record.reduced(f"the history cannot be summarised: {type(error).__name__}")
    sla = repo.policy.rule_for(namespace, record.workflow_type, record.status).sla
    # The entry's limit is for an archive that has not recorded its rules.
    limit = sla // MILLISECOND if sla else None if repo.summary.rule_files else entry.sla_limit_ms
    linked = partial(repo.summary.linked_namespace, namespace)
    return msgspec.structs.replace(
        record,
        parent_namespace=record.parent_namespace and linked(record.parent_namespace),
        children=[
            msgspec.structs.replace(child, namespace=linked(child.namespace))
            for child in record.children
        ],
        has_pending_work=bool(entry.pending),
        sla_limit_ms=limit,
        sla_breached=limit is not None and (record.duration_ms or 0) > limit,
    )


def pointing_at(record: Record, store: Store, pack: str, entry: Entry) -> Record:
    archival = Archival(
        State.ARCHIVED,
        failure_reason=record.archival.failure_reason,
        minimal=record.archival.minimal,
        archived_at=entry.archived_at,
        archival_version=f"v{FORMAT_VERSION}",
        storage_provider=store.provider,
        store_id=store.id,
        storage_path=pack,
        position=entry.position,
        checksum=f"sha256:{entry.sha256}",
        failover_version=entry.failover_version,
        incomplete=entry.incomplete,
        converted=entry.converted,
        generation=entry.generation,
    )
    return msgspec.structs.replace(record, archival=archival)


async def commit_records(
    repo: Repository,
    records: Mapping[str, Record],
    presumed: Mapping[str, Stored | None] | None = None,
    *,
    re_enrich: bool = False,
) -> dict[str, Stored]:
    """Make these the runs' records, unless one is erased or of higher rank already.

    The copies they point at must be durable. Returns each run's record as it was left.
    """

    def decide(digest: str, current: Record | None) -> Record | None:
        new = records[digest]
        if current is None or current.state not in (State.ARCHIVED, State.ERASED):
            return new
        if current.state is State.ERASED:
            return None
        rank, current_rank = new.archival.rank, current.archival.rank
        winner = new if rank > current_rank or (re_enrich and rank == current_rank) else current
        # Erasure must find the copy that lost, too.
        assert winner.close_time
        other_days = sorted({*new.close_days, *current.close_days} - {winner.close_time.date()})
        winner = winner.with_archival(other_days=other_days)
        # An index that has gained a field sees it only in records that are written again.
        is_stale = re_enrich and repo.identity.record_version < RECORD_VERSION
        return None if winner == current and not is_stale else winner

    return await repo.catalog.update(records, decide, presumed)
