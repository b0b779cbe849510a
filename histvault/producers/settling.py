"""Making sure that events which went through Kafka have reached their records."""

import asyncio
from contextlib import suppress
from datetime import datetime

from histvault.consumers.sink import Sink, deliver
from histvault.filters.fields import CLOSE_TIME, select
from histvault.filters.tree import Compare, all_of
from histvault.model.close_event import CloseEvent
from histvault.model.times import now, whole_second
from histvault.producers.gaps import record_gap
from histvault.producers.listing import Lister
from histvault.runtime.logs import log
from histvault.runtime.tasks import run_until_first_ends
from histvault.storage.repository import Repository

_PATIENCE_SECONDS = 10


async def await_records(
    repo: Repository, lister: Lister, sink: Sink, start: datetime, end: datetime, runs: int
) -> None:
    """An empty backlog proves nothing, since a topic can lose messages that nobody has read."""
    catalog, namespace = repo.catalog, lister.namespace
    window = all_of(
        select([namespace]), Compare(CLOSE_TIME, ">=", start), Compare(CLOSE_TIME, "<", end)
    )
    while await catalog.count(window) < runs:
        await catalog.refresh()
        if await catalog.count(window) >= runs:
            return
        if not await catches_up_soon(sink):
            continue
        missing = 0
        async for page, _ in lister.walk(start, end):
            stored = await catalog.get([run.key.digest for run in page])
            await deliver(sink, again := [run for run in page if run.key.digest not in stored])
            missing += len(again)
        if not missing:
            horizon = whole_second(repo.summary.namespace(namespace).retention.horizon(now()))
            await record_gap(repo, namespace, start, min(end, horizon))
            return
        log.warning(
            "close events never arrived, and were sent again", namespace=namespace, runs=missing
        )


async def catches_up_soon(sink: Sink, seconds: float = _PATIENCE_SECONDS) -> bool:
    """A slow namespace's backlog must not hold the others' work up for long."""
    with suppress(TimeoutError):
        await asyncio.wait_for(sink.caught_up(), seconds)
        return True
    return False


async def await_start_of(repo: Repository, sink: Sink, run: CloseEvent) -> None:
    """Until a consumer has claimed the run, or has nothing left."""

    async def is_claimed() -> None:
        while not await repo.catalog.get([run.key.digest]):
            await asyncio.sleep(0.2)

    await run_until_first_ends(is_claimed(), sink.caught_up())
