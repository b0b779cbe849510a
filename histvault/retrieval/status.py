"""Is everything archived, and how long until retention takes what is not?"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import NamedTuple

import msgspec

from histvault.errors import HistvaultError
from histvault.filters.fields import (
    FIELDS,
    IS_ARCHIVED,
    IS_AWAITED,
    IS_LOST,
    NAMESPACE,
    STATE,
    STATUS,
    closed_on,
    in_namespaces,
)
from histvault.filters.tree import all_of, is_in
from histvault.model.record import State
from histvault.model.retention import Retention
from histvault.model.runs import Status
from histvault.model.times import EPOCH, now, whole_second
from histvault.runtime.retries import retry_budget
from histvault.runtime.tasks import run_all
from histvault.storage import layout
from histvault.storage.ledger.summary import Damage, Gap
from histvault.storage.marker import read_marker
from histvault.storage.metadata import (
    Checkpoint,
    known_namespaces,
    load_checkpoints,
    load_namespaces,
)
from histvault.storage.namespaces import ways_forward
from histvault.storage.repository import Repository


class NamespaceStatus(msgspec.Struct, rename="camel"):
    """The state of one namespace's archiving."""

    namespace: str
    runs: dict[State, int]
    # Those RETRY_EXHAUSTED runs that Temporal has deleted.
    lost: int = 0
    # Archived runs with payloads in external storage, which the archive does not hold.
    not_self_contained: int = 0
    # The shortest that can apply to the oldest unarchived run.
    retention_seconds: float | None = None
    # Every run that closed before this has a record.
    scanned_until: datetime | None = None
    oldest_unarchived_age_seconds: float | None = None
    seconds_left: float | None = None
    retired: bool = False
    # Those that nobody has acknowledged, and the one that the next scan will find.
    gaps: list[Gap] = []
    # In words, all that an operator must act on: the gaps, damage, and stores that are away.
    problems: list[str] = []

    @property
    def is_at_risk(self) -> bool:
        """As the alert has it: two thirds of retention are used."""
        return self.seconds_left is not None and self.seconds_left * 3 < (
            self.retention_seconds or 0
        )


class DayFigures(NamedTuple):
    """The runs, failures and stored bytes of one close day."""

    date: date
    runs: int
    failures: int
    stored_bytes: int


async def read_recent_days(
    repo: Repository, namespaces: Collection[str] | None, count: int
) -> list[DayFigures]:
    from histvault.storage.packs.listing import packs_since

    stored = Counter[date]()
    for ref in await packs_since(repo, namespaces, now().date() - timedelta(days=count)):
        stored[layout.date_of(ref.name)] += ref.size

    async def figures(day: date) -> DayFigures:
        if day not in stored:
            return DayFigures(day, 0, 0, 0)
        where = all_of(IS_ARCHIVED, in_namespaces(namespaces), closed_on(day))
        failures = [
            await repo.catalog.count(all_of(where, is_in(STATUS, status)))
            for status in (Status.FAILED, Status.TIMED_OUT)
        ]
        return DayFigures(day, await repo.catalog.count(where), sum(failures), stored[day])

    return await run_all(
        figures(now().date() - timedelta(days=ago)) for ago in reversed(range(count))
    )


