"""The histories in a file, whatever its format."""

import gzip
import io
import json
import re
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple, cast

import msgspec
import zstandard
from google.protobuf.message import DecodeError
from more_itertools import split_before

from histvault.errors import BadInput, Damaged, NewerFormat
from histvault.importing.conversion import Converter
from histvault.importing.payloads import Form
from histvault.importing.sources import MAX_FILE_BYTES, File
from histvault.model.runs import RunKey
from histvault.storage.packs.format import MAGIC, Entry
from histvault.storage.packs.reader import Pack, PackRef
from histvault.storage.stores import Store
from histvault.temporal.wire import field_offsets, read_varint

_CHUNK_BYTES = 8 * 1024 * 1024
_MAX_JSON_VALUES = 20_000_000
_SMALL_BYTES = 64 * 1024 * 1024
_FIRST_FIELD_TAG, _ACTIVITY_TAG = 0x0A, 0x12
# The first event's tag and length, and then the tag of its id.
_BINARY_HISTORY = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\x08")
_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=msgspec.Raw)
_SPACE = re.compile(r"\s+")
_CLOUD_EXPORT = re.compile(r"temporal-workflow-history/export/([^/]+)/")


class Found(NamedTuple):
    """A history that a file holds."""

    history: bytes
    converter: Converter | None = None
    # What the file says of its run, apart from the history.
    namespace: str = ""
    workflow_id: str = ""
    run_id: str = ""
    # From a pack, with the facts that no event carries.
    entry: Entry | None = None
    # Temporal Cloud's newer export files also hold standalone activities.
    is_activity: bool = False


def ids_in(about: dict[str, Any]) -> RunKey:
    """The namespace, workflow id and run id that a JSON object names, or else empty."""
    ids = [str(about.get(name) or "") for name in ("namespace", "workflowId", "runId")]
    if any(each.encode(errors="replace").decode() != each for each in ids):
        raise BadInput("an id in it is not valid Unicode")
    return RunKey(*ids)


def load_json(data: bytes) -> Any:
    """Several values in a row, as in JSON Lines, are read as a list."""
    # Each takes far more memory than its text does.
    if sum(map(data.count, (b",", b"{", b"["))) > _MAX_JSON_VALUES:
        raise BadInput(f"it has more than the limit of {_MAX_JSON_VALUES:,} JSON values")
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass").strip()
        values, end = list[Any](), 0
        while not values or end < len(text):
            value, end = _DECODER.raw_decode(text, end)
            values.append(value)
            end = space.end() if (space := _SPACE.match(text, end)) else end
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise BadInput(
            f"it is not JSON, a binary history, a Temporal Cloud export file or a pack: {error}"
        ) from None
    return values[0] if len(values) == 1 else values


async def histories_in(file: File, form: Form | None = None) -> AsyncIterator[Found | BadInput]:
    """Raises BadInput where the file cannot be read on; one bad history is yielded as such."""
    start = await file.parts[0](0, _CHUNK_BYTES)
    if _is_cloud_export(start):
        found = _exported(file, start, _CHUNK_BYTES)
    else:
        parts = [start] if len(start) == file.size else await file.read()
        data = _gunzipped(parts[0])
        if not _is_cloud_export(data):
            for each in _in_whole_file(file.path, [data, *parts[1:]], form):
                yield each
            return
        found = _exported(file, data, file.size)
    async for each in found:
        yield each


def _in_whole_file(path: str, parts: list[bytes], form: Form | None) -> Iterable[Found | BadInput]:
    data = parts[0]
    if data.startswith(zstandard.FRAME_HEADER):
        return _packed(path, data)
    if not _BINARY_HISTORY.match(data):
        return _converted(parts, form)
    try:
        field_offsets(data)
    except DecodeError:
        raise BadInput("it is a binary history that is cut short or damaged") from None
    return [Found(data)]


def _packed(path: str, data: bytes) -> Iterator[Found | BadInput]:
    if not data.endswith(MAGIC):
        raise BadInput("it is zstd, but not a whole pack. Import what `zstd -d` makes of it")
    try:
        # It is in no store, and is never read again.
        pack = Pack(PackRef(cast(Store, None), path, len(data)), data)
        pack.require_understood()
    except (Damaged, NewerFormat) as error:
        raise BadInput(str(error)) from None
    for key, entry, history in zip(pack.keys, pack.envelope.runs, pack.histories(), strict=True):
        if history is None:
            yield BadInput(f"the {key} is damaged in it")
        else:
            yield Found(history, None, *key, entry)


