"""Reading a failure and the chain of its causes."""

from typing import Any

from temporalio.api.enums.v1 import EventType, TimeoutType, WorkflowTaskFailedCause
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich.events import Events, attributes_of, enum_name, event_type
from histvault.enrich.payloads import plain_json
from histvault.model.runs import Status

TROUBLE_EVENT_TYPES = frozenset(
    number
    for name, number in EventType.items()
    if name.endswith(("_FAILED", "_TIMED_OUT", "_TERMINATED"))
)
_ACTIVITY_STARTED, _UPDATE_COMPLETED, _TASK_FAILED = map(
    event_type,
    ("ACTIVITY_TASK_STARTED", "WORKFLOW_EXECUTION_UPDATE_COMPLETED", "WORKFLOW_TASK_FAILED"),
)
# These are trouble only when they hold a failure.
MAYBE_TROUBLE_EVENT_TYPES = frozenset(
    {_ACTIVITY_STARTED, _UPDATE_COMPLETED}
    | {
        event_type(name)
        for name in (
            "MARKER_RECORDED",
            "WORKFLOW_EXECUTION_CONTINUED_AS_NEW",
            "WORKFLOW_EXECUTION_UPDATE_REJECTED",
        )
    }
)
_OTHER_FAILURE_TYPES = frozenset(
    {_TASK_FAILED, _UPDATE_COMPLETED}
    | {
        event_type(name)
        for name in (
            "WORKFLOW_EXECUTION_UPDATE_REJECTED",
            "CHILD_WORKFLOW_EXECUTION_FAILED",
            "NEXUS_OPERATION_FAILED",
            "NEXUS_OPERATION_TIMED_OUT",
            "NEXUS_OPERATION_CANCEL_REQUEST_FAILED",
        )
    }
)
_HARMLESS_TASK_CAUSES = {
    WorkflowTaskFailedCause.Value(f"WORKFLOW_TASK_FAILED_CAUSE_{name}")
    for name in ("RESET_WORKFLOW", "UNHANDLED_COMMAND", "FORCE_CLOSE_COMMAND")
}
_TYPE_OF_INFO = {
    "application_failure_info": "ApplicationFailure",
    "canceled_failure_info": "CanceledFailure",
    "terminated_failure_info": "TerminatedFailure",
    "server_failure_info": "ServerFailure",
    "reset_workflow_failure_info": "ResetWorkflowFailure",
    "activity_failure_info": "ActivityFailure",
    "child_workflow_execution_failure_info": "ChildWorkflowFailure",
    "nexus_operation_execution_failure_info": "NexusOperationFailure",
    "nexus_handler_failure_info": "NexusHandlerFailure",
}
_ENDING_OF_CAUSE = {
    "timeout_failure_info": "TimedOut",
    "canceled_failure_info": "Canceled",
    "terminated_failure_info": "Terminated",
}


def chain_of(failure: Failure | None) -> list[Failure]:
    """A failure and all that it holds, outermost first."""
    chain = []
    while failure is not None:
        chain.append(failure)
        failure = failure.cause if failure.HasField("cause") else None
    return chain


def causes_of(failure: Failure | None) -> list[Failure]:
    """Outermost first, so the root cause is last.

    They end at a timeout: what Temporal puts under that is how an earlier attempt failed.
    """
    chain = chain_of(failure)
    for count, each in enumerate(chain, 1):
        if each.HasField("timeout_failure_info"):
            return chain[:count]
    return chain


def root_of(failure: Failure) -> Failure:
    return causes_of(failure)[-1]


def failure_in(event: HistoryEvent) -> Failure | None:
    holder, name = attributes_of(event), "failure"
    if event.event_type == _ACTIVITY_STARTED:
        name = "last_failure"
    elif event.event_type == _UPDATE_COMPLETED:
        holder = holder.outcome
    if hasattr(holder, name) and holder.HasField(name):
        failure: Failure = getattr(holder, name)
        return failure
    return None


def is_trouble(event: HistoryEvent) -> bool:
    kind = event.event_type
    return kind in TROUBLE_EVENT_TYPES or (
        kind in MAYBE_TROUBLE_EVENT_TYPES and failure_in(event) is not None
    )


def is_workflow_task_trouble(event: HistoryEvent) -> bool:
    """A workflow task also fails to make way for a reset, a close or a late signal."""
    return event.workflow_task_failed_event_attributes.cause not in _HARMLESS_TASK_CAUSES


def other_failures(events: Events) -> list[HistoryEvent]:
    """The events with the failures of workflow tasks, updates, children and Nexus operations."""
    found = [
        event
        for kind in _OTHER_FAILURE_TYPES.intersection(events.by_type)
        for event in events.by_type[kind]
        if (
            is_workflow_task_trouble(event)
            if kind == _TASK_FAILED
            else failure_in(event) is not None
        )
    ]
    return sorted(found, key=lambda event: event.event_id)


def type_of(failure: Failure) -> str:
    if failure.HasField("timeout_failure_info"):
        kind = failure.timeout_failure_info.timeout_type
        return f"{enum_name(TimeoutType, kind) if kind else ''}Timeout"
    info = failure.WhichOneof("failure_info") or ""
    return failure.application_failure_info.type or _TYPE_OF_INFO.get(info, "Failure")


def _plain_attributes(failure: Failure) -> dict[str, Any] | None:
    """An SDK can move message and stack trace into a payload, which no codec need encode."""
    attributes = plain_json(failure.encoded_attributes)
    return attributes if isinstance(attributes, dict) else None


def is_encoded(failure: Failure) -> bool:
    """Whether a codec holds the text, so that the message is only a placeholder."""
    return failure.HasField("encoded_attributes") and _plain_attributes(failure) is None


def _text_of(failure: Failure, name: str) -> str:
    if not failure.HasField("encoded_attributes"):
        return str(getattr(failure, name))
    return str((_plain_attributes(failure) or {}).get(name) or "")


def message_of(failure: Failure) -> str:
    """Empty when a codec holds it."""
    return _text_of(failure, "message")


def stack_trace_of(failure: Failure) -> str:
    return _text_of(failure, "stack_trace")


def failure_reason(status: Status | None, chain: list[Failure]) -> str | None:
    """What ended the run badly, in a few words that hold no message: "ActivityTaskFailed: Pay"."""
    if status in (None, Status.COMPLETED, Status.CONTINUED_AS_NEW) and not chain:
        return None
    for failure in chain:
        ending = _ENDING_OF_CAUSE.get(failure.cause.WhichOneof("failure_info") or "", "Failed")
        match failure.WhichOneof("failure_info"):
            case "activity_failure_info":
                return f"ActivityTask{ending}: {failure.activity_failure_info.activity_type.name}"
            case "child_workflow_execution_failure_info":
                child = failure.child_workflow_execution_failure_info.workflow_type.name
                return f"ChildWorkflowExecution{ending}: {child}"
            case "nexus_operation_execution_failure_info":
                nexus = failure.nexus_operation_execution_failure_info
                return f"NexusOperation{ending}: {nexus.service}/{nexus.operation}"
    reason = f"WorkflowExecution{(status or Status.FAILED).temporal_name}"
    return f"{reason}: {type_of(chain[-1])}" if chain else reason
