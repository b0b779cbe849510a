"""Temporal's server, built with the hook, against the real histvault."""

import asyncio
import contextlib
import json
import subprocess
from datetime import timedelta

import pytest
from temporalio.service import RPCError

from dev.processes import clean_env, eventually
from dev.samples import create_namespace
from dev.scripted import complete, heavy_run, scripted_run
from dev.stack.hooked import HookedTemporal, build_hook
from dev.stack.server import free_port
from tests.support import about, listing, temporal_says

TOKEN = "the-hooks-own-token-0123"


@pytest.fixture
def temporal(request, stack, tmp_path):
    http, grpc = free_port(), free_port()
    hook = {"url": f"http://127.0.0.1:{http}", "grpcAddress": f"127.0.0.1:{grpc}"}
    server = HookedTemporal(tmp_path, hook, stack.minio.url, TOKEN)
    server.serve = ("serve", f"--http-port={http}", f"--grpc-port={grpc}")
    server.dynamic_config |= getattr(request, "param", {})
    with server.running():
        yield server


async def still_there(client, *keys):
    found = []
    for key in keys:
        try:
            await client.get_workflow_handle(key.workflow_id, run_id=key.run_id).describe()
            found.append(key.workflow_id)
        except RPCError as error:
            assert "not found" in error.message
    return found


async def test_deletion_waits_for_histvault_and_reads_go_to_it(temporal, site):
    site.env["TEMPORAL_ADDRESS"] = temporal.address
    site.configure(f"""
        tokens = [{{name = "hook", token = "{TOKEN}", permissions = ["temporal-system:write"]}}]
        rules = [{{workflow_type = "Noise", skip = true}}, {{delay = "7d"}}]""")
    client = await create_namespace(temporal.address, "hooked", {}, timedelta(seconds=2))
    kept = await scripted_run(client, "kept", [[complete()]])
    noise = await scripted_run(client, "noise", [[complete()]], workflow_type={"name": "Noise"})
    shown = await temporal_says(temporal.address, "workflow", "show", *about(kept), "-o", "json")

    # Retention ends several times over while histvault is down.
    await asyncio.sleep(10)
    assert await still_there(client, kept, noise) == ["kept", "noise"]
    assert kept.run_id in temporal.log.read_text()

    async def both_deleted():
        return not await still_there(client, kept, noise)

    async with site.repo():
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


@pytest.mark.parametrize(
    "temporal", [{"history.TaskDLQUnexpectedErrorAttempts": 2}], indirect=True, ids=["impatient"]
)
async def test_a_dead_lettered_task_keeps_its_run_until_it_is_redriven(temporal, embedded):
    def tdbg(*arguments):
        command = [program, "tdbg", "--address", temporal.address, "--yes", "dlq", *arguments]
        done = subprocess.run(command, env=clean_env({}), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    async def is_deleted():
        return not await still_there(client, key)

    program, embedded.env["TEMPORAL_ADDRESS"] = build_hook(), temporal.address
    client = await create_namespace(temporal.address, "hooked", {}, timedelta(seconds=2))
    key = await scripted_run(client, "kept", [[complete()]])
    await eventually(lambda: "5_active_active" in tdbg("list"), pause=1)
    async with embedded.repo():
        pass
    with embedded.service(*temporal.serve) as server:
        await server.listening()
        await asyncio.sleep(5)
        assert not await is_deleted() and not await embedded.records()
        tdbg("merge", "--dlq-type", "5")
        await eventually(is_deleted, 120, pause=0.5)
    assert [record.state for record in await embedded.records()] == ["ARCHIVED"]


@pytest.mark.parametrize("layout", ["filestore", "s3"])
async def test_what_native_archival_wrote_is_imported(temporal, cluster, tmp_path, layout):
    async with cluster.repo() as repo:
        bucket = repo.stores["default"]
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
        names = [name for name, _ in await listing(bucket, "native/")] + list(
            map(str, tmp_path.glob("native/**/*.*"))
        )
        return len(names) >= (4 if layout == "filestore" else 11)

    await eventually(all_written)
    await asyncio.sleep(1)
    assert (await cluster.json("import", uri.removeprefix("file://")))["imported"] == 2
    for key in keys:
        shown = await temporal_says(temporal.address, "workflow", "show", *about(key), "-o", "json")
        assert (await cluster.run("show", *about(key), "-o", "json")).out == shown
