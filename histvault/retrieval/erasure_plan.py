"""From what an operator asks to erase to the runs that go, and what they should know first."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from more_itertools import chunked

from histvault.errors import BadInput
from histvault.filters import fields
from histvault.filters.certainty import (
    IS_SUMMARISED,
    certainly,
    hangs_on_a_cut_field,
    possibly,
    require_indexed,
)
from histvault.filters.tree import Filter, In, Not, all_of
from histvault.model.record import Record, State
from histvault.model.runs import RunKey
from histvault.model.times import now
from histvault.retrieval.searching import Search, plan_search
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.repository import Repository
from histvault.storage.upkeep.erasure import ErasurePlan, require_deletable
from histvault.storage.upkeep.family import Family


@dataclass
class Selection:
    """An erasure's plan, with what it cannot judge and what it leaves behind."""

    plan: ErasurePlan = field(default_factory=ErasurePlan)
    # Runs that may match, and whose records are too short to tell.
    unjudged: set[RunKey] = field(default_factory=set)
    # Runs that match in namespaces that were not searched.
    elsewhere: dict[str, int] = field(default_factory=dict)
    # The filter asks for an archival state, which a run without a record does not have.
    needs_a_record: bool = False
    lost: list[RunKey] = field(default_factory=list)
    # By their rule's `keep`, as it is written.
    still_to_be_kept: Counter[str] = field(default_factory=Counter)
    schedules: set[tuple[str, str]] = field(default_factory=set)
    relatives: list[RunKey] = field(default_factory=list)
    unarchived_relatives: list[RunKey] = field(default_factory=list)
    parents: list[RunKey] = field(default_factory=list)

    def add(self, repo: Repository, record: Record) -> None:
        if record.state is State.ARCHIVED:
            # Raises if its store is not configured, in which case the copy would survive.
            repo.store_with_id(record.archival.store_id)
        self.plan.add(record)
        self.unjudged.discard(record.key)
        self.lost += [record.key] * record.archival.lost
        rule = repo.policy.rule_for(record.namespace, record.workflow_type, record.status)
        if rule.keep and record.close_time and record.close_time + rule.keep > now():
            self.still_to_be_kept[repo.policy.written[repo.policy.rules.index(rule)].keep] += 1
        if schedule := record.search_attributes.get("TemporalScheduledById"):
            self.schedules.add((record.namespace, str(schedule)))


async def select_runs(repo: Repository, search: Search) -> Selection:
    """Runs in any state are erased, so that one on its way in does not arrive."""
    await require_deletable(repo)
    selection, catalog, anywhere = Selection(), repo.catalog, await _condition(repo, search)
    within = fields.in_namespaces(search.namespaces)
    selection.needs_a_record = any(
        isinstance(part, In) and part.field == fields.STATE and part != fields.IS_NOT_ERASED
        for part in all_of(anywhere).parts
    )
    async for records in catalog.scan(all_of(within, certainly(anywhere))):
        for record in records:
            if hangs_on_a_cut_field(anywhere, record):
                selection.unjudged.add(record.key)
            else:
                selection.add(repo, record)
    if search.query.strip():
        # A summarised record is never in doubt, and the state's index finds the waiting ones.
        for state in (fields.IS_AWAITED, all_of(fields.IS_ARCHIVED, Not(IS_SUMMARISED))):
            async for records in catalog.scan(
                all_of(state, within, possibly(anywhere), Not(certainly(anywhere)))
            ):
                selection.unjudged.update(record.key for record in records)
    if within:
        tallies = await catalog.tally(all_of(Not(within), certainly(anywhere)), [fields.NAMESPACE])
        selection.elsewhere = {tally.group[0]: tally.runs for tally in tallies}
    return selection


async def _condition(repo: Repository, search: Search) -> Filter:
    """In all namespaces, whose names it knows, so that a match elsewhere can be pointed out."""
    found = await plan_search(repo, search._replace(namespaces=None), any_state=True, exact=True)
    if found.group_by or re.search(r"(?i)^\s*order\s+by", search.query):
        raise BadInput("An erasure's filter needs a condition, and no GROUP BY.")
    require_indexed(found.where, repo.settings)
    return found.where


async def complete(repo: Repository, selection: Selection, *, with_family: bool) -> None:
    """Look at the chosen runs' relatives, and leave out what is held."""
    plan, family = selection.plan, Family(repo.catalog)
    for keys in chunked(sorted(await family.of(plan.runs) - plan.runs.keys()), PAGE_SIZE):
        stored = await repo.catalog.get([key.digest for key in keys])
        for key in keys:
            if not (found := stored.get(key.digest)):
                selection.unarchived_relatives.append(key)
            elif with_family and found.record.state is not State.ERASED:
                selection.add(repo, found.record)
            elif found.record.state is not State.ERASED:
                selection.relatives.append(key)
    plan.holds = await plan.leave_held(repo, list(plan.runs))
    parents = {family.parents[key] for key in plan.runs if key in family.parents} - plan.runs.keys()
    selection.parents = sorted(parents - await _erased_among(repo, parents))


async def _erased_among(repo: Repository, keys: Collection[RunKey]) -> set[RunKey]:
    stored = await repo.catalog.get([key.digest for key in keys])
    return {
        key
        for key in keys
        if key.digest in stored and stored[key.digest].record.state is State.ERASED
    }
