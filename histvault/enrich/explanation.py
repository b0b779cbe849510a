"""Why one run ended as it did."""

from temporalio.api.enums.v1 import RetryState, WorkflowTaskFailedCause
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich import failures
from histvault.enrich.bounds import MAX_TEXT_CHARACTERS
from histvault.enrich.events import Events, attributes_of, enum_name, event_type
from histvault.enrich.spans import Span, kind_in_words, time_spent
from histvault.model.record import Record
from histvault.model.runs import Json, RunKey, Status

_TASK_FAILED = event_type("WORKFLOW_TASK_FAILED")
_CANCEL_REQUESTED = event_type("WORKFLOW_EXECUTION_CANCEL_REQUESTED")
_MAX_CAUSES = 20
_LONGEST = 5
_TASK_CAUSES_THAT_ARE_NO_TROUBLE = (
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_FORCE_CLOSE_COMMAND,
)


class Cause(Json):
    """One failure in a chain of causes."""

    type: str
    message: str = ""
    stack_trace: str = ""
    # A codec holds the message.
    encoded: bool = False


class RunLink(Json):
    """A reference to another run."""

    namespace: str
    workflow_id: str
    run_id: str

    @property
    def key(self) -> RunKey:
        return RunKey(self.namespace, self.workflow_id, self.run_id)


class Origin(Json):
    """Where the trouble came from: a span's kind, or the workflow itself."""

    kind: str
    name: str
    # The event at which the trouble began.
    event_id: int
    activity_id: str | None = None
    attempts: int | None = None
    retry_state: str | None = None
    child: RunLink | None = None
    # It had not ended when the run was stopped.
    unfinished: bool = False


class RunExplanation(RunLink, kw_only=True):
    """The account of how one run ended and where its time went."""

    workflow_type: str | None
    status: Status | None
    attempt: int | None
    duration_ms: int | None
    origin: Origin | None = None
    # Outermost first, so the root cause is last.
    causes: list[Cause] = []
    time_ms: dict[str, int] = {}
    longest: list[Span] = []


