"""Expiry, a day at a time: one entry removes the packs, and then the records go."""

from collections.abc import Collection, Sequence

import msgspec
from more_itertools import chunked, map_reduce

from histvault.errors import Damaged, HistvaultError
from histvault.filters import fields
from histvault.filters.tree import all_of
from histvault.model.record import Record, State
from histvault.runtime.audit import AuditLog
from histvault.storage import layout
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.holds import HoldCheck
from histvault.storage.layout import Day
from histvault.storage.ledger.entry import Change, Expired, Removal
from histvault.storage.ledger.inventory import Expiry, leaf_of
from histvault.storage.ledger.summary import Summary, with_rules
from histvault.storage.packs.listing import list_packs, with_seals
from histvault.storage.packs.reader import Pack, read_packs
from histvault.storage.packs.removal import delete_leftovers
from histvault.storage.packs.rewriting import Group, Rewrite, Rewritten
from histvault.storage.repository import Repository
from histvault.storage.tables import forget_deleted_runs
from histvault.storage.upkeep.catching_up import catch_up, delete_unchanged
from histvault.storage.upkeep.expiry_plan import ExpiryPlan
from histvault.storage.upkeep.purging import purge_packs
from histvault.storage.upkeep.sealing import seal_new_packs


class Expiring:
    """The execution of one plan. It is safe to interrupt: the next plan holds what is left."""

    def __init__(self, repo: Repository, plan: ExpiryPlan, audit: AuditLog) -> None:
        self._repo, self._plan, self._audit = repo, plan, audit
        self.result, self.runs = Rewritten(), 0

    async def run(self) -> None:
        repo = self._repo
        self.result += await seal_new_packs(repo)
        for day in sorted(self._plan.days):
            while await self._expire(day):
                pass
        if self._plan.days:
            await repo.catalog.scrub()
        await forget_deleted_runs(repo.tables_path, repo.ledger)
        await repo.ledger.save_inventory()

    async def _expire(self, day: Day) -> bool:
        """Whether to look again, since a hold or another process's upkeep may have come between."""
        repo, holds, due = self._repo, HoldCheck(self._repo), list[Record]()
        await repo.catalog.refresh()
        async for records in self._plan.past_keep(
            repo,
            all_of(fields.select([day.namespace]), fields.closed_on(day.date)),
            self._plan.as_of,
        ):
            held = await holds.holds_on([record.key for record in records])
            due += [record for record in records if record.key not in held]
        if archived := [record for record in due if record.state is State.ARCHIVED]:
            head = repo.ledger.head
            await self._remove_packs(day, archived, holds)
            if repo.ledger.head != head and not self.result.problems:
                return True
        await repo.ledger.refresh()
        if not holds.is_current:
            return True
        # Those that never had a pack, and any that a slow reader of a removed pack has put back.
        packs = {
            *(await repo.ledger.inventory()).packs,
            *(ref.name for ref in await list_packs(repo.stores_in_use, day.prefix)),
        }
        for some in chunked(
            (record for record in due if record.archival.storage_path not in packs), PAGE_SIZE
        ):
            await delete_unchanged(repo, some)
        return False

    async def _remove_packs(self, day: Day, records: Sequence[Record], holds: HoldCheck) -> None:
        repo, digests = self._repo, {record.key.digest for record in records}
        prefixes = {
            Day(day.namespace, each).prefix for record in records for each in record.close_days
        }
        async with repo.ledger.noting_removals() as removed:
            step = Rewrite(repo, self.result, digests)
            listed = await with_seals(
                repo,
                [
                    ref
                    for prefix in prefixes
                    for ref in await list_packs(repo.stores_in_use, prefix)
                ],
            )
            async for ref, pack in read_packs(listed, whole=False):
                if isinstance(pack, Damaged):
                    self.result.problems.append(str(pack))
                elif isinstance(pack, Pack) and digests.issuperset(pack.digests):
                    step.drop(pack)
                elif isinstance(pack, Pack) and not digests.isdisjoint(pack.digests):
                    await step.merge(Group([ref], ref.store))
            runs = 0

            async def plan() -> Change | None:
                nonlocal runs
                if repo.summary.accepted_rules != self._plan.policy.keeping_id:
                    raise HistvaultError(
                        "Other rules have been accepted meanwhile, so this expiry has stopped."
                    )
                change = await step.plan("expired", removed)
                if not (change and change.removed and holds.is_current):
                    return None
                gone = {each.name for each in change.removed}
                runs = sum(record.archival.storage_path in gone for record in records)
                return await self._as_expiry(change, day, digests, runs)

            self._audit.record_command(
                "expired",
                namespaces=[day.namespace],
                day=day.date,
                runs=len(records),
            )
            if not await repo.commit(plan):
                missing = {record.archival.storage_path for record in records} - {
                    ref.name for ref in listed
                }
                sealed = (await repo.ledger.inventory()).packs
                self.result.problems += [
                    f"The pack {name} is missing." for name in sorted(missing & sealed.keys())
                ]
                return
        self.runs += runs
        await catch_up(repo)
        await repo.catalog.dequeue(step.settled)
        self.result.undeleted |= await delete_leftovers(repo)
        self.result += await purge_packs(repo, step.tainted)

    async def _as_expiry(
        self, change: Change, day: Day, digests: Collection[str], runs: int
    ) -> Change:
        plan, summary = self._plan, self._repo.summary
        staying = {
            *(await self._repo.ledger.inventory()).packs,
            *(seal.name for seal in change.added),
        }
        staying.difference_update(each.name for each in change.removed)
        days_left = set(map(layout.day_prefix_of, staying))
        as_of = max(plan.as_of, summary.expired_as_of.get(day.namespace, plan.as_of))
        later = summary.having(expired_as_of=summary.expired_as_of | {day.namespace: as_of})
        return msgspec.structs.replace(
            change,
            removed=[
                _without_digests(
                    each, digests, with_leaves=layout.day_prefix_of(each.name) in days_left
                )
                for each in change.removed
            ],
            expiry=Expiry(day.namespace, day.date, runs, plan.as_of, plan.policy.keeping_id),
            summary=None if later == summary else later,
        )


def _without_digests(removal: Removal, expired: Collection[str], *, with_leaves: bool) -> Removal:
    by_entry = map_reduce(
        (each for each in removal.dropped if each.digest in expired), lambda each: each.since
    )
    return msgspec.structs.replace(
        removal,
        dropped=[each for each in removal.dropped if each.digest not in expired],
        expired=[
            Expired(since, len(runs), b"".join(leaf_of(run[:2]) for run in runs if with_leaves))
            for since, runs in by_entry.items()
        ],
    )


async def accept_rules(repo: Repository, plan: ExpiryPlan, audit: AuditLog) -> None:
    def change(summary: Summary) -> Summary:
        if summary.accepted_rules == plan.policy.keeping_id:
            return summary
        return with_rules(summary, repo.settings).having(
            accepted_rules=plan.policy.keeping_id, expired_as_of={}
        )

    audit.record_command("accept rules", rules=plan.policy.keeping_id)
    await repo.change_summary("rules accepted", change)
