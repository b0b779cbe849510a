"""Reading the topic again, beside the consumer group and without moving its offsets."""

import time
from collections.abc import Awaitable
from datetime import datetime
from typing import Any

from histvault.consumers.dead_letters import decode_messages
from histvault.consumers.sink import Sink
from histvault.errors import Outage
from histvault.kafka import Kafka
from histvault.model.close_event import CloseEvent
from histvault.model.times import to_micros

_SILENCE_SECONDS = 60


async def replay_topic(
    kafka: Kafka, sink: Sink, since: datetime | None, namespaces: list[str] | None
) -> None:
    """Send on every close event that is in the topic now, or was published from `since` on."""
    receipts: list[Awaitable[None]] = []
    events: list[CloseEvent] = []
    async with kafka.admin() as admin, kafka.consumer(in_group=False) as reader:
        with kafka.as_outage():
            ends = await _seek(reader, await kafka.partitions(admin), since)
            heard_at = time.monotonic()
            while ends := {
                each: end for each, end in ends.items() if await reader.position(each) < end
            }:
                polled = await reader.getmany(*ends, timeout_ms=1000, max_records=1000)
                if not polled and time.monotonic() - heard_at > _SILENCE_SECONDS:
                    raise Outage(kafka.service, "it stopped delivering the topic")
                for messages in polled.values():
                    # The group has dead-lettered the undecodable ones already.
                    decoded, _ = decode_messages(kafka, messages)
                    events += [
                        e for e in decoded if namespaces is None or e.namespace in namespaces
                    ]
                if len(events) >= kafka.settings.batch_size:
                    receipts += await sink.send(events)
                    events = []
                heard_at = time.monotonic() if polled else heard_at
    for receipt in receipts + await sink.send(events):
        await receipt


async def _seek(reader: Any, partitions: list[Any], since: datetime | None) -> dict[Any, int]:
    reader.assign(partitions)
    ends: dict[Any, int] = await reader.end_offsets(partitions)
    millis = max(0, to_micros(since) // 1000) if since else 0
    starts = await reader.offsets_for_times(dict.fromkeys(partitions, millis))
    for partition, start in starts.items():
        reader.seek(partition, start.offset if start else ends[partition])
    return ends
