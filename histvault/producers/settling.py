"""Making sure that events which went through Kafka have reached their records."""

from datetime import datetime

from histvault.consumers.sink import Sink, deliver
from histvault.filters.fields import CLOSE_TIME, select
from histvault.filters.tree import Compare, all_of
from histvault.model.times import now, whole_second
from histvault.producers.gaps import record_gap
from histvault.producers.listing import Lister
from histvault.runtime.logs import log
from histvault.storage.repository import Repository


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
        await sink.caught_up()
