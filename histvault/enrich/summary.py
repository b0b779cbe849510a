"""From a history to its record."""

from collections.abc import Mapping
from typing import Any

import msgspec
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich import failures
from histvault.enrich.activities import FAILED_STATUSES, Activity, activities_of
from histvault.enrich.attributes import typed_attributes
from histvault.enrich.bounds import MAX_SUMMARIES, MAX_TEXT_CHARACTERS, Bounds
from histvault.enrich.events import Events, attributes_of, event_type, nanos_of
from histvault.model.record import ChildLink, Record
from histvault.model.runs import DeclaredAttribute, RunKey, Status
from histvault.model.times import EPOCH, MICROSECOND
from histvault.settings import Settings
from histvault.temporal.wire import to_datetime

_TASK_COMPLETED = event_type("WORKFLOW_TASK_COMPLETED")
_TASK_FAILED = event_type("WORKFLOW_TASK_FAILED")
_CHILD_STARTED = event_type("CHILD_WORKFLOW_EXECUTION_STARTED")
_RESET = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW


Fields = dict[str, Any]


def enrich(
    outline: Record, events: Events, declared: Mapping[str, DeclaredAttribute], settings: Settings
) -> Record:
    """The whole record of a run, given one that holds only its key and outline."""
    if not events.has_start:
        raise ValueError("the history has no start event")
    bounds, activities, status = Bounds(), activities_of(events), outline.status
    return msgspec.structs.replace(
        outline,
        **_identity(events, bounds),
        **_times(events, status),
        **_family(outline.key, events, bounds),
        **_activities(activities, bounds),
        **_failures(outline, events, activities, bounds, settings.index_failure_messages),
        **_workers(events, bounds),
        **(_attributes(events, declared, bounds) if settings.index_search_attributes else {}),
        truncated=bounds.truncated,
    )


def last_reset(events: Events) -> HistoryEvent | None:
    """The event where a reset run parts from its base run."""
    for event in reversed(events.by_type[_TASK_FAILED]):
        failed = event.workflow_task_failed_event_attributes
        if failed.cause == _RESET and failed.new_run_id:
            return event
    return None


def own_run_id(events: Events) -> str:
    """The start event of a reset run names the run that it was reset from."""
    if (reset := last_reset(events)) is not None:
        return reset.workflow_task_failed_event_attributes.new_run_id
    return events.all[0].workflow_execution_started_event_attributes.original_execution_run_id


def _identity(events: Events, bounds: Bounds) -> Fields:
    started = events.all[0].workflow_execution_started_event_attributes
    return {
        "workflow_type": bounds.text("workflowType", started.workflow_type.name),
        "task_queue": bounds.text("taskQueue", started.task_queue.name),
        "attempt": started.attempt or 1,
        "cron_schedule": started.cron_schedule or None,
        "first_run_id": started.first_execution_run_id or None,
        "previous_run_id": started.continued_execution_run_id or None,
        "next_run_id": getattr(attributes_of(events.all[-1]), "new_execution_run_id", "") or None,
    }


def _times(events: Events, status: Status | None) -> Fields:
    first, base_run_id = events.all[0], None
    backoff = first.workflow_execution_started_event_attributes.first_workflow_task_backoff
    execution_nanos = nanos_of(first) + backoff.seconds * 1_000_000_000 + backoff.nanos
    if (reset := last_reset(events)) is not None:
        first, base_run_id = reset, reset.workflow_task_failed_event_attributes.base_run_id
        execution_nanos = max(execution_nanos, nanos_of(reset))
    nanos = max(0, nanos_of(events.all[-1]) - execution_nanos) if status else None
    return {
        "reset_base_run_id": base_run_id,
        "start_time": to_datetime(first.event_time),
        "execution_time": EPOCH + execution_nanos // 1000 * MICROSECOND,
        "duration_nanos": nanos,
        "duration_ms": nanos and nanos // 1_000_000,
    }


