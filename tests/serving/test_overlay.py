"""The archive under a live cluster that has deleted a run or a namespace, or is down."""

from contextlib import asynccontextmanager

import grpc
import pytest
import temporalio.api.workflowservice.v1 as service

from dev.proxy import temporal_proxy
from histvault.serving.context import ServerContext
from histvault.serving.gateway.router import Router
from histvault.temporal.connection import Connection
from histvault.temporal.rpc import WORKFLOW_SERVICE
from tests.site import Site

Code = grpc.StatusCode


@pytest.fixture(scope="module")
async def archived(stack, zoo, tmp_path_factory):
    site = Site.embedded(stack, tmp_path_factory.mktemp("overlay"))
    await site.archive(zoo.namespace)
    return site


@asynccontextmanager
async def gateway(site, intercept):
    """Gives a function that makes a call by its name."""
    async with (
        site.repo("read", allow_other_accounts=True) as repo,
        temporal_proxy(site.stack.temporal.address, intercept) as address,
        grpc.aio.insecure_channel(address) as upstream,
        (context := ServerContext(repo.settings, Connection(address))).opening(),
    ):
        server = grpc.aio.server(handlers=[Router(context, upstream)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:

            async def ask(name, **fields):
                request = getattr(service, f"{name}Request")(**fields).SerializeToString()
                reply = await channel.unary_unary(WORKFLOW_SERVICE + name)(request)
                return getattr(service, f"{name}Response").FromString(reply)

            yield ask
        await server.stop(None)


def always(code):
    async def intercept(call):
        await call.context.abort(code, "the cluster's words")

    return intercept


def without(*workflow_ids):
    async def intercept(call):
        request = getattr(service, f"{call.method}Request").FromString(call.request)
        if hasattr(request, "query"):
            hidden = ", ".join(map(repr, workflow_ids))
            request.query = f"({request.query}) AND WorkflowId NOT IN ({hidden})"
            call.request = request.SerializeToString()
        return await call.forward()

    return intercept


async def run_of(zoo, workflow_id):
    run_id = (await zoo.client.get_workflow_handle(workflow_id).describe()).run_id
    return {"workflow_id": workflow_id, "run_id": run_id}


@pytest.mark.parametrize("code", [Code.INVALID_ARGUMENT, Code.UNAVAILABLE, Code.PERMISSION_DENIED])
async def test_a_history_by_run_id_is_answered_unless_the_cluster_denies_it(archived, zoo, code):
    run = await run_of(zoo, "failed")
    async with gateway(archived, always(code)) as ask:

        async def history(**run):
            return await ask("GetWorkflowExecutionHistory", namespace=zoo.namespace, execution=run)

        with pytest.raises(grpc.aio.AioRpcError, match="the cluster's words"):
            await history(**(run if code == Code.PERMISSION_DENIED else {"workflow_id": "failed"}))
        assert code == Code.PERMISSION_DENIED or (await history(**run)).history.events
        if code == Code.UNAVAILABLE:
            assert len((await ask("ListNamespaces")).namespaces) == 1
            with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                await ask("ListWorkflowExecutions", namespace=zoo.namespace)


async def test_deleted_runs_are_found_by_workflow_id_and_among_relatives(archived, zoo):
    query = f'RootWorkflowId = "parent" AND RootRunId = "{(await run_of(zoo, "parent"))["run_id"]}"'
    family = sorted([run.run_id async for run in zoo.client.list_workflows(query)])
    async with gateway(archived, without("parent/child")) as ask:

        async def listed(query, size):
            found, token = [], b""
            while True:
                page = await ask(
                    "ListWorkflowExecutions",
                    namespace=zoo.namespace,
                    query=query,
                    page_size=size,
                    next_page_token=token,
                )
                assert len(page.executions) <= size
                found += [each.execution.run_id for each in page.executions]
                if not (token := page.next_page_token):
                    return sorted(found)

        assert (
            len(family) > 2 and [await listed(query, size) for size in (1, 2, 100)] == [family] * 3
        )
        assert (
            await ask("CountWorkflowExecutions", namespace=zoo.namespace, query=query)
        ).count == len(family)
        assert await listed('WorkflowId="parent/child"', 1) == [
            (await run_of(zoo, "parent/child"))["run_id"]
        ]
        assert await listed('WorkflowId="parent/child" AND HistoryLength > 0', 1) == []


async def test_a_deleted_namespace_is_listed_and_answers_and_a_reset_is_explained(archived, zoo):
    async def deleted(call):
        return b"" if call.method == "ListNamespaces" else await always(Code.NOT_FOUND)(call)

    async with gateway(archived, deleted) as ask:
        (only,) = (await ask("ListNamespaces")).namespaces
        assert only.namespace_info.name == zoo.namespace
        assert (await ask("CountWorkflowExecutions", namespace=zoo.namespace)).count
        with pytest.raises(grpc.aio.AioRpcError, match="the cluster's words"):
            await ask("CountWorkflowExecutions", namespace="never-archived")
        with pytest.raises(grpc.aio.AioRpcError, match="only in the archive"):
            await ask(
                "ResetWorkflowExecution",
                namespace=zoo.namespace,
                workflow_execution=await run_of(zoo, "failed"),
            )
