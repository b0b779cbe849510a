"""Statements: what the archive held at one entry, in a form that can be kept and checked later."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, datetime

import msgspec
from more_itertools import chunked

from histvault.errors import BadInput, Damaged, NewerFormat
from histvault.filters.fields import IS_LOST, NAMESPACE
from histvault.model.link import Link
from histvault.model.record import State
from histvault.model.times import now
from histvault.storage import layout
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.ledger.chain import BrokenLedger
from histvault.storage.ledger.inventory import Seal, hash_of_runs
from histvault.storage.ledger.summary import Damage, Gap
from histvault.storage.packs.listing import sealed_ref
from histvault.storage.packs.queue import announced
from histvault.storage.packs.reader import Pack, read_packs
from histvault.storage.repository import Repository
from histvault.storage.tombstones import decode_tombstone
from histvault.storage.upkeep.erasure import tombstone_bytes

STATEMENT_VERSION = 1


class _Whole(msgspec.Struct, rename="camel", kw_only=True):
    """Unlike most of histvault's JSON, a statement spells out what is empty."""


class DayStatement(_Whole):
    """The runs of one namespace that closed on one day."""

    day: date
    runs: int
    sha256: str


class NamespaceStatement(_Whole):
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


class ErasureStatement(_Whole):
    """One erasure or expiry."""

    entry: int
    time: datetime
    cause: str
    runs: int
    finished: bool


class Statement(_Whole):
    """What the archive held at one entry of its ledger."""

    statement_version: int
    archive_id: str
    attested_at: datetime
    ledger: Link
    runs: int
    # Packs that were still waiting to be sealed, whose runs are left out.
    unsealed_packs: int
    namespaces: list[NamespaceStatement]
    holds: list[str]
    erasures: list[ErasureStatement]
    damage: list[Damage]


def decode_statement(data: bytes, name: str) -> Statement:
    try:
        # Unlike msgspec, it reads what Windows's shells save.
        fields = json.loads(data)
        if isinstance(fields, dict) and fields.get("statementVersion", 1) != STATEMENT_VERSION:
            raise NewerFormat(f"{name} is the statement of a newer histvault. Upgrade histvault.")
        return msgspec.convert(fields, Statement)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{name} is not a statement of `histvault attest`: {error}") from None


class _Past:
    """The histories that the archive held at an earlier entry, whatever has happened since."""

    def __init__(self, repo: Repository, at: Link) -> None:
        self._repo, self._number, self._read_until = repo, at.number, at
        self._dropped = defaultdict[str, set[tuple[str, str]]](set)
        self._seals: dict[str, list[Seal]] | None = None
        self._erasures: dict[str, tuple[str, datetime]] = {}
        self._tombstones_read: set[str] = set()
        self.namespaces: dict[str, str] = {}

    async def days(self) -> set[str]:
        return {*await self._follow(), *self._dropped}

    async def _follow(self) -> dict[str, list[Seal]]:
        if self._seals is None:
            await self._repo.ledger.refresh()
            inventory = await self._repo.ledger.inventory()
            head, self._seals = inventory.at, defaultdict(list)
            for seal in inventory.packs.values():
                if any(number <= self._number for _, number in seal.since):
                    self._seals[layout.day_prefix_of(seal.name)].append(seal)
            async for entry, _, _ in self._repo.ledger.entries(self._read_until, head):
                for removal in entry.removed:
                    for digest, checksum, since in removal.dropped:
                        if since <= self._number:
                            self._dropped[layout.day_prefix_of(removal.name)].add(
                                (digest, checksum)
                            )
            self._read_until = head
        return self._seals

    async def erasure_of(self, digest: str) -> tuple[str, datetime] | None:
        """Its cause and time, from the tombstones, which are read newest first."""
        if digest not in self._erasures:
            await self._repo.ledger.refresh()
            for name in reversed(list((await self._repo.ledger.inventory()).tombstones)):
                if digest not in self._erasures and name not in self._tombstones_read:
                    self._tombstones_read.add(name)
                    tombstone = decode_tombstone(name, await tombstone_bytes(self._repo, name))
                    digests = (each for runs in tombstone.runs for each in runs.digests)
                    self._erasures |= dict.fromkeys(
                        digests, (tombstone.reason, tombstone.erased_at)
                    )
        return self._erasures.get(digest)

    async def pairs(self, day: str) -> set[tuple[str, str]]:
        """Digests and checksums. Raises Damaged if a pack of the day cannot be read."""
        seals = (await self._follow()).get(day, [])
        pairs = set(self._dropped.get(day, ()))
        async for ref, pack in read_packs(
            (sealed_ref(self._repo, seal) for seal in seals), whole=False
        ):
            if not isinstance(pack, Pack):
                self._seals = None
                if ref.seal in (await self._follow()).get(day, []):
                    raise Damaged(str(pack))
                return await self.pairs(day)
            assert ref.seal
            self.namespaces[day] = pack.envelope.namespace
            since = ref.seal.held_since()
            pairs.update(pair for pair in pack.pairs if next(since) <= self._number)
        return pairs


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
            entry=s.entry, time=s.erased_at, cause=s.reason, runs=s.runs, finished=s.finished
        )
        for s in inventory.tombstones.values()
    ]
    past, days = _Past(repo, head), defaultdict[str, list[DayStatement]](list)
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
            DayStatement(day=layout.date_of(day), runs=runs, sha256=hash_of_runs(pairs))
        )
        progress(runs)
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
        holds=[],
        erasures=erasures,
        damage=damage,
    )


