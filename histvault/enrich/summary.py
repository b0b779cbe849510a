"""From a history to its record."""

from collections.abc import Mapping

from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich import failures
from histvault.enrich.activities import FAILED_STATUSES, Activity, activities_of
from histvault.enrich.attributes import typed_attributes
from histvault.enrich.bounds import MAX_SUMMARIES, MAX_TEXT_CHARACTERS, Bounds
from histvault.enrich.events import Events, attributes_of, event_type, nanos_of
from histvault.model.record import ChildLink, Record
from histvault.model.runs import DeclaredAttribute, Status
from histvault.model.times import EPOCH, MICROSECOND
from histvault.settings import Settings
from histvault.temporal.wire import to_datetime

_TASK_COMPLETED = event_type("WORKFLOW_TASK_COMPLETED")
_TASK_FAILED = event_type("WORKFLOW_TASK_FAILED")
_CHILD_STARTED = event_type("CHILD_WORKFLOW_EXECUTION_STARTED")
_RESET = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW


def enrich(
    record: Record, events: Events, declared: Mapping[str, DeclaredAttribute], settings: Settings
) -> None:
    """Fill in a record that so far holds the run's key and outline."""
    if not events.has_start:
        raise ValueError("the history has no start event")
    bounds, activities = Bounds(record), activities_of(events)
    _add_identity(record, events, bounds)
    _add_activities(record, activities, bounds)
    _add_failures(record, events, activities, bounds, settings.index_failure_messages)
    _add_workers(record, events, bounds)
    if settings.index_search_attributes:
        _add_attributes(record, events, declared, bounds)


def last_reset(events: Events) -> HistoryEvent | None:
    """The event where a reset run parts from its base run."""
    for event in reversed(events.by_type[_TASK_FAILED]):
        failed = event.workflow_task_failed_event_attributes
        if failed.cause == _RESET and failed.new_run_id:
            return event
    return None


def _add_identity(record: Record, events: Events, bounds: Bounds) -> None:
    first, last = events.all[0], events.all[-1]
    started = first.workflow_execution_started_event_attributes
    record.workflow_type = bounds.text("workflowType", started.workflow_type.name)
    record.task_queue = bounds.text("taskQueue", started.task_queue.name)
    record.attempt = started.attempt or 1
    record.cron_schedule = started.cron_schedule or None
    record.first_run_id = started.first_execution_run_id or None
    record.previous_run_id = started.continued_execution_run_id or None
    record.next_run_id = getattr(attributes_of(last), "new_execution_run_id", "") or None

    backoff = started.first_workflow_task_backoff
    execution_nanos = nanos_of(first) + backoff.seconds * 1_000_000_000 + backoff.nanos
    if (reset := last_reset(events)) is not None:
        record.reset_base_run_id = reset.workflow_task_failed_event_attributes.base_run_id
        first = reset
        execution_nanos = max(execution_nanos, nanos_of(reset))
    record.start_time = to_datetime(first.event_time)
    record.execution_time = EPOCH + execution_nanos // 1000 * MICROSECOND
    if record.status:
        record.duration_nanos = max(0, nanos_of(last) - execution_nanos)
        record.duration_ms = record.duration_nanos // 1_000_000

    if started.HasField("parent_workflow_execution"):
        parent, root = started.parent_workflow_execution, started.root_workflow_execution
        record.parent_namespace = started.parent_workflow_namespace or record.namespace
        record.parent_workflow_id, record.parent_run_id = parent.workflow_id, parent.run_id
        record.root_workflow_id, record.root_run_id = root.workflow_id or None, root.run_id or None
    else:
        record.root_workflow_id, record.root_run_id = record.workflow_id, record.run_id
    for event in bounds.items("children", events.by_type[_CHILD_STARTED]):
        child = event.child_workflow_execution_started_event_attributes
        run, namespace = child.workflow_execution, child.namespace or record.namespace
        link = ChildLink(namespace, run.workflow_id, run.run_id, child.workflow_type.name)
        record.children.append(link)


def _add_activities(record: Record, activities: list[Activity], bounds: Bounds) -> None:
    attempts = [activity.attempt for activity in activities]
    record.activity_count = len(activities)
    record.activity_retries = sum(attempts) - len(attempts)
    record.max_activity_attempt = max(attempts, default=0)
    record.activity_types = bounds.texts("activityTypes", [each.type for each in activities])
    record.activity_ids = bounds.texts("activityIds", [each.id for each in activities])
    failed = [each.type for each in activities if each.status in FAILED_STATUSES]
    record.failed_activity_types = bounds.texts("failedActivityTypes", failed)
    if len(activities) > MAX_SUMMARIES:
        activities = sorted(activities, key=lambda activity: activity.failure is None)
    record.activities = [each.summary() for each in bounds.items("activities", activities)]


def _add_failures(
    record: Record, events: Events, activities: list[Activity], bounds: Bounds, with_messages: bool
) -> None:
    last = events.all[-1]
    chain = (
        failures.chain_of(failures.failure_in(last))
        if record.status not in (None, Status.COMPLETED)
        else []
    )
    if reason := failures.failure_reason(record.status, chain):
        record.archival.failure_reason = bounds.text("failureReason", reason)
    # Root cause first, so that it survives when the lists are cut.
    everything = chain[::-1]
    for activity in activities:
        if activity.failure is not None:
            everything += failures.chain_of(activity.failure)[::-1]
    messages = [failures.message_of(failure) for failure in everything]
    if record.status is Status.TERMINATED:
        messages.insert(0, last.workflow_execution_terminated_event_attributes.reason)
    if not messages:
        return
    record.failure_types = bounds.texts("failureTypes", map(failures.type_of, everything))
    record.failures_encoded = any(map(failures.is_encoded, everything))
    if with_messages:
        record.failure_messages = bounds.texts("failureMessages", messages, MAX_TEXT_CHARACTERS)
        if chain or record.status is Status.TERMINATED:
            record.root_cause = bounds.text("rootCause", messages[0]) or None


def _add_workers(record: Record, events: Events, bounds: Bounds) -> None:
    versions = []
    for event in events.by_type[_TASK_COMPLETED]:
        task = event.workflow_task_completed_event_attributes
        sdk = task.sdk_metadata
        record.sdk_name = sdk.sdk_name or record.sdk_name
        record.sdk_version = sdk.sdk_version or record.sdk_version
        if task.HasField("deployment_version"):
            version = task.deployment_version
            versions.append(f"{version.deployment_name}:{version.build_id}")
        else:
            versions.append(
                task.worker_deployment_version
                or task.worker_version.build_id
                or task.binary_checksum
            )
    record.worker_versions = bounds.texts("workerVersions", versions)


def _add_attributes(
    record: Record, events: Events, declared: Mapping[str, DeclaredAttribute], bounds: Bounds
) -> None:
    field = "searchAttributes"
    attributes = list(typed_attributes(events, declared).items())
    for name, (kind, value) in bounds.items(field, attributes, limit=200):
        if isinstance(value, str):
            value = bounds.text(field, value, MAX_TEXT_CHARACTERS)
        elif isinstance(value, list):
            value = [bounds.text(field, item, MAX_TEXT_CHARACTERS) for item in value]
            value = bounds.items(field, value, limit=1000)
        record.search_attributes[name], record.search_attribute_types[name] = value, kind
