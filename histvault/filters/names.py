"""The names that a filter can use, and the fields they stand for."""

from collections.abc import Iterable

from histvault.errors import BadInput, suggest
from histvault.filters.fields import FIELDS, MARKED
from histvault.filters.tree import Field
from histvault.model.runs import AttributeType, Json

TEMPORALS = {mark.name: field for field, mark in MARKED if mark.is_temporals}
# A search attribute of the same name wins over these; the record's own path then still works.
OURS = {mark.name: field for field, mark in MARKED if mark.name and not mark.is_temporals}
# Temporal keeps these in its index only. Matching nothing would be a wrong answer.
NOT_IN_HISTORY = {
    "StateTransitionCount": "HistoryLength",
    "BuildIds": "WorkerVersion",
    "BinaryChecksums": "WorkerVersion",
    "TemporalWorkerDeployment": "WorkerVersion",
    "TemporalWorkerDeploymentVersion": "WorkerVersion",
    "TemporalUsedWorkerDeploymentVersions": "WorkerVersion",
    "TemporalWorkflowVersioningBehavior": "WorkerVersion",
}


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
        for field in sorted(set(attributes)):
            if field.name not in TEMPORALS and field.name not in NOT_IN_HISTORY:
                self.attributes.setdefault(field.name, []).append(field)

    def all(self) -> dict[str, list[Field]]:
        return {name: [field] for name, field in (TEMPORALS | OURS).items()} | self.attributes

    def described(self) -> list[SearchField]:
        return [
            SearchField(name, [field.type for field in fields], fields[0].is_attribute)
            for name, fields in self.all().items()
        ]

    def resolve(self, name: str) -> list[Field]:
        if name in self.attributes:
            return self.attributes[name]
        if field := TEMPORALS.get(name) or OURS.get(name) or FIELDS.get(name):
            return [field]
        if name in NOT_IN_HISTORY:
            raise BadInput(f"{name} is not part of a run's history. Use {NOT_IN_HISTORY[name]}.")
        hint = suggest(name[:100], self.all()) or " `histvault fields` lists the names."
        raise BadInput(f"no field or search attribute is named {name[:100]!r}.{hint}")
