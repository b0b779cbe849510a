"""An archived run as DescribeWorkflowExecution gives it. docs/record.md lists the differences."""

from temporalio.api.deployment.v1 import WorkerDeploymentVersion
from temporalio.api.enums.v1 import PendingActivityState, TaskQueueKind, VersioningBehavior
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import (
    VersioningOverride,
    WorkflowExecutionExtendedInfo,
    WorkflowExecutionInfo,
)
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse

from histvault.enrich.activities import activities_of
from histvault.enrich.attributes import final_payloads
from histvault.enrich.events import Events, attributes_of, event_type, nanos_of
from histvault.enrich.payloads import final_memo
from histvault.enrich.spans import Span, spans_of
from histvault.enrich.summary import last_reset
from histvault.model.listing import EXTERNAL_BYTES, EXTERNAL_COUNT
from histvault.model.record import Record
from histvault.serving.gateway.messages import fill_info

_CANCEL_REQUESTED = event_type("WORKFLOW_EXECUTION_CANCEL_REQUESTED")
_OPTIONS_UPDATED = event_type("WORKFLOW_EXECUTION_OPTIONS_UPDATED")
_TASK_COMPLETED = event_type("WORKFLOW_TASK_COMPLETED")
_CHILD_STARTED = event_type("CHILD_WORKFLOW_EXECUTION_STARTED")


def description(
    record: Record, events: Events, reset_run_id: str
) -> DescribeWorkflowExecutionResponse:
    reply, spans = DescribeWorkflowExecutionResponse(), spans_of(events)
    info, extended = reply.workflow_execution_info, reply.workflow_extended_info
    by_id = {event.event_id: event for event in events.all}
    fill_info(info, record)
    _fill_times(info, extended, record, events)
    _fill_from_start(reply, events)
    _fill_versioning(info, events)
    # Temporal lists these two as attributes, and describes them as fields.
    info.external_payload_count = record.search_attributes.get(EXTERNAL_COUNT, 0)
    info.external_payload_size_bytes = record.search_attributes.get(EXTERNAL_BYTES, 0)
    for name in info.search_attributes.indexed_fields.keys() & {EXTERNAL_COUNT, EXTERNAL_BYTES}:
        del info.search_attributes.indexed_fields[name]
    # A record has these by value, and the history as they were written.
    for name, payload in final_payloads(events).items():
        if name in info.search_attributes.indexed_fields:
            info.search_attributes.indexed_fields[name].data = payload.data
    extended.cancel_requested = bool(events.by_type[_CANCEL_REQUESTED])
    extended.reset_run_id = reset_run_id
    unfinished = [span for span in spans if span.status == "UNFINISHED"]
    for pause in (by_id[span.first_event_id] for span in unfinished if span.kind == "pause"):
        asked = pause.workflow_execution_paused_event_attributes
        extended.pause_info.identity, extended.pause_info.reason = asked.identity, asked.reason
        extended.pause_info.paused_time.CopyFrom(pause.event_time)
    if events.pending:
        reply.MergeFrom(events.pending)
    else:
        _add_pending_from_events(reply, events, unfinished, by_id)
    return reply


def _fill_times(
    info: WorkflowExecutionInfo,
    extended: WorkflowExecutionExtendedInfo,
    record: Record,
    events: Events,
) -> None:
    """To the nanosecond, which a record does not hold."""
    first = events.all[0]
    started = first.workflow_execution_started_event_attributes
    extended.original_start_time.CopyFrom(first.event_time)
    if record.status:
        info.close_time.CopyFrom(events.all[-1].event_time)
    if last_reset(events) is None:
        info.start_time.CopyFrom(first.event_time)
        backoff = started.first_workflow_task_backoff.ToNanoseconds()
        info.execution_time.FromNanoseconds(nanos_of(first) + backoff)
        if record.status:
            # Negative for a run that closed before its delay had ended.
            took = nanos_of(events.all[-1]) - nanos_of(first) - backoff
            info.execution_duration.FromNanoseconds(took)
    else:
        extended.last_reset_time.CopyFrom(info.start_time)
    ends = []
    if started.workflow_execution_expiration_time.seconds > 0:
        extended.execution_expiration_time.CopyFrom(started.workflow_execution_expiration_time)
        ends.append(started.workflow_execution_expiration_time.ToNanoseconds())
    if timeout := started.workflow_run_timeout.ToNanoseconds():
        ends.append(info.execution_time.ToNanoseconds() + timeout)
        extended.run_expiration_time.FromNanoseconds(min(ends))