def _history_in_item(data: bytes, position: int) -> tuple[int, int]:
    """Where the history of an export's item starts and ends, which may be beyond `data`."""
    item_length, item_start = read_varint(data, position + 1)
    if data[position] == _ACTIVITY_TAG:
        return item_start, item_start + item_length
    length, start = read_varint(data, item_start + 1)
    are_first_fields = data[position] == data[item_start] == _FIRST_FIELD_TAG
    if not are_first_fields or item_start + item_length != start + length:
        raise BadInput("an item in it is not a history, so the rest was not read")
    return start, start + length


def _is_cloud_export(data: bytes) -> bool:
    try:
        _history_in_item(data, 0)
    except (BadInput, DecodeError):
        return False
    return True


async def _exported(file: File, data: bytes, read_bytes: int) -> AsyncIterator[Found | BadInput]:
    """The histories in `data` and in the rest of the file, which is read a chunk at a time."""
    namespace = named[1] if (named := _CLOUD_EXPORT.search(file.path)) else ""
    while True:
        used = 0
        # The chunk usually ends within an item.
        with suppress(DecodeError):
            while True:
                start, end = _history_in_item(data, used)
                if end > len(data):
                    break
                yield Found(
                    data[start:end], namespace=namespace, is_activity=data[used] == _ACTIVITY_TAG
                )
                used = end
        data = data[used:]
        if read_bytes >= file.size or len(data) > MAX_FILE_BYTES:
            break
        data += await file.parts[0](read_bytes, _CHUNK_BYTES)
        read_bytes += _CHUNK_BYTES
    if data:
        raise BadInput("it is cut short or damaged, so only the runs before that were read")


def _converted(parts: list[bytes], form: Form | None) -> Iterator[Found | BadInput]:
    if not parts[0] or parts[0].isspace():
        raise BadInput("it is empty")
    for events, about in _event_lists(list(map(load_json, parts))):
        converter = Converter(form)
        try:
            history = converter.history(events).SerializeToString()
        except BadInput as error:
            yield error
        else:
            yield Found(history, converter, *ids_in(about))


def _gunzipped(data: bytes) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        with gzip.open(io.BytesIO(data)) as file:
            if len(start := file.read(_SMALL_BYTES)) < _SMALL_BYTES:
                return start
            # Seeking keeps nothing, so a file over the limit is refused before it fills memory.
            if file.seek(MAX_FILE_BYTES + 1) > MAX_FILE_BYTES:
                raise BadInput("its gzip holds more than the limit of 1 GiB")
        return gzip.decompress(data)
    except EOFError:
        raise BadInput("its gzip is cut short") from None
    except (zlib.error, OSError) as error:
        raise BadInput(f"its gzip is damaged: {error}") from None


def _events_of(value: Any) -> list[Any] | None:
    value = value.get("history", value) if isinstance(value, dict) else value
    events = value.get("events") if isinstance(value, dict) else value
    return events if isinstance(events, list) else None


def _is_first(event: Any) -> bool:
    return isinstance(event, dict) and str(event.get("eventId", event.get("event_id"))) == "1"


def _event_lists(documents: list[Any]) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Each history's events, with what the file says about its run."""
    first = documents[0]
    if isinstance(first, dict) and isinstance(first.get("header"), dict):
        if not all(
            isinstance(part, dict) and isinstance(part.get("body"), list) for part in documents
        ):
            raise BadInput("a part of this archived history has no body")
        batches = (_events_of(batch) or [] for part in documents for batch in part["body"])
        yield [event for batch in batches for event in batch], first["header"]
    elif isinstance(first, list) and first and all(_events_of(item) for item in first):
        # A batch that does not begin a history goes on with the one before, as in native archival.
        histories: list[tuple[list[Any], dict[str, Any]]] = []
        for item in first:
            events = _events_of(item) or []
            if any(map(_is_first, events)) or not histories:
                histories.append(([], item if isinstance(item, dict) else {}))
            histories[-1][0].extend(events)
        yield from histories
    elif (listed := _events_of(first)) is not None:
        # The lines of several histories can follow each other.
        are_joined = isinstance(first, list) and listed and _is_first(listed[0])
        for events in split_before(listed, _is_first) if are_joined else [listed]:
            yield events, first if isinstance(first, dict) else {}
    else:
        raise BadInput("it is JSON, but holds no list of history events")
