"""One member of the consumer group: poll, archive, and commit offsets in order."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from aiokafka import ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import KafkaError

from histvault.consumers.archiver import BATCHES_AT_ONCE, DRAIN_SECONDS, Archiver
from histvault.consumers.dead_letters import DeadLetters, decode_messages
from histvault.kafka import Kafka
from histvault.runtime import metrics
from histvault.runtime.health import Health
from histvault.runtime.logs import log
from histvault.runtime.retries import FOREVER, retry_budget
from histvault.runtime.tasks import cancel_all
from histvault.storage.repository import Repository
from histvault.temporal.client import Temporal

_BATCH_AGE_SECONDS = 0.5
# A poll returns as soon as there is a message, so one with nothing else to do can be long.
_POLL_MS, _IDLE_POLL_MS = 100, 5000
# Reading far ahead is what lets a quiet namespace's events pass those of a slow one.
_EVENTS_AHEAD = 20_000
# A batch that is older is slow, and no reason for the next to wait and fill up.
_RECENT_SECONDS = 2


class _InFlight(NamedTuple):
    work: asyncio.Task[None]
    offsets: dict[TopicPartition, int]
    events: int
    started_at: float


class Member(ConsumerRebalanceListener):  # type: ignore[misc]
    """One member of Kafka's consumer group."""

    def __init__(
        self, consumer: Any, kafka: Kafka, temporal: Temporal, archiver: Archiver, dead: DeadLetters
    ) -> None:
        self._consumer, self._kafka, self._temporal = consumer, kafka, temporal
        self._archiver, self._dead_letters = archiver, dead
        self._messages: list[Any] = []
        self._first_message_at = 0.0
        # A batch that started now could commit past those that the rebalance cancels.
        self._is_rebalancing = False
        self._in_flight: deque[_InFlight] = deque()
        self._finished: dict[TopicPartition, int] = {}
        self._committed: dict[TopicPartition, int] = {}
        self._committing = asyncio.Lock()

    async def run(self, health: Health) -> None:
        """Until cancelled, and then it drains."""
        self._consumer.subscribe([self._kafka.topic], listener=self)
        try:
            while True:
                await self._poll()
                if self._batch_is_ready() and not self._is_rebalancing:
                    self._start_batch()
                if await self._commit_finished() or not self._in_flight:
                    health.progressed()
                self._report_lag()
        finally:
            try:
                await self._drain()
            finally:
                await cancel_all(batch.work for batch in self._in_flight)

    def _unfinished(self) -> list[_InFlight]:
        return [batch for batch in self._in_flight if not batch.work.done()]

    async def _poll(self) -> None:
        room = self._archiver.batch_size - len(self._messages)
        if not room:
            # Polling nothing keeps us in the group, however long an outage lasts.
            self._consumer.pause(*self._consumer.assignment())
            if self._in_flight:
                await asyncio.wait(
                    [batch.work for batch in self._unfinished() or self._in_flight],
                    timeout=1,
                    return_when=asyncio.FIRST_COMPLETED,
                )
        elif paused := self._consumer.paused():
            self._consumer.resume(*paused)
        is_idle = not (self._messages or self._in_flight or self._finished)
        with self._kafka.as_outage():
            polled = await self._consumer.getmany(
                timeout_ms=room and (_IDLE_POLL_MS if is_idle else _POLL_MS), max_records=room or 1
            )
        if not self._messages:
            self._first_message_at = time.monotonic()
        for messages in polled.values():
            self._messages += messages

    def _batch_is_ready(self) -> bool:
        if not self._messages or sum(each.events for each in self._unfinished()) >= _EVENTS_AHEAD:
            return False
        # While others are at work, a batch may as well fill up.
        is_old = time.monotonic() - self._first_message_at >= _BATCH_AGE_SECONDS
        recent = [
            each
            for each in self._unfinished()
            if each.started_at > time.monotonic() - _RECENT_SECONDS
        ]
        is_wanted = is_old and len(recent) < 2
        return is_wanted or len(self._messages) >= self._archiver.batch_size

    def _start_batch(self) -> None:
        messages, self._messages = self._messages, []
        events, undecodable = decode_messages(self._kafka, messages)
        self._dead_letters.admit(undecodable)

        async def work() -> None:
            if undecodable:
                await self._dead_letters.publish(undecodable)
            await self._archiver.archive(events)

        ends = {message.partition: message.offset + 1 for message in messages}
        offsets = {TopicPartition(self._kafka.topic, number): end for number, end in ends.items()}
        self._in_flight.append(
            _InFlight(asyncio.create_task(work()), offsets, len(messages), time.monotonic())
        )

    async def _commit_finished(self) -> bool:
        """An offset passes a batch only when every earlier batch has finished too."""
        async with self._committing:
            progressed = False
            while self._in_flight and self._in_flight[0].work.done():
                # A batch that failed stays first in line, so nothing is committed past it.
                self._in_flight[0].work.result()
                self._finished |= self._in_flight.popleft().offsets
                progressed = True
            if self._finished:
                try:
                    await asyncio.wait_for(self._consumer.commit(self._finished), 5)
                except (KafkaError, TimeoutError) as error:
                    log.warning(
                        "could not commit offsets; they may be redelivered", cause=repr(error)
                    )
                else:
                    self._committed |= self._finished
                    self._finished = {}
            return progressed

    async def _drain(self) -> None:
        """The first batches may finish. The rest store what they have, and are delivered again."""
        works = [batch.work for batch in self._in_flight]
        if first := [batch.work for batch in self._unfinished()[:BATCHES_AT_ONCE]]:
            await asyncio.wait(first, timeout=DRAIN_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
        await self._commit_finished()
        self._in_flight = deque(batch for batch in self._in_flight if batch.work not in works)
        await cancel_all(works)

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        self._messages, self._is_rebalancing = [], True
        # A failure is raised by `run`; aiokafka would swallow it here.
        with suppress(Exception):
            await self._drain()

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        # What was polled before is delivered again, to whoever owns its partition now.
        self._messages, self._finished, self._committed = [], {}, {}
        self._is_rebalancing = False
        for batch in self._in_flight:
            batch.offsets.clear()
        metrics.CONSUMER_LAG.clear()
        total = len(self._consumer.partitions_for_topic(self._kafka.topic) or assigned)
        self._temporal.take_share(max(len(assigned), 1) / max(total, 1))
        log.info("assigned partitions", partitions=sorted(each.partition for each in assigned))

    def _report_lag(self) -> None:
        for partition, offset in self._committed.items():
            if partition in self._consumer.assignment():
                end = self._consumer.highwater(partition) or offset
                metrics.CONSUMER_LAG.labels(partition.partition).set(max(0, end - offset))


async def consume(repo: Repository, temporal: Temporal, kafka: Kafka, health: Health) -> None:
    archiver = Archiver(repo, temporal, progress=lambda _: health.progressed())
    await kafka.use_for(repo.archive_id)
    async with kafka.producer() as producer, kafka.consumer(in_group=True) as consumer:
        health.started = True
        try:
            with retry_budget(FOREVER):
                await Member(consumer, kafka, temporal, archiver, DeadLetters(kafka, producer)).run(
                    health
                )
        finally:
            log.info("stopped consuming", runs=dict(archiver.outcomes))
