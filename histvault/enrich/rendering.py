"""Events as JSON, the way the `temporal` CLI prints them."""

from datetime import datetime
from functools import cache
from typing import Any

from google.protobuf import json_format
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich import failures
from histvault.enrich.events import attributes_of, enum_name
from histvault.enrich.payloads import payload_text, payloads_in
from histvault.temporal.wire import to_datetime

_NAMED_TYPES = ("activity_type", "workflow_type")
_NAMES = ("signal_name", "marker_name", "timer_id", "operation", "reason")


def event_json(event: HistoryEvent) -> dict[str, Any]:
    return _as_go_prints(json_format.MessageToDict(event), event.DESCRIPTOR)


def readable_event(event: HistoryEvent, max_characters: int) -> dict[str, Any]:
    """With each payload as text, which keeps its numbers exactly as they were written."""
    copy = HistoryEvent()
    copy.CopyFrom(event)
    texts = []
    for payload in payloads_in(copy, with_search_attributes=True):
        texts.append(payload_text(payload, max_characters))
        # Stands in for the payload until the event is JSON, where bytes are base64.
        payload.Clear()
        payload.external_payloads.add(size_bytes=len(texts))

    def with_texts(value: Any) -> Any:
        if isinstance(value, list):
            return [with_texts(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {"externalPayloads"}:
            return texts[int(value["externalPayloads"][0]["sizeBytes"]) - 1]
        return {name: with_texts(item) for name, item in value.items()}

    fields: dict[str, Any] = with_texts(event_json(copy))
    return fields


def _as_go_prints(fields: dict[str, Any], schema: Any) -> dict[str, Any]:
    """Fields in the order of their declaration, maps by key, and 2 instead of 2.0."""
    layout, ordered = _layout(schema), {}
    for name in sorted(fields, key=layout.__getitem__):
        value, (_, child, is_map) = fields[name], layout[name]
        if is_map:
            value = {
                key: _as_go_prints(v, child) if child else v for key, v in sorted(value.items())
            }
        elif child and isinstance(value, list):
            value = [_as_go_prints(item, child) for item in value]
        elif child:
            value = _as_go_prints(value, child)
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        ordered[name] = value
    return ordered


@cache
def _layout(schema: Any) -> dict[str, tuple[int, Any, bool]]:
    layout = {}
    for field in schema.fields:
        child = field.message_type
        if is_map := bool(child and child.GetOptions().map_entry):
            child = child.fields_by_name["value"].message_type
        has_own_form = child and child.full_name.startswith("google.protobuf.")
        layout[field.json_name] = field.index, None if has_own_form else child, is_map
    return layout


def event_row(event: HistoryEvent) -> tuple[int, datetime, str, str]:
    """Id, time, type, and what the event is about."""
    attributes = attributes_of(event)
    about = next((getattr(attributes, n).name for n in _NAMED_TYPES if hasattr(attributes, n)), "")
    about = about or next((getattr(attributes, n) for n in _NAMES if hasattr(attributes, n)), "")
    if chain := failures.chain_of(failures.failure_in(event)):
        about = f"{failures.type_of(chain[-1])}: {failures.message_of(chain[-1])[:200]}"
    return (
        event.event_id,
        to_datetime(event.event_time),
        enum_name(EventType, event.event_type),
        about,
    )
