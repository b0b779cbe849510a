"""Checking Kafka, without publishing, joining the group or creating a topic."""

from contextlib import AsyncExitStack

from histvault.doctor.checks import Checks
from histvault.kafka import Kafka
from histvault.settings import Settings

_FETCH_MS = 1500


async def check_kafka(checks: Checks, settings: Settings, role: str, archive_id: str) -> None:
    async with AsyncExitStack() as resources:
        async with checks.of("Kafka", "connect") as check:
            kafka = Kafka(settings)
            admin = await resources.enter_async_context(kafka.admin())
            producer = await resources.enter_async_context(kafka.producer())
            with kafka.as_outage("list topics"):
                existing = await admin.list_topics()
            check.detail = ",".join(settings.kafka_brokers)
        if checks.has_failed("Kafka"):
            return
        topic, group = kafka.topic, kafka.group
        written = kafka.dead_letter_topic if role == "consume" else topic
        async with checks.of("Kafka", "write", f"Allow Write on the topic {written}.") as check:
            await kafka.require_write(producer, written)
            check.detail = written
        async with checks.of("Kafka", "topics", f"Allow Read on the topic {topic}.") as check:
            if missing := [
                name for name in (topic, kafka.dead_letter_topic) if name not in existing
            ]:
                check.skip(
                    f"Missing or hidden: {', '.join(missing)}.",
                    "Let the first start create them, or create them and allow Describe.",
                )
            else:
                async with kafka.consumer(in_group=False) as reader:
                    with kafka.as_outage(f"read {topic}"):
                        reader.assign(partitions := await kafka.partitions(admin))
                        await reader.getmany(timeout_ms=_FETCH_MS, max_records=1)
                await kafka.use_for(archive_id)
                check.detail = (
                    f"{topic} has {len(partitions)} partitions, and is no other archive's."
                )
        if role != "serve":
            allow = f"Allow {'Read' if role == 'consume' else 'Describe'} on the group {group}."
            async with checks.of("Kafka", "group", allow) as check:
                await kafka.require_group(admin, as_member=role == "consume")
                check.detail = group
