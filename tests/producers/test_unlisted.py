"""A row that makes Temporal's List answer INTERNAL."""

import grpc
import pytest
import temporalio.api.workflowservice.v1 as service

from dev.proxy import temporal_proxy
from histvault.consumers.sink import DirectSink
from histvault.errors import BriefOutage, Outage
from histvault.producers import listing
from histvault.producers.producer import Producer
from histvault.retrieval.status import read_status
from histvault.runtime.retries import retry_budget
from histvault.temporal import client as temporal_client
from histvault.temporal import rpc
from tests.support import delete_from_temporal, quick_runs


@pytest.fixture(autouse=True)
def _no_second_tries(monkeypatch):
    monkeypatch.setattr(rpc, "_STRIKES", 1)
    monkeypatch.setattr(temporal_client, "PAGE_SIZE", 2)


def failing_on(stack, is_bad):
    async def intercept(call):
        reply = await call.forward()
        if call.method == "ListWorkflowExecutions":
            page = service.ListWorkflowExecutionsResponse.FromString(reply)
            if is_bad({each.execution.workflow_id for each in page.executions}):
                await call.context.abort(grpc.StatusCode.INTERNAL, "unable to parse a document")
        return reply

    return temporal_proxy(stack.temporal.address, intercept)


async def problems(site):
    async with site.repo("read") as repo:
        return [text for status in await read_status(repo, None) for text in status.problems]


async def test_the_namespace_goes_on_and_the_gap_ends_only_when_its_run_is_listed(
    embedded, stack, client
):
    keys = await quick_runs(client, 6)
    async with failing_on(stack, lambda ids: ids & {"run-1", "run-4"}) as address:
        assert await embedded.archive(client.namespace, address, max_visibility_rps=0) == {
            "archived": 4
        }
        assert await embedded.archive(client.namespace, address, max_visibility_rps=0) == {
            "alreadyArchived": 4
        }
    assert ["fails to list the 1 of its runs" in text for text in await problems(embedded)] == [
        True
    ] * 2
    await delete_from_temporal(client, keys[1])
    assert await embedded.archive(client.namespace, max_visibility_rps=0) == {
        "archived": 1,
        "alreadyArchived": 4,
    }
    assert len(await problems(embedded)) == 1


async def test_a_failure_of_every_listing_or_of_many_rows_is_no_gap(
    embedded, stack, client, monkeypatch
):
    async def scan(is_bad):
        async with (
            failing_on(stack, is_bad) as address,
            embedded.archiver(address, max_visibility_rps=0) as archiver,
            DirectSink(archiver) as sink,
        ):
            with retry_budget(0):
                return await Producer(
                    archiver.repo, archiver.temporal, sink, [client.namespace]
                ).once()

    await quick_runs(client, 1)
    monkeypatch.setattr(BriefOutage, "min_retry_seconds", 0)
    with pytest.raises(Outage, match="unable to parse a document"):
        await scan(lambda _: True)
    monkeypatch.setattr(listing, "MAX_UNLISTED", 0)
    assert "more than 0 close times" in str((await scan(bool))[0])
    assert await problems(embedded) == []