def explain_run(record: Record, events: Events, spans: list[Span]) -> RunExplanation:
    last = events.all[-1]
    run = RunExplanation(
        *record.key,
        workflow_type=record.workflow_type,
        status=record.status,
        attempt=record.attempt,
        duration_ms=record.duration_ms,
        longest=sorted(spans, key=lambda span: -span.duration_ms)[:_LONGEST],
    )
    if record.execution_time and record.close_time:
        run.time_ms = time_spent(spans, record.execution_time, record.close_time)
    chain = failures.chain_of(failures.failure_in(last))
    if record.status in (Status.COMPLETED, Status.CONTINUED_AS_NEW) and not chain:
        return run
    in_workflow = Origin("workflow", record.workflow_type or "", last.event_id)
    if chain:
        origins = (_origin_of(failure, record, spans) for failure in chain)
        run.origin = (
            next(filter(None, origins), None) or _local_origin(chain, events, spans) or in_workflow
        )
        run.causes = list(map(_cause, chain))
        # The root cause matters more than the middle of a long chain.
        del run.causes[_MAX_CAUSES // 2 : -_MAX_CAUSES // 2]
    else:
        run.origin, run.causes = _stopped(record, events, spans, in_workflow)
    return run


def _cause(failure: Failure) -> Cause:
    message, trace = failures.message_of(failure), failure.stack_trace
    limit = MAX_TEXT_CHARACTERS
    return Cause(
        failures.type_of(failure), message[:limit], trace[:limit], failures.is_encoded(failure)
    )


def _origin_of(failure: Failure, record: Record, spans: list[Span]) -> Origin | None:
    match failure.WhichOneof("failure_info"):
        case "activity_failure_info":
            info = failure.activity_failure_info
            origin = Origin(
                "activity", info.activity_type.name, info.scheduled_event_id, info.activity_id
            )
            origin.retry_state = enum_name(RetryState, info.retry_state)
        case "child_workflow_execution_failure_info":
            child = failure.child_workflow_execution_failure_info
            origin = Origin("child", child.workflow_type.name, child.initiated_event_id)
            run = child.workflow_execution
            origin.child = RunLink(child.namespace or record.namespace, run.workflow_id, run.run_id)
            origin.retry_state = enum_name(RetryState, child.retry_state)
        case "nexus_operation_execution_failure_info":
            nexus = failure.nexus_operation_execution_failure_info
            name = f"{nexus.service}/{nexus.operation}"
            origin = Origin("nexusOperation", name, nexus.scheduled_event_id)
        case _:
            return None
    for span in spans:
        if span.first_event_id == origin.event_id:
            origin.attempts, origin.event_id = span.attempts, span.last_event_id or origin.event_id
            break
    return origin


def _local_origin(chain: list[Failure], events: Events, spans: list[Span]) -> Origin | None:
    """Some SDKs pass a local activity's failure on without saying where it came from."""
    by_id = {event.event_id: event for event in events.all}
    for span in reversed(spans):
        if span.status == "FAILED" and span.first_event_id == span.last_event_id:
            root = failures.chain_of(failures.failure_in(by_id[span.first_event_id]))[-1]
            if (root.message, failures.type_of(root)) == (
                chain[-1].message,
                failures.type_of(chain[-1]),
            ):
                return Origin("activity", span.name, span.first_event_id, attempts=span.attempts)
    return None


def _stopped(
    record: Record, events: Events, spans: list[Span], in_workflow: Origin
) -> tuple[Origin, list[Cause]]:
    """A run that was stopped from outside is explained by what it was stuck on."""
    requests = events.by_type[_CANCEL_REQUESTED] if record.status is Status.CANCELED else []
    stop = requests[0] if requests else events.all[-1]
    said = getattr(attributes_of(stop), "reason", "") or getattr(attributes_of(stop), "cause", "")
    status = record.status.temporal_name if record.status else "Incomplete"
    causes = [Cause(f"WorkflowExecution{status}", str(said)[:MAX_TEXT_CHARACTERS])]
    if (stuck := _failing_workflow_task(events, spans)) is not None:
        failed = stuck.workflow_task_failed_event_attributes
        causes += map(_cause, failures.chain_of(failures.failure_in(stuck))[-_MAX_CAUSES:])
        return Origin(
            "workflowTask", enum_name(WorkflowTaskFailedCause, failed.cause), stuck.event_id
        ), causes
    unfinished = [span for span in spans if span.status == "UNFINISHED"]
    if unfinished and not requests:
        span = min(
            unfinished, key=lambda each: (each.kind in ("timer", "workflowTask"), each.start)
        )
        return Origin(span.kind, span.name, span.first_event_id, unfinished=True), causes
    in_workflow.event_id = stop.event_id
    return in_workflow, causes


def _failing_workflow_task(events: Events, spans: list[Span]) -> HistoryEvent | None:
    completed = (
        span for span in spans if span.kind == "workflowTask" and span.status == "COMPLETED"
    )
    last_success = max((span.first_event_id for span in completed), default=0)
    for event in events.by_type[_TASK_FAILED]:
        cause = event.workflow_task_failed_event_attributes.cause
        if event.event_id > last_success and cause not in _TASK_CAUSES_THAT_ARE_NO_TROUBLE:
            return event
    return None


def in_words(run: RunExplanation) -> str:
    ending = (run.status or "INCOMPLETE").lower().replace("_", " ")
    was = "was " if run.status in (Status.CANCELED, Status.TERMINATED) else ""
    sentence = f"{run.workflow_type} {run.workflow_id!r} {was}{ending}"
    if (origin := run.origin) and origin.kind != "workflow":
        what = f"{kind_in_words(origin.kind)} {origin.name}".strip()
        sentence += f" while waiting for {what}" if origin.unfinished else f" because of {what}"
        if origin.attempts and origin.attempts > 1:
            sentence += f", after {origin.attempts} attempts"
    return f"{sentence} (event {origin.event_id})." if origin else f"{sentence}."
