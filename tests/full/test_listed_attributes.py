"""The attributes that take Temporal a minute of failing to set."""

from contextlib import suppress
from functools import partial

import temporalio.api.workflowservice.v1 as service
from temporalio import workflow
from temporalio.common import PinnedVersioningOverride, VersioningBehavior, WorkerDeploymentVersion
from temporalio.service import RPCError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker, WorkerDeploymentConfig

from dev.processes import eventually
from histvault.model.listing import LISTED_TYPES
from histvault.retrieval.archive import Archive
from tests import workflows
from tests.enrich.describing import same_description
from tests.support import wait_until_listed


@workflow.defn
class Broken:
    @workflow.run
    async def run(self) -> None:
        raise KeyError("a bug")


async def test_versions_problems_and_pauses_are_found_as_temporal_finds_them(embedded, client):
    version = WorkerDeploymentVersion("shop", "v7")
    pinned = {"task_queue": "pinned", "versioning_override": PinnedVersioningOverride(version)}

    async def started(kind, *arguments):
        # Temporal refuses the override until it has seen the version's worker.
        with suppress(RPCError):
            return await client.start_workflow(kind, args=arguments, id=kind, **pinned)

    async def is_listed(name):
        return (await client.count_workflows(f"{name} IS NOT NULL")).count

    async def is_paused():
        request = service.PauseActivityRequest(
            namespace=client.namespace, execution={"workflow_id": "Pay"}, type="charge"
        )
        with suppress(RPCError):
            await client.workflow_service.pause_activity(request)
        return await is_listed("TemporalPauseInfo")

    async with Worker(
        client,
        task_queue="pinned",
        workflows=[Broken, workflows.Pay],
        workflow_runner=UnsandboxedWorkflowRunner(),
        deployment_config=WorkerDeploymentConfig(version, True, VersioningBehavior.PINNED),
    ):
        handles = [await eventually(partial(started, *each)) for each in (["Broken"], ["Pay", "x"])]
        await eventually(is_paused)
        await eventually(partial(is_listed, "TemporalReportedProblems"), 120)
        for handle in handles:
            await handle.terminate()
    await wait_until_listed(client, 2)
    await embedded.archive(client.namespace)
    async with embedded.repo("read") as repo:
        archive, found = Archive(repo), set()
        for name in LISTED_TYPES:
            query = f"{name} IS NOT NULL AND WorkflowType IN ('Broken', 'Pay')"
            live = {run.id async for run in client.list_workflows(query)}
            assert {run.workflow_id async for run in archive.runs(query)} == live, name
            found |= {name} if live else set()
        for name in ("Broken", "Pay"):
            await same_description(archive, client, await archive.describe(client.namespace, name))
    assert found >= {"TemporalPauseInfo", "TemporalReportedProblems", "TemporalWorkerDeployment"}
