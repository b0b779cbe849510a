"""Why one run ended as it did."""

from typing import Literal

from temporalio.api.enums.v1 import RetryState, WorkflowTaskFailedCause
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich import failures
from histvault.enrich.activities import Activity, activities_of
from histvault.enrich.bounds import MAX_TEXT_CHARACTERS, shortened
from histvault.enrich.events import Events, attributes_of, enum_name, event_type
from histvault.enrich.names import names_by_event
from histvault.enrich.spans import Span, time_spent
from histvault.model.record import Record
from histvault.model.runs import Json, RunKey, Status

_TASK_FAILED = event_type("WORKFLOW_TASK_FAILED")
_CANCEL_REQUESTED = event_type("WORKFLOW_EXECUTION_CANCEL_REQUESTED")
_MAX_CAUSES = 20
_MAX_SETBACKS = 20
_LONGEST = 5
_KIND_OF_ATTRIBUTES = {"child": "child", "nexus": "nexusOperation"}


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
    # Its last run, if it was retried or continued as new.
    child: RunLink | None = None
    # It had not ended when the run was stopped.
    unfinished: bool = False


class Setback(Json):
    """A failure that did not end the run: it was retried or caught."""

    kind: str
    name: str
    event_id: int
    # How the activity, child or task ended in the end.
    status: str
    attempts: int | None = None
    # The last failure, if Temporal recorded it.
    cause: Cause | None = None


class RunExplanation(RunLink, kw_only=True):
    """The account of how one run ended and where its time went."""

    workflow_type: str | None
    status: Status | None
    attempt: int | None
    duration_ms: int | None
    # What it is to the run before it in an explanation.
    relation: Literal["continuation", "child"] | None = None
    origin: Origin | None = None
    # Outermost first, so the root cause is last.
    causes: list[Cause] = []
    # How many are missing from the middle of a long chain.
    causes_left_out: int = 0
    # How the origin's attempt before its last one failed, outermost first.
    earlier: list[Cause] = []
    setbacks: list[Setback] = []
    setbacks_left_out: int = 0
    time_ms: dict[str, int] = {}
    longest: list[Span] = []


def explain_run(record: Record, events: Events, spans: list[Span]) -> RunExplanation:
    run = explain_ending(record, events, spans)
    run.longest = sorted(spans, key=lambda span: -span.duration_ms)[:_LONGEST]
    if record.running_since and record.close_time:
        run.time_ms = time_spent(spans, record.running_since, record.close_time)
    setbacks = _setbacks(events, run.origin)
    run.setbacks = setbacks[:_MAX_SETBACKS]
    run.setbacks_left_out = len(setbacks) - len(run.setbacks)
    return run


