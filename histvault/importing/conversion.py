"""From any of the JSON dialects in which histories are saved, to protobuf."""

import base64
import json
import re
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec
from google.protobuf import json_format
from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp
from temporalio.api.history.v1 import History

from histvault.errors import BadInput

_PAYLOAD, _PAYLOADS = "temporal.api.common.v1.Payload", "temporal.api.common.v1.Payloads"
_PAYLOAD_FIELDS = {"metadata", "data", "externalPayloads", "external_payloads"}
_MAX_DEPTH = 200
# Numbers were read as decimals, so they are written back digit for digit.
_encode = msgspec.json.Encoder(decimal_format="number").encode


def _letters(name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "", name).lower()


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


def _unbase64(text: object) -> bytes | None:
    try:
        return base64.b64decode(text, validate=True) if isinstance(text, str) else None
    except ValueError:
        return None


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _is_json(data: bytes) -> bool:
    """With NaN and Infinity, which the Python SDK writes."""
    try:
        json.loads(data.decode(), parse_int=str)
    except ValueError:
        return False
    return True


class Converter:
    """A converter of one JSON history to protobuf, which remembers what it had to change."""

    def __init__(self) -> None:
        # What today's schema cannot hold.
        self.dropped: set[str] = set()
        self.re_encoded_payloads = 0

    def history(self, events: list[Any]) -> History:
        if not events or not all(isinstance(event, dict) for event in events):
            raise BadInput("it holds no history events")
        first = events[0]
        if "attributes" in first or "classification" in first:
            raise BadInput("it is the Web UI's display model, not a history. Use the UI's Download")
        if (
            any("taskList" in value for value in first.values() if isinstance(value, dict))
            or "timestamp" in first
        ):
            raise BadInput("it is in Cadence's format, not Temporal's")
        history = History()
        try:
            fields = self._message({"events": events}, History.DESCRIPTOR, 0)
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
        if schema.full_name == _PAYLOAD:
            return self._payload(value)
        if schema.full_name == _PAYLOADS and isinstance(value, list):
            value = {"payloads": value}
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
        if (
            field.message_type
            and field.message_type.GetOptions().map_entry
            and isinstance(value, dict)
        ):
            inner = field.message_type.fields_by_name["value"]
            return {key: self._one(item, inner, depth) for key, item in value.items()}
        is_payloads = field.message_type and field.message_type.full_name == _PAYLOADS
        if isinstance(value, list) and not is_payloads:
            return [self._one(item, field, depth) for item in value]
        return self._one(value, field, depth)

    def _one(self, value: Any, field: Any, depth: int) -> Any:
        if field.message_type:
            return self._message(value, field.message_type, depth)
        if field.enum_type and isinstance(value, str):
            if (number := _values_of(field.enum_type).get(_letters(value))) is None:
                if field.name == "event_type":
                    raise BadInput(
                        f"it has the event type {value!r}, which this histvault does not know"
                    )
                self.dropped.add(f"{field.containing_type.name}.{field.json_name} = {value}")
            return number or 0
        return float(value) if isinstance(value, Decimal) else value

    def _payload(self, value: Any) -> dict[str, Any]:
        """It is saved as on the wire, decoded within its envelope, or as a bare value."""
        metadata = value.get("metadata") if isinstance(value, dict) else None
        if not (isinstance(metadata, dict) and value.keys() <= _PAYLOAD_FIELDS):
            if (
                isinstance(value, dict)
                and value.keys() <= _PAYLOAD_FIELDS
                and _unbase64(value.get("data", "")) is not None
            ):
                return value
            self.re_encoded_payloads += 1
            encoding, bare = (
                (b"binary/null", b"") if value is None else (b"json/plain", _encode(value))
            )
            return {"metadata": {"encoding": _base64(encoding)}, "data": _base64(bare)}
        is_raw = (raw := _unbase64(metadata.get("encoding", ""))) is not None and raw.isascii()
        if not is_raw:
            metadata = {name: _base64(str(text).encode()) for name, text in metadata.items()}
        encoding = _unbase64(metadata.get("encoding", "")) or b""
        saved = value.get("data")
        data = b"" if saved is None else _unbase64(saved)
        # In a decoded file a JSON string can look like base64 by chance, and is not.
        if (
            saved is not None
            and encoding.startswith(b"json/")
            and not (is_raw and data is not None and (not data or _is_json(data)))
        ):
            self.re_encoded_payloads += 1
            data = _encode(saved)
        if data is None:
            raise BadInput(
                f"a payload of encoding {encoding.decode(errors='replace')} was decoded, "
                "and its bytes cannot be restored"
            )
        return {**value, "metadata": metadata, "data": _base64(data)}


def _well_known(value: Any, schema: Any) -> Any:
    """Some SDKs save times and durations as seconds and nanoseconds."""
    if schema.name not in ("Timestamp", "Duration") or not isinstance(value, dict):
        return value
    return json_format.MessageToDict(
        (Timestamp if schema.name == "Timestamp" else Duration)(
            seconds=int(value.get("seconds", 0)), nanos=int(value.get("nanos", 0))
        )
    )
