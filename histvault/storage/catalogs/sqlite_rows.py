"""A record as SQLite holds it: columns of its own, and two parts that many runs share.

Runs of one workflow type have nearly the same *profile*, and those of one pack the same *place*.
Each is stored once, as JSON, and a filter on it reads that one row instead of all its runs.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from histvault.filters.fields import FIELDS
from histvault.filters.tree import Field
from histvault.model.listing import LISTED_TYPES
from histvault.model.record import Record
from histvault.model.times import EPOCH, MICROSECOND, to_micros

# The searchable fields that differ from run to run. Any other, also a later one, is shared.
COLUMNS = {
    FIELDS[path]: column
    for path, column in {
        "archival.state": "state",
        "namespace": "namespace",
        "workflowId": "workflow_id",
        "runId": "run_id",
        "status": "status",
        "workflowType": "workflow_type",
        "closeTime": "close_time",
        "startTime": "start_time",
        "executionTime": "execution_time",
        "archival.archivedAt": "archived_at",
        "archival.dueAt": "due_at",
        "durationMs": "duration_ms",
        "durationNanos": "duration_nanos",
        "historyLength": "history_length",
        "historySizeBytes": "history_size_bytes",
        "firstRunId": "first_run_id",
        "previousRunId": "previous_run_id",
        "nextRunId": "next_run_id",
        "parentWorkflowId": "parent_workflow_id",
        "parentRunId": "parent_run_id",
        "rootWorkflowId": "root_workflow_id",
        "rootRunId": "root_run_id",
    }.items()
}
_NUMBERS = {column: number for number, column in enumerate(COLUMNS.values())}
# These hold 0 where they would repeat the other.
_USUALLY = {"first_run_id": "run_id", "root_run_id": "run_id", "root_workflow_id": "workflow_id"}
_REPEATS = [(_NUMBERS[column], _NUMBERS[other]) for column, other in _USUALLY.items()]
_TIMES = [number for number, field in enumerate(COLUMNS) if field.type == "Datetime"]
_ARCHIVAL, _CHECKSUM = "archival.", "sha256:"
_PATHS = [(f.name.startswith(_ARCHIVAL), f.name.removeprefix(_ARCHIVAL)) for f in COLUMNS]
_DURATIONS = ("durationMs", "lastAttemptMs")
_POSITION = ("frameOffset", "frameLength", "offset", "length")
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_pack, _unpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode

# What `join` needs.
SELECTION = ", ".join(
    [
        *(f"(SELECT fields FROM shared WHERE id = runs.{part})" for part in ("profile", "place")),
        "runs.rest",
        *(f"runs.{column}" for column in COLUMNS.values()),
    ]
)
SELECTED = 3 + len(COLUMNS)


class Row(NamedTuple):
    """The parts of one record."""

    profile: bytes
    place: bytes
    # What is neither searchable nor shared.
    rest: bytes
    columns: list[Any]


def column_value(field: Field) -> str:
    column = COLUMNS[field]
    if column in _USUALLY:
        return f"(CASE {column} WHEN 0 THEN {_USUALLY[column]} ELSE {column} END)"
    return f"runs.{column}"


def has_terms(field: Field) -> bool:
    """Whether it is a search attribute of the run's own. Those that Temporal sets are shared."""
    return field.is_attribute and LISTED_TYPES.get(field.name) != field.type


def shared_part(field: Field) -> tuple[str, str]:
    """The column that refers to a shared field's part, and its JSON path there."""
    if field.is_attribute:
        return "profile", f"$.searchAttributes.{field.name}"
    part = "place" if field.name.startswith(_ARCHIVAL) else "profile"
    return part, f"$.{field.name.removeprefix(_ARCHIVAL)}"


def split(record: Record) -> Row:
    profile = msgspec.to_builtins(record, builtin_types=(datetime,))
    place = profile.pop("archival")
    columns = [(place if in_place else profile).pop(name, None) for in_place, name in _PATHS]
    for number in _TIMES:
        columns[number] = columns[number] and to_micros(columns[number])
    for number, other in _REPEATS:
        if columns[number] and columns[number] == columns[other]:
            columns[number] = 0
    position, checksum = place.pop("position", None), place.pop("checksum", "")
    attributes = profile.get("searchAttributes", {})
    names = list(profile.get("searchAttributeTypes", ()))
    rest = (
        position and list(position.values()),
        bytes.fromhex(checksum.removeprefix(_CHECKSUM)),
        [each.pop(name, None) for each in profile.get("activities", ()) for name in _DURATIONS],
        [None if name in LISTED_TYPES else attributes.pop(name) for name in names],
        profile.pop("children", None),
    )
    return Row(_encode(profile), _encode(place), _pack(rest), columns)


def join(selected: Sequence[Any]) -> Record:
    profile, place, columns = _decode(selected[0]), _decode(selected[1]), list(selected[3:SELECTED])
    position, checksum, durations, attributes, children = _unpack(selected[2])
    for number in _TIMES:
        if columns[number] is not None:
            columns[number] = EPOCH + columns[number] * MICROSECOND
    for number, other in _REPEATS:
        if columns[number] == 0:
            columns[number] = columns[other]
    for (in_place, name), value in zip(_PATHS, columns, strict=True):
        if value is not None:
            (place if in_place else profile)[name] = value
    place["position"] = position and dict(zip(_POSITION, position, strict=True))
    place["checksum"] = _CHECKSUM + checksum.hex() if checksum else ""
    for number, activity in enumerate(profile.get("activities", ())):
        activity[_DURATIONS[0]], activity[_DURATIONS[1]] = durations[2 * number : 2 * number + 2]
    shared = profile.get("searchAttributes", {})
    named = zip(profile.get("searchAttributeTypes", ()), attributes, strict=True)
    profile["searchAttributes"] = {name: shared.get(name, value) for name, value in named}
    profile.update(archival=place, children=children or [])
    return msgspec.convert(profile, Record)