def explain_ending(record: Record, events: Events, spans: list[Span]) -> RunExplanation:
    """With only the origin and the causes."""
    run = RunExplanation(
        *record.key,
        workflow_type=record.workflow_type,
        status=record.status,
        attempt=record.attempt,
        duration_ms=record.duration_ms,
    )
    last = events.all[-1]
    # The last event of an incomplete history can hold a failure that the run survived.
    failure = failures.failure_in(last) if events.outline.status else None
    in_workflow = Origin("workflow", record.workflow_type or "", last.event_id)
    if chain := failures.causes_of(failure):
        origins = (_origin_of(each, record, events, spans) for each in chain)
        run.origin = (
            next(filter(None, origins), None) or _local_origin(chain, events) or in_workflow
        )
        run.causes = list(map(_cause, chain))
        run.earlier = list(map(_cause, failures.chain_of(failure)[len(chain) :][-_MAX_CAUSES:]))
    elif record.status not in (Status.COMPLETED, Status.CONTINUED_AS_NEW):
        run.origin = in_workflow
        _explain_stop(run, events, spans)
    # The root cause matters more than the middle of a long chain.
    run.causes_left_out = max(0, len(run.causes) - _MAX_CAUSES)
    del run.causes[_MAX_CAUSES // 2 : -_MAX_CAUSES // 2]
    return run


def _cause(failure: Failure) -> Cause:
    return Cause(
        failures.type_of(failure),
        shortened(failures.message_of(failure), MAX_TEXT_CHARACTERS),
        shortened(failures.stack_trace_of(failure), MAX_TEXT_CHARACTERS),
        failures.is_encoded(failure),
    )


def _origin_of(
    failure: Failure, record: Record, events: Events, spans: list[Span]
) -> Origin | None:
    match failure.WhichOneof("failure_info"):
        case "activity_failure_info":
            info = failure.activity_failure_info
            # A local activity was never scheduled.
            if not info.scheduled_event_id and (
                local := _local_origin(failures.causes_of(failure), events)
            ):
                return local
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
    what = origin.kind, origin.name, origin.event_id
    span = next(
        (each for each in spans if (each.kind, each.name, each.first_event_id) == what), None
    )
    if span is None:
        # The failure was passed on from another run, and so were its event numbers.
        origin.event_id = events.all[-1].event_id
        return origin
    origin.attempts, origin.event_id = span.attempts, span.last_event_id or origin.event_id
    if origin.child:
        # The failure names the child's first run, and the event that ends the child its last.
        ending = next(attributes_of(e) for e in events.all if e.event_id == origin.event_id)
        if hasattr(ending, "workflow_execution") and ending.workflow_execution.run_id:
            origin.child.run_id = ending.workflow_execution.run_id
    return origin


def _local_origin(chain: list[Failure], events: Events) -> Origin | None:
    """Some SDKs pass a local activity's failure on without saying where it came from."""
    for activity in reversed(activities_of(events)):
        if (
            activity.local
            and activity.closed
            and activity.failure
            and activity.status != "COMPLETED"
        ):
            root, ours = _cause(failures.root_of(activity.failure)), _cause(chain[-1])
            if (root.type, root.message) == (ours.type, ours.message):
                event_id = activity.closed.event_id
                return Origin("activity", activity.type, event_id, activity.id, activity.attempt)
    return None


def _explain_stop(run: RunExplanation, events: Events, spans: list[Span]) -> None:
    """A run that was stopped from outside is explained by what it was stuck on."""
    assert run.origin
    requests = events.by_type[_CANCEL_REQUESTED] if run.status is Status.CANCELED else []
    stop = requests[0] if requests else events.all[-1]
    said = getattr(attributes_of(stop), "reason", "") or getattr(attributes_of(stop), "cause", "")
    said = said if requests or events.outline.status else ""
    status = run.status.temporal_name if run.status else "Incomplete"
    run.causes = [Cause(f"WorkflowExecution{status}", shortened(str(said), MAX_TEXT_CHARACTERS))]
    run.origin.event_id = stop.event_id
    unfinished = [] if requests else [span for span in spans if span.status == "UNFINISHED"]
    span = min(unfinished, key=_blame, default=None)
    stuck = _failing_workflow_task(events, spans)
    if stuck is not None and not (span and span.kind == "pause"):
        cause = enum_name(
            WorkflowTaskFailedCause, stuck.workflow_task_failed_event_attributes.cause
        )
        run.origin = Origin("workflowTask", cause, stuck.event_id)
        run.origin.attempts = (
            events.pending and events.pending.pending_workflow_task.attempt
        ) or None
        run.causes += map(_cause, failures.causes_of(failures.failure_in(stuck)))
    elif span:
        run.origin = Origin(span.kind, span.name, span.first_event_id, unfinished=True)
        _add_progress(run, run.origin, events)


def _blame(span: Span) -> tuple[bool, bool, bool, int]:
    """The least of a stopped run's unfinished spans is the likeliest to have held it up."""
    is_retrying = (span.attempts or 1) > 1
    is_routine = span.kind in ("timer", "workflowTask")
    return span.kind != "pause", not is_retrying, is_routine, span.first_event_id


def _add_progress(run: RunExplanation, origin: Origin, events: Events) -> None:
    failure = None
    for activity in activities_of(events):
        if activity.scheduled.event_id == origin.event_id:
            origin.activity_id, failure = activity.id, activity.failure
            origin.attempts = activity.attempt if activity.pending or activity.local else None
    for operation in events.pending.pending_nexus_operations if events.pending else ():
        if operation.scheduled_event_id == origin.event_id:
            origin.attempts = operation.attempt or None
            if operation.HasField("last_attempt_failure"):
                failure = operation.last_attempt_failure
    run.earlier = list(map(_cause, failures.causes_of(failure)[-_MAX_CAUSES:]))


def _failing_workflow_task(events: Events, spans: list[Span]) -> HistoryEvent | None:
    completed = (
        span for span in spans if span.kind == "workflowTask" and span.status == "COMPLETED"
    )
    last_success = max((span.first_event_id for span in completed), default=0)
    for event in events.by_type[_TASK_FAILED]:
        if event.event_id > last_success and failures.is_workflow_task_trouble(event):
            return event
    return None


def _setbacks(events: Events, origin: Origin | None) -> list[Setback]:
    found = [_activity_setback(each) for each in activities_of(events) if each.failed_attempts]
    if others := failures.other_failures(events):
        names = names_by_event(events)
        for event in others:
            field = event.WhichOneof("attributes") or ""
            kind = _KIND_OF_ATTRIBUTES.get(field.partition("_")[0], "update")
            name, failure = names.get(event.event_id, ""), failures.failure_in(event)
            if event.event_type == _TASK_FAILED:
                cause = event.workflow_task_failed_event_attributes.cause
                kind, name = "workflowTask", enum_name(WorkflowTaskFailedCause, cause)
            status = "TIMED_OUT" if "timed_out" in field else "FAILED"
            found.append(Setback(kind, name, event.event_id, status, None, _root(failure)))
    found.sort(key=lambda each: each.event_id)
    return [each for each in found if not (origin and origin.event_id == each.event_id)]


def _activity_setback(activity: Activity) -> Setback:
    event, status = activity.closed or activity.scheduled, activity.status
    cause = _root(activity.failure)
    return Setback("activity", activity.type, event.event_id, status, activity.attempt, cause)


def _root(failure: Failure | None) -> Cause | None:
    if failure is None:
        return None
    cause = _cause(failures.root_of(failure))
    cause.stack_trace = ""
    return cause
