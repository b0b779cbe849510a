"""The record: the searchable summary of one run, its archival state, and where its history is."""

from datetime import date, datetime
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec

from histvault.model.runs import AttributeType, Json, RunKey, Status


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


class Rank(NamedTuple):
    """The total order among the copies of one run. A record only moves to a higher rank."""

    failover_version: int
    whole: bool
    fetched: bool
    generation: int
    pack: str


class Position(msgspec.Struct, frozen=True, rename="camel"):
    """A zstd frame in a pack, and a history within that frame once it is decompressed."""

    frame_offset: int
    frame_length: int
    offset: int
    length: int


class Archival(Json):
    """The part of a record that says how far archiving has come, and where the history lies."""

    state: State
    failure_reason: str | None = None

    archived_at: datetime | None = None
    archival_version: str | None = None
    storage_provider: str | None = None
    store_id: str = ""
    storage_path: str = ""
    position: Position | None = None
    checksum: str = ""
    failover_version: int = 0
    incomplete: bool = False
    converted: bool = False
    generation: int = 0
    # Why the record holds no more than the run's outline.
    minimal: str | None = None
    # Close days, other than that of the current copy, whose packs may hold a copy.
    other_days: list[date] = []

    due_at: datetime | None = None
    attempts: int = 0
    takeovers: int = 0
    claim: str | None = None
    error: str | None = None
    lost: bool = False
    policy: str | None = None

    @property
    def sha256(self) -> str:
        return self.checksum.removeprefix("sha256:")

    @property
    def rank(self) -> Rank:
        whole, fetched = not self.incomplete, not self.converted
        return Rank(self.failover_version, whole, fetched, self.generation, self.storage_path)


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


class Record(Json, kw_only=True):
    """A run's searchable summary, its archival state, and the place of its history."""

    namespace: str
    workflow_id: str = ""
    run_id: str = ""
    workflow_type: str | None = None
    status: Status | None = None
    task_queue: str | None = None
    start_time: datetime | None = None
    execution_time: datetime | None = None
    close_time: datetime | None = None
    duration_ms: int | None = None
    duration_nanos: int | None = None
    history_length: int | None = None
    history_size_bytes: int | None = None
    sla_limit_ms: int | None = None
    sla_breached: bool | None = None

    attempt: int | None = None
    cron_schedule: str | None = None
    first_run_id: str | None = None
    previous_run_id: str | None = None
    next_run_id: str | None = None
    reset_base_run_id: str | None = None
    parent_namespace: str | None = None
    parent_workflow_id: str | None = None
    parent_run_id: str | None = None
    root_workflow_id: str | None = None
    root_run_id: str | None = None
    children: list[ChildLink] = []

    search_attributes: dict[str, Any] = {}
    search_attribute_types: dict[str, AttributeType] = {}

    activity_count: int | None = None
    activity_retries: int | None = None
    max_activity_attempt: int | None = None
    activity_types: list[str] = []
    activity_ids: list[str] = []
    failed_activity_types: list[str] = []
    activities: list[ActivitySummary] = []

    root_cause: str | None = None
    failure_types: list[str] = []
    failure_messages: list[str] = []
    failures_encoded: bool = False
    payloads_encoded: bool = False

    sdk_name: str | None = None
    sdk_version: str | None = None
    worker_versions: list[str] = []

    # The fields that were cut to keep the record bounded.
    truncated: list[str] = []
    archival: Archival

    @property
    def key(self) -> RunKey:
        return RunKey(self.namespace, self.workflow_id, self.run_id)

    @property
    def state(self) -> State:
        return self.archival.state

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
