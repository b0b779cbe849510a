"""The names that a filter can use, and the fields they stand for."""

from collections.abc import Iterable

from histvault.errors import BadInput, suggest
from histvault.filters.fields import FIELDS, MARKED
from histvault.filters.tree import Field
from histvault.model.listing import LISTED_TYPES
from histvault.model.runs import AttributeType, Json

TEMPORALS = {mark.name: field for field, mark in MARKED if mark.is_temporals}
# A search attribute of the same name wins over these; the record's own path then still works.
OURS = {mark.name: field for field, mark in MARKED if mark.name and not mark.is_temporals}


def _attributes(kind: AttributeType, names: str) -> list[Field]:
    return [Field(name, kind, True) for name in names.split()]


# No event carries these, so a run has them only if Temporal's listing was kept with it.
FROM_THE_LISTING = [
    Field(name, kind, True) for name, kind in LISTED_TYPES.items() if "ExternalPayload" not in name
]
# Every namespace has these, whether or not a run has a value for them.
_BUILT_IN = [
    *FROM_THE_LISTING,
    *_attributes("KeywordList", "TemporalChangeVersion"),
    *_attributes("Keyword", "TemporalScheduledById TemporalNamespaceDivision"),
    *_attributes("Keyword", "BatcherNamespace BatcherUser"),
    *_attributes("Datetime", "TemporalScheduledStartTime"),
    *_attributes("Bool", "TemporalSchedulePaused"),
    *_attributes("Int", "TemporalExternalPayloadCount TemporalExternalPayloadSizeBytes"),
]
_PREFIX = "Temporal"
# The first is native archival's name.
_ALIASES = {"WorkflowTypeName": "WorkflowType", "ScheduleId": "WorkflowId"}


class SearchField(Json):
    """A name that filters can use, as it is shown to readers."""

    name: str
    types: list[AttributeType]
    is_search_attribute: bool


class Names:
    """The names that a filter can use in some namespaces."""

    def __init__(self, attributes: Iterable[Field] = ()) -> None:
        # A name has several fields when its type differs between namespaces.
        self.attributes: dict[str, list[Field]] = {}
        for field in sorted({*attributes, *_BUILT_IN}):
            if field.name not in TEMPORALS:
                self.attributes.setdefault(field.name, []).append(field)

    def all(self) -> dict[str, list[Field]]:
        return {name: [field] for name, field in (TEMPORALS | OURS).items()} | self.attributes

    def described(self) -> list[SearchField]:
        return [
            SearchField(name, [field.type for field in fields], fields[0].is_attribute)
            for name, fields in self.all().items()
        ]

    def resolve(self, name: str) -> list[Field]:
        bare = name.removeprefix(_PREFIX)
        for each in (name, _ALIASES.get(bare, bare), _PREFIX + name):
            if each in self.attributes:
                return self.attributes[each]
            if field := TEMPORALS.get(each) or OURS.get(each) or FIELDS.get(each):
                return [field]
        if bare == "StateTransitionCount":
            raise BadInput(
                f"{name} counts Temporal's own writes, and is not kept. Use HistoryLength."
            )
        hint = suggest(name[:100], self.all()) or " `histvault fields` lists the names."
        raise BadInput(f"no field or search attribute is named {name[:100]!r}.{hint}")
