"""Kafka: connecting, creating the topics, publishing, and measuring the group's lag."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, NamedTuple

import msgspec
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.produce import ProduceRequest

from histvault.errors import BadInput, BriefOutage, Outage, Refusal
from histvault.kafka_login import KafkaLogin, recent_connection_error
from histvault.model.close_event import CloseEvent
from histvault.runtime.retries import retry_outages
from histvault.settings import Settings

_DEADLINE_SECONDS = 20
_ARCHIVE_HEADER = "histvault-archive"
_RETENTION = {"retention.ms": str(30 * 86400 * 1000)}
_DENIALS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
)


class Message(NamedTuple):
    """A Kafka message that is about to be published."""

    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes]] | None = None


class Kafka:
    """A Kafka cluster, with the topics and the consumer group of one archive."""

    def __init__(self, settings: Settings) -> None:
        if not settings.kafka_brokers:
            raise BadInput(
                "No Kafka is configured. Set HISTVAULT_KAFKA_BROKERS or --kafka-brokers, or use "
                "`histvault archive`, which needs none."
            )
        self.settings = settings
        self.topic, self.group = settings.kafka_topic, settings.kafka_group
        self.dead_letter_topic = f"{self.topic}-dead-letters"
        self.service = f"Kafka at {','.join(settings.kafka_brokers)}"
        self._login = KafkaLogin(settings)
        self._archive_id = b""

    @contextmanager
    def as_outage(self, action: str = "") -> Iterator[None]:
        try:
            yield
        except _DENIALS as error:
            action = action or f"read {self.topic} as the group {self.group}"
            raise Refusal(self.service, f"it refused to let histvault {action}: {error}") from None
        except (errors.KafkaError, OSError) as error:
            cause = str(error) or "no answer in time"
            raise Outage(self.service, f"{cause}{recent_connection_error()}") from None

    @asynccontextmanager
    async def _started(self, make: Callable[..., Any], **options: Any) -> AsyncIterator[Any]:
        client = make(**self._login.options(), **options)
        renewing = asyncio.create_task(self._login.keep_renewing(client))
        try:
            try:
                async with asyncio.timeout(_DEADLINE_SECONDS):
                    await client.start()
            except (errors.KafkaError, OSError, ValueError) as error:
                cause = f"{str(error) or 'no answer'}{recent_connection_error()}"
                hint = "Check its address, and the TLS and SASL settings and credentials."
                raise Outage(self.service, f"{cause}. {hint}") from None
            yield client
        finally:
            renewing.cancel()
            # Stopping flushes, which never ends while Kafka is away.
            with suppress(TimeoutError, errors.KafkaError):
                stop = getattr(client, "stop", None) or client.close
                await asyncio.wait_for(stop(), 3)

    def admin(self) -> Any:
        return self._started(AIOKafkaAdminClient)

    def producer(self) -> Any:
        return self._started(
            AIOKafkaProducer,
            # Repeats are harmless, and aiokafka's idempotence never recovers from a refusal.
            acks="all",
            compression_type="zstd",
            linger_ms=5,
            max_batch_size=256 * 1024,
            max_request_size=4 * 1024 * 1024,
        )

    @asynccontextmanager
    async def consumer(self, *, in_group: bool) -> AsyncIterator[Any]:
        if in_group:
            # A consumer would learn of a denial only after it has started, and then wait.
            async with self.admin() as admin:
                with suppress(Outage):
                    await self.require_group(admin, as_member=True)
        async with self._started(
            AIOKafkaConsumer,
            group_id=self.group if in_group else None,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            session_timeout_ms=15_000,
            heartbeat_interval_ms=3000,
            rebalance_timeout_ms=60_000,
            # Compressed, so this is about a thousand close events per partition.
            max_partition_fetch_bytes=64 * 1024,
            fetch_max_wait_ms=1000,
            # How soon it notices a topic that was deleted and made again.
            metadata_max_age_ms=15_000,
        ) as consumer:
            yield consumer

    async def create_topics(self) -> None:
        wanted = {self.topic: self.settings.kafka_partitions, self.dead_letter_topic: 1}
        async with self.admin() as admin:
            with self.as_outage():
                existing = await admin.list_topics()
                missing = [_new_topic(*each) for each in wanted.items() if each[0] not in existing]
                outcomes = (await admin.create_topics(missing)).topic_errors if missing else []
        for name, code, message in outcomes:
            if code not in (0, errors.TopicAlreadyExistsError.errno):
                raise BadInput(f"{self.service} will not create the topic {name}: {message}")

    async def use_for(self, archive_id: str) -> None:
        """Refuses a topic in which another archive has published before this one."""
        self._archive_id = archive_id.encode()
        async with self.admin() as admin, self.consumer(in_group=False) as reader:
            with self.as_outage(f"read {self.topic}"):
                reader.assign(partitions := await self.partitions(admin))
                first, end = (
                    await reader.beginning_offsets(partitions),
                    await reader.end_offsets(partitions),
                )
                oldest = []
                for each in (each for each in partitions if first[each] < end[each]):
                    polled = await reader.getmany(
                        each, timeout_ms=_DEADLINE_SECONDS * 1000, max_records=100
                    )
                    oldest += [
                        message
                        for message in polled.get(each, ())
                        if self.is_from_histvault(message)
                    ]
        if oldest and self.is_foreign(min(oldest, key=lambda message: message.timestamp)):
            raise BadInput(
                f"Another archive uses the topic {self.topic} in {self.service}, and each would "
                "take the other's events. Give this one its own kafka_topic and kafka_group."
            )

    def is_from_histvault(self, message: Any) -> bool:
        return _ARCHIVE_HEADER in dict(message.headers or ())

    def is_foreign(self, message: Any) -> bool:
        """Whether another archive has published it."""
        return bool(
            dict(message.headers or ()).get(_ARCHIVE_HEADER, self._archive_id) != self._archive_id
        )

    async def partitions(self, admin: Any) -> list[TopicPartition]:
        with self.as_outage(f"describe {self.topic}"):
            (topic,) = await admin.describe_topics([self.topic])
            if topic["error_code"] == errors.TopicAuthorizationFailedError.errno:
                raise errors.TopicAuthorizationFailedError(self.topic)
        if topic["error_code"]:
            raise Outage(self.service, f"the topic {self.topic} does not exist")
        return sorted(TopicPartition(self.topic, each["partition"]) for each in topic["partitions"])

    async def publish(self, producer: Any, topic: str, messages: Sequence[Message]) -> None:
        """Returns once Kafka has acknowledged them all."""

        async def attempt() -> None:
            with self.as_outage(f"write to {topic}"):
                async with asyncio.timeout(_DEADLINE_SECONDS):
                    sent = [
                        await producer.send(topic, value, key, headers=headers)
                        for key, value, headers in messages
                    ]
                    await asyncio.shield(asyncio.gather(*sent))

        await retry_outages(attempt)

    async def publish_events(
        self, producer: Any, events: Sequence[CloseEvent], *, by_namespace: bool = False
    ) -> None:
        """Keyed by run, repeats meet in one consumer and load spreads out."""
        headers = [(_ARCHIVE_HEADER, self._archive_id)] if self._archive_id else None
        messages = [
            Message(
                (event.namespace if by_namespace else event.run_id).encode(),
                msgspec.json.encode(event),
                headers,
            )
            for event in events
        ]
        await self.publish(producer, self.topic, messages)

    async def require_write(self, producer: Any, topic: str) -> None:
        """Writes nothing: a broker checks the permission before it looks for the partition."""
        client, nowhere = producer.client, 2**31 - 1
        request = ProduceRequest(None, 1, 1000, [(topic, [(nowhere, b"")])])
        with self.as_outage(f"write to {topic}"):
            ((_, ((_, code, *_),)),) = (await client.send(client.get_random_node(), request)).topics
            if code == errors.TopicAuthorizationFailedError.errno:
                raise errors.TopicAuthorizationFailedError(topic)

    async def require_group(self, admin: Any, *, as_member: bool) -> None:
        """Does not join: a broker checks the permission before it looks for the member."""
        action = f"{'join' if as_member else 'describe'} the group {self.group}"

        async def coordinator() -> int:
            try:
                return int(await admin.find_coordinator(self.group))
            except errors.CoordinatorNotAvailableError as error:
                # A new cluster makes one when it is first asked.
                raise BriefOutage(self.service, error) from None

        with self.as_outage(action):
            node = await retry_outages(coordinator)
            if as_member:
                reply = await admin._send_request(HeartbeatRequest(self.group, -1, "nobody"), node)
                if reply.error_code == errors.GroupAuthorizationFailedError.errno:
                    raise errors.GroupAuthorizationFailedError(self.group)

    async def backlog(self, admin: Any, reader: Any) -> dict[TopicPartition, range]:
        """The offsets that the group has yet to finish."""

        async def attempt() -> dict[TopicPartition, range]:
            with self.as_outage(f"describe the group {self.group}"):
                async with asyncio.timeout(_DEADLINE_SECONDS):
                    try:
                        partitions = await self.partitions(admin)
                    except Outage:
                        # It may have been deleted. The scan sends again what it had not delivered.
                        with suppress(BadInput):
                            await self.create_topics()
                        raise
                    done = await admin.list_consumer_group_offsets(self.group, None, partitions)
                    first = await reader.beginning_offsets(partitions)
                    end = await reader.end_offsets(partitions)
            return {
                each: range(max(first[each], done[each].offset if each in done else 0), end[each])
                for each in partitions
            }

        return await retry_outages(attempt)


def _new_topic(name: str, partitions: int) -> NewTopic:
    topic = NewTopic(name, partitions, replication_factor=1, topic_configs=_RETENTION)
    # The broker's own default, which the constructor does not let one ask for.
    topic.replication_factor = -1
    return topic
