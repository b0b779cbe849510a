"""The archiver against the real Temporal, with faults added by a proxy."""

import asyncio
import time
from collections import Counter
from datetime import timedelta

import msgspec
import pytest
import temporalio.api.workflowservice.v1 as service
from grpc import StatusCode
from temporalio.api.common.v1 import DataBlob
from temporalio.api.failure.v1 import Failure

from dev.processes import eventually
from dev.proxy import temporal_proxy
from dev.scripted import fail, heavy_run, long_run, scripted_run
from histvault.consumers import states
from histvault.errors import Outage
from histvault.model.close_event import CloseEvent
from histvault.model.record import State
from histvault.model.runs import Status
from histvault.model.times import now
from histvault.retrieval.archive import Archive
from histvault.runtime.retries import retry_budget
from histvault.storage.catalogs.base import Rejected
from histvault.storage.namespaces import admit
from histvault.storage.packs import indexing
from histvault.storage.packs.histories import read_history
from histvault.temporal.wire import field_header, split_fields
from tests.support import (
    about,
    delete_from_temporal,
    editing_replies,
    quick_runs,
    temporal_says,
    wait_until_listed,
)

GET_HISTORY = "GetWorkflowExecutionHistory"


def asked_for(call):
    if call.method == GET_HISTORY:
        return service.GetWorkflowExecutionHistoryRequest.FromString(call.request).execution
    return None


async def test_archive_resumes_and_repeats_nothing(site, client):
    await quick_runs(client, 3)
    assert (await site.json("archive", "-n", client.namespace))["archived"] == 3
    await quick_runs(client, 2, "later")
    assert await site.archive(client.namespace) == {"archived": 2, "alreadyArchived": 3}
    assert len(await site.packs()) == 2


async def test_one_run_or_a_query_can_be_archived(embedded, client):
    keys = await quick_runs(client, 3)
    namespace = ("-n", client.namespace)
    await embedded.run("archive", *about(keys[0]))
    await embedded.run("archive", *namespace, "-q", "WorkflowId = 'run-1' OR WorkflowId = 'nobody'")
    assert {record.key for record in await embedded.records()} == set(keys[:2])
    assert (await embedded.json("status"))[0]["scannedUntil"] is None

    await client.start_workflow("Wait", id="open", task_queue="nobody")
    assert "still open" in (await embedded.run("archive", *namespace, "-w", "open", code=2)).err
    assert "'typo'" in (await embedded.run("archive", *namespace, "-w", "typo", code=1)).err
    assert "Nope" in (await embedded.run("archive", *namespace, "-q", "Nope = 1", code=1)).err
    assert len(await embedded.records()) == 2


async def test_all_namespaces_are_archived(embedded, stack, shop, client):
    await quick_runs(client, 1)

    async def only_two(call):
        reply = await call.forward()
        if call.method != "ListNamespaces":
            return reply
        page = service.ListNamespacesResponse.FromString(reply)
        wanted = (shop.namespace, client.namespace, "temporal-system")
        kept = [each for each in page.namespaces if each.namespace_info.name in wanted]
        return type(page)(namespaces=kept, next_page_token=page.next_page_token).SerializeToString()

    async with temporal_proxy(stack.temporal.address, only_two) as address:
        await embedded.run("archive", "--all-namespaces", "--address", address)
    counts = {each["namespace"]: each["runs"]["ARCHIVED"] for each in await embedded.json("status")}
    assert counts == {shop.namespace: 100, client.namespace: 1}


async def test_system_workflows_are_archived_too(embedded, stack, client):
    await client.start_workflow("Wait", id="doomed", task_queue="nobody")
    terminate = (
        "workflow",
        "terminate",
        "-n",
        client.namespace,
        "-q",
        "WorkflowType = 'Wait'",
        "-y",
    )
    await eventually(lambda: _has(client, "WorkflowType = 'Wait'"))
    await temporal_says(stack.temporal.address, *terminate)
    await eventually(
        lambda: _has(client, "TemporalNamespaceDivision IS NOT NULL AND CloseTime IS NOT NULL")
    )
    assert await embedded.archive(client.namespace, system_workflows=False) == {"archived": 1}
    assert (await embedded.archive(client.namespace))["archived"] == 1


