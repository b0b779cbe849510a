"""Filters for deciding what to delete, where a field that a record lacks is unknown, not empty.

A run that is waiting, or that could not be summarised, has only an outline of a record.
"""

from collections.abc import Iterator

from histvault.errors import BadInput
from histvault.filters import fields
from histvault.filters.fields import FIELDS
from histvault.filters.names import FROM_THE_LISTING
from histvault.filters.tree import And, Exists, Field, Filter, Not, Or, is_in
from histvault.model.record import Record
from histvault.settings import Settings

_KEY = (fields.NAMESPACE, fields.WORKFLOW_ID, fields.RUN_ID)
_OUTLINE = (
    fields.WORKFLOW_TYPE,
    fields.STATUS,
    fields.CLOSE_TIME,
    FIELDS["historyLength"],
    FIELDS["historySizeBytes"],
)
_FAILURE_REASON = FIELDS["archival.failureReason"]
_MESSAGES = (FIELDS["failureMessages"], FIELDS["rootCause"], _FAILURE_REASON)
HAS_LISTING = is_in(FIELDS["hasListing"], True)
IS_SUMMARISED = Exists(FIELDS["startTime"])


def certainly(where: Filter) -> Filter:
    """The runs that match, whatever their missing fields would say."""
    return _resolved(where, unknown_matches=False)


def possibly(where: Filter) -> Filter:
    return _resolved(where, unknown_matches=True)


def _resolved(where: Filter, *, unknown_matches: bool) -> Filter:
    if isinstance(where, Not):
        return Not(_resolved(where.part, unknown_matches=not unknown_matches))
    if isinstance(where, And | Or):
        return type(where)(
            tuple(_resolved(part, unknown_matches=unknown_matches) for part in where.parts)
        )
    field = where.field
    is_ours = (
        field.name.startswith("archival.") and not field.is_attribute and field != _FAILURE_REASON
    )
    if not unknown_matches or field in _KEY or is_ours:
        return where
    if field in FROM_THE_LISTING:
        return Or((where, Not(HAS_LISTING)))
    return Or((where, Not(Exists(field) if field in _OUTLINE else IS_SUMMARISED)))


def fields_in(where: Filter, *, is_negated: bool = False) -> Iterator[tuple[Field, bool]]:
    if isinstance(where, Not):
        yield from fields_in(where.part, is_negated=not is_negated)
    elif isinstance(where, And | Or):
        for part in where.parts:
            yield from fields_in(part, is_negated=is_negated)
    else:
        yield where.field, is_negated


def hangs_on_a_cut_field(where: Filter, record: Record) -> bool:
    """Whether the record may match only because part of a long field was left out of it."""
    return bool(record.truncated) and any(
        is_negated
        and ("searchAttributes" if field.is_attribute else field.name.removeprefix("archival."))
        in record.truncated
        for field, is_negated in fields_in(where)
    )


def require_indexed(where: Filter, settings: Settings) -> None:
    for field, _ in fields_in(where):
        setting = "index_search_attributes" if field.is_attribute else "index_failure_messages"
        if (field.is_attribute or field in _MESSAGES) and not getattr(settings, setting):
            raise BadInput(f"Records do not hold {field.name}, because {setting} is off.")
