"""Checking that the archive still has what a statement says it had."""

from dataclasses import dataclass, field
from datetime import date, datetime

from more_itertools import chunked

from histvault.errors import Damaged
from histvault.model.record import State
from histvault.storage import layout
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.ledger.chain import BrokenLedger
from histvault.storage.ledger.inventory import leaf_of
from histvault.storage.repository import Repository
from histvault.storage.upkeep.past import Past, hash_of_day
from histvault.storage.upkeep.statements import DayStatement, Spelt, Statement


class RemovedRun(Spelt):
    """A run of a statement that has been erased since, or those of one day that have expired."""

    namespace: str
    day: date
    cause: str
    time: datetime
    runs: int = 1
    digest: str = ""


@dataclass
class Comparison:
    """What has become of a statement's runs."""

    unchanged: int = 0
    removed: list[RemovedRun] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)


async def compare(repo: Repository, statement: Statement) -> Comparison:
    """By checksums alone. That the histories match those is for a verification to show."""
    result, past = Comparison(), Past(repo, statement.ledger)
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
        await _compare_day(repo, past, each, expected, result)
    return result


async def _compare_day(
    repo: Repository, past: Past, day: layout.Day, expected: DayStatement, result: Comparison
) -> None:
    where = f"namespace {day.namespace!r} that closed on {day.date}"
    try:
        pairs = await past.pairs(day.prefix)
    except Damaged as error:
        result.differences.append(
            f"The {expected.runs:,} runs of {where} cannot be checked. {error}"
        )
        return
    gone, digests = past.expired.get(day.prefix), {digest for digest, _ in pairs}
    accounted = len(digests) + (len(gone.leaves) + gone.without_leaves if gone else 0)
    if gone and gone.without_leaves:
        # The whole day has expired, so there is no history left to vouch for.
        is_same = accounted >= expected.runs and not await past.has_packs(day.prefix)
        stored = await repo.catalog.get(digests)
        digests = {digest for digest, each in stored.items() if each.record.state is State.ERASED}
    else:
        is_same = hash_of_day(pairs, gone.leaves if gone else ()) == expected.sha256
        is_same &= accounted >= expected.runs >= len(digests)
        digests -= {pair[0] for pair in pairs if gone and leaf_of(pair) in gone.leaves}
    if not is_same:
        result.differences.append(
            f"The runs of {where} are not the same: the statement has {expected.runs:,}, and the "
            f"archive accounts for {accounted:,} with another hash."
        )
        return
    for some in chunked(sorted(digests), PAGE_SIZE):
        await _compare_records(repo, past, day, some, pairs, result)
    if gone and (runs := expected.runs - len(digests)):
        result.removed.append(
            RemovedRun(
                namespace=day.namespace, day=day.date, runs=runs, cause="expired", time=gone.time
            )
        )


async def _compare_records(
    repo: Repository,
    past: Past,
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
