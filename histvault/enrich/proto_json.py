"""Messages in protobuf's JSON form, as Go prints it. The library's own converter is slower."""

from base64 import b64encode
from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload

ShowPayload = Callable[[Payload], Any]
_Convert = Callable[[Any, ShowPayload | None], Any]


def as_json(message: Message, show: ShowPayload | None = None) -> Any:
    """Fields in the order of their declaration. `show` gives what stands for each payload."""
    if show and isinstance(message, Payload):
        return show(message)
    layout, is_in_order = _layout(message.DESCRIPTOR)
    present = message.ListFields()
    if not is_in_order:
        present = sorted(present, key=lambda each: each[0].index)
    fields = {}
    for field, value in present:
        name, convert = layout[field]
        fields[name] = convert(value, show) if convert else value
    return fields


@cache
def _layout(schema: Any) -> tuple[dict[Any, tuple[str, _Convert | None]], bool]:
    numbers = [field.number for field in schema.fields]
    layout = {field: (field.json_name, _converter(field)) for field in schema.fields}
    return layout, numbers == sorted(numbers)


def _converter(field: Any) -> _Convert | None:
    if field.message_type and field.message_type.GetOptions().map_entry:
        of_value = _of_one(field.message_type.fields_by_name["value"]) or (lambda value, _: value)
        return lambda items, show: {str(key): of_value(items[key], show) for key in sorted(items)}
    of_one = _of_one(field)
    # Older versions of protobuf have only the label, and newer ones only the property.
    if field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED:
        return lambda items, show: [of_one(each, show) if of_one else each for each in items]
    return of_one


def _of_one(field: Any) -> _Convert | None:
    if field.message_type:
        name = field.message_type.full_name
        if name in ("google.protobuf.Timestamp", "google.protobuf.Duration"):
            return lambda value, _: value.ToJsonString()
        if name.startswith("google.protobuf."):
            return lambda value, _: json_format.MessageToDict(value)
        return as_json
    if field.enum_type:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return lambda value, _: names.get(value, value)
    if field.cpp_type in (FieldDescriptor.CPPTYPE_INT64, FieldDescriptor.CPPTYPE_UINT64):
        return lambda value, _: str(value)
    if field.cpp_type in (FieldDescriptor.CPPTYPE_DOUBLE, FieldDescriptor.CPPTYPE_FLOAT):
        return lambda value, _: _number(field, value)
    if field.type == FieldDescriptor.TYPE_BYTES:
        return lambda value, _: b64encode(value).decode()
    return None


def _number(field: Any, value: float) -> Any:
    from google.protobuf.wrappers_pb2 import DoubleValue, FloatValue

    if value.is_integer():
        return int(value)
    # The library knows the shortest digits of a float, and the names of the infinities.
    wrapper = FloatValue if field.cpp_type == FieldDescriptor.CPPTYPE_FLOAT else DoubleValue
    return json_format.MessageToDict(wrapper(value=value))
