"""The runs that belong with others: their retries, continuations, resets and descendants."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from more_itertools import chunked

from histvault.filters import fields
from histvault.filters.tree import all_of, is_in
from histvault.model.record import Record
from histvault.model.runs import RunKey
from histvault.storage.catalogs import Catalog
from histvault.storage.catalogs.base import PAGE_SIZE

_PARENT_WORKFLOW_ID = fields.FIELDS["parentWorkflowId"]


class Links(NamedTuple):
    """What a record says of its relatives."""

    chain: tuple[RunKey, ...]
    children: tuple[RunKey, ...]
    parent: RunKey | None


def links_of(record: Record) -> Links:
    run_ids = (
        record.first_run_id,
        record.previous_run_id,
        record.next_run_id,
        record.reset_base_run_id,
    )
    parent = record.parent_workflow_id and RunKey(
        record.parent_namespace or record.namespace,
        record.parent_workflow_id,
        record.parent_run_id or "",
    )
    return Links(
        tuple(
            record.key._replace(run_id=each) for each in run_ids if each and each != record.run_id
        ),
        tuple(
            RunKey(each.namespace, each.workflow_id, each.run_id)
            for each in record.children
            if each.run_id
        ),
        parent or None,
    )


class Family:
    """A search for relatives, which reads the runs and children of each workflow id once."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._read: set[str] = set()
        # A chain is followed both ways, and a parent only down to its children.
        self._leads_to = defaultdict[RunKey, set[RunKey]](set)
        self.parents: dict[RunKey, RunKey] = {}

    async def of(self, keys: Iterable[RunKey]) -> set[RunKey]:
        """These runs and their relatives, also those that are named and have no record."""
        family = set(keys)
        frontier = list(family)
        while frontier:
            await self._read_about({key.workflow_id for key in frontier} - self._read)
            frontier = list(
                {each for key in frontier for each in self._leads_to.get(key, ())} - family
            )
            family.update(frontier)
        return family

    async def _read_about(self, workflow_ids: set[str]) -> None:
        self._read |= workflow_ids
        for some in chunked(workflow_ids, PAGE_SIZE):
            for field in (fields.WORKFLOW_ID, _PARENT_WORKFLOW_ID):
                async for records in self._catalog.scan(
                    all_of(fields.IS_ARCHIVED, is_in(field, *some))
                ):
                    for record in records:
                        self._note(record.key, links_of(record))

    def _note(self, key: RunKey, links: Links) -> None:
        for other in links.chain:
            self._leads_to[other].add(key)
        if links.chain or links.children:
            self._leads_to[key].update(links.chain, links.children)
        if links.parent:
            self._leads_to[links.parent].add(key)
            self.parents[key] = links.parent
