"""From a history to its record."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import PendingNexusOperationInfo

from histvault.enrich import failures
from histvault.enrich.activities import FAILED_STATUSES, Activity, activities_of
from histvault.enrich.attributes import typed, typed_attributes
from histvault.enrich.bounds import MAX_SUMMARIES, MAX_TEXT_CHARACTERS, Bounds
from histvault.enrich.events import Events, attributes_of, enum_name, event_type, nanos_of
from histvault.enrich.payload_fields import PayloadField, payload_values
from histvault.enrich.payloads import external_payloads, has_encoded_payloads
from histvault.model.listing import EXTERNAL_BYTES, EXTERNAL_COUNT, LISTED_TYPES, Listed
from histvault.model.record import ChildLink, Record
from histvault.model.runs import AttributeType, DeclaredAttribute, RunKey, Status
from histvault.model.times import EPOCH, MICROSECOND
from histvault.settings import Settings
from histvault.temporal.wire import to_datetime

_TASK_SCHEDULED = event_type("WORKFLOW_TASK_SCHEDULED")
_TASK_COMPLETED = event_type("WORKFLOW_TASK_COMPLETED")
_TASK_FAILED = event_type("WORKFLOW_TASK_FAILED")
_CHILD_STARTED = event_type("CHILD_WORKFLOW_EXECUTION_STARTED")
_RESET = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW


Fields = dict[str, Any]


class Beside(NamedTuple):
    """What a record is made of, apart from the history."""

    declared: Mapping[str, DeclaredAttribute] = {}
    listed: Listed | None = None
    payload_fields: Sequence[PayloadField] = ()


def enrich(outline: Record, events: Events, beside: Beside, settings: Settings) -> Record:
    """The whole record of a run, given one that holds only its key and outline."""
    if not events.has_start:
        raise ValueError("the history has no start event")
    bounds, activities, status = Bounds(), activities_of(events), outline.status
    are_encoded = has_encoded_payloads(events.data)
    external = external_payloads(events, are_encoded=are_encoded)
    listed = beside.listed or {}
    if external:
        listed = {EXTERNAL_COUNT: len(external), EXTERNAL_BYTES: sum(external), **listed}
    return msgspec.structs.replace(
        outline,
        **_identity(events, bounds),
        **_times(events, status),
        **_family(outline.key, events, bounds),
        **_activities(activities, bounds),
        **_failures(outline, events, activities, bounds, settings.index_failure_messages),
        **_workers(events, bounds),
        **_attributes(events, beside, listed, bounds, settings.index_search_attributes),
        has_listing=beside.listed is not None,
        payloads_encoded=are_encoded or EXTERNAL_COUNT in listed,
        payloads_external=EXTERNAL_COUNT in listed,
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
    began_nanos, closed_nanos = execution_nanos, nanos_of(events.all[-1])
    # A signal or a cancellation can wake a run before its delay has ended.
    if backoff.seconds or backoff.nanos:
        for task in events.by_type[_TASK_SCHEDULED][:1]:
            began_nanos = max(nanos_of(first), min(execution_nanos, nanos_of(task)))
    return {
        "reset_base_run_id": base_run_id,
        "start_time": to_datetime(first.event_time),
        "execution_time": EPOCH + execution_nanos // 1000 * MICROSECOND,
        "duration_nanos": max(0, closed_nanos - execution_nanos) if status else None,
        "duration_ms": max(0, closed_nanos - began_nanos) // 1_000_000 if status else None,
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
        "activity_retries": sum(each.retries for each in activities if each.attempt > 1),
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
    ending = failures.failure_in(last) if has_failed else None
    chain = failures.causes_of(ending)
    fields: Fields = {}
    if reason := failures.failure_reason(status, chain):
        reason = bounds.text("failureReason", reason)
        fields["archival"] = msgspec.structs.replace(outline.archival, failure_reason=reason)
    # Root cause first, so that it survives when the lists are cut.
    everything = chain[::-1] + failures.chain_of(ending)[len(chain) :]
    others = failures.other_failures(events)
    for failure in (
        *(each.failure for each in activities if each.failure is not None),
        *map(failures.failure_in, others),
        *(each.last_attempt_failure for each in _retried_nexus_operations(events)),
    ):
        everything += failures.chain_of(failure)[::-1]
    messages = [failures.message_of(failure) for failure in everything]
    if status is Status.TERMINATED:
        messages.insert(0, last.workflow_execution_terminated_event_attributes.reason)
    if not (messages or others):
        return fields
    task_causes = (event.workflow_task_failed_event_attributes.cause for event in others)
    types = [
        *map(failures.type_of, everything),
        *(enum_name(WorkflowTaskFailedCause, cause) for cause in task_causes if cause),
    ]
    fields["failure_types"] = bounds.texts("failureTypes", types)
    fields["failures_encoded"] = any(map(failures.is_encoded, everything))
    if with_messages:
        fields["failure_messages"] = bounds.texts("failureMessages", messages, MAX_TEXT_CHARACTERS)
        if chain or status is Status.TERMINATED:
            fields["root_cause"] = bounds.text("rootCause", messages[0]) or None
    return fields


def _retried_nexus_operations(events: Events) -> list[PendingNexusOperationInfo]:
    operations = events.pending.pending_nexus_operations if events.pending else ()
    return [each for each in operations if each.HasField("last_attempt_failure")]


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
    events: Events, beside: Beside, listed: Listed, bounds: Bounds, with_temporals: bool
) -> Fields:
    field, values, types = "searchAttributes", {}, {}
    attributes: dict[str, tuple[AttributeType, Any]] = {}
    if beside.payload_fields:
        attributes, misfits = payload_values(events, beside.payload_fields)
        bounds.truncated += [f"fields.{name}" for name in misfits]
    if with_temporals:
        attributes |= typed_attributes(events, beside.declared)
        for name, value in listed.items():
            if value:
                attributes[name] = typed(LISTED_TYPES.get(name), value)
    for name, (kind, value) in bounds.items(field, list(attributes.items()), limit=200):
        if isinstance(value, str):
            value = bounds.text(field, value, MAX_TEXT_CHARACTERS)
        elif isinstance(value, list):
            value = [bounds.text(field, item, MAX_TEXT_CHARACTERS) for item in value]
            value = bounds.items(field, value, limit=1000)
        values[name], types[name] = value, kind
    return {"search_attributes": values, "search_attribute_types": types}
