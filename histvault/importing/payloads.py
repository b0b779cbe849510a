"""Restoring the payloads of a JSON history, which tools save in several forms.

- Raw: metadata and data in base64, as the CLI and the SDKs write them.
- Readable: metadata as text and data as its JSON value, from the UI.
- Decoded in place: metadata in base64 and data as its JSON value, from the UI.
- Bare: only the value, from the HTTP API and from older UIs.

One payload can fit two forms. The history's other payloads then decide, or else the user.
"""

import base64
import json
import re
from collections import defaultdict
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import msgspec

from histvault.errors import BadInput

Form = Literal["raw", "decoded"]

_FIELDS = {"metadata", "data", "externalPayloads", "external_payloads"}
_UI_HINT, _MESSAGE_TYPE = "encodingDecoded", "_protoMessageType"
_READABLE_ENCODING = re.compile(r"(json|binary)/[\w./+-]+")
# Numbers were read as decimals, so they are written back digit for digit.
_encode = msgspec.json.Encoder(decimal_format="number").encode


class _Look(Enum):
    """What one payload could be, by itself."""

    BARE = auto()
    READABLE = auto()
    # Raw in every form, as its data is not JSON.
    OPAQUE = auto()
    DECODED = auto()
    # Its data is the base64 of JSON: raw, or a decoded string that holds that base64.
    LIKELY_RAW = auto()
    # Its data is the base64 of something else: a decoded string, or raw and not really JSON.
    LIKELY_DECODED = auto()
    # It names no encoding, as in {} and {"data": "text"}: raw, or a bare value.
    UNLABELLED = auto()
    # It names, as text, an encoding of no SDK: readable, or a bare value.
    FOREIGN = auto()
    # Raw where the HTTP API writes only bare values.
    MISPLACED = auto()


class _Saved(NamedTuple):
    value: Any
    look: _Look
    # The kind of field. A tool treats all payloads in one kind alike.
    place: str
    restored: dict[str, Any]


class Payloads:
    """The payloads of one history, which are restored together."""

    def __init__(self, form: Form | None = None) -> None:
        self._form = form
        self._saved: list[_Saved] = []
        self._looks = defaultdict[str, set[_Look]](set)
        self.re_encoded = 0
        # The events have a UI's display fields, where it put the payloads that it decoded.
        self.is_beside_display = False

    def add(self, value: Any, place: str, *, in_shorthand: bool = False) -> dict[str, Any]:
        """The payload as protobuf's JSON, which is empty until `restore`."""
        look = _look_of(value)
        if in_shorthand and value != _NULL:
            is_raw = look in (_Look.OPAQUE, _Look.LIKELY_RAW)
            look = _Look.MISPLACED if is_raw else _Look.BARE
        self._saved.append(saved := _Saved(value, look, place, {}))
        self._looks[place].add(look)
        return saved.restored

    def restore(self) -> None:
        for value, look, place, restored in self._saved:
            if look is _Look.BARE or (
                look in (_Look.UNLABELLED, _Look.FOREIGN, _Look.MISPLACED)
                and self._is_bare(look, place)
            ):
                self.re_encoded += 1
                restored |= _from_bare(value)
            else:
                restored |= self._from_envelope(value, look, place)

    def _is_bare(self, look: _Look, place: str) -> bool:
        if self._form:
            return self._form == "decoded"
        if look is not _Look.MISPLACED:
            for looks in (self._looks[place], set().union(*self._looks.values())):
                if looks & {_Look.BARE, _Look.LIKELY_RAW, _Look.READABLE, _Look.DECODED}:
                    return _Look.BARE in looks
        raise _ambiguous(place, "a payload as on the wire, or a value with the same keys")

    def _is_decoded(self, look: _Look, place: str, is_hinted: bool) -> bool:
        if look not in (_Look.LIKELY_RAW, _Look.LIKELY_DECODED):
            return look in (_Look.DECODED, _Look.READABLE)
        if self._form:
            return self._form == "decoded"
        looks = self._looks[place]
        if _Look.DECODED in looks:
            return True
        # The UI has left its hint both on payloads that it decoded and on ones that it did not.
        is_doubtful = is_hinted and not self.is_beside_display
        if _Look.LIKELY_RAW in looks and (is_doubtful or _Look.LIKELY_DECODED in looks):
            raise _ambiguous(place, "base64, or a decoded string that looks like base64")
        return look is _Look.LIKELY_DECODED

    def _from_envelope(self, value: dict[str, Any], look: _Look, place: str) -> dict[str, Any]:
        metadata = {k: v for k, v in (value.get("metadata") or {}).items() if k != _UI_HINT}
        if look in (_Look.READABLE, _Look.FOREIGN):
            metadata = {name: _base64(str(text).encode()) for name, text in metadata.items()}
        encoding = _unbase64(metadata.get("encoding", "")) or b""
        saved = value.get("data")
        data = b"" if saved is None else _unbase64(saved)
        if (
            "data" in value
            and encoding.startswith(b"json/")
            and self._is_decoded(look, place, _UI_HINT in value["metadata"])
            # The UI leaves alone what JavaScript cannot parse.
            and not (data and _has_non_finite_number(data))
        ):
            self.re_encoded += 1
            data = _encode(saved)
        if data is None:
            raise BadInput(
                f"a payload of encoding {encoding.decode(errors='replace')} was decoded, "
                "and its bytes cannot be restored"
            )
        return {**value, "metadata": metadata, "data": _base64(data)}


