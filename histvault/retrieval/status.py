"""Is everything archived, and how long until retention takes what is not?"""

from collections import Counter
from collections.abc import Collection
from datetime import date, datetime, timedelta
from typing import NamedTuple

import msgspec

from histvault.filters.fields import (
    IS_ARCHIVED,
    LOST,
    NAMESPACE,
    STATE,
    STATUS,
    closed_on,
    in_namespaces,
)
from histvault.filters.tree import Not, all_of, is_in
from histvault.model.record import WAITING_STATES, State
from histvault.model.runs import Status
from histvault.model.times import EPOCH, now
from histvault.runtime.tasks import run_all
from histvault.storage import layout
from histvault.storage.catalogs import Catalog
from histvault.storage.metadata import known_namespaces, load_checkpoints, load_namespaces
from histvault.storage.repository import Repository


class NamespaceStatus(msgspec.Struct, rename="camel"):
    """The state of one namespace's archiving."""

    namespace: str
    runs: dict[State, int]
    # Those RETRY_EXHAUSTED runs that Temporal has deleted.
    lost: int = 0
    retention_seconds: float | None = None
    # Every run that closed before this has a record.
    scanned_until: datetime | None = None
    oldest_unarchived_age_seconds: float | None = None
    seconds_left: float | None = None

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
    from histvault.storage.packs.listing import packs_of

    stored = Counter[date]()
    for ref in await packs_of(repo.stores.values(), namespaces):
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
    catalog: Catalog, namespaces: Collection[str] | None
) -> list[NamespaceStatus]:
    within = in_namespaces(namespaces)
    tallies = await catalog.tally(all_of(within), [STATE, NAMESPACE])
    is_lost = all_of(is_in(STATE, State.RETRY_EXHAUSTED), is_in(LOST, True))
    unfinished = is_in(STATE, *WAITING_STATES, State.RETRY_EXHAUSTED)
    at_risk = await catalog.tally(all_of(within, unfinished, Not(is_lost)), [NAMESPACE])
    earliest = {tally.group[0]: tally.earliest_close for tally in at_risk}

    names = await known_namespaces(catalog) if namespaces is None else namespaces
    statuses = {
        name: NamespaceStatus(name, dict.fromkeys(State, 0))
        for name in sorted({*names, *(tally.group[1] for tally in tallies)})
    }
    for (state, name), count, _ in tallies:
        statuses[name].runs[State(state)] = count
    for (name,), count, _ in await catalog.tally(all_of(within, is_lost), [NAMESPACE]):
        if name in statuses:
            statuses[name].lost = count
    checkpoints = await load_checkpoints(catalog, statuses)
    known = await load_namespaces(catalog, statuses)
    for name, status in statuses.items():
        status.retention_seconds = retention = known[name].retention_seconds
        if checkpoints[name].settled_until > EPOCH:
            status.scanned_until = checkpoints[name].settled_until
        # Until a scan has said otherwise, a run may be about to be deleted.
        worst_case = now() - timedelta(seconds=retention) if retention else None
        if times := [
            time for time in (status.scanned_until or worst_case, earliest.get(name)) if time
        ]:
            age = max(0, round((now() - min(times)).total_seconds()))
            status.oldest_unarchived_age_seconds = age
            status.seconds_left = retention - age if retention else None
    return list(statuses.values())
