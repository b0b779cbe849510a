"""The name of what each event is about: an activity, child, signal, update, marker or timer."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from temporalio.api.enums.v1 import EventType

from histvault.enrich.events import Events, attributes_of, event_type

_UPDATE = "WORKFLOW_EXECUTION_UPDATE"
_OWN_NAME: dict[str, Callable[[Any], str]] = {
    "ACTIVITY_TASK_SCHEDULED": attrgetter("activity_type.name"),
    "WORKFLOW_EXECUTION_SIGNALED": attrgetter("signal_name"),
    "SIGNAL_EXTERNAL_WORKFLOW_EXECUTION_INITIATED": attrgetter("signal_name"),
    "MARKER_RECORDED": attrgetter("marker_name"),
    "TIMER_": attrgetter("timer_id"),
    "START_CHILD_": attrgetter("workflow_type.name"),
    "CHILD_": attrgetter("workflow_type.name"),
    f"{_UPDATE}_ADMITTED": attrgetter("request.input.name"),
    f"{_UPDATE}_ACCEPTED": attrgetter("accepted_request.input.name"),
    f"{_UPDATE}_REJECTED": attrgetter("rejected_request.input.name"),
    "NEXUS_OPERATION_SCHEDULED": lambda asked: f"{asked.service}/{asked.operation}",
}
# The others have the name of the event that they refer to.
_REFERENCE: dict[str, Callable[[Any], int]] = {
    "ACTIVITY_TASK_": attrgetter("scheduled_event_id"),
    "NEXUS_OPERATION_": attrgetter("scheduled_event_id"),
    "SIGNAL_EXTERNAL_WORKFLOW_EXECUTION_FAILED": attrgetter("initiated_event_id"),
    "EXTERNAL_WORKFLOW_EXECUTION_SIGNALED": attrgetter("initiated_event_id"),
    f"{_UPDATE}_COMPLETED": attrgetter("accepted_event_id"),
}
_UPDATE_ADMITTED, _UPDATE_ACCEPTED = (
    event_type(f"{_UPDATE}_{s}") for s in ("ADMITTED", "ACCEPTED")
)


def _by_type(by_prefix: dict[str, Any]) -> dict[int, Any]:
    return {
        number: value
        for prefix, value in by_prefix.items()
        for name, number in EventType.items()
        if name.startswith(f"EVENT_TYPE_{prefix}")
    }


_OWN_NAME_OF_TYPE, _REFERENCE_OF_TYPE = _by_type(_OWN_NAME), _by_type(_REFERENCE)


def names_by_event(events: Events) -> dict[int, str]:
    """By event id."""
    names: dict[int, str] = {}
    admitted: dict[str, str] = {}
    for event in events.all:
        kind, name = event.event_type, None
        if read := _OWN_NAME_OF_TYPE.get(kind):
            name = read(attributes := attributes_of(event))
            if kind == _UPDATE_ADMITTED:
                admitted[attributes.request.meta.update_id] = name
            # An update that a reset carried over has its request only where it was admitted.
            elif kind == _UPDATE_ACCEPTED and not name:
                name = admitted.get(attributes.protocol_instance_id)
        elif read := _REFERENCE_OF_TYPE.get(kind):
            name = names.get(read(attributes_of(event)))
        if name:
            names[event.event_id] = name
    return names