def _family(key: RunKey, events: Events, bounds: Bounds) -> Fields:
    children = []
    for event in bounds.items("children", events.by_type[_CHILD_STARTED]):
        child = event.child_workflow_execution_started_event_attributes
        run, namespace = child.workflow_execution, child.namespace or key.namespace
        children.append(ChildLink(namespace, run.workflow_id, run.run_id, child.workflow_type.name))
    started = events.all[0].workflow_execution_started_event_attributes
    if not started.HasField("parent_workflow_execution"):
        return {
            "root_workflow_id": key.workflow_id,
            "root_run_id": key.run_id,
            "children": children,
        }
    parent, root = started.parent_workflow_execution, started.root_workflow_execution
    return {
        "parent_namespace": started.parent_workflow_namespace or key.namespace,
        "parent_workflow_id": parent.workflow_id,
        "parent_run_id": parent.run_id,
        "root_workflow_id": root.workflow_id or None,
        "root_run_id": root.run_id or None,
        "children": children,
    }


def _activities(activities: list[Activity], bounds: Bounds) -> Fields:
    attempts = [activity.attempt for activity in activities]
    failed = [each.type for each in activities if each.status in FAILED_STATUSES]
    listed = activities
    if len(activities) > MAX_SUMMARIES:
        listed = sorted(activities, key=lambda activity: activity.failure is None)
    return {
        "activity_count": len(activities),
        "activity_retries": sum(attempts) - len(attempts),
        "max_activity_attempt": max(attempts, default=0),
        "activity_types": bounds.texts("activityTypes", [each.type for each in activities]),
        "activity_ids": bounds.texts("activityIds", [each.id for each in activities]),
        "failed_activity_types": bounds.texts("failedActivityTypes", failed),
        "activities": [each.summary() for each in bounds.items("activities", listed)],
    }


def _failures(
    outline: Record, events: Events, activities: list[Activity], bounds: Bounds, with_messages: bool
) -> Fields:
    last, status = events.all[-1], outline.status
    has_failed = status not in (None, Status.COMPLETED)
    chain = failures.chain_of(failures.failure_in(last)) if has_failed else []
    fields: Fields = {}
    if reason := failures.failure_reason(status, chain):
        reason = bounds.text("failureReason", reason)
        fields["archival"] = msgspec.structs.replace(outline.archival, failure_reason=reason)
    # Root cause first, so that it survives when the lists are cut.
    everything = chain[::-1]
    for activity in activities:
        if activity.failure is not None:
            everything += failures.chain_of(activity.failure)[::-1]
    messages = [failures.message_of(failure) for failure in everything]
    if status is Status.TERMINATED:
        messages.insert(0, last.workflow_execution_terminated_event_attributes.reason)
    if not messages:
        return fields
    fields["failure_types"] = bounds.texts("failureTypes", map(failures.type_of, everything))
    fields["failures_encoded"] = any(map(failures.is_encoded, everything))
    if with_messages:
        fields["failure_messages"] = bounds.texts("failureMessages", messages, MAX_TEXT_CHARACTERS)
        if chain or status is Status.TERMINATED:
            fields["root_cause"] = bounds.text("rootCause", messages[0]) or None
    return fields


def _workers(events: Events, bounds: Bounds) -> Fields:
    versions, sdk_name, sdk_version = [], None, None
    for event in events.by_type[_TASK_COMPLETED]:
        task = event.workflow_task_completed_event_attributes
        sdk = task.sdk_metadata
        sdk_name, sdk_version = sdk.sdk_name or sdk_name, sdk.sdk_version or sdk_version
        if task.HasField("deployment_version"):
            version = task.deployment_version
            versions.append(f"{version.deployment_name}:{version.build_id}")
        else:
            versions.append(
                task.worker_deployment_version
                or task.worker_version.build_id
                or task.binary_checksum
            )
    return {
        "sdk_name": sdk_name,
        "sdk_version": sdk_version,
        "worker_versions": bounds.texts("workerVersions", versions),
    }


def _attributes(
    events: Events, declared: Mapping[str, DeclaredAttribute], bounds: Bounds
) -> Fields:
    field, values, types = "searchAttributes", {}, {}
    attributes = list(typed_attributes(events, declared).items())
    for name, (kind, value) in bounds.items(field, attributes, limit=200):
        if isinstance(value, str):
            value = bounds.text(field, value, MAX_TEXT_CHARACTERS)
        elif isinstance(value, list):
            value = [bounds.text(field, item, MAX_TEXT_CHARACTERS) for item in value]
            value = bounds.items(field, value, limit=1000)
        values[name], types[name] = value, kind
    return {"search_attributes": values, "search_attribute_types": types}
