"""The record: the searchable summary of one run, its archival state, and where its history is."""

from datetime import date, datetime
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import msgspec

from histvault.model.rank import Rank, rank_of
from histvault.model.runs import AttributeType, FrozenJson, Json, RunKey, Status
from histvault.model.times import MILLISECOND

# Raise it when records are made differently. A new field's mark gets the new number as `since`.
RECORD_VERSION = 2


class State(StrEnum):
    """How far the archiving of a run has come."""

    PENDING = "PENDING"
    IN_PROGRESS = "IN_PROGRESS"
    FAILED = "FAILED"
    RETRY_EXHAUSTED = "RETRY_EXHAUSTED"
    SKIPPED = "SKIPPED"
    ARCHIVED = "ARCHIVED"
    ERASED = "ERASED"


# A record in one of these states has a `dueAt`, so the due sweep brings it back.
WAITING_STATES = (State.PENDING, State.IN_PROGRESS, State.FAILED)


class Searchable(NamedTuple):
    """The mark of a record's field that filters can use. Catalogs index what has it."""

    # Its name in filters, besides its path in the record.
    name: str = ""
    # Temporal's own filters have this name, so no search attribute can take it.
    is_temporals: bool = False
    # It is searched by its words.
    is_text: bool = False
    # The record version that first had it, or first had it searchable.
    since: int = 1


def _temporals(name: str) -> Searchable:
    return Searchable(name, is_temporals=True)


class Position(msgspec.Struct, frozen=True, rename="camel"):
    """A zstd frame in a pack, and a history within that frame once it is decompressed."""

    frame_offset: int
    frame_length: int
    offset: int
    length: int


class Archival(FrozenJson, frozen=True):
    """The part of a record that says how far archiving has come, and where the history lies."""

    state: Annotated[State, Searchable("ArchivalState")]
    failure_reason: Annotated[str | None, Searchable("FailureReason")] = None

    archived_at: Annotated[datetime | None, Searchable("ArchivedAt")] = None
    archival_version: str | None = None
    storage_provider: str | None = None
    store_id: Annotated[str, Searchable()] = ""
    storage_path: Annotated[str, Searchable()] = ""
    position: Position | None = None
    checksum: str = ""
    failover_version: int = 0
    incomplete: Annotated[bool, Searchable("Incomplete")] = False
    converted: bool = False
    generation: int = 0
    # Why the record holds no more than the run's outline.
    minimal: str | None = None
    # Close days, other than that of the current copy, whose packs may hold a copy.
    other_days: list[date] = []

    due_at: Annotated[datetime | None, Searchable()] = None
    attempts: int = 0
    takeovers: int = 0
    claim: str | None = None
    error: Annotated[str | None, Searchable()] = None
    lost: Annotated[bool, Searchable("Lost")] = False
    policy: str | None = None

    @property
    def sha256(self) -> str:
        return self.checksum.removeprefix("sha256:")

    @property
    def rank(self) -> Rank:
        return rank_of(self, self.storage_path)


class ActivitySummary(Json):
    """One activity, as a record lists it."""

    activity_id: str
    activity_type: str
    status: str
    attempt: int
    duration_ms: int | None = None
    last_attempt_ms: int | None = None
    local: bool = False


class ChildLink(Json):
    """One child workflow, as a record lists it."""

    namespace: str
    workflow_id: str
    run_id: str
    workflow_type: str


