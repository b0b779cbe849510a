"""What a run was waiting for, and when: activities, children, timers and workflow tasks."""

from collections import Counter
from datetime import datetime
from typing import Literal

from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich.activities import activities_of
from histvault.enrich.events import Events, attributes_of, event_type
from histvault.model.runs import Json
from histvault.model.times import MILLISECOND
from histvault.temporal.wire import to_datetime

Kind = Literal["activity", "child", "nexusOperation", "workflowTask", "timer", "pause"]
_KIND_IN_WORDS = {
    "nexusOperation": "Nexus operation",
    "workflowTask": "workflow task",
    "child": "child workflow",
    "activityWait": "activity queued or retrying",
    "activityUnknown": "activity running or queued",
}
# A moment when several things are pending is charged to the first of these.
_PRIORITY = (
    *("activity", "pause", "activityUnknown", "activityWait"),
    *("child", "nexusOperation", "workflowTask", "timer"),
)
_PAUSED, _UNPAUSED = map(event_type, ("WORKFLOW_EXECUTION_PAUSED", "WORKFLOW_EXECUTION_UNPAUSED"))


def kind_in_words(kind: str) -> str:
    return _KIND_IN_WORDS.get(kind, kind)


class Span(Json):
    """A stretch of time in which a run waited for one thing."""

    kind: Kind
    name: str
    status: str
    first_event_id: int
    start: datetime
    end: datetime
    last_event_id: int | None = None
    # When an activity's last attempt began; before that it queued or was retried.
    running_from: datetime | None = None
    attempts: int | None = None
    # The run closed first, and no event tells whether a worker had taken the activity.
    progress_unknown: bool = False

    @property
    def duration_ms(self) -> int:
        return max(0, (self.end - self.start) // MILLISECOND)


def _endings(prefix: str, statuses: str) -> dict[int, str]:
    return {event_type(f"{prefix}_{status}"): status for status in statuses.split()}


# For each kind: the event that opens it, those that end it, and how they refer to the first.
_PAIRS: list[tuple[Kind, int, dict[int, str], str]] = [
    (
        "child",
        event_type("START_CHILD_WORKFLOW_EXECUTION_INITIATED"),
        _endings("CHILD_WORKFLOW_EXECUTION", "COMPLETED FAILED CANCELED TIMED_OUT TERMINATED")
        | _endings("START_CHILD_WORKFLOW_EXECUTION", "FAILED"),
        "initiated_event_id",
    ),
    (
        "nexusOperation",
        event_type("NEXUS_OPERATION_SCHEDULED"),
        _endings("NEXUS_OPERATION", "COMPLETED FAILED CANCELED TIMED_OUT"),
        "scheduled_event_id",
    ),
    (
        "workflowTask",
        event_type("WORKFLOW_TASK_SCHEDULED"),
        _endings("WORKFLOW_TASK", "COMPLETED FAILED TIMED_OUT"),
        "scheduled_event_id",
    ),
    ("timer", event_type("TIMER_STARTED"), _endings("TIMER", "FIRED CANCELED"), "started_event_id"),
]


def _name(kind: Kind, opening: HistoryEvent) -> str:
    attributes = attributes_of(opening)
    match kind:
        case "child":
            return str(attributes.workflow_type.name)
        case "nexusOperation":
            return f"{attributes.service}/{attributes.operation}"
        case "timer":
            return str(attributes.timer_id)
    return ""


def spans_of(events: Events) -> list[Span]:
    """By their first event. One that the run's close cut short is UNFINISHED."""

    def span(
        kind: Kind, name: str, status: str, first: HistoryEvent, last: HistoryEvent | None
    ) -> Span:
        end = to_datetime((events.all[-1] if last is None else last).event_time)
        last_id = None if last is None else last.event_id
        return Span(kind, name, status, first.event_id, to_datetime(first.event_time), end, last_id)

    spans = []
    for activity in activities_of(events):
        spans.append(
            span("activity", activity.type, activity.status, activity.scheduled, activity.closed)
        )
        spans[-1].attempts = activity.attempt
        spans[-1].running_from = activity.running_from
        spans[-1].progress_unknown = not (
            activity.started or activity.closed or events.pending or activity.local
        )
    for pause in events.by_type[_PAUSED]:
        end = next((e for e in events.by_type[_UNPAUSED] if e.event_id > pause.event_id), None)
        status = "UNFINISHED" if end is None else "COMPLETED"
        spans.append(span("pause", attributes_of(pause).reason, status, pause, end))
    for kind, opening_type, endings, reference in _PAIRS:
        ends = {
            getattr(attributes_of(event), reference): (status, event)
            for ending_type, status in endings.items()
            for event in events.by_type[ending_type]
        }
        for opening in events.by_type[opening_type]:
            status, ending = ends.get(opening.event_id, ("UNFINISHED", None))
            spans.append(span(kind, _name(kind, opening), status, opening, ending))
    return sorted(spans, key=lambda each: each.first_event_id)


def time_spent(spans: list[Span], start: datetime, end: datetime) -> dict[str, int]:
    """Milliseconds by what the run waited for. They add up to its duration, but for rounding.

    `idle` is the rest: waiting for a signal, an update or a condition.
    """
    changes: list[tuple[datetime, int, str]] = [(end, 0, "")]
    for span in spans:
        running_from = span.running_from or (span.end if span.kind == "activity" else span.start)
        for label, begins, ends in (
            (
                "activityUnknown" if span.progress_unknown else "activityWait",
                span.start,
                running_from,
            ),
            (span.kind, running_from, span.end),
        ):
            if max(begins, start) < min(ends, end):
                changes += [(max(begins, start), 1, label), (min(ends, end), -1, label)]
    pending, spent, time = Counter[str](), Counter[str](), start
    for at, change, label in sorted(changes):
        charged = next((each for each in _PRIORITY if pending[each]), "idle")
        spent[charged] += max(0, round((at - time).total_seconds() * 1e6))
        pending[label] += change
        time = at
    return {label: micros // 1000 for label, micros in spent.most_common() if micros >= 1000}
