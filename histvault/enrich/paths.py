"""The path that a run took through its workflow's code, as far as replay can tell."""

from collections.abc import Iterable
from functools import cache

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich.events import Events, attributes_of, type_name
from histvault.enrich.payloads import plain_json
from histvault.enrich.steps import marker_name, updates_of

# In commands. A longer loop makes a path for each number of its rounds.
_LONGEST_LOOP = 200
_PATCHES = "TemporalChangeVersion"


def path_of(events: Events) -> list[str]:
    """The run's commands with their names, each loop folded into one round."""
    updates = {event.event_id: request.name for event, request, _ in updates_of(events)}
    return folded(
        f"{type_name(event.event_type)} {updates.get(event.event_id) or _name(event)}".rstrip()
        for event in events.all
        if event.event_id in updates or _is_command(event.event_type)
    )


def folded(items: Iterable[str]) -> list[str]:
    """Without what repeats the stretch just before it: ABBCABC is ABC."""
    kept: list[str] = []
    for item in items:
        kept.append(item)
        for length in range(1, min(len(kept) // 2, _LONGEST_LOOP) + 1):
            if kept[-1 - length] == item and kept[-length:] == kept[-2 * length : -length]:
                del kept[-length:]
                break
    return kept


@cache
def _is_command(kind: EventType.ValueType) -> bool:
    """Only what a worker asked for names the workflow task that asked."""
    return hasattr(attributes_of(HistoryEvent(event_type=kind)), "workflow_task_completed_event_id")


def _name(event: HistoryEvent) -> str:
    attributes = attributes_of(event)
    for field in ("activity_type", "workflow_type"):
        if hasattr(attributes, field):
            return str(getattr(attributes, field).name)
    if hasattr(attributes, "marker_name"):
        return marker_name(event)
    if hasattr(attributes, "operation"):
        return f"{attributes.service}/{attributes.operation}"
    if hasattr(attributes, "search_attributes"):
        # A codec hides a patch's marker, and never this attribute.
        changed = attributes.search_attributes.indexed_fields
        patches = plain_json(changed[_PATCHES]) if _PATCHES in changed else None
        return " ".join(sorted([*changed, *map(str, patches if isinstance(patches, list) else ())]))
    return str(getattr(attributes, "signal_name", ""))
