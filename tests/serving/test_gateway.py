"""Temporal's own CLI and SDK, unmodified, against the gateway."""

import json

import pytest
import temporalio.api.workflowservice.v1 as service
from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from dev.scripted import heavy_run, long_run
from histvault.retrieval.archive import Archive
from histvault.serving.gateway.workflow_service import WorkflowService
from histvault.storage.packs import histories
from tests import workflows
from tests.support import (
    about,
    delete_from_temporal,
    quick_runs,
    temporal_says,
    wait_until_listed,
)
from tests.zoo import AWKWARD_IDS, finish


async def test_the_cli_prints_what_it_prints_for_the_live_cluster(zoo_server, zoo, stack):
    for arguments in (
        ["list"],
        [
            "list",
            "--page-size",
            "7",
            "-q",
            "ExecutionStatus IN ('Failed', 'Terminated') OR Score > -2",
        ],
        ["count", "-q", "WorkflowType = 'Echo'"],
        ["show", "-w", "parent", "-o", "json"],
        ["show", "-w", "busy", "--reverse", "--detailed"],
        ["show", "-w", "numbers", "--detailed"],
        ["result", "-w", "inv/7"],
    ):
        command = ("workflow", *arguments, "-n", zoo.namespace, "--time-format", "iso")
        live = await temporal_says(stack.temporal.address, *command)
        assert await temporal_says(zoo_server.grpc, *command) == live, arguments

    grouped = ("workflow", "count", "-n", zoo.namespace, "-q", "GROUP BY ExecutionStatus")
    counts = [
        sorted((await temporal_says(each, *grouped)).splitlines())
        for each in (zoo_server.grpc, stack.temporal.address)
    ]
    assert counts[0] == counts[1]


async def test_describe_agrees_with_the_live_cluster(zoo_server, zoo, stack):
    for name in ("parent/child", "encrypted", "timed-out"):
        command = ("workflow", "describe", "-n", zoo.namespace, "-w", name, "-o", "json")
        ours, live = [
            json.loads(await temporal_says(each, *command))
            for each in (zoo_server.grpc, stack.temporal.address)
        ]
        info = ours["workflowExecutionInfo"]
        assert info == {field: live["workflowExecutionInfo"][field] for field in info}
        assert {"execution", "status", "closeTime", "memo", "rootExecution"} <= info.keys()
        assert (
            ours["executionConfig"] == live["executionConfig"]
            and ours["closeEvent"] == live["closeEvent"]
        )


async def test_the_sdk_reads_and_replays_but_cannot_write(zoo_server, zoo):
    client = await Client.connect(zoo_server.grpc, namespace=zoo.namespace)
    replayer = Replayer(
        workflows=[workflows.Echo, workflows.Busy], workflow_runner=UnsandboxedWorkflowRunner()
    )
    histories = client.list_workflows(
        "WorkflowType IN ('Echo', 'Busy') AND ExecutionStatus = 'Completed'"
    ).map_histories()
    assert not (await replayer.replay_workflows(histories)).replay_failures
    assert [await client.get_workflow_handle(name).result() for name in AWKWARD_IDS] == AWKWARD_IDS
    with pytest.raises(WorkflowFailureError):
        await client.get_workflow_handle("failed").result()
    for call, code in (
        (client.get_workflow_handle("failed").terminate(), RPCStatusCode.UNIMPLEMENTED),
        (client.get_workflow_handle("nobody").describe(), RPCStatusCode.NOT_FOUND),
        (client.count_workflows("Nonsense = 1"), RPCStatusCode.INVALID_ARGUMENT),
    ):
        with pytest.raises(RPCError) as raised:
            await call
        assert raised.value.status == code


async def test_paging_through_huge_histories_reads_each_once(embedded, client, monkeypatch):
    keys = [await long_run(client, "long"), await heavy_run(client, "heavy")]
    await wait_until_listed(client, 2)
    await embedded.archive(client.namespace)
    reads, read = [], histories.read_history
    monkeypatch.setattr(
        histories, "read_history", lambda *arguments: reads.append(1) or read(*arguments)
    )
    async with embedded.repo() as repo:
        archive = Archive(repo)
        for key in keys:
            request = service.GetWorkflowExecutionHistoryRequest(
                namespace=key.namespace, execution={"workflow_id": key.workflow_id}
            )
            ids = []
            while request.next_page_token or not ids:
                encoded = await WorkflowService(archive).GetWorkflowExecutionHistory(request)
                page = service.GetWorkflowExecutionHistoryResponse.FromString(encoded)
                assert page.history.events and len(encoded) < 4 * 1024 * 1024
                ids += [event.event_id for event in page.history.events]
                request.next_page_token = page.next_page_token
            assert ids == list(range(1, (await archive.describe(*key)).history_length + 1))
    assert len(reads) == 2
    last = (await embedded.json("show", *about(keys[0]), "--last", 100))["events"]
    assert len(last) == 100 and last[-1]["eventType"] == "EVENT_TYPE_WORKFLOW_EXECUTION_COMPLETED"
    assert await embedded.json("show", *about(keys[1]), "--failures") == {"events": []}


async def test_behind_an_upstream_live_and_deleted_runs_both_open(embedded, client, stack):
    (gone,) = await quick_runs(client, 1, "gone")
    await embedded.archive(client.namespace)
    shown = await temporal_says(
        stack.temporal.address, "workflow", "show", *about(gone), "-o", "json"
    )
    await delete_from_temporal(client, gone)
    async with embedded.serving("--upstream", stack.temporal.address) as server:
        through = await Client.connect(server.grpc, namespace=client.namespace)
        async with workflows.worker(through):
            assert await (await finish(through, "Echo", "alive", id="live")).result() == "alive"
        assert (
            await temporal_says(server.grpc, "workflow", "show", *about(gone), "-o", "json")
            == shown
        )
        archived = await temporal_says(
            server.grpc, "workflow", "list", "-n", client.namespace, "--archived"
        )
        assert "gone-0" in archived and "live" not in archived
        with pytest.raises(RPCError, match="not found"):
            await through.get_workflow_handle("nobody").describe()
