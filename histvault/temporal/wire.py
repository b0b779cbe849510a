"""The little of protobuf's wire format that histvault handles without a schema."""

from array import array
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.timestamp_pb2 import Timestamp

from histvault.model.times import EPOCH

M = TypeVar("M", bound=Message)

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
MAX_DEPTH = 250


class Field(NamedTuple):
    """One field of a protobuf message, as it is on the wire."""

    number: int
    encoded: memoryview
    # Empty unless the field is length-delimited.
    content: memoryview


def to_datetime(timestamp: Timestamp) -> datetime:
    # Several times as fast as Timestamp.ToDatetime.
    return EPOCH + timedelta(0, timestamp.seconds, timestamp.nanos // 1000)


def set_time(timestamp: Timestamp, time: datetime) -> None:
    since = time - EPOCH
    timestamp.seconds, timestamp.nanos = (
        since.days * 86400 + since.seconds,
        since.microseconds * 1000,
    )


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError("a number is cut short")


def split_fields(message: bytes | memoryview) -> Iterator[Field]:
    """The top-level fields of a message, without copying or parsing them."""
    data, end = memoryview(message), 0
    while (start := end) < len(data):
        tag, end = read_varint(data, start)
        length = 0
        if tag & 7 == _VARINT:
            _, end = read_varint(data, end)
        elif tag & 7 == _DELIMITED:
            length, end = read_varint(data, end)
            end += length
        elif tag & 7 in (_FIXED64, _FIXED32):
            end += 8 if tag & 7 == _FIXED64 else 4
        else:
            raise DecodeError("a field has an unknown wire type")
        if end > len(data):
            raise DecodeError("a field is cut short")
        yield Field(tag >> 3, data[start:end], data[end - length : end])


def field_offsets(message: bytes) -> Sequence[int]:
    """Where each field of a message with only field 1 starts, and where the last one ends."""
    offsets, end, data = array("Q", [0]), 0, memoryview(message)
    # Written out for speed: a history has up to 50,000 of these.
    while end + 2 < len(message) and message[end] == 1 << 3 | _DELIMITED:
        if (length := message[end + 1]) < 0x80:
            end += 2 + length
        else:
            length, start = read_varint(data, end + 1)
            end = start + length
        offsets.append(end)
    if end != len(message):
        raise DecodeError("it is not a list of events")
    return offsets


def field_header(number: int, length: int) -> bytes:
    """What goes before `length` bytes to make them the field `number`, which is below 16."""
    header = bytearray([number << 3 | _DELIMITED])
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return bytes(header)


def parse(kind: type[M], data: bytes | memoryview) -> M:
    """Parse what Temporal accepts and Python's protobuf does not: bad UTF-8 and deep nesting.

    Bytes that are not UTF-8 become U+FFFD. Raises DecodeError for anything else.
    """
    try:
        return kind.FromString(data)  # type: ignore[arg-type]
    except DecodeError:
        message = kind()
        _merge_by_field(message, memoryview(data), depth=0)
        return message


def _merge_by_field(message: Message, data: memoryview, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise DecodeError(f"messages are nested more than {MAX_DEPTH} deep")
    for field in split_fields(data):
        try:
            message.MergeFrom(type(message).FromString(field.encoded))  # type: ignore[arg-type]
            continue
        except DecodeError:
            schema = message.DESCRIPTOR.fields_by_number.get(field.number)
            if not schema or (schema.message_type and schema.message_type.GetOptions().map_entry):
                raise
        target = getattr(message, schema.name)
        if schema.message_type:
            child = target.add() if hasattr(target, "add") else target
            _merge_by_field(child, field.content, depth + 1)
        elif isinstance(target, str):
            setattr(message, schema.name, str(field.content, errors="replace"))
        else:
            raise DecodeError(f"the field {schema.full_name} cannot be read")
