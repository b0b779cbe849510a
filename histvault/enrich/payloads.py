"""The little that histvault reads from payloads."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload, SearchAttributes

from histvault.enrich.bounds import shortened
from histvault.enrich.events import Events, event_type

# A payload's `encoding` entry on the wire, with a value that no SDK's default converter writes.
_CODEC_ENCODING = re.compile(
    rb"\n\x08encoding\x12.(?!json/plain|json/protobuf|binary/(?:null|plain|protobuf))", re.DOTALL
)
# How SDKs mark a reference to external storage, now and at first.
_REFERENCE_TYPE = b"temporal.api.sdk.v1.ExternalStorageReference"
_REFERENCE_ENCODING = b"json/external-storage-reference"
_PROPERTIES_MODIFIED = event_type("WORKFLOW_PROPERTIES_MODIFIED")


def has_encoded_payloads(history: bytes) -> bool:
    return _CODEC_ENCODING.search(history) is not None


def external_payloads(events: Events, *, are_encoded: bool) -> list[int]:
    """The size of each payload that lies in external storage, or 0 where it is not told."""
    # Looking at every payload is slow, so the bytes must give a reason first.
    if _REFERENCE_TYPE not in events.data and not (
        are_encoded and _REFERENCE_ENCODING in events.data
    ):
        return []
    sizes = []
    for payload in (each for event in events.all for each in payloads_in(event)):
        if payload.external_payloads:
            sizes += [each.size_bytes for each in payload.external_payloads]
        elif (
            payload.metadata.get("messageType") == _REFERENCE_TYPE
            or payload.metadata.get("encoding") == _REFERENCE_ENCODING
        ):
            sizes.append(0)
    return sizes


def final_memo(events: Events) -> dict[str, Payload]:
    """The start event's, after upserts."""
    memo = dict(events.all[0].workflow_execution_started_event_attributes.memo.fields)
    for event in events.by_type[_PROPERTIES_MODIFIED]:
        upserted = event.workflow_properties_modified_event_attributes.upserted_memo
        for name, payload in upserted.fields.items():
            memo[name] = payload
            # An upsert of null removes the entry.
            if payload.metadata.get("encoding") == b"binary/null" or payload.data in (b"", b"null"):
                del memo[name]
    return memo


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
    return shortened(payload.data.decode(errors="replace"), max_characters)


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
