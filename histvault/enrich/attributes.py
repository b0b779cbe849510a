"""A run's search attributes at its close, with their types."""

from collections.abc import Mapping
from typing import Any

import msgspec
from temporalio.api.common.v1 import Payload

from histvault.enrich.events import Events, event_type
from histvault.enrich.payloads import plain_json
from histvault.errors import BadInput
from histvault.model.runs import ATTRIBUTE_TYPES, AttributeType, DeclaredAttribute
from histvault.model.times import parse_time

_UPSERT = event_type("UPSERT_WORKFLOW_SEARCH_ATTRIBUTES")
# SDKs and servers have written both "KeywordList" and "INDEXED_VALUE_TYPE_KEYWORD_LIST".
_TYPE_OF_LABEL: dict[bytes, AttributeType] = {
    label.encode(): kind
    for kind in ATTRIBUTE_TYPES
    for label in (kind, f"INDEXED_VALUE_TYPE_{kind.upper().replace('DLIST', 'D_LIST')}")
}
_TYPE_OF_FORM: dict[type, AttributeType] = {bool: "Bool", int: "Int", float: "Double"}


def final_payloads(events: Events) -> dict[str, Payload]:
    started = events.all[0].workflow_execution_started_event_attributes
    upserts = (
        e.upsert_workflow_search_attributes_event_attributes for e in events.by_type[_UPSERT]
    )
    payloads = {}
    sources: list[Any] = [started, *upserts]
    for source in sources:
        fields = source.search_attributes.indexed_fields
        for name in fields:
            payloads[name] = fields[name]
    return payloads


def needed_declarations(
    events: Events, declared: Mapping[str, DeclaredAttribute]
) -> dict[str, DeclaredAttribute]:
    """The part of a namespace's declarations that this history cannot be read without."""
    return {
        name: declared[name]
        for name, payload in final_payloads(events).items()
        if name in declared and (declared[name].name != name or "type" not in payload.metadata)
    }


def typed_attributes(
    events: Events, declared: Mapping[str, DeclaredAttribute]
) -> dict[str, tuple[AttributeType, Any]]:
    attributes = {}
    for name, payload in sorted(final_payloads(events).items()):
        value = plain_json(payload)
        if value is None or value == []:
            continue
        kind = _TYPE_OF_LABEL.get(payload.metadata.get("type", b""))
        if declaration := declared.get(name):
            name, kind = declaration.name, kind or declaration.type
        attributes[name] = typed(kind, value)
    return attributes


def typed(kind: AttributeType | None, value: Any) -> tuple[AttributeType, Any]:
    """A value that does not fit its type gets the type of its form, so it is always indexable."""
    # Older SDKs wrap every value in a list.
    if isinstance(value, list) and len(value) == 1 and kind not in (None, "KeywordList"):
        value = value[0]
    if isinstance(value, str):
        if kind == "KeywordList":
            return kind, [value]
        return ("Text" if kind == "Text" else _type_of_string(kind, value)), value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "KeywordList", value
    if type(value) is int and (kind == "Double" or not -(2**63) <= value < 2**63):
        return "Double", float(value)
    if type(value) in _TYPE_OF_FORM:
        return _TYPE_OF_FORM[type(value)], value
    return "Text", msgspec.json.encode(value).decode()


def _type_of_string(kind: AttributeType | None, value: str) -> AttributeType:
    if kind == "Datetime" or (kind is None and value[10:11] == "T"):
        try:
            parse_time(value)
        except BadInput:
            return "Keyword"
        return "Datetime"
    return "Keyword"
