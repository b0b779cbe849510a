"""The producer and consumers as real processes, on real Kafka, MinIO and OpenSearch."""

import asyncio
import json
from collections import Counter

import minio
import pytest
from aiokafka import TopicPartition

from dev.processes import eventually
from dev.samples import run_orders
from dev.stack.servers import PASSWORD, USER
from histvault.consumers.sink import DirectSink
from histvault.kafka import Kafka, Message
from histvault.model.runs import RunKey
from histvault.model.times import now, rfc3339
from histvault.producers.kafka_sink import KafkaSink
from histvault.producers.listing import Lister
from histvault.producers.scan import Scan
from histvault.settings import load_settings
from histvault.storage.metadata import Checkpoint
from tests.support import about, delete_from_temporal, objects_in, quick_runs, temporal_says

REQUIRED_METRICS = {
    "archival_workflows_discovered_total",
    "archival_workflows_archived_total",
    "archival_workflows_failed_total",
    "archival_duration_seconds_count",
    "archival_lag_seconds_count",
    "archival_payload_size_bytes_count",
    "archival_storage_write_errors_total",
    "archival_search_index_write_errors_total",
    "archival_oldest_unarchived_age_seconds",
    "archival_retention_seconds",
    "archival_consumer_lag_messages",
    "archival_lost_runs",
}


@pytest.fixture
async def kafka(cluster):
    with cluster.environment():
        kafka = Kafka(load_settings())
    await kafka.create_topics()
    return kafka


async def publish(kafka, *values, key=b"one partition"):
    async with kafka.producer() as producer:
        await kafka.publish(producer, kafka.topic, [Message(key, value) for value in values])


def close_event(key):
    """As the docs tell others to write it."""
    return json.dumps(
        {"namespace": key.namespace, "workflowId": key.workflow_id, "runId": key.run_id}
    ).encode()


async def backlog(kafka):
    async with kafka.admin() as admin, kafka.consumer(in_group=False) as reader:
        return sum(map(len, (await kafka.backlog(admin, reader)).values()))


async def drained(kafka):
    async def is_empty():
        return not await backlog(kafka)

    await eventually(is_empty, pause=0.3)


async def archived(site, count):
    async def all_there():
        return (await site.opensearch("GET", "-archived/_count"))["count"] == count

    await eventually(all_there, pause=0.3)


async def test_two_consumers_archive_each_run_once_and_it_outlives_temporal(cluster, client, stack):
    with (
        cluster.service("produce", "-n", client.namespace) as producer,
        cluster.service("consume") as one,
        cluster.service("consume") as other,
    ):
        services = (producer, one, other)
        await asyncio.gather(*(service.ready() for service in services))
        await eventually(
            lambda: all(
                len((each.logged("assigned") or [{}])[-1].get("partitions", ())) == 6
                for each in (one, other)
            )
        )
        started = await run_orders(client, range(60))
        await archived(cluster, 60)
        records = await cluster.records()
        assert Counter(record.key[1:] for record in records) == Counter(started)

        counts = [each.metrics()["archival_workflows_archived_total"] for each in (one, other)]
        assert sum(counts) == 60 and min(counts) > 0
        await eventually(
            lambda: producer.metrics().keys() | one.metrics().keys() >= REQUIRED_METRICS, 30
        )
        assert [await service.stop() for service in services] == [0, 0, 0]
        assert all(service.logged("stopped") for service in services)

    key = records[0].key
    live = await temporal_says(
        stack.temporal.address, "workflow", "show", *about(key), "-o", "json"
    )
    await delete_from_temporal(client, key)
    assert (await cluster.run("show", *about(key), "-o", "json")).out == live


async def test_replay_redoes_each_run_once_and_leaves_the_erased_gone(cluster, client, kafka):
    live, deleted, erased = keys = await quick_runs(client, 3)
    await publish(kafka, *map(close_event, keys * 3))
    with cluster.service("consume") as consumer:
        await consumer.ready()
        await drained(kafka)
    before = {record.key: record.archival for record in await cluster.records()}
    await delete_from_temporal(client, deleted)
    await cluster.run("erase", *about(erased), "--yes")

    assert (await cluster.json("replay", "--since", rfc3339(now())))["archived"] == 0
    summary = await cluster.json("replay")
    assert (summary["archived"], summary["erased"], summary["lost"]) == (2, 1, 0)
    after = {record.key: record.archival for record in await cluster.records() if record.run_id}
    assert after.keys() == {live, deleted}
    assert all(after[key].rank > before[key].rank for key in after)
    assert after[deleted].checksum == before[deleted].checksum
    assert (await cluster.json("verify"))["problems"] == []


async def test_undecodable_messages_go_to_dead_letters_with_their_cause(cluster, client, kafka):
    (key,) = await quick_runs(client, 1)
    bad = [
        b"\xff\x00",
        b'{"namespace": "shop"}',
        close_event(key._replace(run_id="")),
        b"x" * 900_000,
    ]
    await publish(kafka, *bad, close_event(key))
    with cluster.service("consume") as consumer:
        await consumer.ready()
        await drained(kafka)
        assert consumer.metrics()["archival_dead_letters_total"] == 4
    assert [record.key for record in await cluster.records()] == [key]
    async with kafka.consumer(in_group=False) as reader:
        reader.assign([TopicPartition(kafka.dead_letter_topic, 0)])
        letters = [await reader.getone() for _ in bad]
    assert [letter.value for letter in letters[:3]] == bad[:3]
    for letter, cause in zip(letters, (b"utf-8", b"workflowId", b"UUID", b"limit"), strict=True):
        assert cause in dict(letter.headers)["cause"]


