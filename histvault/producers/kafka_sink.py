"""Close events into Kafka."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any

from histvault.kafka import Kafka
from histvault.model.close_event import CloseEvent
from histvault.producers.producer import Producer
from histvault.runtime import metrics
from histvault.runtime.health import Health
from histvault.runtime.retries import FOREVER, retry_budget
from histvault.runtime.tasks import run_all
from histvault.storage.repository import Repository
from histvault.temporal.client import Temporal

# While someone waits for the consumers, and while only the metric does.
_LAG_INTERVAL_SECONDS, _IDLE_LAG_INTERVAL_SECONDS = 2, 15
_GATHERING_SECONDS = 5


class KafkaSink:
    """A sink that publishes to Kafka, and measures how far the consumers have come."""

    may_drop_events = True

    def __init__(self, kafka: Kafka, producer: Any) -> None:
        self._kafka, self._producer = kafka, producer
        self._backlog: dict[Any, range] = {}
        self._measured, self._is_wanted = asyncio.Condition(), asyncio.Event()

    async def send(self, events: Sequence[CloseEvent]) -> list[Awaitable[None]]:
        # The few runs that a scan has waited to gather should make one pack, not one per consumer.
        settings = self._kafka.settings
        are_gathered = (
            settings.poll_seconds >= _GATHERING_SECONDS and len(events) <= settings.batch_size
        )
        await self._kafka.publish_events(self._producer, events, by_namespace=are_gathered)
        return []

    async def caught_up(self) -> None:
        # The first measurement may have begun before this call.
        await self._next_backlog()
        ends = {each: offsets.stop for each, offsets in (await self._next_backlog()).items()}
        while any(
            offsets.start < min(ends.get(partition, 0), offsets.stop)
            for partition, offsets in self._backlog.items()
        ):
            await self._next_backlog()

    async def _next_backlog(self) -> dict[Any, range]:
        async with self._measured:
            self._is_wanted.set()
            await self._measured.wait()
        return self._backlog

    async def keep_measuring_lag(self, admin: Any, reader: Any) -> None:
        while True:
            self._backlog = await self._kafka.backlog(admin, reader)
            for partition, offsets in self._backlog.items():
                metrics.CONSUMER_LAG.labels(partition.partition).set(len(offsets))
            async with self._measured:
                self._is_wanted.clear()
                self._measured.notify_all()
            await asyncio.sleep(_LAG_INTERVAL_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_wanted.wait(), _IDLE_LAG_INTERVAL_SECONDS)


async def produce(
    repo: Repository, temporal: Temporal, kafka: Kafka, namespaces: list[str], health: Health
) -> None:
    await kafka.use_for(repo.archive_id)
    async with (
        kafka.producer() as sender,
        kafka.admin() as admin,
        kafka.consumer(in_group=False) as reader,
    ):
        sink = KafkaSink(kafka, sender)
        with retry_budget(FOREVER):
            following = Producer(repo, temporal, sink, namespaces).follow(health)
            await run_all([following, sink.keep_measuring_lag(admin, reader)])