class RemovedRun(_Whole):
    """A run of a statement that has been erased or has expired since."""

    namespace: str
    day: date
    digest: str
    cause: str
    time: datetime


@dataclass
class Comparison:
    """What has become of a statement's runs."""

    unchanged: int = 0
    removed: list[RemovedRun] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)


async def compare(repo: Repository, statement: Statement) -> Comparison:
    """By checksums alone. That the histories match those is for a verification to show."""
    result, past = Comparison(), _Past(repo, statement.ledger)
    if statement.archive_id != repo.archive_id:
        result.differences.append("The statement is of another archive.")
        return result
    stated = {
        layout.Day(each.namespace, day.day): day
        for each in statement.namespaces
        for day in each.days
    }
    try:
        days = await past.days()
    except BrokenLedger:
        result.differences.append(
            f"The ledger does not lead on from the statement's entry {statement.ledger.number}: it "
            "has been rewritten, cut short or replaced by an older one."
        )
        return result
    for day in sorted(days - {each.prefix for each in stated}):
        where = f"namespace {layout.namespace_of(day)!r} on {layout.date_of(day)}"
        result.differences.append(
            f"The statement lacks runs of {where} that the archive held then."
        )
    for each, expected in stated.items():
        where = f"namespace {each.namespace!r} that closed on {each.date}"
        try:
            pairs = await past.pairs(each.prefix)
        except Damaged as error:
            result.differences.append(
                f"The {expected.runs:,} runs of {where} cannot be checked. {error}"
            )
            continue
        digests = sorted({digest for digest, _ in pairs})
        if (len(digests), hash_of_runs(pairs)) != (expected.runs, expected.sha256):
            result.differences.append(
                f"The runs of {where} are not the same: the statement has {expected.runs:,}, and "
                f"the archive accounts for {len(digests):,} with another hash."
            )
            continue
        for some in chunked(digests, PAGE_SIZE):
            await _compare_records(repo, past, each, some, pairs, result)
    return result


async def _compare_records(
    repo: Repository,
    past: _Past,
    day: layout.Day,
    digests: list[str],
    pairs: set[tuple[str, str]],
    result: Comparison,
) -> None:
    """What a reader gets for each run must be a history that the statement covers."""
    stored = await repo.catalog.get(digests)
    for digest in digests:
        record = stored[digest].record if digest in stored else None
        if record and record.state is State.ERASED and (erasure := await past.erasure_of(digest)):
            cause, time = erasure
            result.removed.append(
                RemovedRun(
                    namespace=day.namespace, day=day.date, digest=digest, cause=cause, time=time
                )
            )
        elif not record or record.state is not State.ARCHIVED:
            result.differences.append(
                f"The {record.key if record and record.run_id else f'run {digest}'} is no longer "
                "archived."
            )
        else:
            pair, its_day = (
                (digest, record.archival.sha256),
                layout.day_prefix_of(record.archival.storage_path),
            )
            if pair in pairs or (its_day != day.prefix and pair in await past.pairs(its_day)):
                result.unchanged += 1
            else:
                result.differences.append(
                    f"The history of the {record.key} has been replaced by another."
                )