async def _has(client, query):
    return (await client.count_workflows(query)).count


async def test_huge_histories_are_archived_whole(embedded, client):
    keys = [await heavy_run(client, "heavy"), await long_run(client, "long")]
    await wait_until_listed(client, 2)
    assert await embedded.archive(client.namespace) == {"archived": 2}
    async with embedded.archiver() as archiver:
        archive = Archive(archiver.repo)
        heavy, long = [await archive.describe(*key) for key in keys]
        assert heavy.history_size_bytes > 45_000_000 and long.history_length > 50_000
        for record in (heavy, long):
            stored = indexing.Parsed(await read_history(archiver.repo, record))
            live = indexing.Parsed(await archiver.temporal.history(record.key))
            assert stored.outline.whole and stored.events.all == live.events.all


async def test_one_unreadable_history_leaves_the_other_99(site, stack, shop):
    broken = (await anext(shop.list_workflows("WorkflowId = 'order-42'"))).run_id

    async def refuse_one(call):
        if (run := asked_for(call)) and run.run_id == broken:
            await call.context.abort(StatusCode.UNAVAILABLE, "corrupted history event batch")
        return await call.forward()

    async with temporal_proxy(stack.temporal.address, refuse_one) as address:
        assert await site.archive(shop.namespace, address, max_attempts=1) == {
            "archived": 99,
            "failed": 1,
        }
    status = (await site.run("status")).out
    assert "RETRY_EXHAUSTED" in status and "corrupted history" in status
    assert (await site.json("retry"))["archived"] == 1
    assert await site.json("count") == {"count": 100}


async def test_an_outage_of_temporal_spends_no_attempts(embedded, stack, shop):
    refusals = Counter()

    async def history_service_down(call):
        if (run := asked_for(call)) and max(refusals.values(), default=0) < 8:
            refusals[run.workflow_id] += 1
            await call.context.abort(StatusCode.UNAVAILABLE, "no history host")
        return await call.forward()

    async with temporal_proxy(stack.temporal.address, history_service_down) as address:
        assert await embedded.archive(shop.namespace, address, max_attempts=1) == {"archived": 100}


async def test_rates_are_limited_and_throttling_is_waited_out(embedded, stack, shop):
    times = {GET_HISTORY: [], "ListWorkflowExecutions": []}

    async def throttle_some(call):
        seen = times.get(call.method, [])
        seen.append(time.monotonic())
        if call.method in times and len(seen) in (1, 30):
            await call.context.abort(StatusCode.RESOURCE_EXHAUSTED, "namespace rate limit exceeded")
        return await call.forward()

    async with temporal_proxy(stack.temporal.address, throttle_some) as address:
        assert await embedded.archive(shop.namespace, address, max_rps=80) == {"archived": 100}
    # Lower bounds, which a slow machine cannot break.
    for method, rate in ((GET_HISTORY, 80), ("ListWorkflowExecutions", 4)):
        assert times[method][-1] - times[method][0] >= 0.8 * (len(times[method]) - 1) / rate


async def test_raw_history_pages_are_joined(embedded, stack, client):
    def as_raw(_, page):
        for event in page.history.events:
            batch = type(page.history)(events=[event]).SerializeToString()
            page.raw_history.append(DataBlob(encoding_type=1, data=batch))
        page.ClearField("history")

    await quick_runs(client, 1)
    async with temporal_proxy(
        stack.temporal.address, editing_replies(GET_HISTORY, as_raw)
    ) as address:
        await embedded.archive(client.namespace, address)
    (record,) = await embedded.records()
    assert (record.history_length, record.archival.incomplete) == (5, False)


