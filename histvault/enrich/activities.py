"""A run's activities, joined from their events, local ones included."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import PendingActivityInfo

from histvault.enrich.events import Events, event_type, nanos_of
from histvault.enrich.failures import failure_in
from histvault.enrich.local_activities import LOCAL_MARKERS, Round, round_of
from histvault.model.record import ActivitySummary
from histvault.temporal.wire import to_datetime

_SCHEDULED = event_type("ACTIVITY_TASK_SCHEDULED")
_STARTED = event_type("ACTIVITY_TASK_STARTED")
_MARKER = event_type("MARKER_RECORDED")
_TIMER_FIRED = event_type("TIMER_FIRED")
_ENDINGS = [
    (
        event_type(f"ACTIVITY_TASK_{status}"),
        status,
        f"activity_task_{status.lower()}_event_attributes",
    )
    for status in ("COMPLETED", "FAILED", "TIMED_OUT", "CANCELED")
]
_STATUS_OF_INFO = {"timeout_failure_info": "TIMED_OUT", "canceled_failure_info": "CANCELED"}
FAILED_STATUSES = ("FAILED", "TIMED_OUT")


@dataclass(slots=True, eq=False)
class Activity:
    """One activity of a run, joined from its events."""

    id: str
    type: str
    # For a local activity, this is its first marker and `closed` its last.
    scheduled: HistoryEvent
    started: HistoryEvent | None = None
    closed: HistoryEvent | None = None
    # UNFINISHED when the run closed first.
    status: str = "UNFINISHED"
    attempt: int = 1
    # The failure that ended it, or else the one before its last attempt.
    failure: Failure | None = None
    local: bool = False
    # What Describe said of it, if it is unfinished.
    pending: PendingActivityInfo | None = None

    @property
    def running_from(self) -> datetime | None:
        """When its last attempt began, if it is known to have begun."""
        if self.started is not None:
            return to_datetime(self.started.event_time)
        if self.pending and self.pending.last_started_time.seconds > 0:
            return to_datetime(self.pending.last_started_time)
        return None

    @property
    def retries(self) -> int:
        """Those that began. Describe also numbers the attempt that is yet to begin."""
        is_waiting = self.pending is not None and self.running_from is None
        return max(0, self.attempt - 1 - is_waiting)

    @property
    def failed_attempts(self) -> int:
        has_last_failed = self.status in FAILED_STATUSES or (self.local and self.closed is None)
        return self.attempt - 1 + has_last_failed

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
    if events.pending:
        unfinished = {each.id: each for each in found.values() if each.closed is None}
        for pending in events.pending.pending_activities:
            if activity := unfinished.get(pending.activity_id):
                activity.pending, activity.attempt = pending, pending.attempt or 1
                if pending.HasField("last_failure"):
                    activity.failure = pending.last_failure
    if events.by_type[_MARKER]:
        found |= {each.scheduled.event_id: each for each in _local_activities(events)}
    return [found[event_id] for event_id in sorted(found)]


class _BackingOff(NamedTuple):
    activity: Activity
    round: Round
    event_id: int


def _local_activities(events: Events) -> Iterator[Activity]:
    """One that backs off through a timer has a marker for each round of attempts."""
    waiting = defaultdict[str, list[_BackingOff]](list)
    fired = [event.event_id for event in events.by_type[_TIMER_FIRED]]
    for event in events.by_type[_MARKER]:
        marker = event.marker_recorded_event_attributes
        if marker.marker_name not in LOCAL_MARKERS:
            continue
        this, timers = round_of(marker), bisect_left(fired, event.event_id)
        earlier = _continued(waiting[this.type], this, fired[timers - 1] if timers else 0)
        if earlier:
            waiting[this.type].remove(earlier)
            activity = earlier.activity
        else:
            yield (activity := Activity(this.id, this.type, event, local=True))
        activity.attempt = this.attempt
        if marker.HasField("failure"):
            activity.failure = marker.failure
        if this.backs_off:
            waiting[this.type].append(_BackingOff(activity, this, event.event_id))
        else:
            activity.closed, activity.status = event, _local_status(failure_in(event))


def _continued(waiting: list[_BackingOff], this: Round, last_timer: int) -> _BackingOff | None:
    """Most SDKs give each round a new id, so the id can only choose among likely ones."""
    likely = [
        each
        for each in (waiting if this.attempt > 1 else ())
        if each.round.attempt < this.attempt and each.event_id < last_timer
    ]
    return max(
        likely,
        key=lambda each: (
            each.round.id == this.id,
            each.round.began == this.began,
            each.round.attempt,
        ),
        default=None,
    )


def _local_status(failure: Failure | None) -> str:
    if failure is None:
        return "COMPLETED"
    ending = failure.cause if failure.HasField("activity_failure_info") else failure
    return _STATUS_OF_INFO.get(ending.WhichOneof("failure_info") or "", "FAILED")
