"""Erasure: the entry, then the record, then every pack that holds a copy."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import NamedTuple

import msgspec
from more_itertools import map_reduce

from histvault.errors import Damaged
from histvault.model.record import Record
from histvault.model.runs import RunKey
from histvault.model.times import now
from histvault.runtime.audit import AuditLog
from histvault.storage.holds import HoldCheck
from histvault.storage.ledger.chain import read_entry
from histvault.storage.ledger.entry import Change
from histvault.storage.packs.format import checksum_of
from histvault.storage.packs.rewriting import Rewritten
from histvault.storage.repository import Repository
from histvault.storage.stores import Store
from histvault.storage.tables import forget_deleted_runs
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


class PlannedRun(NamedTuple):
    """What an erasure needs to know of a run, and shows of it."""

    workflow_type: str | None
    close_time: datetime | None
    # The close days whose packs may hold a copy.
    days: tuple[date, ...]


@dataclass
class ErasurePlan:
    """The runs that an erasure will remove, and those that it has to leave."""

    runs: dict[RunKey, PlannedRun] = field(default_factory=dict)
    # With the names of their holds.
    held: dict[RunKey, Sequence[str]] = field(default_factory=dict)
    holds: HoldCheck | None = None

    def add(self, record: Record) -> None:
        self.runs[record.key] = PlannedRun(
            record.workflow_type, record.close_time, tuple(record.close_days)
        )

    async def leave_held(self, repo: Repository, among: Collection[RunKey]) -> HoldCheck:
        check = HoldCheck(repo)
        await repo.catalog.refresh()
        for key, names in (await check.holds_on(among)).items():
            self.held[key] = names
            del self.runs[key]
        return check


async def require_deletable(repo: Repository) -> None:
    """Without a store, or with a catalog that lacks runs, a copy would survive."""
    await repo.require_complete_catalog()
    await repo.require_all_stores()
    await repo.catalog.refresh()


async def erase(repo: Repository, plan: ErasurePlan, audit: AuditLog, note: str = "") -> Rewritten:
    """If this is interrupted after its entry, the next upkeep pass finishes it.

    A hold that is placed meanwhile moves its runs from the plan's `runs` to its `held`.
    """
    await seal_new_packs(repo)
    waiting, check = list(plan.runs), plan.holds
    while waiting:
        if not (check and check.is_current):
            check = await plan.leave_held(repo, waiting)
            waiting = [key for key in waiting if key in plan.runs]
            continue
        keys = waiting[:MAX_RUNS_PER_TOMBSTONE]
        alike = map_reduce(
            keys, lambda key: (key.namespace, plan.runs[key].days), lambda key: key.digest
        )
        groups = [
            ErasedRuns(namespace, list(days), digests)
            for (namespace, days), digests in alike.items()
        ]
        for group in groups:
            # By digest, so that the log does not keep the ids that are being erased.
            audit.record_command(
                "erased",
                namespaces=[group.namespace],
                digests=group.digests,
                reason=note,
            )
        tombstone = Tombstone(now(), "erased", groups, note)
        if await record_tombstone(
            repo, tombstone.new_name(), msgspec.json.encode(tombstone), check
        ):
            del waiting[: len(keys)]
    result = await finish_erasures(repo)
    result += await seal_new_packs(repo)
    return result


async def record_tombstone(
    repo: Repository, name: str, data: bytes, holds: HoldCheck | None = None
) -> bool:
    """Unless a hold came first, its runs are now erased, whatever becomes of this process."""

    async def plan() -> Change | None:
        if name in (await repo.ledger.inventory()).tombstones or (holds and not holds.is_current):
            return None
        return Change(action=decode_tombstone(name, data).reason, tombstones={name: data.decode()})

    return await repo.commit(plan)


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
    await catch_up(repo)
    await forget_deleted_runs(repo.tables_path, repo.ledger)
    if finished or result.deleted:
        await repo.catalog.scrub()

    async def plan() -> Change | None:
        return Change(action="erasure finished", finished=finished) if finished else None

    await repo.commit(plan)
    await catch_up(repo)
    return result