def _ambiguous(place: str, readings: str) -> BadInput:
    return BadInput(
        f"a payload in {place} is ambiguous: it can be {readings}. Say which with "
        "`--payloads raw` or `--payloads decoded`, or save it with `temporal workflow show -o json`"
    )


def _look_of(value: Any) -> _Look:
    if not (isinstance(value, dict) and value.keys() <= _FIELDS):
        return _Look.BARE
    metadata, saved = value.get("metadata") or {}, value.get("data")
    if not isinstance(metadata, dict):
        return _Look.BARE
    label = metadata.get("encoding")
    if isinstance(label, str) and _READABLE_ENCODING.fullmatch(label):
        return _Look.READABLE
    fields = {name: _unbase64(text) for name, text in metadata.items() if name != _UI_HINT}
    encoding, data = fields.get("encoding") or b"", b"" if saved is None else _unbase64(saved)
    if None in fields.values() or not encoding.isascii():
        return _Look.FOREIGN if isinstance(label, str) and data is not None else _Look.BARE
    if not encoding:
        return _Look.BARE if data is None else _Look.UNLABELLED
    if not encoding.startswith(b"json/") or "data" not in value:
        return _Look.OPAQUE
    if saved is None or data is None:
        return _Look.DECODED
    # Protobuf's JSON leaves empty data out, so "" is likelier to be the empty string.
    return _Look.LIKELY_RAW if _is_json(data) else _Look.LIKELY_DECODED


def _from_bare(value: Any) -> dict[str, Any]:
    if value is None:
        return _NULL
    metadata = {"encoding": "json/plain"}
    if isinstance(value, dict) and isinstance(value.get(_MESSAGE_TYPE), str):
        value = dict(value)
        metadata = {"encoding": "json/protobuf", "messageType": value.pop(_MESSAGE_TYPE)}
    return {
        "metadata": {name: _base64(text.encode()) for name, text in metadata.items()},
        "data": _base64(_encode(value)),
    }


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


def _has_non_finite_number(data: bytes) -> bool:
    found: list[str] = []
    try:
        json.loads(data.decode(), parse_int=str, parse_constant=found.append)
    except ValueError:
        return False
    return bool(found)


_NULL = {"metadata": {"encoding": _base64(b"binary/null")}}
