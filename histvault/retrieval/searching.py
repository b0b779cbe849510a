"""Turning what a reader asks for into conditions for the catalog, and cursors."""

import base64
import hashlib
from collections.abc import Collection
from typing import Annotated, Any, NamedTuple

import msgspec

from histvault.errors import BadInput, CatalogIncomplete
from histvault.filters.certainty import HAS_LISTING, fields_in
from histvault.filters.fields import (
    CLOSE_TIME,
    FIELDS,
    IS_ARCHIVED,
    IS_NOT_ERASED,
    NEWEST_FIRST,
    STATE,
    in_namespaces,
    newer_than,
)
from histvault.filters.names import FROM_THE_LISTING, Names
from histvault.filters.tree import Compare, Field, Filter, Not, Order, all_of, is_in
from histvault.model.runs import ATTRIBUTE_TYPES
from histvault.model.times import parse_time_or_age
from histvault.storage.metadata import names_in
from histvault.storage.repository import Repository

_ENCODED_FIELDS = (FIELDS["failureMessages"], FIELDS["rootCause"])
_HAS_ENCODED_FAILURES = is_in(FIELDS["failuresEncoded"], True)


class Search(NamedTuple):
    """What a reader asks for."""

    query: str = ""
    # None is every namespace that the reader may see.
    namespaces: Collection[str] | None = None
    # Close times, each a time or an age such as "7d". `until` is exclusive.
    since: str | None = None
    until: str | None = None
    also: Filter | None = None


class Plan(NamedTuple):
    """A search as the catalog takes it: conditions, order and groups."""

    where: Filter
    order: tuple[Order, ...] = NEWEST_FIRST
    group_by: dict[str, Field] = {}


def unfilled_fields(repo: Repository, among: Collection[Field] | None = None) -> str:
    """The sentence that says which fields older records lack, or nothing."""
    newer = newer_than(repo.identity.record_version)
    names = sorted(name for field, name in newer.items() if among is None or field in among)
    names += [
        field.name
        for field in repo.settings.fields
        if field not in repo.identity.fields
        and (among is None or any(each.name == field.name for each in among))
    ]
    if not names:
        return ""
    return (
        f"Records that were made earlier lack {', '.join(names)}, so a filter would miss "
        "them. Run `histvault rebuild` to fill that in."
    )


async def names_of(repo: Repository, namespaces: Collection[str] | None) -> Names:
    """With the settings' own fields, even before a run has a value for one."""
    known = (await names_in(repo.catalog, namespaces)).attributes.values()
    own = [
        Field(each.name, kind, True)
        for each in repo.settings.fields
        for kind in ATTRIBUTE_TYPES
        if kind.lower() == each.type.lower()
    ]
    return Names([*own, *(field for fields in known for field in fields)])


async def plan_search(
    repo: Repository, search: Search, *, any_state: bool = False, exact: bool = False
) -> Plan:
    """Finds archived runs only, unless the filter names an archival state."""
    bounds = ((">=", search.since), ("<", search.until))
    times = [Compare(CLOSE_TIME, op, parse_time_or_age(text)) for op, text in bounds if text]  # type: ignore[arg-type]
    plan = Plan(all_of(in_namespaces(search.namespaces), search.also, *times))
    if search.query.strip():
        from histvault.filters.language import parse_query

        query = await parse_query(
            search.query, lambda: names_of(repo, search.namespaces), exact=exact
        )
        if lacking := unfilled_fields(repo, query.mentioned):
            raise CatalogIncomplete(lacking)
        any_state |= STATE in query.mentioned
        order = {each.field: each for each in (*NEWEST_FIRST, *query.order)}
        fields = dict.fromkeys(each.field for each in (*query.order, *NEWEST_FIRST))
        plan = Plan(
            all_of(plan.where, query.where), tuple(map(order.__getitem__, fields)), query.group_by
        )
    state = IS_NOT_ERASED if any_state else IS_ARCHIVED
    return plan._replace(where=all_of(state, plan.where))


async def caveats(repo: Repository, search: Search) -> list[str]:
    """A sentence for each kind of run that a filter cannot judge. The search must be allowed."""
    if not search.query.strip():
        return []
    where, sentences = (await plan_search(repo, search)).where, []
    for blind, lacking, why in (
        (_ENCODED_FIELDS, _HAS_ENCODED_FAILURES, "a codec has encoded their failure messages"),
        (FROM_THE_LISTING, Not(HAS_LISTING), "they were archived without Temporal's listing"),
    ):
        # Those that meet the rest of the filter.
        rest = [p for p in all_of(where).parts if not any(f in blind for f, _ in fields_in(p))]
        if len(rest) < len(all_of(where).parts) and (
            runs := await repo.catalog.count(all_of(*rest, lacking))
        ):
            sentences.append(
                f"{runs:,} run{'s' * (runs != 1)} could not be searched, because {why}."
            )
    return sentences


def _fingerprint(order: tuple[Order, ...]) -> str:
    return hashlib.sha256(repr(order).encode()).hexdigest()[:8]


def write_cursor(plan: Plan, after: list[Any]) -> str:
    encoded = msgspec.json.encode([_fingerprint(plan.order), after])
    return base64.urlsafe_b64encode(encoded).decode().rstrip("=")


_Sortable = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | float | str | None


def read_cursor(plan: Plan, cursor: str) -> list[Any]:
    try:
        decoded = base64.urlsafe_b64decode(cursor + "==")
        fingerprint, after = msgspec.json.decode(decoded, type=tuple[str, list[_Sortable]])
    except (ValueError, msgspec.DecodeError):
        fingerprint, after = "", []
    if fingerprint != _fingerprint(plan.order) or len(after) != len(plan.order):
        raise BadInput("The cursor does not belong to this search. Start again without it.")
    return after