async def test_a_flood_of_bad_messages_halts_the_consumer_and_stays_in_the_topic(cluster, kafka):
    await publish(kafka, *[b"not json"] * 300)
    with cluster.service("consume") as consumer:
        assert await consumer.ended() == 1
        assert consumer.logged("Halting")
    assert await backlog(kafka) == 300


async def test_runs_that_close_while_the_bucket_refuses_writes_all_arrive(
    cluster, client, kafka, stack
):
    await cluster.archive(client.namespace)
    keys = await quick_runs(client, 30)
    bucket = cluster.env["HISTVAULT_INDEX"]
    s3 = minio.Minio(stack.minio.address, USER, PASSWORD, secure=False)
    with cluster.service(
        "consume", HISTVAULT_MAX_ATTEMPTS="1", HISTVAULT_BATCH_SIZE="4"
    ) as consumer:
        await consumer.ready()
        async with cluster.repo() as repo:
            store = repo.stores["default"]
            for name in (objects := await objects_in(store)):
                await store.delete(name)
            s3.remove_bucket(bucket)
            await publish(kafka, *map(close_event, keys))
            await eventually(lambda: consumer.metrics()["archival_storage_write_errors_total"] > 6)
            assert await backlog(kafka) == 30
            assert (await consumer.health("/healthz"), await consumer.health("/readyz")) == (
                True,
                False,
            )
            await store.create()
            for name, data in objects.items():
                await store.put(name, data)
        await drained(kafka)
    assert Counter(record.state for record in await cluster.records()) == {"ARCHIVED": 30}


async def test_sigterm_drains_and_commits_what_was_begun(cluster, shop, kafka):
    runs = [run async for run in shop.list_workflows()]
    await publish(kafka, *(close_event(RunKey(shop.namespace, run.id, run.run_id)) for run in runs))
    with cluster.service("consume", "--max-rps", "60") as consumer:
        await consumer.ready()
        await eventually(lambda: consumer.metrics()["archival_payload_size_bytes_count"])
        assert await consumer.stop() == 0
    assert await backlog(kafka) == 0
    assert Counter(record.state for record in await cluster.records()) == {"ARCHIVED": 100}


@pytest.mark.parametrize("mechanism", ["PLAIN", "scram-sha-512"])
async def test_kafka_with_tls_and_sasl(cluster, client, kafka, stack, mechanism):
    (key,) = await quick_runs(client, 1)
    await publish(kafka, close_event(key))
    secure = {
        "HISTVAULT_KAFKA_BROKERS": f"127.0.0.1:{stack.kafka.ports['secure']}",
        "HISTVAULT_KAFKA_CA_FILE": str(stack.kafka.ca_file),
        "HISTVAULT_KAFKA_SASL_MECHANISM": mechanism,
        "HISTVAULT_KAFKA_USERNAME": USER,
        "HISTVAULT_KAFKA_PASSWORD": PASSWORD,
    }
    with cluster.service("consume", **secure) as consumer:
        await consumer.ready()
        await archived(cluster, 1)
    refused = await cluster.run(
        "consume", env=secure | {"HISTVAULT_KAFKA_PASSWORD": "hunter2"}, code=1
    )
    assert "SASL" in refused.err and "hunter2" not in refused.err


async def test_events_that_the_topic_has_dropped_are_not_counted_as_consumed(
    cluster, client, kafka, monkeypatch
):
    await quick_runs(client, 3)
    async with (
        cluster.archiver() as archiver,
        kafka.producer() as sender,
        DirectSink(archiver) as consumers,
    ):
        sink, deliveries = KafkaSink(kafka, sender), []

        async def lose_the_first(events):
            deliveries.append(len(events))
            return await consumers.send(events) if len(deliveries) > 1 else []

        monkeypatch.setattr(sink, "send", lose_the_first)
        monkeypatch.setattr(sink, "caught_up", consumers.caught_up)
        lister = Lister(archiver.temporal, client.namespace, system_workflows=True)
        await (scan := Scan(lister, sink, archiver.repo, Checkpoint())).backfill(now())
        await scan.settle()
    assert deliveries == [3, 3] and await cluster.json("count") == {"count": 3}


async def test_a_second_archive_is_kept_off_the_topic(cluster, client, kafka):
    (key,) = await quick_runs(client, 1)
    shared = {name: value for name, value in cluster.env.items() if "KAFKA" in name}
    with cluster.beside("second", **shared).service("consume") as early:
        await early.ready()
        with cluster.service("produce", "-n", key.namespace):
            await eventually(lambda: early.metrics()["archival_dead_letters_total"])
    assert not await cluster.beside("second").records()
    with cluster.beside("second", **shared).service("consume") as late:
        assert await late.ended() == 2 and late.logged("Another archive uses the topic")
