"""From any of the JSON dialects in which histories are saved, to protobuf."""

import re
from decimal import Decimal
from functools import cache, partial
from typing import Any

from google.protobuf import json_format
from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp
from temporalio.api.history.v1 import History, HistoryEvent

from histvault.errors import BadInput
from histvault.importing.payloads import Form, Payloads

_PAYLOAD, _PAYLOADS = "temporal.api.common.v1.Payload", "temporal.api.common.v1.Payloads"
_LISTED = "Payloads.payloads"
_DISPLAY_FIELDS = {
    *("attributes", "classification", "category", "id", "name", "timestamp", "details"),
    *("billableActions", "eventFullDetails", "eventSummary", "timeElapsedDisplay"),
    "timeStampDisplay",
}
_MAX_DEPTH = 200


def _letters(name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "", name).lower()


_ATTRIBUTES_OF_TYPE = {_letters(each.name): each.name for each in HistoryEvent.DESCRIPTOR.fields}


@cache
def _fields_of(schema: Any) -> dict[str, Any]:
    return {name: field for field in schema.fields for name in (field.name, field.json_name)}


@cache
def _values_of(enum: Any) -> dict[str, int]:
    """By the letters of each name, with and without the prefix that all of them share."""
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    names = (
        (name, value)
        for value in enum.values
        for name in (value.name, value.name.removeprefix(prefix))
    )
    return {_letters(name): value.number for name, value in names}


class Converter:
    """A converter of one JSON history to protobuf, which remembers what it had to change."""

    def __init__(self, form: Form | None = None) -> None:
        # What today's schema cannot hold.
        self.dropped: set[str] = set()
        self.payloads = Payloads(form)

    def history(self, events: list[Any]) -> History:
        if not events or not all(isinstance(event, dict) for event in events):
            raise BadInput("it holds no history events")
        first = events[0]
        if any("taskList" in value for value in first.values() if isinstance(value, dict)) or (
            "timestamp" in first and not first.keys() & {"eventTime", "event_time", "attributes"}
        ):
            raise BadInput("it is in Cadence's format, not Temporal's")
        self.payloads.is_beside_display = "attributes" in first
        events = list(map(_whole_event, events))
        history = History()
        try:
            fields = self._message({"events": events}, History.DESCRIPTOR, 0)
            self.payloads.restore()
            json_format.ParseDict(fields, history, max_recursion_depth=_MAX_DEPTH + 10)
        # Protobuf raises SystemError for half a surrogate pair.
        except (
            json_format.ParseError,
            RecursionError,
            SystemError,
            TypeError,
            ValueError,
        ) as error:
            raise BadInput(f"it is not a valid history: {str(error)[-300:]}") from None
        if history.events[0].event_id > history.events[-1].event_id:
            history.events.reverse()
        return history

    def _message(self, value: Any, schema: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise BadInput(f"it is nested more than {_MAX_DEPTH} deep")
        if schema.full_name.startswith("google.protobuf.") or not isinstance(value, dict):
            return _well_known(value, schema)
        fields, known = {}, _fields_of(schema)
        for name, item in value.items():
            if name not in known:
                if item not in (None, "", [], {}):
                    self.dropped.add(f"{schema.name}.{name}")
            elif item is not None:
                fields[known[name].json_name] = self._field(item, known[name], depth + 1)
        return fields

    def _field(self, value: Any, field: Any, depth: int) -> Any:
        place = f"{field.containing_type.name}.{field.json_name}"
        if (
            field.message_type
            and field.message_type.GetOptions().map_entry
            and isinstance(value, dict)
        ):
            inner = field.message_type.fields_by_name["value"]
            return {key: self._one(item, inner, place, depth) for key, item in value.items()}
        # Where one payload or one list of them is due, a list is its value.
        takes_list = field.message_type and field.message_type.full_name in (_PAYLOAD, _PAYLOADS)
        if isinstance(value, list) and (not takes_list or place == _LISTED):
            return [self._one(item, field, place, depth) for item in value]
        return self._one(value, field, place, depth)

    def _one(self, value: Any, field: Any, place: str, depth: int) -> Any:
        if schema := field.message_type:
            if schema.full_name == _PAYLOAD:
                return self.payloads.add(value, place)
            if schema.full_name == _PAYLOADS and isinstance(value, list):
                add = partial(self.payloads.add, place=_LISTED, in_shorthand=True)
                return {"payloads": list(map(add, value))}
            return self._message(value, schema, depth)
        if field.enum_type and isinstance(value, str):
            if (number := _values_of(field.enum_type).get(_letters(value))) is None:
                if field.name == "event_type":
                    raise BadInput(
                        f"it has the event type {value!r}, which this histvault does not know"
                    )
                self.dropped.add(f"{field.containing_type.name}.{field.json_name} = {value}")
            return number or 0
        return float(value) if isinstance(value, Decimal) else value


def _whole_event(event: dict[str, Any]) -> dict[str, Any]:
    """Without the fields that a UI adds for display, and with its attributes in their place."""
    if event.keys().isdisjoint(_DISPLAY_FIELDS):
        return event
    whole = {name: value for name, value in event.items() if name not in _DISPLAY_FIELDS}
    if any(
        _letters(name).endswith("eventattributes") and whole[name] is not None for name in whole
    ):
        return whole
    # Web v1 has one name for the attributes of every type.
    kind = _letters(str(event.get("eventType"))).removeprefix("eventtype")
    if isinstance(details := event.get("details"), dict):
        name = _ATTRIBUTES_OF_TYPE.get(f"{kind}eventattributes", "details")
        return whole | {name: {k: v for k, v in details.items() if k not in ("kvps", "eventId")}}
    if "attributes" in event or "classification" in event:
        raise BadInput("it is the Web UI's display model, not a history. Use the UI's Download")
    return whole


def _well_known(value: Any, schema: Any) -> Any:
    """Some SDKs save times and durations as seconds and nanoseconds, and Web v1 as seconds."""
    if schema.name not in ("Timestamp", "Duration") or not isinstance(value, dict):
        return value
    if value.keys() == {"duration"} and schema.name == "Duration":
        return f"{value['duration']}s"
    if unknown := value.keys() - {"seconds", "nanos"}:
        raise BadInput(f"a {schema.name} in it has the unknown field {min(unknown)[:100]!r}")
    return json_format.MessageToDict(
        (Timestamp if schema.name == "Timestamp" else Duration)(
            seconds=int(value.get("seconds", 0)), nanos=int(value.get("nanos", 0))
        )
    )
