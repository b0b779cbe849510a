"""The little that histvault reads from payloads."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload, SearchAttributes

# A payload's `encoding` entry on the wire, with a value that no SDK's default converter writes.
_CODEC_ENCODING = re.compile(
    rb"\n\x08encoding\x12.(?!json/plain|json/protobuf|binary/(?:null|plain|protobuf))", re.DOTALL
)


def has_encoded_payloads(history: bytes) -> bool:
    return _CODEC_ENCODING.search(history) is not None


def plain_json(payload: Payload) -> Any:
    """The payload's value, or None unless it is plain JSON."""
    if payload.metadata.get("encoding", b"json/plain") != b"json/plain":
        return None
    try:
        return msgspec.json.decode(payload.data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def payload_text(payload: Payload, max_characters: int) -> str:
    encoding = payload.metadata.get("encoding", b"json/plain").decode(errors="replace")
    if encoding == "binary/null":
        return "null"
    if not encoding.startswith("json/"):
        return f"[{encoding}, {len(payload.data):,} bytes]"
    text = payload.data.decode(errors="replace")
    rest = len(text) - max_characters
    return f"{text[:max_characters]}[... cut: {rest:,} more characters]" if rest > 0 else text


def payloads_in(message: Message, *, with_search_attributes: bool = False) -> list[Payload]:
    """Codecs never see search attributes, so those are left out by default."""
    found, unvisited = [], [message]
    while unvisited:
        current = unvisited.pop()
        if isinstance(current, Payload):
            found.append(current)
        elif with_search_attributes or not isinstance(current, SearchAttributes):
            for field, value in current.ListFields():
                if field.message_type:
                    items = [value] if isinstance(value, Message) else value
                    items = items.values() if isinstance(items, Mapping) else items
                    unvisited += [item for item in items if isinstance(item, Message)]
    return found
