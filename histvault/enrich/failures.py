"""Reading a failure and the chain of its causes."""

from temporalio.api.enums.v1 import EventType, TimeoutType
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich.events import attributes_of, enum_name
from histvault.model.runs import Status

TROUBLE_EVENT_TYPES = frozenset(
    number
    for name, number in EventType.items()
    if name.endswith(("_FAILED", "_TIMED_OUT", "_TERMINATED"))
)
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
    """Outermost first, so the root cause is last."""
    chain = []
    while failure is not None:
        chain.append(failure)
        failure = failure.cause if failure.HasField("cause") else None
    return chain


def failure_in(event: HistoryEvent) -> Failure | None:
    attributes = attributes_of(event)
    if hasattr(attributes, "failure") and attributes.HasField("failure"):
        failure: Failure = attributes.failure
        return failure
    return None


def type_of(failure: Failure) -> str:
    if failure.HasField("timeout_failure_info"):
        kind = failure.timeout_failure_info.timeout_type
        return f"{enum_name(TimeoutType, kind) if kind else ''}Timeout"
    info = failure.WhichOneof("failure_info") or ""
    return failure.application_failure_info.type or _TYPE_OF_INFO.get(info, "Failure")


def is_encoded(failure: Failure) -> bool:
    return failure.HasField("encoded_attributes")


def message_of(failure: Failure) -> str:
    """Empty when a codec holds the text, since the message is then a placeholder."""
    return "" if is_encoded(failure) else failure.message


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
