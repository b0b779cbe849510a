"""What only Temporal's listing and Describe know, and how long it lasts."""

import asyncio
import secrets

import msgspec
import pytest
import temporalio.api.workflowservice.v1 as service
import zstandard
from temporalio.api.export.v1 import WorkflowExecutions
from temporalio.client import Client
from temporalio.converter import DataConverter, ExternalStorage, StorageDriver, StorageDriverClaim

from dev.proxy import temporal_proxy
from dev.samples import create_namespace
from histvault.model.close_event import CloseEvent, decode_close_event, hints_of
from histvault.retrieval.archive import Archive
from histvault.temporal.facts import MAX_PENDING_BYTES, pending_work
from tests import workflows
from tests.enrich.describing import same_description
from tests.enrich.generated import run_scripts
from tests.importing.test_import import imported
from tests.support import wait_until_listed
from tests.zoo import finish


@pytest.fixture(scope="module")
async def stuck(stack):
    """Two runs that were terminated, while an activity was backing off and while one ran."""
    client = await create_namespace(stack.temporal.address, f"stuck-{secrets.token_hex(4)}", {})
    await run_scripts(client, [1, 3])
    return client


async def facts_in(site, namespace):
    async with site.repo("read") as repo:
        archive, facts = Archive(repo), {}
        for name in ("seed-1", "seed-3"):
            record = await archive.describe(namespace, name)
            told = await archive.explain(*record.key)
            facts[name] = record.search_attributes, record.has_listing, record.activities, told
        return facts


async def test_the_facts_survive_compaction_rebuild_copy_and_import(site, stuck):
    async with site.archiver() as archiver:
        # As the hook and the sweep send them, and a pack for each.
        async for run in stuck.list_workflows():
            await archiver.archive([CloseEvent(stuck.namespace, run.id, run.run_id)])
    facts = await facts_in(site, stuck.namespace)
    attributes, has_listing, activities, _ = facts["seed-1"]
    live = await stuck.get_workflow_handle("seed-1").describe()
    assert attributes["BuildIds"] == live.search_attributes["BuildIds"] and has_listing
    assert (activities[-1].status, activities[-1].attempt) == ("UNFINISHED", 3)

    await site.run("compact", "--yes")
    (pack,) = await site.packs()
    await site.drop_catalog()
    await site.run("rebuild")
    assert await facts_in(site, stuck.namespace) == facts
    data = await pack.store.get(pack.name)
    plain = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
    assert len(WorkflowExecutions.FromString(plain).items) == len(await site.records())

    await site.run("copy", "--to", copied := site.folder / "copied")
    other = site.beside("other")
    await imported(other, *copied.rglob("*.pb.zst"))
    assert await facts_in(other, stuck.namespace) == facts


async def test_only_pending_work_and_second_goes_cost_a_describe(embedded, shop, stuck, stack):
    described = []

    async def note(call):
        if call.method == "DescribeWorkflowExecution":
            request = service.DescribeWorkflowExecutionRequest.FromString(call.request)
            described.append(request.execution.workflow_id)
        return await call.forward()

    async with (
        temporal_proxy(stack.temporal.address, note) as address,
        embedded.archiver(address) as archiver,
    ):
        runs = [
            decode_close_event(msgspec.json.encode(run))
            for namespace in (shop.namespace, stuck.namespace)
            async for page, _ in archiver.temporal.list_runs(namespace, "")
            for run in page
        ]
        swept, hinted = (CloseEvent(*run.key, **hints_of(run)) for run in runs[:2])
        swept.due = True
        await archiver.archive([swept, hinted, *runs[2:]])
    assert sorted(described) == sorted([swept.workflow_id, "seed-1", "seed-3"])
    assert [each.key for each in await embedded.records() if not each.has_listing] == [hinted.key]


def test_a_close_event_cannot_make_up_other_attributes():
    event = CloseEvent("shop", "a", "0" * 32, listed={"BuildIds": ["b"], "Tier": "gold"})
    assert decode_close_event(msgspec.json.encode(event)).listed == {"BuildIds": ["b"]}


def test_the_largest_heartbeats_give_way_and_say_so():
    reply = service.DescribeWorkflowExecutionResponse()
    for size in (MAX_PENDING_BYTES, 1000):
        reply.pending_activities.add(attempt=4).heartbeat_details.payloads.add(data=b"x" * size)
    kept = service.DescribeWorkflowExecutionResponse.FromString(pending_work(reply))
    large, small = kept.pending_activities
    assert b"left out 262," in large.heartbeat_details.payloads[0].data and large.attempt == 4
    assert small == reply.pending_activities[1]


class Shelf(StorageDriver):
    def __init__(self):
        self.payloads = []

    def name(self):
        return "shelf"

    async def store(self, context, payloads):
        self.payloads += payloads
        return [StorageDriverClaim({"at": str(self.payloads.index(each))}) for each in payloads]

    async def retrieve(self, context, claims):
        return [self.payloads[int(claim.claim_data["at"])] for claim in claims]


async def test_external_payloads_are_found_as_temporal_finds_them(embedded, client):
    converter = DataConverter(external_storage=ExternalStorage([Shelf()], None, 1000))
    client = Client(**client.config() | {"data_converter": converter})
    async with workflows.worker(client):
        await asyncio.gather(*(finish(client, "Echo", "x" * n, id=f"size-{n}") for n in (9, 5000)))
    await wait_until_listed(client, 2)
    await embedded.archive(client.namespace)
    query = "TemporalExternalPayloadCount > 0"
    (live,) = [run async for run in client.list_workflows(query)]
    # From the history alone, too.
    other, saved = embedded.beside("other"), embedded.folder / "run.pb"
    saved.write_bytes((await embedded.histories())[client.namespace, live.id, live.run_id])
    await imported(other, saved)
    for site in (embedded, other):
        async with site.repo("read") as repo:
            (record,) = [run async for run in Archive(repo).runs(query)]
        assert (
            record.workflow_id == live.id and record.payloads_external and record.payloads_encoded
        )
        for name in ("TemporalExternalPayloadCount", "TemporalExternalPayloadSizeBytes"):
            assert [record.search_attributes[name]] == live.search_attributes[name]
    assert "not self-contained" in (await embedded.run("status")).err


async def test_resets_timeouts_and_cron_runs_are_described_as_temporal_does(zoo_site, zoo):
    query = "WorkflowId IN ('reused', 'timed-out', 'terminated', 'cron', 'encrypted', 'untyped')"
    async with zoo_site.repo("read") as repo:
        archive = Archive(repo)
        described = [
            await same_description(archive, zoo.client, run) async for run in archive.runs(query)
        ]
    assert sum("resetRunId" in each["workflowExtendedInfo"] for each in described) == 2
    assert any("pendingWorkflowTask" in each for each in described)
