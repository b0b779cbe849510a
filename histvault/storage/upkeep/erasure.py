"""Erasure and expiry: the tombstone, then the record, then every pack that holds a copy."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from more_itertools import constrained_batches

from histvault.filters.fields import CLOSE_TIME, IS_ARCHIVED, IS_NOT_ERASED
from histvault.filters.tree import Compare, Filter, all_of
from histvault.model.record import Record, State
from histvault.model.times import now
from histvault.runtime.audit import AuditLog, local_user
from histvault.storage import layout
from histvault.storage.packs.listing import PackWalk
from histvault.storage.packs.rewriting import Rewritten, rewrite
from histvault.storage.repository import Repository
from histvault.storage.tombstones import (
    MAX_RUNS_PER_TOMBSTONE,
    ErasedRuns,
    Tombstone,
    apply_tombstone,
    write_tombstone,
)

_EXAMPLES = 10


@dataclass
class ErasurePlan:
    """The runs that an erasure or an expiry will remove."""

    reason: str
    digests: dict[tuple[str, tuple[date, ...]], list[str]] = field(default_factory=dict)
    examples: list[Record] = field(default_factory=list)

    def add(self, record: Record) -> None:
        group = record.namespace, tuple(record.close_days)
        self.digests.setdefault(group, []).append(record.key.digest)
        if len(self.examples) < _EXAMPLES:
            self.examples.append(record)

    @property
    def runs_by_namespace(self) -> Counter[str]:
        runs = Counter[str]()
        for (namespace, _), digests in self.digests.items():
            runs[namespace] += len(digests)
        return runs


async def plan_erasure(repo: Repository, where: Filter) -> ErasurePlan:
    """Runs in any state are erased, so that one on its way in does not arrive."""
    plan = ErasurePlan("erased")
    await repo.require_complete_catalog()
    await repo.catalog.refresh()
    async for records in repo.catalog.scan(all_of(where, IS_NOT_ERASED)):
        for record in records:
            if record.state is State.ARCHIVED:
                # Raises if its store is not configured, in which case the copy would survive.
                repo.store_with_id(record.archival.store_id)
            plan.add(record)
    return plan


async def plan_expiry(repo: Repository, where: Filter) -> ErasurePlan:
    plan, time = ErasurePlan("expired"), now()
    await repo.require_complete_catalog()
    await repo.catalog.refresh()
    keeps = [rule.keep for rule in repo.policy.rules if rule.keep is not None]
    if not keeps:
        return plan
    old_enough = Compare(CLOSE_TIME, "<", time - min(keeps))
    async for records in repo.catalog.scan(all_of(IS_ARCHIVED, old_enough, where)):
        for record in records:
            # Without its type and status there is no telling which rule is the run's.
            if record.workflow_type and record.status and record.close_time:
                keep = repo.policy.rule_for(
                    record.namespace, record.workflow_type, record.status
                ).keep
                if keep is not None and record.close_time < time - keep:
                    repo.store_with_id(record.archival.store_id)
                    plan.add(record)
    return plan


async def erase(repo: Repository, plan: ErasurePlan, audit: AuditLog) -> Rewritten:
    """If this is interrupted, the next upkeep pass finishes it."""
    groups = [
        ErasedRuns(namespace, list(days), digests[start : start + MAX_RUNS_PER_TOMBSTONE])
        for (namespace, days), digests in plan.digests.items()
        for start in range(0, len(digests), MAX_RUNS_PER_TOMBSTONE)
    ]
    tombstones = constrained_batches(
        groups, MAX_RUNS_PER_TOMBSTONE, get_len=lambda group: len(group.digests)
    )
    stores = repo.stores_in_use
    for runs in tombstones:
        for group in runs:
            # By digest, so that the log does not keep the ids that are being erased.
            audit.record(
                local_user(),
                "cli",
                plan.reason,
                "allowed",
                namespaces=[group.namespace],
                digests=group.digests,
            )
        await write_tombstone(stores, tombstone := Tombstone(now(), plan.reason, list(runs)))
        await apply_tombstone(repo.catalog, tombstone)
    result = Rewritten()
    for prefix in sorted({prefix for group in groups for prefix in group.prefixes}):
        result += await purge(repo, prefix)
    await repo.catalog.scrub()
    for group in groups:
        _forget_tables(repo.tables_path, group)
    return result


def _forget_tables(tables: Path, runs: ErasedRuns) -> None:
    """The tables behind `sql` and the reports are ours, so they are not left to hold the ids."""
    for day in runs.days:
        for file in tables.glob(f"*/{layout.Day(runs.namespace, day).table_folder}/*"):
            file.unlink(missing_ok=True)


async def purge(repo: Repository, prefix: str, known_clean: Collection[str] = ()) -> Rewritten:
    """Rewrite the packs under a prefix until a listing shows none with an ERASED run."""
    result = Rewritten()
    for store in repo.stores_in_use:
        # What a crash left half-written. A writer that is still alive simply writes it again.
        async for name, _ in store.list(prefix):
            if name.endswith(layout.PARTIAL_SUFFIX):
                await store.delete(name)
        async for name, _ in store.list(layout.QUARANTINE + prefix):
            result.problems.append(f"{name} in {store.location} may hold an erased run. Delete it.")
    walk = PackWalk(repo, prefix, whole=False)
    async for pack in walk:
        stored = {} if pack.ref.name in known_clean else await repo.catalog.get(pack.digests)
        if any(each.record.state is State.ERASED for each in stored.values()):
            result += (rewritten := await rewrite(repo, [pack.ref], pack.ref.store))
            if pack.ref not in rewritten.deleted and not rewritten.problems:
                walk.moved()
    result.problems += [f"{error} It may hold an erased run." for error in walk.unreadable.values()]
    return result
