"""One run or one namespace in trouble holds nothing else up."""

import asyncio
import os
import socket
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
from grpc import StatusCode

from dev.processes import eventually
from dev.proxy import temporal_proxy
from histvault.consumers import batch
from histvault.consumers.archiver import Archiver
from histvault.consumers.sink import DirectSink
from histvault.errors import ServiceError
from histvault.filters.fields import IS_ARCHIVED
from histvault.kafka import Kafka, Message
from histvault.model.close_event import CloseEvent
from histvault.model.record import State
from histvault.model.times import now
from histvault.producers import scan
from histvault.producers.producer import Producer
from histvault.runtime import limits, retries
from histvault.runtime.health import Health
from histvault.runtime.tasks import cancel_all, run_until_first_ends
from histvault.settings import Settings, load_settings
from histvault.storage.catalogs.opensearch_client import OpenSearchClient
from histvault.storage.stores import open_store
from histvault.temporal import client as temporal_client
from tests.consumers.test_archiver import asked_for
from tests.support import quick_runs


@pytest.mark.parametrize("fault", ["busy", "dead shard", "no answer"])
async def test_a_workflow_in_trouble_is_deferred_by_itself(embedded, stack, shop, fault):
    async def trouble(call):
        if (run := asked_for(call)) and run.workflow_id == "order-42":
            if fault == "busy":
                await call.context.abort(StatusCode.RESOURCE_EXHAUSTED, "Workflow is busy.")
            code = StatusCode.UNAVAILABLE if fault == "dead shard" else StatusCode.DEADLINE_EXCEEDED
            await call.context.abort(code, fault)
        return await call.forward()

    async with temporal_proxy(stack.temporal.address, trouble) as address:
        assert await embedded.archive(shop.namespace, address) == {"archived": 99, "failed": 1}
    assert "order-42" in (await embedded.run("status")).out
    assert (await embedded.json("status"))[0]["scannedUntil"]


async def test_a_quiet_namespace_passes_one_that_is_throttled(site, stack, shop, client):
    async def throttle_the_shop(call):
        if asked_for(call) and shop.namespace.encode() in call.request:
            await call.context.abort(StatusCode.RESOURCE_EXHAUSTED, "namespace rate limit exceeded")
        return await call.forward()

    namespaces = "-n", shop.namespace, "-n", client.namespace
    commands = (
        [("produce", *namespaces), ("consume",)]
        if site.is_cluster
        else [("archive", "-f", *namespaces)]
    )
    async with temporal_proxy(stack.temporal.address, throttle_the_shop) as address:
        with ExitStack() as running:
            *_, worker = [
                running.enter_context(
                    site.service(*each, TEMPORAL_ADDRESS=address, HISTVAULT_BATCH_SIZE="5")
                )
                for each in commands
            ]
            await eventually(lambda: worker.health("/healthz"))
            await eventually(lambda: worker.metrics().get("archival_temporal_throttled_total"))
            await quick_runs(client, 3)
            await eventually(lambda: worker.metrics().get("archival_workflows_archived_total") == 3)


@pytest.mark.parametrize("ending", ["time passes", "a stop"])
async def test_what_is_fetched_is_stored_while_the_rest_hangs(
    embedded, stack, client, monkeypatch, ending
):
    keys = await quick_runs(client, 4)
    monkeypatch.setattr(batch, "_FLUSH_SECONDS", 0.1 if ending == "time passes" else 3600)
    monkeypatch.setattr(batch, "_SECONDS_TO_CLEAN_UP", 60)
    monkeypatch.setattr(temporal_client, "_USUAL_SECONDS", 3600)

    async def hang_one(call):
        if (run := asked_for(call)) and run.run_id == keys[0].run_id:
            await asyncio.Future()
        return await call.forward()

    async def are_stored():
        return await archiver.repo.catalog.count(IS_ARCHIVED) == 3

    steps = []
    async with (
        temporal_proxy(stack.temporal.address, hang_one) as address,
        embedded.archiver(address) as archiver,
    ):
        archiving = asyncio.create_task(
            Archiver(archiver.repo, archiver.temporal, progress=steps.append).archive(
                [CloseEvent(*key) for key in keys]
            )
        )
        await eventually(are_stored if ending == "time passes" else lambda: len(steps) == 3)
        await cancel_all([archiving])
    states = {record.key: record.state for record in await embedded.records()}
    assert states == dict.fromkeys(keys, State.ARCHIVED) | {keys[0]: State.PENDING}


