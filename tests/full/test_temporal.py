"""Temporal's full server on PostgreSQL and OpenSearch, with its JWT authorizer."""

import asyncio
import secrets
import shutil
from datetime import timedelta

import grpc
import httpx
import pytest
import trustme
from playwright.async_api import expect
from temporalio.api.operatorservice.v1 import DeleteNamespaceRequest
from temporalio.service import RPCError

from dev.processes import eventually
from dev.proxy import Relay, temporal_proxy
from dev.samples import create_namespace, run_orders
from dev.stack.full import FullTemporal
from dev.stack.servers import Postgres, TemporalUI
from histvault.model.times import now, rfc3339
from tests import workflows
from tests.support import about, quick_runs, serving_json, temporal_says, wait_until_listed
from tests.zoo import finish


@pytest.fixture(scope="module")
async def temporal(stack, tmp_path_factory):
    """Its `as_admin` is the address of a proxy that adds an administrator's token."""

    async def keys(_):
        return server.public_keys()

    async def as_admin(call):
        return await call.forward(metadata)

    folder = tmp_path_factory.mktemp("full")
    with Postgres(folder).running(grace_seconds=10) as postgres:
        server = FullTemporal(folder, postgres, stack.opensearch.url)
        metadata = server.admins_metadata()
        async with serving_json({"/": keys}) as server.keys_url:
            try:
                await asyncio.to_thread(lambda: (server.start(), server.wait_until_ready()))
                async with temporal_proxy(server.address, as_admin) as server.as_admin:
                    yield server
            finally:
                server.stop(grace_seconds=0)
                httpx.delete(f"{stack.opensearch.url}/{server.index}")
    shutil.rmtree(postgres.work_dir, ignore_errors=True)


async def namespace_for(site, temporal, **options):
    """The site gets the read role in it, and no other."""
    client = await create_namespace(temporal.as_admin, f"full-{secrets.token_hex(4)}", **options)
    site.env |= {
        "TEMPORAL_ADDRESS": temporal.address,
        "TEMPORAL_NAMESPACE": client.namespace,
        "TEMPORAL_API_KEY": temporal.token_for(f"{client.namespace}:read"),
        "TEMPORAL_TLS": "false",
    }
    return client


async def test_a_read_only_role_archives_reconciles_and_filters_as_temporal_does(temporal, site):
    client = await namespace_for(site, temporal)
    await run_orders(client, range(30))
    middle = rfc3339(now())
    await run_orders(client, range(30, 60))
    await wait_until_listed(client, 60)
    assert "partial list" in (await site.run("doctor")).out
    assert (await site.json("archive"))["archived"] == 60
    (found,) = await site.json("reconcile")
    assert (found["archived"], found["missing"], found["lost"]) == (60, 0, 0)
    for query in (
        "ExecutionStatus = 'Failed'",
        "merchantId IN ('M1', 'M2', 'M3') OR amount > 400.5",
        "WorkflowId STARTS_WITH 'order-1' AND merchantId != 'M4'",
        "amount BETWEEN 100 AND 300 AND ParentWorkflowId IS NULL",
        f"CloseTime > '{middle}'",
        "HistoryLength < 25",
    ):
        theirs = [run.run_id async for run in client.list_workflows(query)]
        ours = [run["runId"] for run in await site.json("list", "-q", query)]
        assert sorted(ours) == sorted(theirs) and 0 < len(ours) < 60, query

    assert "name each with -n" in (await site.run("archive", "-A", code=2)).err
    outsider = {"TEMPORAL_API_KEY": temporal.token_for("another:read")}
    assert "Request unauthorized" in (await site.run("archive", env=outsider, code=1)).err
    assert "read role" in (await site.run("doctor", env=outsider, code=1)).out


