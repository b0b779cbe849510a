"""The fields of a record that can be searched, as `model.record` marks them."""

from collections.abc import Collection, Iterator
from datetime import UTC, date, datetime, time
from types import UnionType
from typing import Any, get_args

from histvault.filters.tree import And, Compare, Field, In, Not, Order, all_of, is_in
from histvault.model.record import WAITING_STATES, Archival, Record, Searchable, State
from histvault.model.runs import AttributeType, canonical_run_id

_TYPE_OF_ANNOTATION: dict[Any, AttributeType] = {
    int: "Int",
    float: "Double",
    bool: "Bool",
    datetime: "Datetime",
    list[str]: "KeywordList",
}


def _marked(struct: Any, prefix: str = "") -> Iterator[tuple[Field, Searchable]]:
    for name, path in zip(struct.__struct_fields__, struct.__struct_encode_fields__, strict=True):
        annotation = struct.__annotations__[name]
        if annotation is Archival:
            yield from _marked(Archival, f"{path}.")
        for mark in getattr(annotation, "__metadata__", ()):
            declared = annotation.__origin__
            held = get_args(declared)[0] if isinstance(declared, UnionType) else declared
            kind = "Text" if mark.is_text else _TYPE_OF_ANNOTATION.get(held, "Keyword")
            yield Field(prefix + path, kind), mark


MARKED = list(_marked(Record))
FIELDS = {field.name: field for field, _ in MARKED}

NAMESPACE = FIELDS["namespace"]
WORKFLOW_ID = FIELDS["workflowId"]
RUN_ID = FIELDS["runId"]
WORKFLOW_TYPE = FIELDS["workflowType"]
STATUS = FIELDS["status"]
CLOSE_TIME = FIELDS["closeTime"]
DURATION = FIELDS["durationNanos"]
STATE = FIELDS["archival.state"]
DUE_AT = FIELDS["archival.dueAt"]
ERROR = FIELDS["archival.error"]
LOST = FIELDS["archival.lost"]
STORE_ID = FIELDS["archival.storeId"]
STORAGE_PATH = FIELDS["archival.storagePath"]

IS_ARCHIVED = is_in(STATE, State.ARCHIVED)
IS_ERASED = is_in(STATE, State.ERASED)
IS_LOST = all_of(is_in(STATE, State.RETRY_EXHAUSTED), is_in(LOST, True))
# Runs that Temporal should still have, and that the archive has yet to get.
IS_AWAITED = all_of(is_in(STATE, *WAITING_STATES, State.RETRY_EXHAUSTED), Not(IS_LOST))
IS_NOT_ERASED = is_in(STATE, *(state for state in State if state is not State.ERASED))
# Follows any order that is asked for. It is total, so paging has no gap and no repeat.
NEWEST_FIRST = tuple(Order(field, True) for field in (CLOSE_TIME, RUN_ID, WORKFLOW_ID, NAMESPACE))


def in_namespaces(names: Collection[str] | None) -> In | None:
    return None if names is None else is_in(NAMESPACE, *names)


def select(
    namespaces: Collection[str] | None, workflow_id: str | None = None, run_id: str | None = None
) -> And:
    return all_of(
        in_namespaces(namespaces),
        is_in(WORKFLOW_ID, workflow_id) if workflow_id else None,
        is_in(RUN_ID, canonical_run_id(run_id)) if run_id else None,
    )


def closed_on(day: date) -> And:
    first, last = (datetime.combine(day, moment, UTC) for moment in (time.min, time.max))
    return all_of(Compare(CLOSE_TIME, ">=", first), Compare(CLOSE_TIME, "<=", last))


def newer_than(record_version: int) -> dict[Field, str]:
    """The fields that records of this version lack, with their names."""
    return {field: mark.name or field.name for field, mark in MARKED if mark.since > record_version}