async def test_callers_that_queued_during_a_throttle_go_at_the_recovered_rate(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    async def sleep(seconds):
        clock.now += seconds
        await asyncio.sleep(0)

    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(limits, "asyncio", SimpleNamespace(sleep=sleep, Lock=asyncio.Lock))
    limiter = limits.RateLimiter(100)
    while clock.now < 5:
        limiter.throttled()
        clock.now += 0.3
    await asyncio.gather(*(limiter.acquire() for _ in range(500)))
    assert clock.now < 5 + 30


async def test_a_quiet_namespace_moves_its_checkpoint_with_the_tails_own_calls(
    embedded, client, monkeypatch
):
    monkeypatch.setattr(scan, "_BACKFILL_INTERVAL_SECONDS", 1)
    monkeypatch.setattr(scan, "SETTLING_TIME", timedelta(seconds=2))
    monkeypatch.setattr(scan, "_left_to_the_tail", lambda _: 3600)
    await embedded.archive(client.namespace)
    await quick_runs(client, 2)
    closed = now()
    async with embedded.archiver() as archiver, DirectSink(archiver) as sink:
        scanning = await Producer(archiver.repo, archiver.temporal, sink, [])._resume(
            client.namespace
        )
        await run_until_first_ends(
            scanning.keep_tailing(0.2),
            eventually(lambda: scanning.checkpoint.settled_until > closed),
        )
    assert archiver.outcomes == {"archived": 2}


async def test_a_deleted_topic_is_made_again(cluster, client):
    with cluster.environment():
        kafka = Kafka(load_settings())
    with (
        cluster.service("produce", "-n", client.namespace) as producer,
        cluster.service("consume") as consumer,
    ):
        for service in (producer, consumer):
            await service.ready()
        await quick_runs(client, 1)
        await eventually(lambda: consumer.metrics().get("archival_workflows_archived_total") == 1)
        async with kafka.admin() as admin:
            await admin.delete_topics([kafka.topic])
        await quick_runs(client, 1, "later")
        await eventually(lambda: consumer.metrics()["archival_workflows_archived_total"] == 2, 200)


async def test_two_archives_at_once_report_no_run_as_pending(embedded, stack, client):
    events, arrived = [CloseEvent(*key) for key in await quick_runs(client, 3)], []

    async def wait_for_the_other(call):
        if asked_for(call):
            arrived.append(call)
            await eventually(lambda: len(arrived) >= 6)
        return await call.forward()

    async with (
        temporal_proxy(stack.temporal.address, wait_for_the_other) as address,
        embedded.archiver(address) as one,
        embedded.archiver(address) as other,
    ):
        await asyncio.gather(one.archive(events), other.archive(events))
    for outcomes in (one.outcomes, other.outcomes):
        assert outcomes["archived"] + outcomes["alreadyArchived"] == 3


async def test_each_fetched_run_is_progress_before_its_batch_ends(embedded, client):
    events, steps = [CloseEvent(*key) for key in await quick_runs(client, 3)], []
    async with embedded.archiver() as archiver:
        await Archiver(archiver.repo, archiver.temporal, progress=steps.append).archive(events)
    assert steps == [0, 0, 0, 3]


@pytest.mark.parametrize("server", ["The store", "OpenSearch"])
async def test_a_server_that_hangs_makes_a_service_unready_and_is_logged(
    monkeypatch, caplog, server
):
    monkeypatch.setattr(retries, "_SILENCE_SECONDS", 0)
    caplog.set_level("WARNING", "histvault")
    (health := Health()).started = True
    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
    with socket.create_server(("127.0.0.1", 0)) as silent, mock.patch.dict(os.environ, keys):
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        store = open_store(f"s3://bucket?endpoint={url}&region=any", Settings())
        catalog = OpenSearchClient(url, Settings())
        ask = {
            "The store": partial(store.get, "any"),
            "OpenSearch": partial(catalog.request, "GET", "/"),
        }[server]
        requests = [asyncio.create_task(ask()) for _ in range(3)]
        await eventually(lambda: "waiting for an answer" in caplog.text)
        assert not health.report("/readyz")[0]
        is_alive, report = health.report("/healthz")
        assert is_alive and report["waitingFor"][0].startswith(server)
        await cancel_all(requests)
        await catalog.close()
    assert health.report("/readyz")[0] and caplog.text.count("waiting for an answer") == 1


async def test_publishing_goes_on_after_kafka_has_refused_a_batch(cluster):
    with cluster.environment():
        kafka = Kafka(load_settings())
    await kafka.create_topics()
    async with kafka.producer() as producer:
        with pytest.raises(ServiceError, match="MessageSizeTooLarge"):
            await kafka.publish(producer, kafka.topic, [Message(b"k", os.urandom(2_000_000))])
        await kafka.publish(producer, kafka.topic, [Message(b"k", b"small")])
    async with kafka.admin() as admin, kafka.consumer(in_group=False) as reader:
        assert sum(map(len, (await kafka.backlog(admin, reader)).values())) == 1
