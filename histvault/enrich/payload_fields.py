"""The values from payloads that the settings let into a record, as `[[fields]]`."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
from temporalio.api.common.v1 import Payload

from histvault.enrich.events import Events
from histvault.enrich.payloads import final_memo
from histvault.errors import BadInput, suggest
from histvault.filters.fields import FIELDS, MARKED
from histvault.model.listing import LISTED_TYPES
from histvault.model.runs import ATTRIBUTE_TYPES, AttributeType
from histvault.model.times import parse_time, rfc3339
from histvault.settings import FieldSettings

MAX_FIELDS = 50
_SOURCES = ("input", "result", "memo")
_TAKEN = {name.lower() for name in (*FIELDS, *LISTED_TYPES, *(mark.name for _, mark in MARKED))}
_TYPE_OF_LETTERS = {kind.lower(): kind for kind in ATTRIBUTE_TYPES}


class PayloadField(NamedTuple):
    """One `[[fields]]` table, checked."""

    name: str
    type: AttributeType
    # A compiled JMESPath.
    path: Any


@cache
def compile_fields(tables: tuple[FieldSettings, ...]) -> tuple[PayloadField, ...]:
    """Raises BadInput, naming the field."""
    if len(tables) > MAX_FIELDS:
        raise BadInput(f"There are more than the limit of {MAX_FIELDS} [[fields]].")
    names = [table.name for table in tables]
    fields = []
    for table in tables:
        try:
            if names.count(table.name) > 1:
                raise BadInput("it is named twice.")
            fields.append(PayloadField(_name(table.name), _type(table.type), _path(table.path)))
        except BadInput as error:
            raise BadInput(f"In [[fields]] {table.name[:100]!r}: {error}") from None
    return tuple(fields)


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise BadInput("a name is a letter, then at most 99 letters, digits and underscores.")
    if name.lower() in _TAKEN or name.startswith("Temporal"):
        raise BadInput("filters already give that name another meaning.")
    return name


def _type(text: str) -> AttributeType:
    if kind := _TYPE_OF_LETTERS.get(text.lower().replace("_", "")):
        return kind
    hint = suggest(text, ATTRIBUTE_TYPES) or f" Use one of {', '.join(ATTRIBUTE_TYPES)}."
    raise BadInput(f"{text!r} is not a type.{hint}")


def _path(text: str) -> Any:
    import jmespath
    from jmespath.functions import Functions

    try:
        path = jmespath.compile(text)
    except (jmespath.exceptions.JMESPathError, RecursionError) as error:
        raise BadInput(f"its path is not a JMESPath: {error}") from None
    # The mistakes below would find nothing in any run, and say nothing.
    for function in re.findall(r"(\w+)\s*\(", re.sub(r"'[^']*'|`[^`]*`|\"[^\"]*\"", "", text)):
        if function not in Functions.FUNCTION_TABLE:
            raise BadInput(f"JMESPath has no function {function}().")
    if not re.search(rf"(?<![.\w])({'|'.join(_SOURCES)})\b", text):
        raise BadInput("its path must begin with input, result or memo.")
    if re.search(r"(?<![.\w])input\s*\.", text):
        raise BadInput("input is the list of arguments, so write input[0] for the first.")
    return path


def payload_values(
    events: Events, fields: Sequence[PayloadField]
) -> tuple[dict[str, tuple[AttributeType, Any]], list[str]]:
    """The values that were found, and the names of the fields whose value is of another type."""
    arguments = events.all[0].workflow_execution_started_event_attributes.input.payloads
    results = events.all[-1].workflow_execution_completed_event_attributes.result.payloads
    sources = {
        "input": list(map(_value_of, arguments)),
        "result": _value_of(results[0]) if results else None,
        "memo": {name: _value_of(payload) for name, payload in final_memo(events).items()},
    }
    values, misfits = {}, []
    for name, kind, path in fields:
        try:
            if (found := path.search(sources)) not in (None, []):
                values[name] = kind, _as_type(kind, found)
        # JMESPath's own errors are ValueErrors.
        except (BadInput, ValueError, TypeError, OverflowError, RecursionError):
            misfits.append(name)
    return values, misfits


def _value_of(payload: Payload) -> Any:
    if payload.metadata.get("encoding") not in (b"json/plain", b"json/protobuf"):
        return None
    try:
        return msgspec.json.decode(payload.data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def _as_type(kind: AttributeType, value: Any) -> Any:
    """Never an object, so that a path which stops short cannot copy a whole payload."""
    match kind, value:
        case "KeywordList", _:
            items = value if isinstance(value, list) else [value]
            return [_as_type("Keyword", item) for item in items if item is not None]
        case "Keyword" | "Text", str():
            return value
        case "Keyword" | "Text", int() | float():
            return msgspec.json.encode(value).decode()
        case "Bool", bool():
            return value
        case "Datetime", str():
            return rfc3339(parse_time(value))
        case _, bool():
            pass
        case "Int", int() | float() | str():
            whole = int(value)
            if (isinstance(value, str) or whole == value) and -(2**63) <= whole < 2**63:
                return whole
        case "Double", int() | float() | str() if math.isfinite(float(value)):
            return float(value)
    raise TypeError(f"it is not a {kind}")
