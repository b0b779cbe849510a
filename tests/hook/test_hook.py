"""Temporal's server, built with the hook, against the real histvault."""

import asyncio
import contextlib
import json
from datetime import timedelta

import pytest
from temporalio.service import RPCError

from ops.processes import eventually
from ops.samples import create_namespace
from ops.scripted import complete, heavy_run, scripted_run
from ops.stack.hooked import HookedTemporal
from ops.stack.server import free_port
from tests.support import about, temporal_says

TOKEN = "the-hooks-own-token-0123"


@pytest.fixture
def temporal(stack, tmp_path):
    http, grpc = free_port(), free_port()
    hook = {"url": f"http://127.0.0.1:{http}", "grpcAddress": f"127.0.0.1:{grpc}"}
    server = HookedTemporal(tmp_path, hook, stack.minio.url, TOKEN)
    server.serve = ("serve", f"--http-port={http}", f"--grpc-port={grpc}")
    with server.running():
        yield server


async def test_deletion_waits_for_histvault_and_reads_go_to_it(temporal, site):
    site.env["TEMPORAL_ADDRESS"] = temporal.address
    site.configure(f"""
        tokens = [{{name = "hook", token = "{TOKEN}", permissions = ["temporal-system:write"]}}]
        rules = [{{workflow_type = "Noise", skip = true}}, {{delay = "7d"}}]""")
    client = await create_namespace(temporal.address, "hooked", {}, timedelta(seconds=2))
    kept = await scripted_run(client, "kept", [[complete()]])
    noise = await scripted_run(client, "noise", [[complete()]], workflow_type={"name": "Noise"})
    shown = await temporal_says(temporal.address, "workflow", "show", *about(kept), "-o", "json")

    async def still_there():
        found = []
        for key in (kept, noise):
            try:
                found.append(
                    (
                        await client.get_workflow_handle(
                            key.workflow_id, run_id=key.run_id
                        ).describe()
                    ).id
                )
            except RPCError as error:
                assert "not found" in error.message
        return found

    # Retention ends several times over while histvault is down.
    await asyncio.sleep(10)
    assert await still_there() == ["kept", "noise"]
    assert kept.run_id in temporal.log.read_text()

    async def both_deleted():
        return not await still_there()

    async with site.vault():
        pass
    with site.service(*temporal.serve) as server, contextlib.ExitStack() as others:
        if site.is_cluster:
            others.enter_context(site.service("consume"))
        await server.listening()
        await eventually(both_deleted, 120, pause=0.5)
        assert {record.workflow_id: record.state for record in await site.records()} == {
            "kept": "ARCHIVED",
            "noise": "SKIPPED",
        }
        assert (
            await temporal_says(temporal.address, "workflow", "show", *about(kept), "-o", "json")
            == shown
        )
        query = "ExecutionStatus = 'Completed' AND (HistoryLength > 3 OR ActivityType = 'none')"
        listed = await temporal_says(
            temporal.address,
            "workflow",
            "list",
            "-n",
            "hooked",
            "--archived",
            "-q",
            query,
            "-o",
            "json",
        )
        assert [run["execution"]["runId"] for run in json.loads(listed)] == [kept.run_id]


@pytest.mark.parametrize("layout", ["filestore", "s3"])
async def test_what_native_archival_wrote_is_imported(temporal, cluster, tmp_path, layout):
    async with cluster.vault() as vault:
        bucket = vault.stores["default"]
    uri = (
        f"file://{tmp_path}/native"
        if layout == "filestore"
        else f"{cluster.env['HISTVAULT_STORE']}/native"
    )
    uris = {f"{kind}_archival_uri": uri for kind in ("history", "visibility")}
    client = await create_namespace(temporal.address, "native", {}, **uris)
    keys = [
        await scripted_run(client, "inv/7", [[complete()]]),
        await heavy_run(client, "heavy", size=200_000),
    ]

    async def all_written():
        names = [name for name, _ in await bucket.list("native/")] + list(
            map(str, tmp_path.glob("native/**/*.*"))
        )
        return len(names) >= (4 if layout == "filestore" else 11)

    await eventually(all_written)
    await asyncio.sleep(1)
    assert (await cluster.json("import", uri.removeprefix("file://")))["imported"] == 2
    for key in keys:
        shown = await temporal_says(temporal.address, "workflow", "show", *about(key), "-o", "json")
        assert (await cluster.run("show", *about(key), "-o", "json")).out == shown
