"""Events and payloads as people read them, and as the `temporal` CLI prints them."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any

import msgspec
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich import failures
from histvault.enrich.events import Events, attributes_of, event_type, type_name
from histvault.enrich.local_activities import LOCAL_MARKERS
from histvault.enrich.payloads import final_memo, payload_text
from histvault.enrich.proto_json import ShowPayload, as_json
from histvault.enrich.steps import failure_in_words, marker_name
from histvault.model.runs import Json
from histvault.temporal.wire import to_datetime

_NAMED_TYPES = ("activity_type", "workflow_type")
_NAMES = ("signal_name", "timer_id", "operation", "reason")
_MEMO_CHANGED = event_type("WORKFLOW_PROPERTIES_MODIFIED")
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\.")


class RunPayloads(Json):
    """What went into a run and came out of it."""

    # One for each argument.
    input: list[Any] = []
    result: list[Any] = []
    memo: dict[str, Any] = {}
    summary: Any = None
    details: Any = None


def event_json(event: HistoryEvent) -> dict[str, Any]:
    fields: dict[str, Any] = as_json(event)
    return fields


def readable_event(event: HistoryEvent, show: ShowPayload) -> dict[str, Any]:
    fields: dict[str, Any] = as_json(event, show)
    return fields


def payload_value(payload: Payload) -> Any:
    """Its JSON with every number as it was written, or else a few words that say what it is."""
    encoding = payload.metadata.get("encoding", b"json/plain")
    if encoding == b"binary/null":
        return msgspec.Raw(b"null")
    if encoding.startswith(b"json/"):
        try:
            text = _ESCAPES.sub(_as_letters, payload.data.decode())
            return msgspec.Raw(msgspec.json.format(text.encode(), indent=-1))
        except (ValueError, msgspec.DecodeError, RecursionError):
            pass
    return payload_text(payload, len(payload.data))


def _as_letters(found: re.Match[str]) -> str:
    if found[0][1] != "u":
        return found[0]
    letters: str = json.loads(f'"{found[0]}"')
    return json.dumps(letters, ensure_ascii=False)[1:-1] if letters.isprintable() else found[0]


def detailed_lines(event: HistoryEvent) -> list[str]:
    """A heading, and one line for each value and for each payload."""
    fields = readable_event(event, payload_value)
    lines = [f"--------------- [{event.event_id}] {type_name(event.event_type)} ---------------"]
    _add_lines(lines, fields, "")
    return lines


def _add_lines(lines: list[str], value: Any, path: str) -> None:
    if isinstance(value, dict):
        for name, inner in value.items():
            if name.endswith("EventAttributes") or (name == "payloads" and type(inner) is list):
                _add_lines(lines, inner, path)
            elif path or name not in ("eventId", "eventType"):
                _add_lines(lines, inner, f"{path}.{name}".lstrip("."))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            _add_lines(lines, inner, f"{path}[{index}]")
    else:
        lines.append(f"{path}: {value if isinstance(value, str) else json_text(value)}")


def json_text(value: Any, *, indented: bool = False) -> str:
    encoded = msgspec.json.encode(value)
    return (msgspec.json.format(encoded) if indented else encoded).decode()


def events_with_payloads(events: Events) -> Sequence[HistoryEvent]:
    """Those that `payloads_of` reads."""
    return [events.all[0], *events.by_type[_MEMO_CHANGED], *events.all[1:][-1:]]


def payloads_of(events: Events, show: ShowPayload = payload_value) -> RunPayloads:
    first, about = events.all[0], events.all[0].user_metadata
    completed = events.all[-1].workflow_execution_completed_event_attributes
    return RunPayloads(
        list(map(show, first.workflow_execution_started_event_attributes.input.payloads)),
        list(map(show, completed.result.payloads)),
        {name: show(payload) for name, payload in sorted(final_memo(events).items())},
        show(about.summary) if about.HasField("summary") else None,
        show(about.details) if about.HasField("details") else None,
    )


def labelled(payloads: RunPayloads) -> dict[str, Any]:
    """By their headings. A single argument or result stands without a list around it."""
    parts = {
        "Summary": payloads.summary,
        "Details": payloads.details,
        "Input": payloads.input[0] if len(payloads.input) == 1 else payloads.input or None,
        "Result": payloads.result[0] if len(payloads.result) == 1 else payloads.result or None,
        "Memo": payloads.memo or None,
    }
    return {label: value for label, value in parts.items() if value is not None}


def event_row(event: HistoryEvent) -> tuple[int, datetime, str, str]:
    """Id, time, type, and what the event is about."""
    attributes = attributes_of(event)
    has = _field_names(attributes and attributes.DESCRIPTOR)
    about = next((getattr(attributes, n).name for n in _NAMED_TYPES if n in has), "")
    about = about or next((getattr(attributes, n) for n in _NAMES if n in has), "")
    if "marker_name" in has:
        is_local = attributes.marker_name in LOCAL_MARKERS
        about = f"{'local activity ' * is_local}{marker_name(event)}"
    if "accepted_request" in has:
        about = attributes.accepted_request.input.name
    if (failure := failures.failure_in(event)) is not None:
        name = f"{about}: " * ("marker_name" in has)
        about = name + failure_in_words(failure)
    return event.event_id, to_datetime(event.event_time), type_name(event.event_type), about


@cache
def _field_names(schema: Any) -> frozenset[str]:
    """Asking a message for a field that it lacks is slow."""
    return frozenset(schema.fields_by_name if schema else ())