async def read_status(
    repo: Repository, namespaces: Collection[str] | None, states: Collection[State] = tuple(State)
) -> list[NamespaceStatus]:
    """It counts only the runs in these states. Nothing else grows with the archive."""
    catalog, within = repo.catalog, in_namespaces(namespaces)
    tallies = await catalog.tally(all_of(is_in(STATE, *states), within), [STATE, NAMESPACE])
    awaited = await catalog.tally(all_of(within, IS_AWAITED), [NAMESPACE])
    earliest = {tally.group[0]: tally.earliest_close for tally in awaited}
    summary, damage = repo.summary, await repo.known_damage()
    if namespaces is None:
        damaged = (layout.namespace_of(each.name) for each in damage if layout.is_pack(each.name))
        namespaces = {
            *await known_namespaces(catalog),
            *summary.namespaces,
            *(gap.namespace for gap in summary.gaps),
            *damaged,
        }
    statuses = {
        name: NamespaceStatus(name, dict.fromkeys(states, 0))
        for name in sorted({*namespaces, *(tally.group[1] for tally in tallies)})
    }
    for (state, name), count, _ in tallies:
        statuses[name].runs[State(state)] = count
    for (name,), count, _ in await catalog.tally(all_of(within, IS_LOST), [NAMESPACE]):
        if name in statuses:
            statuses[name].lost = count
    external = all_of(IS_ARCHIVED, within, is_in(FIELDS["payloadsExternal"], True))
    for (name,), count, _ in (
        await catalog.tally(external, [NAMESPACE]) if State.ARCHIVED in states else ()
    ):
        if name in statuses:
            statuses[name].not_self_contained = count
    checkpoints, known = (
        await load_checkpoints(catalog, statuses),
        await load_namespaces(catalog, statuses),
    )
    general = _general_problems(await unreachable_stores(repo), damage)
    for name, status in statuses.items():
        state = summary.namespace(name)
        retention = state.retention if state.id else Retention(known[name].retention_seconds)
        status.retired, status.gaps = state.retired, summary.open_gaps(name)
        _add_times(status, checkpoints[name], retention, earliest.get(name))
        if not state.retired and (
            gap := await _coming_gap(repo, name, checkpoints[name], retention)
        ):
            status.gaps.append(gap)
        of_packs = (each for each in damage if each.name.startswith(layout.namespace_prefix(name)))
        status.problems = [*general, *map(str, (*status.gaps, *of_packs))]
        if summary.is_undecided(name):
            status.problems.append(
                f"Another namespace has taken the name {name!r} in Temporal, and is not being "
                f"archived. {ways_forward(name)}"
            )
    return list(statuses.values())


def _add_times(
    status: NamespaceStatus,
    checkpoint: Checkpoint,
    retention: Retention,
    earliest_awaited: datetime | None,
) -> None:
    time = now()
    if checkpoint.settled_until > EPOCH and not checkpoint.is_in_the_future:
        status.scanned_until = checkpoint.settled_until
    # Until a scan has said otherwise, a run may be about to be deleted.
    unscanned = status.scanned_until or (retention.horizon(time) if retention.seconds else None)
    oldest = min(
        filter(None, (None if status.retired else unscanned, earliest_awaited)), default=None
    )
    if shortest := retention.shortest_for(oldest or time):
        status.retention_seconds = shortest.total_seconds()
    if oldest:
        status.oldest_unarchived_age_seconds = age = max(0, round((time - oldest).total_seconds()))
        status.seconds_left = status.retention_seconds and status.retention_seconds - age


async def _coming_gap(
    repo: Repository, name: str, checkpoint: Checkpoint, retention: Retention
) -> Gap | None:
    """Retention has overtaken the scan, which may not be running to record that."""
    first_scan_at, horizon = (
        repo.summary.namespace(name).first_scan_at,
        whole_second(retention.horizon(now())),
    )
    start = max(checkpoint.listed_until, checkpoint.scanned_until, first_scan_at or EPOCH)
    if start == EPOCH or start >= horizon:
        return None
    start = max(start, (await repo.ledger.inventory()).covered_until(name))
    return Gap(name, start, horizon, "retention", now()) if start < horizon else None


async def general_problems(repo: Repository) -> list[str]:
    """Those that concern every namespace."""
    return _general_problems(await unreachable_stores(repo), await repo.known_damage())


def _general_problems(unreachable: list[str], damage: list[Damage]) -> list[str]:
    return [
        *(
            f"The store {name!r} cannot be read. Check its setting, its disk and its server."
            for name in unreachable
        ),
        *(str(each) for each in damage if not each.name.startswith(layout.PACKS)),
    ]


async def unreachable_stores(repo: Repository) -> list[str]:
    """The ids of those that the archive needs and that do not show their marker now."""
    unreachable = []
    for store in repo.stores_in_use:
        marker = None
        with suppress(HistvaultError), retry_budget(0):
            marker = await read_marker(store)
        if not marker or (marker.archive_id, marker.store_id) != (repo.archive_id, store.id):
            unreachable.append(store.id)
    states = repo.summary.stores.items()
    if not unreachable and any(
        state != "retired" and not repo.has_store(name) for name, state in states
    ):
        unreachable += [
            name for name in sorted(await repo.needed_stores()) if not repo.has_store(name)
        ]
    return unreachable
