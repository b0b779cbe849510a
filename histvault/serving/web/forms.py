"""What the page's forms ask for, and the search that it stands for."""

import re
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Query

from histvault.errors import BadInput, suggest
from histvault.filters import fields
from histvault.filters.tree import Compare, Filter, Or, all_of, is_in
from histvault.model.runs import Status
from histvault.model.times import parse_time_or_age, rfc3339
from histvault.retrieval.archive import Archive
from histvault.retrieval.searching import Search
from histvault.serving.api import Searching


class Chip(NamedTuple):
    """A condition that one click switches on or off."""

    label: str
    condition: Filter


_STATUSES = {
    "failed": Status.FAILED,
    "timed-out": Status.TIMED_OUT,
    "terminated": Status.TERMINATED,
}
UNARCHIVED = "unarchived"
CHIPS = {
    **{
        name: Chip(name.replace("-", " ").capitalize(), is_in(fields.STATUS, status))
        for name, status in _STATUSES.items()
    },
    "sla": Chip("SLA breached", is_in(fields.FIELDS["slaBreached"], True)),
    "retried": Chip("Retried an activity", Compare(fields.FIELDS["activityRetries"], ">", 0)),
    UNARCHIVED: Chip("Not archived", all_of()),
}
_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Form:
    """The fields as they were typed, so that the page can show them again."""

    query: str
    namespaces: list[str]
    since: str
    until: str
    chips: list[str]

    def parameters(self, **changes: Any) -> dict[str, Any]:
        kept = {"query": self.query, "namespace": self.namespaces, "chip": self.chips}
        return kept | {"since": self.since, "until": self.until} | changes

    def toggled(self, chip: str) -> "Form":
        chips = [each for each in CHIPS if (each in self.chips) != (each == chip)]
        return replace(self, chips=chips)

    def period(self) -> tuple[datetime | None, datetime | None]:
        """A date in the second field means through that day. Raises BadInput."""
        since, until = (parse_time_or_age(t) if t else None for t in (self.since, self.until))
        if until and re.fullmatch(r"\d{4}-?\d\d-?\d\d", self.until):
            until = until + _DAY if until.date() < datetime.max.date() else None  # noqa: DTZ901
        if since and until and since >= until:
            raise BadInput(f"The period from {self.since} to {self.until} ends before it begins.")
        return since, until

    def search(self, query: str) -> Search:
        for name in (name for name in self.chips if name not in CHIPS):
            raise BadInput(f"There is no quick filter named {name[:100]!r}.")
        statuses = tuple(CHIPS[name].condition for name in self.chips if name in _STATUSES)
        others = (CHIPS[name].condition for name in self.chips if name not in _STATUSES)
        # A run has one status, so two of those chips mean either.
        either = Or(statuses) if len(statuses) > 1 else all_of(*statuses)
        since, until = (rfc3339(time) if time else None for time in self.period())
        return Search(query, self.namespaces or None, since, until, all_of(either, *others))


async def _form(search: Searching, chip: Annotated[list[str] | None, Query()] = None) -> Form:
    since, until = ((text or "").strip() for text in (search.since, search.until))
    return Form(
        search.query, list(dict.fromkeys(search.namespaces or ())), since, until, chip or []
    )


Asked = Annotated[Form, Depends(_form)]


async def scope_of(archive: Archive, form: Form) -> dict[str, Any]:
    """What the fields for namespace and period need, and the form's mistake, if it has one."""
    known = list(await archive.namespaces())
    scope: dict[str, Any] = {"form": form, "period": None, "error": None}
    scope["namespaces"] = list(dict.fromkeys([*known, *form.namespaces]))
    try:
        scope["period"] = form.period()
        for name in (name for name in form.namespaces if name not in known):
            # One whose runs are all still waiting has records, and may have nothing else.
            if not (await archive.count(Search(namespaces=[name]), any_state=True)).count:
                raise BadInput(f"The archive has no namespace {name!r}.{suggest(name, known)}")
    except BadInput as error:
        scope["error"] = error
    return scope
