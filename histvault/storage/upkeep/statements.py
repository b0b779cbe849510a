"""Statements: what the archive held at one entry, in a form that can be kept and checked later."""

import json
from collections import defaultdict
from collections.abc import Callable
from datetime import date, datetime

import msgspec

from histvault.errors import BadInput, Damaged, NewerFormat
from histvault.filters.fields import IS_LOST, NAMESPACE
from histvault.model.link import Link
from histvault.model.times import now
from histvault.storage import layout
from histvault.storage.ledger.summary import Damage, Gap, HoldSeal
from histvault.storage.packs.queue import announced
from histvault.storage.repository import Repository
from histvault.storage.upkeep.past import Past, hash_of_day

STATEMENT_VERSION = 1


class Spelt(msgspec.Struct, rename="camel", kw_only=True):
    """Unlike most of histvault's JSON, a statement spells out what is empty."""


class DayStatement(Spelt):
    """The runs of one namespace that closed on one day."""

    day: date
    runs: int
    sha256: str


class NamespaceStatement(Spelt):
    """What the archive held of one namespace, and what it is known to lack."""

    namespace: str
    id: str
    # Between these close times every run is archived or accounted for, but for the gaps.
    covered_from: datetime | None
    covered_until: datetime | None
    retired: bool
    lost_runs: int
    gaps: list[Gap]
    days: list[DayStatement]


class ErasureStatement(Spelt):
    """One erasure or expiry."""

    entry: int
    time: datetime
    cause: str
    runs: int
    finished: bool
    reason: str = ""


class Statement(Spelt):
    """What the archive held at one entry of its ledger."""

    statement_version: int
    archive_id: str
    attested_at: datetime
    ledger: Link
    runs: int
    # Packs that were still waiting to be sealed, whose runs are left out.
    unsealed_packs: int
    namespaces: list[NamespaceStatement]
    holds: dict[str, HoldSeal]
    erasures: list[ErasureStatement]
    damage: list[Damage]


def decode_statement(data: bytes, name: str) -> Statement:
    try:
        # Unlike msgspec, it reads what Windows's shells save.
        fields = json.loads(data)
        version = fields.get("statementVersion") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > STATEMENT_VERSION:
            raise NewerFormat(f"{name} is the statement of a newer histvault. Upgrade histvault.")
        return msgspec.convert(fields, Statement)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{name} is not a statement of `histvault attest`: {error}") from None


async def attest(repo: Repository, progress: Callable[[int], None] = lambda _: None) -> Statement:
    """It reads every envelope, and no history."""
    await repo.require_complete_catalog()
    await repo.require_all_stores()
    await repo.catalog.refresh()
    lost = {tally.group[0]: tally.runs for tally in await repo.catalog.tally(IS_LOST, [NAMESPACE])}
    waiting, damage = await announced(repo.catalog), await repo.known_damage()
    await repo.ledger.refresh()
    inventory = await repo.ledger.inventory()
    head, summary, coverage = inventory.at, repo.summary, dict(inventory.coverage)
    unsealed = len(waiting.keys() - inventory.packs.keys())
    erasures = [
        ErasureStatement(
            entry=s.entry,
            time=s.erased_at,
            cause=s.reason,
            runs=s.runs,
            finished=s.finished,
            reason=s.note,
        )
        for s in inventory.tombstones.values()
    ] + [
        ErasureStatement(
            entry=number, time=each.as_of, cause="expired", runs=each.runs, finished=True
        )
        for number, each in inventory.expiries.items()
    ]
    past, days = Past(repo, head), defaultdict[str, list[DayStatement]](list)
    for day in sorted(await past.days()):
        try:
            pairs = await past.pairs(day)
        except Damaged as error:
            raise Damaged(
                f"No statement can be made. {error} Run `histvault verify --repair`."
            ) from None
        runs = len({digest for digest, _ in pairs})
        name = past.namespaces.get(day) or layout.namespace_of(day)
        days[name].append(
            DayStatement(day=layout.date_of(day), runs=runs, sha256=hash_of_day(pairs))
        )
        progress(runs)
    if past.expired:
        return await attest(repo)
    namespaces = [
        NamespaceStatement(
            namespace=name,
            id=(state := summary.namespace(name)).id,
            covered_from=state.covered_from,
            covered_until=coverage[name].until if state.covered_from and name in coverage else None,
            retired=state.retired,
            lost_runs=max(lost.get(name, 0), coverage[name].lost_runs if name in coverage else 0),
            gaps=[gap for gap in summary.gaps if gap.namespace == name],
            days=days.get(name, []),
        )
        for name in sorted(
            {*days, *summary.namespaces, *lost, *(gap.namespace for gap in summary.gaps)}
        )
    ]
    return Statement(
        statement_version=STATEMENT_VERSION,
        archive_id=repo.archive_id,
        attested_at=now(),
        ledger=head,
        runs=sum(day.runs for each in namespaces for day in each.days),
        unsealed_packs=unsealed,
        namespaces=namespaces,
        holds=summary.holds,
        erasures=sorted(erasures, key=lambda each: each.entry),
        damage=damage,
    )
