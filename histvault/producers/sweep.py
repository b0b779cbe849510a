"""The due sweep: the one mechanism behind delays, retries and abandoned claims."""

import asyncio
from collections.abc import Collection
from datetime import timedelta

from histvault.consumers import states
from histvault.consumers.sink import Sink, deliver
from histvault.filters.fields import DUE_AT, NEWEST_FIRST, STATE, in_namespaces
from histvault.filters.tree import Compare, Filter, Order, all_of, is_in
from histvault.model.close_event import CloseEvent
from histvault.model.record import Record, State
from histvault.model.times import now
from histvault.storage.catalogs import Catalog
from histvault.storage.catalogs.base import Stored

_INTERVAL_SECONDS = 5
# If the event is lost on its way, the run comes up again after this long.
_REPUBLISH_AFTER = timedelta(minutes=2)


async def sweep(catalog: Catalog, sink: Sink, namespaces: Collection[str] | None) -> None:
    due = all_of(Compare(DUE_AT, "<=", now()), in_namespaces(namespaces))
    async for records in catalog.scan(due, (Order(DUE_AT), *NEWEST_FIRST)):
        # A search can lag behind the records.
        stored = await catalog.get([record.key.digest for record in records])
        seen = {
            digest: each
            for digest, each in stored.items()
            if (due_at := each.record.archival.due_at) and due_at <= now()
        }
        await deliver(sink, [CloseEvent.due_for(each.record) for each in seen.values()])

        def move_on(
            digest: str, record: Record | None, seen: dict[str, Stored] = seen
        ) -> Record | None:
            if record != seen[digest].record:
                return None
            return seen[digest].record.with_archival(due_at=now() + _REPUBLISH_AFTER)

        await catalog.update(seen, move_on, seen)


async def keep_sweeping(catalog: Catalog, sink: Sink) -> None:
    while True:
        # Publishing into a backlog would only lengthen it.
        await sink.caught_up()
        await sweep(catalog, sink, None)
        await asyncio.sleep(_INTERVAL_SECONDS)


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
