"""The little that histvault reads from payloads."""

import re
from typing import Any

import msgspec
from temporalio.api.common.v1 import Payload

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
