"""A run's activities, joined from their events, local ones included."""

from dataclasses import dataclass
from typing import Any

from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent, MarkerRecordedEventAttributes

from histvault.enrich.events import Events, event_type, nanos_of
from histvault.enrich.payloads import plain_json
from histvault.model.record import ActivitySummary

_SCHEDULED = event_type("ACTIVITY_TASK_SCHEDULED")
_STARTED = event_type("ACTIVITY_TASK_STARTED")
_MARKER = event_type("MARKER_RECORDED")
_ENDINGS = [
    (
        event_type(f"ACTIVITY_TASK_{status}"),
        status,
        f"activity_task_{status.lower()}_event_attributes",
    )
    for status in ("COMPLETED", "FAILED", "TIMED_OUT", "CANCELED")
]
LOCAL_MARKERS = ("core_local_activity", "LocalActivity")
FAILED_STATUSES = ("FAILED", "TIMED_OUT")


@dataclass(slots=True)
class Activity:
    """One activity of a run, joined from its events."""

    id: str
    type: str
    # A local activity's marker is both its first and its last event.
    scheduled: HistoryEvent
    started: HistoryEvent | None = None
    closed: HistoryEvent | None = None
    # UNFINISHED when the run closed first.
    status: str = "UNFINISHED"
    attempt: int = 1
    # The failure that ended it, or else the one before its last attempt.
    failure: Failure | None = None
    local: bool = False

    def summary(self) -> ActivitySummary:
        summary = ActivitySummary(self.id, self.type, self.status, self.attempt, local=self.local)
        if self.closed is not None and not self.local:
            end = nanos_of(self.closed)
            summary.duration_ms = max(0, end - nanos_of(self.scheduled)) // 1_000_000
            if self.started is not None:
                summary.last_attempt_ms = max(0, end - nanos_of(self.started)) // 1_000_000
        return summary


def activities_of(events: Events) -> list[Activity]:
    """In the order in which they were scheduled."""
    found: dict[int, Activity] = {}
    for event in events.by_type[_SCHEDULED]:
        scheduled = event.activity_task_scheduled_event_attributes
        found[event.event_id] = Activity(scheduled.activity_id, scheduled.activity_type.name, event)
    for event in events.by_type[_STARTED]:
        started = event.activity_task_started_event_attributes
        if activity := found.get(started.scheduled_event_id):
            activity.started, activity.attempt = event, started.attempt or 1
            if activity.attempt > 1 and started.HasField("last_failure"):
                activity.failure = started.last_failure
    for kind, status, field in _ENDINGS:
        for event in events.by_type[kind]:
            ending = getattr(event, field)
            if activity := found.get(ending.scheduled_event_id):
                activity.closed, activity.status = event, status
                if status in FAILED_STATUSES:
                    activity.failure = ending.failure
    for event in events.by_type[_MARKER]:
        if event.marker_recorded_event_attributes.marker_name in LOCAL_MARKERS:
            found[event.event_id] = _local_activity(event)
    return [found[event_id] for event_id in sorted(found)]


def _local_activity(event: HistoryEvent) -> Activity:
    marker = event.marker_recorded_event_attributes
    data, meta = (_detail(marker, name) for name in ("data", "meta"))
    facts = {**(data if isinstance(data, dict) else {}), **(meta if isinstance(meta, dict) else {})}
    # The core SDKs, Go and Java each name these differently. A codec hides them all.
    kind = facts.get("activity_type") or facts.get("ActivityType") or _detail(marker, "type")
    name = facts.get("activity_id") or facts.get("ActivityID") or _detail(marker, "activityId")
    attempt = facts.get("attempt") or facts.get("Attempt") or facts.get("atpt")
    failed = marker.HasField("failure")
    return Activity(
        str(name or ""),
        str(kind or ""),
        event,
        closed=event,
        status="FAILED" if failed else "COMPLETED",
        attempt=attempt if type(attempt) is int and 0 < attempt < 2**31 else 1,
        failure=marker.failure if failed else None,
        local=True,
    )


def _detail(marker: MarkerRecordedEventAttributes, name: str) -> Any:
    payloads = marker.details[name].payloads if name in marker.details else None
    return plain_json(payloads[0]) if payloads else None
