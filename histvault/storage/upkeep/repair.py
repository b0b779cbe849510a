"""Mending what verification found: from another copy, or else from Temporal."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from histvault.errors import Damaged, NotFound
from histvault.filters.fields import IS_ARCHIVED, STORAGE_PATH
from histvault.filters.tree import all_of, is_in
from histvault.model.record import Record, State
from histvault.model.runs import DeclaredAttribute, Namespace, RunKey
from histvault.storage import layout
from histvault.storage.packs.copies import Copy, next_copy, stored_copy
from histvault.storage.packs.format import Entry
from histvault.storage.packs.histories import PackFinder, read_recorded
from histvault.storage.packs.indexing import UNENRICHED, Parsed
from histvault.storage.packs.packer import Packer
from histvault.storage.packs.reader import PackRef, read_pack
from histvault.storage.packs.rewriting import rewrite
from histvault.storage.repository import Repository
from histvault.storage.upkeep.rebuild import Indexer
from histvault.storage.upkeep.verify import Fault, Problem

Refetch = Callable[[list[Record]], Awaitable[None]]


async def repair(repo: Repository, problem: Problem, refetch: Refetch) -> None:
    """Does what it can. Verifying again tells what is left."""
    ref = PackRef(problem.store, problem.pack, 0)
    if problem.fault in (Fault.UNINDEXED, Fault.DAMAGED):
        async with Indexer(repo) as indexer:
            with suppress(NotFound):
                await indexer.add(await read_pack(ref))
    if problem.fault in (Fault.DAMAGED, Fault.UNREACHABLE, Fault.UNREADABLE_PACK):
        await _copy_from_store(repo, await _still_in(repo, ref, problem.runs))
        if remaining := await _still_in(repo, ref, problem.runs):
            await refetch(remaining)
    if problem.fault is Fault.UNREADABLE_PACK:
        await _quarantine(repo, ref)
    elif problem.fault is not Fault.UNINDEXED:
        await rewrite(repo, [ref], ref.store)


async def _still_in(repo: Repository, ref: PackRef, keys: Sequence[RunKey]) -> list[Record]:
    stored = await repo.catalog.get([key.digest for key in keys])
    records = (each.record for each in stored.values() if each.record.state is State.ARCHIVED)
    return [record for record in records if record.archival.storage_path == ref.name]


async def _copy_from_store(repo: Repository, records: list[Record]) -> None:
    finder = PackFinder(repo, {record.key for record in records})
    async with Packer(repo, read_back=True) as packer:
        for record in records:
            if copy := await stored_copy(repo, finder, record) or await _salvaged(repo, record):
                await packer.add(copy)


async def _salvaged(repo: Repository, record: Record) -> Copy | None:
    """A record knows where its history lies, even when the pack's envelope is lost."""
    try:
        history = await read_recorded(repo, record)
    except (NotFound, Damaged):
        return None
    at, types = record.archival, record.search_attribute_types
    assert record.close_time and at.archived_at
    entry = Entry(
        workflow_id=record.workflow_id,
        run_id=record.run_id,
        close_time=record.close_time,
        archived_at=at.archived_at,
        failover_version=at.failover_version,
        incomplete=at.incomplete,
        converted=at.converted,
        workflow_type=record.workflow_type,
        status=record.status,
        history_size_bytes=record.history_size_bytes,
        sla_limit_ms=record.sla_limit_ms,
        attributes={name: DeclaredAttribute(name, kind) for name, kind in types.items()},
        unenriched=at.minimal == UNENRICHED,
    )
    parsed = Parsed(history, outline_only=entry.unenriched)
    return next_copy(repo, Namespace(record.namespace), entry, parsed, record)


async def _quarantine(repo: Repository, ref: PackRef) -> None:
    """Nobody can tell what else such a pack holds, so it is set aside and never deleted."""
    await repo.catalog.refresh()
    if not await repo.catalog.count(all_of(IS_ARCHIVED, is_in(STORAGE_PATH, ref.name))):
        with suppress(NotFound):
            await ref.store.put(layout.QUARANTINE + ref.name, await ref.store.get(ref.name))
            await ref.store.delete(ref.name)
