"""Erasure and expiry: the entry, then the record, then every pack that holds a copy."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta

import msgspec
from more_itertools import constrained_batches

from histvault.errors import Damaged
from histvault.filters.fields import CLOSE_TIME, IS_ARCHIVED, IS_NOT_ERASED, NEWEST_FIRST
from histvault.filters.tree import Compare, Filter, all_of
from histvault.model.record import Record, State
from histvault.model.rules import Policy
from histvault.model.times import now
from histvault.runtime.audit import AuditLog, local_user
from histvault.storage.ledger.chain import read_entry
from histvault.storage.ledger.entry import Change
from histvault.storage.packs.format import checksum_of
from histvault.storage.packs.rewriting import Rewritten
from histvault.storage.repository import Repository
from histvault.storage.stores import Store
from histvault.storage.tables import forget_tables
from histvault.storage.tombstones import (
    MAX_RUNS_PER_TOMBSTONE,
    ErasedRuns,
    Tombstone,
    apply_tombstone,
    decode_tombstone,
    list_tombstones,
    read_tombstone,
)
from histvault.storage.upkeep.catching_up import catch_up
from histvault.storage.upkeep.purging import purge
from histvault.storage.upkeep.sealing import seal_new_packs

_EXAMPLES = 10
# How far past the latest close time that Temporal has given the clock is believed.
_UNCONFIRMED_TIME = timedelta(days=1)


@dataclass
class ErasurePlan:
    """The runs that an erasure or an expiry will remove."""

    reason: str
    digests: dict[tuple[str, tuple[date, ...]], list[str]] = field(default_factory=dict)
    examples: list[Record] = field(default_factory=list)
    # Runs that have expired only if this machine's clock is right.
    unconfirmed: int = 0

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
    await repo.require_all_stores()
    await repo.catalog.refresh()
    async for records in repo.catalog.scan(all_of(where, IS_NOT_ERASED)):
        for record in records:
            if record.state is State.ARCHIVED:
                # Raises if its store is not configured, in which case the copy would survive.
                repo.store_with_id(record.archival.store_id)
            plan.add(record)
    return plan


async def plan_expiry(repo: Repository, where: Filter, *, trust_clock: bool = False) -> ErasurePlan:
    """By the rules of this process's own settings alone, so that removing one ends its expiry."""
    plan, policy = ErasurePlan("expired"), Policy(repo.settings.rules or ())
    time = now()
    confirmed = time if trust_clock else await _confirmed_time(repo)
    await repo.require_complete_catalog()
    await repo.require_all_stores()
    await repo.catalog.refresh()
    keeps = [rule.keep for rule in policy.rules if rule.keep is not None]
    if not keeps:
        return plan
    old_enough = Compare(CLOSE_TIME, "<", time - min(keeps))
    async for records in repo.catalog.scan(all_of(IS_ARCHIVED, old_enough, where)):
        for record in records:
            # Without its type and status there is no telling which rule is the run's.
            if record.workflow_type and record.status and record.close_time:
                keep = policy.rule_for(record.namespace, record.workflow_type, record.status).keep
                if keep is not None and record.close_time < time - keep:
                    repo.store_with_id(record.archival.store_id)
                    if record.close_time < confirmed - keep:
                        plan.add(record)
                    else:
                        plan.unconfirmed += 1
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


async def erase(repo: Repository, plan: ErasurePlan, audit: AuditLog) -> Rewritten:
    """If this is interrupted after its entry, the next upkeep pass finishes it."""
    groups = [
        ErasedRuns(namespace, list(days), digests[start : start + MAX_RUNS_PER_TOMBSTONE])
        for (namespace, days), digests in plan.digests.items()
        for start in range(0, len(digests), MAX_RUNS_PER_TOMBSTONE)
    ]
    await seal_new_packs(repo)
    for runs in constrained_batches(
        groups, MAX_RUNS_PER_TOMBSTONE, get_len=lambda group: len(group.digests)
    ):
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
        tombstone = Tombstone(now(), plan.reason, list(runs))
        await record_tombstone(repo, tombstone.new_name(), msgspec.json.encode(tombstone))
    result = await finish_erasures(repo)
    result += await seal_new_packs(repo)
    return result


async def record_tombstone(repo: Repository, name: str, data: bytes) -> None:
    """From here on its runs are erased, whatever becomes of this process."""

    async def plan() -> Change | None:
        if name in (await repo.ledger.inventory()).tombstones:
            return None
        return Change(action=decode_tombstone(name, data).reason, tombstones={name: data.decode()})

    await repo.commit(plan)


async def adopt_tombstones(repo: Repository) -> None:
    """Record those that an earlier release wrote, or whose entries the ledger has lost."""
    listed = await list_tombstones(repo.stores_in_use)
    await repo.ledger.refresh()
    for name in sorted(listed.keys() - (await repo.ledger.inventory()).tombstones.keys()):
        if data := await read_tombstone(name, listed[name]):
            await record_tombstone(repo, name, data)


async def tombstone_bytes(repo: Repository, name: str) -> bytes:
    """As the ledger has it. Raises Damaged."""
    seal = (await repo.ledger.inventory()).tombstones[name]
    stored = await read_entry(repo.ledger.store, seal.entry)
    if (
        stored
        and checksum_of(data := stored.entry.tombstones.get(name, "").encode()) == seal.sha256
    ):
        return data
    for store in repo.stores_in_use:
        if checksum_of(data := await store.get_if_there(name) or b"") == seal.sha256:
            return data
    raise Damaged(f"Neither the ledger nor a store has the tombstone {name} intact.")


async def spread_tombstones(
    repo: Repository, names: Iterable[str], stores: Sequence[Store]
) -> None:
    for name in names:
        data = await tombstone_bytes(repo, name)
        for store in stores:
            await store.put_new(name, data)


async def finish_erasures(repo: Repository) -> Rewritten:
    """Do what is left of each: its tombstones, its records, its packs and the report tables."""
    result, inventory = Rewritten(), await repo.ledger.inventory()
    unfinished = {name: seal for name, seal in inventory.tombstones.items() if not seal.finished}
    if not unfinished:
        return result
    await repo.require_all_stores()
    await spread_tombstones(repo, unfinished, repo.stores_in_use)
    for name in unfinished:
        await apply_tombstone(
            repo.catalog, decode_tombstone(name, await tombstone_bytes(repo, name))
        )
    reasons = {prefix: seal.reason for seal in unfinished.values() for prefix in seal.prefixes}
    troubled = set()
    for prefix, reason in sorted(reasons.items()):
        result += (
            purged := await purge(repo, prefix, "expired" if reason == "expired" else "erased")
        )
        troubled |= {prefix} if purged.problems else set()
    finished = [name for name, seal in unfinished.items() if troubled.isdisjoint(seal.prefixes)]
    await forget_tables(repo.tables_path, reasons)
    if finished or result.deleted:
        await repo.catalog.scrub()

    async def plan() -> Change | None:
        return Change(action="erasure finished", finished=finished) if finished else None

    await repo.commit(plan)
    await catch_up(repo)
    return result
