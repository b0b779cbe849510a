"""The operator's word that a loss is known, after which it stays on record but raises no alarm."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime, time

import msgspec

from histvault.model.record import Archival, Record, State
from histvault.model.times import now
from histvault.storage import layout
from histvault.storage.ledger.entry import Change
from histvault.storage.ledger.inventory import Seal
from histvault.storage.ledger.summary import Fault, Gap
from histvault.storage.packs.reader import PackRef
from histvault.storage.packs.removal import Contents
from histvault.storage.repository import Repository
from histvault.storage.upkeep.repair import give_up
from histvault.storage.upkeep.verify import Problem

_BEYOND_REPAIR = (
    *(
        Fault.DAMAGED,
        Fault.MISSING_PACK,
        Fault.ALTERED_PACK,
        Fault.UNREADABLE_PACK,
        Fault.UNREACHABLE,
    ),
    *(Fault.SET_ASIDE, Fault.TOMBSTONE, Fault.LEDGER, Fault.LEDGER_CUT),
)


async def acknowledge_gaps(repo: Repository, gaps: Collection[Gap], reason: str) -> None:
    """Only these very gaps. One that has grown since it was shown stays open."""

    def acknowledged(gap: Gap) -> Gap:
        return (
            msgspec.structs.replace(gap, acknowledged_at=now(), reason=reason)
            if gap in gaps
            else gap
        )

    await repo.change_summary(
        "gaps acknowledged",
        lambda summary: summary.having(gaps=tuple(map(acknowledged, summary.gaps))),
    )


def can_be_written_off(problem: Problem) -> bool:
    return problem.fault in _BEYOND_REPAIR


async def write_off(repo: Repository, problems: Sequence[Problem], reason: str) -> None:
    """For what is left after a repair. No byte is destroyed: damaged objects are set aside."""
    for problem in problems:
        if layout.is_pack(problem.name):
            await _write_off_pack(repo, problem, reason)
        elif problem.fault in (Fault.SET_ASIDE, Fault.TOMBSTONE):
            await _set_aside(repo, problem)
    if any(problem.fault in (Fault.LEDGER, Fault.LEDGER_CUT) for problem in problems):
        await _restate(repo)


async def _write_off_pack(repo: Repository, problem: Problem, reason: str) -> None:
    name, day = problem.name, layout.date_of(problem.name)

    def as_lost(_: str, record: Record | None) -> Record | None:
        if not record or record.archival.storage_path != name:
            return None
        error = "Its stored history was destroyed, and could not be mended."
        lost = Archival(State.RETRY_EXHAUSTED, error=error, lost=True)
        return msgspec.structs.replace(record.reduced(""), archival=lost)

    await repo.catalog.update([key.digest for key in problem.runs], as_lost)
    start, end = (datetime.combine(day, moment, UTC) for moment in (time.min, time.max))
    gap = Gap(
        layout.namespace_of(name), start, end, "damage", now(), problem.damage.runs, now(), reason
    )
    await give_up(
        repo,
        PackRef(problem.store, name, 0),
        Contents(Seal(problem.store.id, name, 0, 0), []),
        "lost",
        lambda summary: summary.having(gaps=(*summary.gaps, gap)),
    )


async def _set_aside(repo: Repository, problem: Problem) -> None:
    store, name = problem.store, problem.name
    aside = layout.QUARANTINE + name.removeprefix(layout.QUARANTINE)
    if name != aside and (data := await store.get_if_there(name)) is not None:
        await store.put(aside, data)

    async def plan() -> Change:
        return Change(action="damage acknowledged", set_aside=[aside])

    await repo.commit(plan)
    if name != aside:
        await store.delete(name)


async def _restate(repo: Repository) -> None:
    """An entry with the whole inventory, so that nothing depends on those before it any more."""

    async def plan() -> Change:
        inventory = await repo.ledger.inventory()
        damage = tuple(
            each
            for each in repo.summary.damage
            if each.fault not in (Fault.LEDGER, Fault.LEDGER_CUT)
        )
        summary = repo.summary.having(restated_at=inventory.at.number + 1, damage=damage)
        return Change(action="damage acknowledged", summary=summary, inventory=inventory)

    await repo.commit(plan)
