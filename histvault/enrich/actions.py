"""How many Temporal Cloud actions each event stands for."""

from temporalio.api.enums.v1 import WorkflowTaskFailedCause

from histvault.enrich.activities import activities_of
from histvault.enrich.events import Events, event_type
from histvault.enrich.local_activities import LOCAL_MARKERS

_ACTIONS_OF_TYPE = {
    event_type(name): 1
    for name in (
        "TIMER_STARTED",
        "WORKFLOW_EXECUTION_SIGNALED",
        "WORKFLOW_EXECUTION_UPDATE_ACCEPTED",
        "UPSERT_WORKFLOW_SEARCH_ATTRIBUTES",
        "ACTIVITY_TASK_SCHEDULED",
        "NEXUS_OPERATION_SCHEDULED",
        "NEXUS_OPERATION_CANCEL_REQUESTED",
    )
} | {event_type("START_CHILD_WORKFLOW_EXECUTION_INITIATED"): 2}
_ACTIVITY_STARTED, _MARKER, _TASK_FAILED = map(
    event_type, ("ACTIVITY_TASK_STARTED", "MARKER_RECORDED", "WORKFLOW_TASK_FAILED")
)
_SIDE_EFFECTS = ("SideEffect", "MutableSideEffect")


def actions_by_event(events: Events) -> dict[int, int]:
    """By event id. Queries and heartbeats are billed too, but leave no event."""
    actions = {
        event.event_id: count
        for kind, count in _ACTIONS_OF_TYPE.items()
        for event in events.by_type[kind]
    }
    first = events.all[0]
    started = first.workflow_execution_started_event_attributes
    if started.continued_execution_run_id:
        actions[first.event_id] = 1
    # A child's start is among its parent's two actions.
    elif not started.HasField("parent_workflow_execution"):
        actions[first.event_id] = (
            3 if "TemporalScheduledById" in started.search_attributes.indexed_fields else 1
        )
    for event in events.by_type[_ACTIVITY_STARTED]:
        actions[event.event_id] = max(0, event.activity_task_started_event_attributes.attempt - 1)
    for activity in activities_of(events) if events.pending else ():
        if activity.pending and activity.started is None:
            actions[activity.scheduled.event_id] += activity.retries
    billed_tasks = set()
    for event in events.by_type[_MARKER]:
        marker = event.marker_recorded_event_attributes
        if marker.marker_name in _SIDE_EFFECTS:
            actions[event.event_id] = 1
        # All the local activities of one workflow task are one action.
        elif (
            marker.marker_name in LOCAL_MARKERS
            and marker.workflow_task_completed_event_id not in billed_tasks
        ):
            billed_tasks.add(marker.workflow_task_completed_event_id)
            actions[event.event_id] = 1
    for event in events.by_type[_TASK_FAILED]:
        if (
            event.workflow_task_failed_event_attributes.cause
            == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
        ):
            actions[event.event_id] = 1
    return actions
