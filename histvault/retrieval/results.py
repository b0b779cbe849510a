"""The answers to a search and to a count."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from histvault.filters.tree import Field
from histvault.model.record import Record
from histvault.model.runs import Json
from histvault.storage.catalogs.base import Tally

MAX_GROUPS = 10_000


class RunPage(Json):
    """One page of a search's records."""

    runs: list[Record]
    next_cursor: str | None
    # On the first page: sentences about runs that the filter could not judge.
    notes: list[str] = []


class Group(Json):
    """One group of a count, with the values that its runs share."""

    values: dict[str, Any]
    count: int


class Count(Json):
    """The number of runs that match a filter."""

    count: int
    # With GROUP BY, the largest first. A run counts once for each item of a list.
    groups: list[Group] | None = None
    truncated: bool = False
    # Sentences about runs that the filter could not judge, and groups that are left out.
    notes: list[str] = []


def grouped(
    total: int, group_by: Mapping[str, Field], tallies: Iterable[Tally], notes: list[str]
) -> Count:
    # A record leaves out its own flags when they are false.
    unset = [False if f.type == "Bool" and not f.is_attribute else None for f in group_by.values()]
    counts = Counter[tuple[Any, ...]]()
    for group, runs, _ in tallies:
        counts[
            tuple(u if value is None else value for value, u in zip(group, unset, strict=True))
        ] += runs
    largest = sorted(counts.items(), key=lambda each: (-each[1], repr(each[0])))[:MAX_GROUPS]
    groups = [Group(dict(zip(group_by, group, strict=True)), runs) for group, runs in largest]
    if is_cut := len(counts) > MAX_GROUPS:
        notes.append(f"Only the {MAX_GROUPS:,} largest of {len(counts):,} groups are given.")
    return Count(total, groups, is_cut, notes)