async def test_fields_newer_than_the_sdk_are_kept(embedded, stack, client):
    future_field = b"\xfa\x7f\x06future"

    def add_field(_, page):
        page.history.events[0].MergeFromString(future_field)

    (key,) = await quick_runs(client, 1)
    async with temporal_proxy(
        stack.temporal.address, editing_replies(GET_HISTORY, add_field)
    ) as address:
        await embedded.archive(client.namespace, address)
    assert future_field in (await embedded.run("show", *about(key), "-o", "proto")).stdout


@pytest.mark.parametrize("missing", [2, -1])
async def test_an_incomplete_history_is_flagged_and_later_replaced(
    embedded, stack, client, missing
):
    def drop_event(_, page):
        del page.history.events[missing]

    await quick_runs(client, 1)
    async with temporal_proxy(
        stack.temporal.address, editing_replies(GET_HISTORY, drop_event)
    ) as address:
        assert await embedded.archive(client.namespace, address) == {"archived": 1}
        assert await embedded.archive(client.namespace, address) == {"alreadyArchived": 1}
    (record,) = await embedded.records()
    assert record.archival.incomplete and record.status is Status.COMPLETED
    assert await embedded.archive(client.namespace) == {"archived": 1}
    (record,) = await embedded.records()
    assert (record.history_length, record.archival.incomplete) == (5, False)


async def test_a_history_that_cannot_be_parsed_gets_a_minimal_record(site, stack, client):
    def garble_attributes(_, page):
        first, *rest = (
            bytes(field.content) for field in split_fields(page.history.SerializeToString())
        )
        events = [first + field_header(6, 2) + b"\xff\xff", *rest]
        history = b"".join(field_header(1, len(event)) + event for event in events)
        return field_header(1, len(history)) + history

    (key,) = await quick_runs(client, 1)
    async with temporal_proxy(
        stack.temporal.address, editing_replies(GET_HISTORY, garble_attributes)
    ) as address:
        assert await site.archive(client.namespace, address) == {"archived": 1}
    (record,) = await site.records()
    assert "cannot be parsed" in record.archival.minimal and not record.archival.incomplete
    assert (record.workflow_type, record.status, record.history_length) == (
        "Scripted",
        "COMPLETED",
        5,
    )
    assert "protobuf" in (await site.run("show", *about(key), code=1)).err
    assert b"\xff\xff" in (await site.run("show", *about(key), "-o", "proto")).stdout


async def test_a_failure_message_that_is_not_utf8_is_kept_and_summarised(site, stack, client):
    # Today's server refuses such a message, but hands out those that older ones stored.
    def as_ff(_, page):
        return page.SerializeToString().replace(b"bad#byte", b"bad\xffbyte")

    key = await scripted_run(client, "old", [[fail(Failure(message="bad#byte"))]])
    async with temporal_proxy(
        stack.temporal.address, editing_replies(GET_HISTORY, as_ff)
    ) as address:
        await site.run("archive", *about(key), "--address", address)
    assert (await site.json("describe", *about(key)))["rootCause"] == "bad\ufffdbyte"
    assert b"bad\xffbyte" in (await site.run("show", *about(key), "-o", "proto")).stdout
    assert "bad\ufffdbyte" in (await site.run("show", *about(key), "-o", "json")).out


async def test_a_record_that_the_catalog_rejects_is_reduced(embedded, client):
    (key,) = await quick_runs(client, 1)
    async with embedded.archiver() as archiver:
        swap = archiver.repo.catalog.swap

        async def reject_full_records(writes):
            return (
                [Rejected("too many fields")] if writes[0].record.task_queue else await swap(writes)
            )

        archiver.repo.catalog.swap = reject_full_records
        await archiver.archive([CloseEvent(*key)])
    (record,) = await embedded.records()
    assert record.state is State.ARCHIVED and "too many fields" in record.archival.minimal


async def test_repeats_and_wrong_hints_make_one_copy(site, client):
    (key,) = await quick_runs(client, 1)
    wrong = CloseEvent(*key, "Other", Status.FAILED, now() - timedelta(days=2), 99, 1)
    async with site.archiver() as archiver:
        await asyncio.gather(*(archiver.archive([CloseEvent(*key), wrong]) for _ in range(3)))
    assert archiver.outcomes == {"archived": 1, "alreadyArchived": 2}
    (record,) = await site.records()
    assert (record.workflow_type, record.status, record.history_length) == (
        "Scripted",
        "COMPLETED",
        5,
    )
    assert len(await site.packs()) == 1


