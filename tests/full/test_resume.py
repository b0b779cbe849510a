"""Resuming runs that Temporal has deleted, on its full server, whose admin service can import."""

import secrets
from datetime import timedelta

import pytest
from temporalio.api.history.v1 import History
from temporalio.client import WorkflowHistory
from temporalio.common import SearchAttributePair, TypedSearchAttributes
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from dev.processes import eventually
from dev.samples import MERCHANT, create_namespace
from dev.stack.hooked import HookedTemporal
from histvault import Archive
from histvault.enrich.events import Events
from histvault.enrich.origins import rerun_origin
from histvault.model.runs import RunKey
from tests.payments import QUEUE, Payment, Shop, store_from
from tests.producers.test_rerun import new_run, rerun
from tests.support import delete_from_temporal, store_runs


class ImportingTemporal(HookedTemporal):
    def _config(self):
        config = super()._config()
        del config["archival"], config["namespaceDefaults"]
        config["clusterMetadata"]["enableGlobalNamespace"] = True
        return config


@pytest.fixture(scope="module")
def temporal(stack, tmp_path_factory):
    server = ImportingTemporal(tmp_path_factory.mktemp("temporal"), {}, stack.minio.url)
    server.dynamic_config["history.transferProcessorUpdateAckInterval"] = "1s"
    server.dynamic_config["history.visibilityProcessorUpdateAckInterval"] = "1s"
    with server.running():
        yield server


@pytest.fixture
async def client(temporal):
    return await create_namespace(temporal.address, f"test-{secrets.token_hex(4)}")


async def archived_long_ago(repo, client, handle):
    """Stores the run as if it had closed 60 days ago, and deletes it from Temporal."""
    history = History(events=[e async for e in handle.fetch_history_events(wait_new_event=True)])
    started = history.events[0].workflow_execution_started_event_attributes
    for time in (
        started.workflow_execution_expiration_time,
        *(e.event_time for e in history.events),
    ):
        if time.seconds:
            time.seconds -= 60 * 86400
    key = RunKey(client.namespace, handle.id, handle.result_run_id)
    await store_runs(repo, {key: history.SerializeToString()})
    await delete_from_temporal(client, key)
    return key


async def test_an_import_resumes_as_a_reset_does(embedded, client):
    shop = Shop(client)
    options = {
        "execution_timeout": timedelta(hours=2),
        "run_timeout": timedelta(hours=1),
        "search_attributes": TypedSearchAttributes([SearchAttributePair(MERCHANT, "M7")]),
    }
    async with shop.worker(), embedded.repo() as repo:
        kept = await store_from(repo, client, await shop.told_while_shipping("kept", {}, **options))
        old = await archived_long_ago(
            repo, client, await shop.told_while_shipping("old", {}, **options)
        )
        before, shop.is_mended, histories = await embedded.histories(), True, []
        for key in (kept, old):
            (run,) = await rerun(repo, client, [key], from_failure=True)
            assert run.outcome == "started", run.reason
            assert await new_run(client, run).result() == {"told": ["gift", "red"]}
            resumed = await store_from(repo, client, new_run(client, run))
            histories.append(Events((await embedded.histories())[resumed]))
            assert rerun_origin(histories[-1]) == key.run_id
            assert (await Archive(repo).describe(*resumed)).reset_base_run_id == key.run_id
            assert (
                "succeeded since" in (await rerun(repo, client, [key], from_failure=True))[0].reason
            )
    assert shop.calls == {"charge": 2, "ship": 4} and shop.tokens[:2] == shop.tokens[2:]
    by_reset, by_import = ([event.event_type for event in each.all] for each in histories)
    assert by_import == by_reset
    assert (await embedded.histories())[old] == before[old]
    replayer = Replayer(workflows=[Payment], workflow_runner=UnsandboxedWorkflowRunner())
    await replayer.replay_workflow(WorkflowHistory("old", histories[1].all))

    async def is_listed():
        query = "WorkflowId = 'old' AND merchantId = 'M7' AND ExecutionStatus = 'Completed'"
        return (await client.count_workflows(query)).count

    await eventually(is_listed)


async def test_a_large_run_with_pending_work_resumes_from_an_event(embedded, client):
    shop, order = Shop(client), {"audit": True, "padding": "x" * 700_000}
    async with shop.worker(), embedded.repo() as repo:
        handle = await client.start_workflow("Payment", order, id="large", task_queue=QUEUE)
        key = await archived_long_ago(repo, client, handle)
        ship = next(s for s in await Archive(repo).steps(*key) if s.name == "ship")
        shop.is_mended = True
        shop.is_open.clear()
        shop.is_shipping.clear()
        (run,) = await rerun(repo, client, [key], from_event=ship.event_id - 1)
        assert (run.outcome, run.may_repeat) == ("started", {"audit": 1}), run.reason
        await shop.is_shipping.wait()
        pending = (await new_run(client, run).describe()).raw_description.pending_activities
        assert {each.activity_type.name for each in pending} == {"audit", "ship"}
        shop.is_open.set()
        await new_run(client, run).result()
    assert shop.calls == {"charge": 1, "receipt": 1, "ship": 2}


async def test_a_run_that_waited_for_a_child_resumes_by_starting_it_again(embedded, client):
    shop = Shop(client)
    async with shop.worker(), embedded.repo() as repo:
        handle = await client.start_workflow("Payment", {"extras": True}, id="p", task_queue=QUEUE)
        key = await archived_long_ago(repo, client, handle)
        child = next(s for s in await Archive(repo).steps(*key) if s.kind == "child")
        (waiting,) = await rerun(repo, client, [key], from_event=child.event_id + 4)
        assert "was still running" in waiting.reason
        shop.is_mended = True
        (run,) = await rerun(repo, client, [key], from_failure=True)
        assert run.outcome == "started", run.reason
        await new_run(client, run).result()
    assert shop.calls == {"charge": 3, "receipt": 1, "ship": 3}


@pytest.mark.parametrize("ending", ["no worker", "cut short", "local activity"])
async def test_runs_that_ended_in_other_ways(embedded, client, ending):
    shop, order = Shop(client), {"check": ending == "local activity"}
    async with embedded.repo() as repo:
        handle = await client.start_workflow("Payment", order, id="order", task_queue=QUEUE)
        if ending == "no worker":
            await handle.terminate()
        async with shop.worker():
            if ending == "cut short":
                shop.is_open.clear()
                await shop.is_shipping.wait()
                await handle.terminate()
                shop.is_open.set()
            key = await archived_long_ago(repo, client, handle)
            shop.is_mended = True
            (run,) = await rerun(repo, client, [key], from_failure=True)
            assert run.outcome == "started" and not run.repeats, run
            assert await new_run(client, run).result() == {"told": []}
    assert shop.calls["charge"] == 1
    assert run.may_repeat == ({"ship": 1} if ending == "cut short" else {})
