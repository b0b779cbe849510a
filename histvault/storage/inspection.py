"""A whole verification or repair, from opening the archive to saving what is left."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from histvault.errors import BadInput, HistvaultError, NotFound, Refusal
from histvault.model.close_event import CloseEvent
from histvault.runtime.audit import AuditLog
from histvault.runtime.logs import log
from histvault.settings import Settings
from histvault.storage import layout
from histvault.storage.catalogs import open_catalog
from histvault.storage.ledger.chain import BrokenLedger
from histvault.storage.metadata import known_copies
from histvault.storage.opening import open_repository
from histvault.storage.recovery import mend_ledger
from histvault.storage.repository import Repository
from histvault.storage.stores import Store, open_store
from histvault.storage.upkeep.copying import open_copy
from histvault.storage.upkeep.repair import Repair
from histvault.storage.upkeep.verify import Problem, Verification, check_again
from histvault.storage.writing import prepare_to_write


@dataclass
class Inspection:
    """An open archive, with what is wrong with it and what has been mended."""

    repo: Repository
    checked: Verification
    problems: list[Problem]
    repaired: int = 0
    advice: list[str] = field(default_factory=list)


@asynccontextmanager
async def verified(
    settings: Settings, share: float = 1, progress: Callable[[int], None] = lambda _: None
) -> AsyncIterator[Inspection]:
    """It needs no right to write. With that right, it records what it finds in the ledger."""
    async with open_repository(settings) as repo:
        if repo.ledger.exists and not repo.is_copy:
            with suppress(Refusal, BadInput, BrokenLedger):
                await prepare_to_write(repo)
        checked = Verification(repo, progress)
        await checked.save_result(problems := await _problems(repo, checked, share))
        yield Inspection(repo, checked, problems)


async def _problems(repo: Repository, checked: Verification, share: float) -> list[Problem]:
    try:
        return await checked.problems(share)
    except Refusal:
        if not repo.is_writable:
            raise
    repo.is_writable = False
    checked.packs = checked.copies = checked.bytes = 0
    return await checked.problems(share)


@asynccontextmanager
async def repaired(
    settings: Settings,
    sources: Sequence[Store],
    refetch: Callable[[Repository, list[CloseEvent]], Awaitable[None]],
    share: float = 1,
    progress: Callable[[int], None] = lambda _: None,
) -> AsyncIterator[Inspection]:
    """From these copies, from those that the catalog knows of, and from Temporal."""
    audit, copies = AuditLog(settings), await _copies(settings, sources)
    if entries := await mend_ledger(settings, copies):
        audit.record_command("repair", objects=list(map(layout.entry_name, entries)))
    async with open_repository(settings) as repo:
        if not repo.is_copy:
            await prepare_to_write(repo)
        checked = Verification(repo, progress)
        await checked.save_result(found := await checked.problems(share))
        repair, left = Repair(repo, copies, partial(refetch, repo)), found
        for problem in found:
            audit.record_command(
                "repair",
                objects=[problem.name],
                fault=problem.fault,
            )
            await repair.mend(problem)
        if found:
            await repair.finish()
            left = await check_again(repo)
        mended = {(each.store, each.name) for each in found} - {
            (each.store, each.name) for each in left
        }
        yield Inspection(repo, checked, left, len(mended) + len(entries), repair.advice)


async def _copies(settings: Settings, named: Sequence[Store]) -> list[Store]:
    catalog = open_catalog(settings)
    try:
        if not (identity := await catalog.identity()):
            return []
        remembered = await known_copies(catalog)
    finally:
        await catalog.close()
    copies = {}
    sources: list[Store | str] = [*named, *remembered]
    for source in sources:
        try:
            store = open_store(source, settings) if isinstance(source, str) else source
            if not await open_copy(identity.archive_id, store):
                raise NotFound(f"There is no copy of this archive in {store.location}.")
            copies[store.location] = store
        except HistvaultError as error:
            if source in named:
                raise
            log.warning("cannot repair from a copy", cause=str(error))
    return list(copies.values())
