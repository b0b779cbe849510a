"""Where a closed run can be resumed, and the events that a reset there would have made."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from temporalio.api.enums.v1 import (
    TaskQueueKind,
    UpdateAdmittedEventOrigin,
    WorkflowTaskFailedCause,
)
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich import failures
from histvault.enrich.activities import FAILED_STATUSES
from histvault.enrich.events import Events, attributes_of, event_type
from histvault.enrich.spans import Span, kind_in_words, spans_of
from histvault.errors import HistvaultError
from histvault.model.runs import Status
from histvault.temporal.wire import to_datetime

_SCHEDULED, _STARTED, _COMPLETED, _FAILED, _TIMED_OUT = _TASK_TYPES = [
    event_type(f"WORKFLOW_TASK_{name}")
    for name in ("SCHEDULED", "STARTED", "COMPLETED", "FAILED", "TIMED_OUT")
]
_SIGNALED = event_type("WORKFLOW_EXECUTION_SIGNALED")
_ADMITTED = event_type("WORKFLOW_EXECUTION_UPDATE_ADMITTED")
_ACCEPTED = event_type("WORKFLOW_EXECUTION_UPDATE_ACCEPTED")
_ACTIVITY_STARTED = event_type("ACTIVITY_TASK_STARTED")
_REQUESTS_TO_OTHERS = [
    event_type(f"{name}_EXTERNAL_WORKFLOW_EXECUTION_INITIATED")
    for name in ("SIGNAL", "REQUEST_CANCEL")
]
_WORK = ("activity", "child", "nexusOperation")


class CannotResume(HistvaultError):
    """A run that cannot be resumed safely. The text completes "It cannot be resumed: "."""


def failure_point(events: Events) -> int:
    """The end of the workflow task that began the failed step, or else of the last task."""
    if events.outline.status in (Status.COMPLETED, Status.CONTINUED_AS_NEW):
        raise CannotResume("it did not fail. Name an event with --from-event")
    work = [span for span in spans_of(events) if span.kind in _WORK]
    if failed := _failed_step(events, work):
        after = (span for span in work if span.first_event_id > (failed.last_event_id or 0))
        if names := sorted({span.name for span in after if span.status == "COMPLETED"}):
            raise CannotResume(
                f"after {failed.name} failed it ran {', '.join(names)}, which may have undone the "
                "steps that a resumed run would skip. Run it anew, or name an event with "
                "--from-event"
            )
        opening = attributes_of(events.all[failed.first_event_id - 1])
        return int(opening.workflow_task_completed_event_id)
    points = [event.event_id for kind in _TASK_TYPES[1:] for event in events.by_type[kind]]
    if not (scheduled := events.by_type[_SCHEDULED]):
        raise CannotResume("it never had a workflow task. Run it anew")
    return max([*points, scheduled[-1].event_id + 1])


def _failed_step(events: Events, work: list[Span]) -> Span | None:
    by_first_event = {span.first_event_id: span for span in work if span.last_event_id}
    for failure in failures.chain_of(failures.failure_in(events.all[-1])):
        if named := (
            failure.activity_failure_info.scheduled_event_id
            or failure.child_workflow_execution_failure_info.initiated_event_id
            or failure.nexus_operation_execution_failure_info.scheduled_event_id
        ):
            return by_first_event.get(named)
    # A local activity's failure names no event, and code may raise an error of its own.
    failed = [span for span in work if span.status in FAILED_STATUSES]
    return failed[-1] if failed and events.outline.status is Status.FAILED else None


def require_task_end(events: Events, event_id: int) -> None:
    """As with `temporal workflow reset`, the event must start or end a workflow task."""
    points = sorted(event.event_id for kind in _TASK_TYPES[1:] for event in events.by_type[kind])
    if event_id not in points:
        ends = [event.event_id for event in events.by_type[_COMPLETED]]
        nearest = sorted(sorted(ends, key=lambda each: abs(each - event_id))[:2])
        hint = f". The nearest are {' and '.join(map(str, nearest))}" if nearest else ""
        raise CannotResume(f"event {event_id} does not start or end a workflow task{hint}")


def require_resumable(events: Events, point: int) -> None:
    """What was waiting for another workflow at that point would wait for ever."""
    started = events.all[0].workflow_execution_started_event_attributes
    if started.HasField("parent_workflow_execution"):
        raise CannotResume("it is a child, whose parent no longer waits for it. Resume the parent")
    if started.cron_schedule:
        raise CannotResume("that would start its cron schedule again. Run it anew")
    if started.completion_callbacks:
        raise CannotResume("its caller would be told of its end a second time. Run it anew")
    for span in spans_of(events):
        is_pending = span.first_event_id < point <= (span.last_event_id or point)
        if is_pending and span.kind in _WORK[1:]:
            raise CannotResume(
                f"the {kind_in_words(span.kind)} {span.name} was still running at event {point}"
            )
    earlier = events.all[: point - 1]
    answered = {getattr(attributes_of(event), "initiated_event_id", 0) for event in earlier}
    for event in earlier:
        if event.event_type in _REQUESTS_TO_OTHERS and event.event_id not in answered:
            raise CannotResume(f"its request to another workflow was on its way at event {point}")


def resumed_events(
    events: Events, point: int, base_run_id: str, run_id: str, reason: str, time: datetime
) -> list[HistoryEvent]:
    """The open history that Temporal's reset makes: later signals and updates are given again."""
    kept = [HistoryEvent.FromString(event.SerializeToString()) for event in events.all[: point - 1]]
    started = kept[0].workflow_execution_started_event_attributes
    _renew_deadlines(events, kept, time)

    def add(kind: Any) -> Any:
        kept.append(event := HistoryEvent(event_id=len(kept) + 1, event_type=kind))
        event.event_time.FromDatetime(time)
        event.task_id = kept[-2].task_id + 1
        return attributes_of(event)

    task = next(event for event in reversed(kept) if event.event_type in _TASK_TYPES)
    if task.event_type == _SCHEDULED:
        add(_STARTED).scheduled_event_id = task.event_id
        task = kept[-1]
    failed = add(_FAILED)
    failed.scheduled_event_id = attributes_of(task).scheduled_event_id
    failed.started_event_id = task.event_id
    failed.cause = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
    failed.base_run_id, failed.new_run_id, failed.failure.message = base_run_id, run_id, reason
    failed.failure.reset_workflow_failure_info.SetInParent()
    for event in events.all[point - 1 :]:
        attributes = attributes_of(event)
        if event.event_type in (_SIGNALED, _ADMITTED):
            add(event.event_type).CopyFrom(attributes)
        elif event.event_type == _ACCEPTED and attributes.HasField("accepted_request"):
            admitted = add(_ADMITTED)
            admitted.request.CopyFrom(attributes.accepted_request)
            admitted.origin = UpdateAdmittedEventOrigin.UPDATE_ADMITTED_EVENT_ORIGIN_REAPPLY
    scheduled = add(_SCHEDULED)
    scheduled.task_queue.name = started.task_queue.name
    scheduled.task_queue.kind = TaskQueueKind.TASK_QUEUE_KIND_NORMAL
    scheduled.start_to_close_timeout.CopyFrom(started.workflow_task_timeout)
    scheduled.attempt = 1
    return kept