async def test_saved_links_work_in_the_stock_ui_after_retention(temporal, embedded, page, tmp_path):
    client = await namespace_for(embedded, temporal, retention=timedelta(seconds=30))
    with embedded.service("archive", "--follow") as archiver:
        await archiver.ready()
        async with workflows.worker(client):
            parent = await finish(client, "Parent", 2, id="parent")
        await eventually(lambda: archiver.metrics().get("archival_workflows_archived_total") == 3)
        key = (await embedded.records())[0].key
        shown = await temporal_says(
            temporal.as_admin, "workflow", "show", *about(key), "-o", "json"
        )

        async def all_are_deleted():
            try:
                await parent.describe()
            except RPCError:
                return not (await client.count_workflows("")).count

        await eventually(all_are_deleted, 180, pause=1)
        (found,) = await embedded.json("reconcile")
        assert (found["lost"], found["gaps"]) == (0, [])

    ui = TemporalUI(tmp_path)
    async with (
        Relay(temporal.as_admin) as relay,
        embedded.serving("--upstream", relay.address) as server,
    ):
        assert (
            await temporal_says(server.grpc, "workflow", "show", *about(key), "-o", "json") == shown
        )
        with pytest.raises(AssertionError, match="only in the archive"):
            await temporal_says(
                server.grpc, "workflow", "reset", *about(key), "--event-id=4", "--reason=x"
            )
        ui.backend = server.grpc
        with ui.running():
            base = f"{ui.url}/namespaces/{client.namespace}"
            run = f"{base}/workflows/parent/{parent.result_run_id}"

            async def shows(url, text):
                await page.goto(url)
                await expect(page.get_by_text(text).first).to_be_visible()

            await shows(f"{run}/history", "Workflow Execution Started")
            await shows(f"{base}/workflows/parent", parent.result_run_id)
            await shows(f"{run}/relationships", "parent/child")

            relay.is_open = False
            relay.cut()
            await shows(f"{base}/archival", "parent/child")
            await shows(f"{run}/history", "Workflow Execution Started")
            relay.is_open = True

            await client.operator_service.delete_namespace(
                DeleteNamespaceRequest(namespace=client.namespace)
            )

            async def is_described_by_the_cluster_as_gone():
                listed = await temporal_says(server.grpc, "operator", "namespace", "list")
                return "Archived by histvault" in listed and "temporal-system" in listed

            await eventually(is_described_by_the_cluster_as_gone, pause=1)
            await shows(f"{run}/history", "Workflow Execution Started")
            await shows(f"{base}/workflows", "parent/child")


async def test_a_certificate_and_a_key_that_expire_are_replaced(temporal, embedded, tmp_path):
    client = await namespace_for(embedded, temporal)
    authority, files = (
        trustme.CA(),
        {name: tmp_path / name for name in ("ca", "cert", "key", "token")},
    )

    def issue(seconds):
        certificate = authority.issue_cert("client", not_after=now() + timedelta(seconds=seconds))
        certificate.cert_chain_pems[0].write_to_path(files["cert"])
        certificate.private_key_pem.write_to_path(files["key"])

    async def pass_the_token_on(call):
        return await call.forward(
            [each for each in call.context.invocation_metadata() if each[0] == "authorization"]
        )

    async def is_unready():
        return not await service.health("/readyz")

    async def archives_another(name, count):
        await quick_runs(client, 1, name)
        await eventually(
            lambda: service.metrics().get("archival_workflows_archived_total") == count, 120
        )

    authority.cert_pem.write_to_path(files["ca"])
    issue(30)
    expired_at = now() + timedelta(seconds=32)
    files["token"].write_text(temporal.token_for(f"{client.namespace}:read", seconds=30))
    own = authority.issue_cert("127.0.0.1")
    pair = own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()
    tls = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)
    del embedded.env["TEMPORAL_API_KEY"], embedded.env["TEMPORAL_TLS"]
    flags = [f"--tls-{name}-path={files[name]}" for name in ("ca", "cert", "key")]
    async with (
        temporal_proxy(temporal.address, pass_the_token_on, tls) as address,
        Relay(address) as relay,
    ):
        with embedded.service(
            "archive",
            "--follow",
            f"--address={relay.address}",
            *flags,
            TEMPORAL_API_KEY_FILE=str(files["token"]),
        ) as service:
            await service.ready()
            await archives_another("first", 1)

            await eventually(
                lambda: (
                    now() > expired_at and service.metrics().get("archival_requests_refused_total")
                )
            )
            assert await is_unready() and await service.health("/healthz")
            await eventually(lambda: "Request unauthorized" in service.log.read_text())
            files["token"].write_text(temporal.token_for(f"{client.namespace}:read"))
            await archives_another("second", 2)
            await service.ready()

            relay.cut()
            await eventually(is_unready)
            issue(3600)
            await archives_another("third", 3)
            await service.ready()
