"""Which runs are past their `keep`, and what each rule has to do with that."""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import msgspec

from histvault.filters import fields
from histvault.filters.fields import CLOSE_TIME, IS_ARCHIVED, IS_LOST, NEWEST_FIRST
from histvault.filters.tree import Compare, Filter, Or, all_of, is_in
from histvault.model.record import Record, State
from histvault.model.rules import Policy
from histvault.model.runs import Status
from histvault.model.times import now
from histvault.storage.holds import HoldCheck
from histvault.storage.layout import Day
from histvault.storage.repository import Repository
from histvault.storage.upkeep.erasure import require_deletable

_EXAMPLES = 10
# How far past the latest close time that Temporal has given the clock is believed.
_UNCONFIRMED_TIME = timedelta(days=1)
_NEVER_ARCHIVED = Or((is_in(fields.STATE, State.SKIPPED), IS_LOST))


class RuleEffect(msgspec.Struct, rename="camel"):
    """What one rule means for the whole archive. The last stands for runs that match no rule."""

    rule: int | None
    keep: str
    matches: int = 0
    # With any that a hold will save.
    past_keep: int = 0


@dataclass
class ExpiryPlan:
    """The runs that an expiry will remove, by day."""

    policy: Policy
    as_of: datetime
    days: Counter[Day] = field(default_factory=Counter)
    examples: list[Record] = field(default_factory=list)
    # Records of skipped and lost runs, which go too.
    never_archived: int = 0
    # By the hold's name.
    held: Counter[str] = field(default_factory=Counter)
    # Runs that have expired only if this machine's clock is right.
    unconfirmed: int = 0

    def is_past_keep(self, record: Record, time: datetime) -> bool:
        # Without its type and status there is no telling which rule is the run's.
        if not (record.workflow_type and record.status and record.close_time):
            return False
        matching = (
            rule
            for rule in self.policy.rules
            if rule.matches(record.namespace, record.workflow_type, record.status)
        )
        # A skipped run's record goes when the run would have, had it been archived.
        rule = next(
            (
                rule
                for rule in matching
                if rule.keep or not (rule.skip and record.state is State.SKIPPED)
            ),
            None,
        )
        return bool(rule and rule.keep and record.close_time < time - rule.keep)

    async def past_keep(
        self, repo: Repository, where: Filter, time: datetime
    ) -> AsyncIterator[list[Record]]:
        if keeps := [rule.keep for rule in self.policy.rules if rule.keep]:
            for state in (IS_ARCHIVED, _NEVER_ARCHIVED):
                async for records in repo.catalog.scan(
                    all_of(state, where, Compare(CLOSE_TIME, "<", time - min(keeps)))
                ):
                    yield [record for record in records if self.is_past_keep(record, time)]


async def plan_expiry(
    repo: Repository, namespaces: Collection[str] | None, *, trust_clock: bool = False
) -> ExpiryPlan:
    """By the rules of this process's own settings alone, so that removing one ends its expiry."""
    await require_deletable(repo)
    time, holds = now(), HoldCheck(repo)
    plan = ExpiryPlan(
        Policy(repo.settings.rules or ()),
        time if trust_clock else min(time, await _confirmed_time(repo)),
    )
    async for records in plan.past_keep(repo, fields.select(namespaces), time):
        held = await holds.holds_on([record.key for record in records])
        plan.held.update(name for names in held.values() for name in names)
        for record in (record for record in records if record.key not in held):
            assert record.close_time
            if not plan.is_past_keep(record, plan.as_of):
                plan.unconfirmed += 1
                continue
            is_archived = record.state is State.ARCHIVED
            plan.days[Day(record.namespace, record.close_time.date())] += is_archived
            plan.never_archived += not is_archived
            if is_archived and len(plan.examples) < _EXAMPLES:
                plan.examples.append(record)
    return plan


async def _confirmed_time(repo: Repository) -> datetime:
    """Now, as far as something other than this machine's clock bears it out."""
    is_live = any(
        each.first_scan_at and not each.retired for each in repo.summary.namespaces.values()
    )
    if not is_live or any(store.checks_clock for store in repo.stores_in_use):
        return now()
    newest = (await repo.catalog.search(IS_ARCHIVED, NEWEST_FIRST, 1)).records
    closed = newest[0].close_time if newest else None
    return min(now(), closed + _UNCONFIRMED_TIME) if closed else now()


async def effects_of(repo: Repository, plan: ExpiryPlan) -> Sequence[RuleEffect]:
    policy = plan.policy
    effects = [RuleEffect(number, rule.keep) for number, rule in enumerate(policy.written, 1)]
    effects.append(RuleEffect(None, "forever"))

    async def by_rule(where: Filter) -> Counter[int]:
        counts = Counter[int]()
        for (namespace, kind, status), runs, _ in await repo.catalog.tally(
            where, [fields.NAMESPACE, fields.WORKFLOW_TYPE, fields.STATUS]
        ):
            matching = (
                n
                for n, rule in enumerate(policy.rules)
                if rule.matches(namespace, kind, status and Status(status))
            )
            counts[next(matching, -1)] += runs
        return counts

    for index, runs in (await by_rule(IS_ARCHIVED)).items():
        effects[index].matches = runs
    for index, rule in enumerate(policy.rules):
        if rule.keep and effects[index].matches:
            effects[index].past_keep = (
                await by_rule(all_of(IS_ARCHIVED, Compare(CLOSE_TIME, "<", plan.as_of - rule.keep)))
            )[index]
    return effects