def _renew_deadlines(events: Events, kept: list[HistoryEvent], time: datetime) -> None:
    """A reset counts timeouts from now. An import would count them from the old events."""
    started = kept[0].workflow_execution_started_event_attributes
    if timeout := started.workflow_execution_timeout.ToTimedelta():
        started.workflow_execution_expiration_time.FromDatetime(time + timeout)
    begun = {attributes_of(e).scheduled_event_id for e in kept if e.event_type == _ACTIVITY_STARTED}
    for span in spans_of(events):
        is_pending = span.first_event_id <= len(kept) < (span.last_event_id or len(kept) + 1)
        if span.kind == "activity" and is_pending:
            opening = kept[span.first_event_id - 1]
            if span.first_event_id in begun:
                raise CannotResume(f"the activity {span.name} was running at that event")
            scheduled = opening.activity_task_scheduled_event_attributes
            for limit in (scheduled.schedule_to_close_timeout, scheduled.schedule_to_start_timeout):
                if limit.ToTimedelta():
                    age = max(timedelta(), time - to_datetime(opening.event_time))
                    limit.FromTimedelta(limit.ToTimedelta() + age)


def batches_of(events: list[HistoryEvent]) -> Iterator[list[HistoryEvent]]:
    """A history does not say how it was written. A task's end must lead its commands' batch."""
    batch: list[HistoryEvent] = []
    for event in events:
        is_command = hasattr(attributes_of(event), "workflow_task_completed_event_id")
        if batch and not is_command:
            yield batch
            batch = []
        batch.append(event)
    yield batch
