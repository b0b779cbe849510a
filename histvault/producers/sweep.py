"""The due sweep: the one mechanism behind delays, retries and abandoned claims."""

import asyncio
from collections.abc import Callable, Collection
from datetime import timedelta

from histvault.consumers import states
from histvault.consumers.sink import Sink, deliver
from histvault.filters.fields import (
    CLOSE_TIME,
    DUE_AT,
    NAMESPACE,
    NEWEST_FIRST,
    STATE,
    in_namespaces,
)
from histvault.filters.tree import Compare, Filter, Order, all_of, is_in
from histvault.model.close_event import CloseEvent
from histvault.model.record import Record, State
from histvault.model.times import EPOCH, now
from histvault.producers.scope import is_own
from histvault.producers.settling import catches_up_soon
from histvault.storage.catalogs import Catalog
from histvault.storage.catalogs.base import Stored
from histvault.storage.repository import Repository
from histvault.temporal.client import Temporal

_INTERVAL_SECONDS = 5
# If the event is lost on its way, the run comes up again after this long.
_REPUBLISH_AFTER = timedelta(minutes=2)


async def sweep(
    repo: Repository, temporal: Temporal, sink: Sink, namespaces: Collection[str] | None
) -> None:
    """Only the runs of this Temporal, since another would call them lost."""
    catalog, time = repo.catalog, now()
    due = Compare(DUE_AT, "<=", time)
    # A delayed run is due early if retention has been shortened since it was judged.
    horizons = {
        name: state.retention.horizon(time, states.USABLE_RETENTION)
        for name, state in repo.summary.namespaces.items()
        if any(rule.delay for rule in repo.policy.rules)
    }

    def is_due(record: Record) -> bool:
        at, closed = record.archival, record.close_time
        is_late = at.policy and closed and closed < horizons.get(record.namespace, EPOCH)
        return bool(at.due_at and (at.due_at <= time or is_late))

    late = all_of(
        is_in(STATE, State.PENDING), Compare(CLOSE_TIME, "<", max(horizons.values(), default=EPOCH))
    )
    for where in (due, late) if horizons else (due,):
        for (name,), _, _ in await catalog.tally(
            all_of(where, in_namespaces(namespaces)), [NAMESPACE]
        ):
            if await is_own(repo, temporal, name):
                horizon = (
                    None if where is due else Compare(CLOSE_TIME, "<", horizons.get(name, EPOCH))
                )
                await _publish(catalog, sink, all_of(where, in_namespaces([name]), horizon), is_due)


async def _publish(
    catalog: Catalog, sink: Sink, where: Filter, is_due: Callable[[Record], bool]
) -> None:
    async for records in catalog.scan(where, (Order(DUE_AT), *NEWEST_FIRST)):
        # A search can lag behind the records.
        stored = await catalog.get([record.key.digest for record in records])
        seen = {digest: each for digest, each in stored.items() if is_due(each.record)}
        await deliver(sink, [CloseEvent.due_for(each.record) for each in seen.values()])

        def move_on(
            digest: str, record: Record | None, seen: dict[str, Stored] = seen
        ) -> Record | None:
            if record != seen[digest].record:
                return None
            return seen[digest].record.with_archival(due_at=now() + _REPUBLISH_AFTER)

        await catalog.update(seen, move_on, seen)


async def has_due_runs(catalog: Catalog) -> bool:
    return await catalog.count(Compare(DUE_AT, "<=", now())) > 0


async def keep_sweeping(repo: Repository, temporal: Temporal, sink: Sink) -> None:
    while True:
        # Rules with a delay can make runs due early, which only a whole sweep finds.
        has_delays = any(rule.delay for rule in repo.policy.rules)
        if has_delays or await has_due_runs(repo.catalog):
            # Publishing into a backlog would only lengthen it.
            await catches_up_soon(sink, _REPUBLISH_AFTER.total_seconds())
            await sweep(repo, temporal, sink, None)
        await asyncio.sleep(max(_INTERVAL_SECONDS, repo.settings.poll_seconds / 2))


async def revive(catalog: Catalog, digests: Collection[str]) -> list[CloseEvent]:
    """Give exhausted runs their attempts back. The sweep finds them, if the caller does not."""

    def decide(_: str, record: Record | None) -> Record | None:
        is_exhausted = record and record.state is State.RETRY_EXHAUSTED
        return states.revived(record, now()) if record and is_exhausted else None

    stored = await catalog.update(digests, decide)
    return [
        CloseEvent.due_for(each.record) for each in stored.values() if each.record.archival.due_at
    ]


async def retry(catalog: Catalog, sink: Sink, where: Filter) -> None:
    """Try exhausted and failed runs again now."""
    await catalog.refresh()
    stuck = all_of(is_in(STATE, State.RETRY_EXHAUSTED, State.FAILED), where)
    async for records in catalog.scan(stuck):
        await deliver(sink, await revive(catalog, [record.key.digest for record in records]))