class Record(FrozenJson, kw_only=True, frozen=True):
    """A run's searchable summary, its archival state, and the place of its history."""

    namespace: Annotated[str, Searchable("Namespace")]
    workflow_id: Annotated[str, _temporals("WorkflowId")] = ""
    run_id: Annotated[str, _temporals("RunId")] = ""
    workflow_type: Annotated[str | None, _temporals("WorkflowType")] = None
    status: Annotated[Status | None, _temporals("ExecutionStatus"), Searchable("Status")] = None
    task_queue: Annotated[str | None, _temporals("TaskQueue")] = None
    start_time: Annotated[datetime | None, _temporals("StartTime")] = None
    execution_time: Annotated[datetime | None, _temporals("ExecutionTime")] = None
    close_time: Annotated[datetime | None, _temporals("CloseTime")] = None
    duration_ms: Annotated[int | None, Searchable("DurationMs")] = None
    duration_nanos: Annotated[int | None, _temporals("ExecutionDuration")] = None
    history_length: Annotated[int | None, _temporals("HistoryLength")] = None
    history_size_bytes: Annotated[int | None, _temporals("HistorySizeBytes")] = None
    sla_limit_ms: int | None = None
    sla_breached: Annotated[bool | None, Searchable("SlaBreached")] = None

    attempt: Annotated[int | None, Searchable("Attempt")] = None
    cron_schedule: Annotated[str | None, Searchable("CronSchedule")] = None
    first_run_id: Annotated[str | None, Searchable("FirstRunId")] = None
    previous_run_id: Annotated[str | None, Searchable("PreviousRunId")] = None
    next_run_id: Annotated[str | None, Searchable("NextRunId")] = None
    reset_base_run_id: Annotated[str | None, Searchable("ResetBaseRunId")] = None
    parent_namespace: Annotated[str | None, Searchable("ParentNamespace")] = None
    parent_workflow_id: Annotated[str | None, _temporals("ParentWorkflowId")] = None
    parent_run_id: Annotated[str | None, _temporals("ParentRunId")] = None
    root_workflow_id: Annotated[str | None, _temporals("RootWorkflowId")] = None
    root_run_id: Annotated[str | None, _temporals("RootRunId")] = None
    children: list[ChildLink] = []

    search_attributes: dict[str, Any] = {}
    search_attribute_types: dict[str, AttributeType] = {}
    # The attributes that only Temporal's listing and Describe know were kept with the run.
    has_listing: Annotated[bool, Searchable("HasListing")] = False
    # What Describe said of the work that was pending at the close is in the run's pack.
    has_pending_work: bool = False

    activity_count: Annotated[int | None, Searchable("ActivityCount")] = None
    activity_retries: Annotated[int | None, Searchable("ActivityRetries")] = None
    max_activity_attempt: Annotated[int | None, Searchable("MaxActivityAttempt")] = None
    activity_types: Annotated[list[str], Searchable("ActivityType")] = []
    activity_ids: Annotated[list[str], Searchable("ActivityId")] = []
    failed_activity_types: Annotated[list[str], Searchable("FailedActivityType")] = []
    activities: list[ActivitySummary] = []

    root_cause: Annotated[str | None, Searchable("RootCause")] = None
    failure_types: Annotated[list[str], Searchable("FailureType")] = []
    failure_messages: Annotated[list[str], Searchable("FailureMessage", is_text=True)] = []
    failures_encoded: Annotated[bool, Searchable()] = False
    payloads_encoded: Annotated[bool, Searchable("PayloadsEncoded")] = False
    # The history only refers to some payloads, so the run is not self-contained.
    payloads_external: Annotated[bool, Searchable("PayloadsExternal", since=2)] = False

    sdk_name: Annotated[str | None, Searchable("SdkName")] = None
    sdk_version: Annotated[str | None, Searchable("SdkVersion")] = None
    worker_versions: Annotated[list[str], Searchable("WorkerVersion")] = []

    # The fields that were cut to keep the record bounded.
    truncated: list[str] = []
    archival: Archival

    @property
    def key(self) -> RunKey:
        return RunKey(self.namespace, self.workflow_id, self.run_id)

    @property
    def state(self) -> State:
        return self.archival.state

    @property
    def running_since(self) -> datetime | None:
        """The execution time, or the moment when the run was woken before its delay had ended."""
        if not (self.execution_time and self.close_time and self.duration_ms):
            return self.execution_time
        return min(self.execution_time, self.close_time - self.duration_ms * MILLISECOND)

    @property
    def close_days(self) -> list[date]:
        """The days whose packs may hold a copy of the run."""
        own = [self.close_time.date()] if self.close_time else []
        return sorted({*own, *self.archival.other_days})

    def with_archival(self, **changes: Any) -> "Record":
        archival = msgspec.structs.replace(self.archival, **changes)
        return msgspec.structs.replace(self, archival=archival)

    def reduced(self, reason: str) -> "Record":
        """The least that still finds the run and its history."""
        kept = ("namespace", "workflow_id", "run_id", "status", "close_time", "history_length")
        return Record(
            **{name: getattr(self, name) for name in kept},
            workflow_type=self.workflow_type and self.workflow_type[:1000],
            archival=msgspec.structs.replace(self.archival, minimal=reason, failure_reason=None),
        )