async def test_an_open_run_waits_and_is_archived_once_closed(site, client):
    handle = await client.start_workflow("Wait", id="open", task_queue="nobody")
    async with site.archiver() as archiver:
        await archiver.archive([CloseEvent(client.namespace, "open", handle.result_run_id)])
    (record,) = await site.records()
    assert record.state is State.PENDING and record.archival.due_at
    await handle.terminate()
    await wait_until_listed(client, 1)
    assert await site.archive(client.namespace) == {"archived": 1}


async def test_a_missing_namespace_defers_its_runs_only(embedded, client):
    (key,) = await quick_runs(client, 1)
    async with embedded.archiver() as archiver:
        await archiver.archive([CloseEvent(*key._replace(namespace="nowhere")), CloseEvent(*key)])
    by_namespace = {record.namespace: record.archival for record in await embedded.records()}
    deferred = by_namespace["nowhere"]
    assert (deferred.state, deferred.attempts, deferred.lost) == (State.PENDING, 0, False)
    assert by_namespace[client.namespace].state is State.ARCHIVED


async def test_deleted_runs_are_fine_if_archived_and_loudly_lost_if_not(site, client):
    kept, missed, orphan = await quick_runs(client, 3)
    async with site.archiver() as archiver:
        await archiver.archive([CloseEvent(*kept)])
        orphan_event = await archiver.temporal.describe(orphan)
        # This run's pack is written, and then its record is not.
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Outage):
            patch.setattr("histvault.storage.packs.writer.commit_records", _catalog_down)
            await archiver.archive([orphan_event])
    await delete_from_temporal(client, kept, missed, orphan)
    async with site.archiver() as archiver:
        await archiver.archive([CloseEvent(*kept), CloseEvent(*missed), orphan_event])
    assert archiver.outcomes == {"alreadyArchived": 1, "lost": 1, "archived": 1}
    assert (await site.json("status", "-n", client.namespace))[0]["lost"] == 1
    assert "deleted the run" in (await site.run("show", *about(missed), code=1)).err
    assert (await site.json("reconcile", "-n", client.namespace, code=1))[0]["lost"] == 1
    await site.run("erase", *about(missed), "--yes")
    await site.run("reconcile", "-n", client.namespace)


async def _catalog_down(*_):
    raise Outage("The catalog", "down")


async def test_a_full_disk_loses_nothing_and_counts_against_no_run(embedded, shop, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    async with embedded.archiver() as archiver:
        runs, _ = await anext(archiver.temporal.list_runs(shop.namespace, ""))
        await admit(archiver.repo, await archiver.temporal.namespace(shop.namespace))
        with monkeypatch.context() as patch, retry_budget(0):
            patch.setattr("os.fsync", disk_full)
            for _ in range(6):
                with pytest.raises(Outage, match="No space left"):
                    await archiver.archive([msgspec.structs.replace(run, due=True) for run in runs])
    assert {(r.state, r.archival.takeovers) for r in await embedded.records()} == {
        (State.PENDING, 0)
    }
    assert not list(embedded.folder.glob("data/store/namespace=*/**/*.*"))
    assert (await embedded.archive(shop.namespace))["archived"] == 100


def test_retries_back_off_within_retention_and_then_end():
    start, retention = now(), timedelta(hours=1)
    event = CloseEvent("shop", "order", "run", close_time=start)
    record, time, waits = states.claimed(event, None, "claim", start), start, []
    while (record := states.failed(record, "no", 10, retention, time)).state is State.FAILED:
        waits.append((record.archival.due_at - time).total_seconds())
        time = record.archival.due_at
    assert waits[:4] == [10, 20, 40, 80] and time < start + retention * 2 / 3
    assert (record.state, record.archival.due_at) == (State.RETRY_EXHAUSTED, None)