def _fill_from_start(reply: DescribeWorkflowExecutionResponse, events: Events) -> None:
    first, info, config = events.all[0], reply.workflow_execution_info, reply.execution_config
    started = first.workflow_execution_started_event_attributes
    info.parent_namespace_id = started.parent_workflow_namespace_id
    info.inherited_build_id = started.inherited_build_id
    info.memo.SetInParent()
    info.search_attributes.SetInParent()
    for name, payload in final_memo(events).items():
        info.memo.fields[name].CopyFrom(payload)
    for holder in (started, *map(attributes_of, events.by_type[_OPTIONS_UPDATED])):
        if holder.HasField("priority"):
            info.priority.CopyFrom(holder.priority)
    config.task_queue.name = started.task_queue.name
    config.task_queue.kind = TaskQueueKind.TASK_QUEUE_KIND_NORMAL
    if started.HasField("workflow_execution_timeout"):
        config.workflow_execution_timeout.CopyFrom(started.workflow_execution_timeout)
    if started.HasField("workflow_run_timeout"):
        config.workflow_run_timeout.CopyFrom(started.workflow_run_timeout)
    config.default_workflow_task_timeout.CopyFrom(started.workflow_task_timeout)
    if first.HasField("user_metadata"):
        config.user_metadata.CopyFrom(first.user_metadata)


def _fill_versioning(info: WorkflowExecutionInfo, events: Events) -> None:
    versioning = info.versioning_info
    for task in map(attributes_of, events.by_type[_TASK_COMPLETED][-1:]):
        info.worker_deployment_name = task.worker_deployment_name
        if task.HasField("worker_version"):
            info.most_recent_worker_version_stamp.CopyFrom(task.worker_version)
        if task.versioning_behavior:
            versioning.behavior = task.versioning_behavior
            versioning.deployment_version.CopyFrom(task.deployment_version)
            versioning.version = _as_text(task.deployment_version)
    started = events.all[0].workflow_execution_started_event_attributes
    override = started.versioning_override if started.HasField("versioning_override") else None
    for update in map(attributes_of, events.by_type[_OPTIONS_UPDATED]):
        if update.unset_versioning_override:
            override = None
        elif update.HasField("versioning_override"):
            override = update.versioning_override
    if override is not None:
        _fill_override(info, override)


def _fill_override(info: WorkflowExecutionInfo, given: VersioningOverride) -> None:
    """With the older fields that say the same, as the server fills them in."""
    override = info.versioning_info.versioning_override
    override.CopyFrom(given)
    if override.HasField("pinned"):
        override.behavior = VersioningBehavior.VERSIONING_BEHAVIOR_PINNED
        override.pinned_version = _as_text(override.pinned.version)
        info.worker_deployment_name = override.pinned.version.deployment_name
    elif override.auto_upgrade:
        override.behavior = VersioningBehavior.VERSIONING_BEHAVIOR_AUTO_UPGRADE


def _as_text(version: WorkerDeploymentVersion) -> str:
    return f"{version.deployment_name}.{version.build_id}"


def _add_pending_from_events(
    reply: DescribeWorkflowExecutionResponse,
    events: Events,
    unfinished: list[Span],
    by_id: dict[int, HistoryEvent],
) -> None:
    """Events tell all about a pending child, but of an activity only that it was asked for."""
    children = {
        child.initiated_event_id: child.workflow_execution.run_id
        for child in map(attributes_of, events.by_type[_CHILD_STARTED])
    }
    for event_id in (span.first_event_id for span in unfinished if span.kind == "child"):
        asked = attributes_of(by_id[event_id])
        reply.pending_children.add(
            workflow_id=asked.workflow_id,
            run_id=children.get(event_id, ""),
            workflow_type_name=asked.workflow_type.name,
            initiated_id=event_id,
            parent_close_policy=asked.parent_close_policy,
        )
    for activity in activities_of(events):
        if activity.closed is None and not activity.local:
            pending = reply.pending_activities.add(activity_id=activity.id)
            pending.activity_type.name = activity.type
            pending.scheduled_time.CopyFrom(activity.scheduled.event_time)
            if activity.started is not None:
                pending.state = PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
                pending.attempt = activity.attempt
                pending.last_started_time.CopyFrom(activity.started.event_time)
