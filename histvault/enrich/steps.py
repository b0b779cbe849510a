"""A run as a list of steps, without the times and ids in which any two runs differ."""

from collections.abc import Iterable, Iterator
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich import failures
from histvault.enrich.activities import activities_of
from histvault.enrich.bounds import shortened
from histvault.enrich.events import Events, attributes_of, event_type
from histvault.enrich.local_activities import LOCAL_MARKERS, round_of
from histvault.enrich.payloads import plain_json
from histvault.enrich.proto_json import ShowPayload
from histvault.enrich.spans import kind_in_words, spans_of
from histvault.model.runs import Json
from histvault.model.times import show_duration

_MESSAGE_CHARACTERS = 200
_SIGNALED = event_type("WORKFLOW_EXECUTION_SIGNALED")
_SIGNAL_SENT = event_type("SIGNAL_EXTERNAL_WORKFLOW_EXECUTION_INITIATED")
_SIGNAL_ENDINGS = {
    event_type("EXTERNAL_WORKFLOW_EXECUTION_SIGNALED"): "completed",
    event_type("SIGNAL_EXTERNAL_WORKFLOW_EXECUTION_FAILED"): "failed",
}
_UPDATE_ADMITTED = event_type("WORKFLOW_EXECUTION_UPDATE_ADMITTED")
_UPDATE_ACCEPTED = event_type("WORKFLOW_EXECUTION_UPDATE_ACCEPTED")
_UPDATE_COMPLETED = event_type("WORKFLOW_EXECUTION_UPDATE_COMPLETED")


class Step(Json):
    """One thing that a run did or was told. The last step of a run is the workflow itself."""

    kind: str
    name: str
    status: str
    event_id: int
    attempts: int = 1
    # The one that ended it, or else the one before its last attempt.
    failure: str | None = None
    input: list[Any] = []
    result: list[Any] = []

    def __str__(self) -> str:
        text = f"{kind_in_words(self.kind)} {self.name or '(encoded)'}: {self.status}"
        text += f" on attempt {self.attempts}" * (self.attempts > 1)
        if self.failure:
            text += f"{', after' if self.status == 'completed' else ':'} {self.failure}"
        return text


def failure_in_words(failure: Failure) -> str:
    root = failures.root_of(failure)
    message = failures.message_of(root) or "(encoded)" * failures.is_encoded(root)
    return f"{failures.type_of(root)}: {shortened(message, _MESSAGE_CHARACTERS)}".removesuffix(": ")


def marker_name(event: HistoryEvent) -> str:
    """A local activity's type, a patch with its id and version, or else the marker's own name."""
    marker = event.marker_recorded_event_attributes

    def detail(*names: str) -> Any:
        named = (marker.details[name].payloads for name in names if name in marker.details)
        return next((plain_json(payloads[0]) for payloads in named if payloads), None)

    if marker.marker_name in LOCAL_MARKERS:
        return round_of(marker).type
    # The core SDKs, Go and Java each write a patch differently.
    if isinstance(patch := detail("patch-data"), dict):
        return f"patch {patch.get('id')}" + " (deprecated)" * bool(patch.get("deprecated"))
    if (change := detail("change-id", "changeId")) is not None:
        return f"patch {change} version {detail('version')}"
    return marker.marker_name


def steps_of(events: Events, show: ShowPayload | None = None) -> list[Step]:
    """In the order in which they began. With `show`, they have their inputs and results."""
    by_id = {event.event_id: event for event in events.all}

    def step(
        kind: str, name: str, status: str, first: HistoryEvent, last: HistoryEvent | None
    ) -> Step:
        made = Step(kind, name, status.lower().replace("_", " "), first.event_id)
        if last is not None and (failure := failures.failure_in(last)) is not None:
            made.failure = failure_in_words(failure)
        if show:
            made.input = list(map(show, _payloads(first, "input")))
            made.result = list(map(show, _payloads(last, "result")))
        return made

    steps = []
    for each in activities_of(events):
        kind = "local activity" if each.local else "activity"
        steps.append(step(kind, each.type, each.status, each.scheduled, each.closed))
        steps[-1].attempts = each.attempt
        steps[-1].failure = None if each.failure is None else failure_in_words(each.failure)
    for span in spans_of(events):
        if span.kind in ("child", "nexusOperation", "timer"):
            first, name = by_id[span.first_event_id], span.name
            if span.kind == "timer":
                timeout = first.timer_started_event_attributes.start_to_fire_timeout
                name = show_duration(timeout.ToTimedelta())
            steps.append(
                step(span.kind, name, span.status, first, by_id.get(span.last_event_id or 0))
            )
    for event in events.by_type[_SIGNALED]:
        steps.append(step("signal", attributes_of(event).signal_name, "received", event, None))
    delivered = {
        attributes_of(event).initiated_event_id: status
        for kind_number, status in _SIGNAL_ENDINGS.items()
        for event in events.by_type[kind_number]
    }
    for event in events.by_type[_SIGNAL_SENT]:
        status = delivered.get(event.event_id, "unfinished")
        steps.append(step("sent signal", attributes_of(event).signal_name, status, event, None))
    for accepted, request, outcome in updates_of(events):
        status = "failed" if outcome and outcome.HasField("failure") else "completed"
        made = step("update", request.name, status if outcome else "unfinished", accepted, None)
        made.failure = failure_in_words(outcome.failure) if status == "failed" else None
        if show:
            made.input = list(map(show, request.args.payloads))
            made.result = list(map(show, outcome.success.payloads)) if outcome else []
        steps.append(made)
    steps.sort(key=lambda each: each.event_id)
    first, last = events.all[0], events.all[-1]
    name = first.workflow_execution_started_event_attributes.workflow_type.name
    run = step("workflow", name, events.outline.status or "incomplete", first, last)
    run.event_id = last.event_id
    run.failure = run.failure or last.workflow_execution_terminated_event_attributes.reason or None
    return [*steps, run]


def updates_of(events: Events) -> Iterator[tuple[HistoryEvent, Any, Any]]:
    """Each accepted update's event, its name and arguments, and its outcome if it has one."""
    admitted = (attributes_of(event).request for event in events.by_type[_UPDATE_ADMITTED])
    requests = {request.meta.update_id: request for request in admitted}
    completed = map(attributes_of, events.by_type[_UPDATE_COMPLETED])
    outcomes = {each.meta.update_id: each.outcome for each in completed}
    for event in events.by_type[_UPDATE_ACCEPTED]:
        accepted = attributes_of(event)
        update_id = accepted.protocol_instance_id
        request = requests.get(update_id, accepted.accepted_request)
        yield event, request.input, outcomes.get(update_id)


def _payloads(event: HistoryEvent | None, name: str) -> Iterable[Payload]:
    attributes = None if event is None else attributes_of(event)
    if attributes is None:
        return ()
    if hasattr(attributes, "marker_name"):
        return attributes.details[name].payloads if name in attributes.details else ()
    if not (hasattr(attributes, name) and attributes.HasField(name)):
        return ()
    value = getattr(attributes, name)
    return [value] if isinstance(value, Payload) else value.payloads
