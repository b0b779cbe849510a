"""How long each way of reading takes, on the smallest and the largest archive."""

import asyncio
import subprocess
import sys
from collections.abc import Awaitable, Callable
from functools import partial

import httpx
from mcp import Client as McpClient
from temporalio.client import Client

from benchmarks.bench import Bench
from benchmarks.clones import fill_store
from benchmarks.reading import median_ms
from benchmarks.upkeep import large_archive
from ops.processes import HISTVAULT, clean_env
from ops.scripted import heavy_run, long_run

Calls = dict[str, Callable[[], Awaitable[object]]]


def _process(env: dict[str, str], *command: str) -> Callable[[], Awaitable[object]]:
    # As for an installed package, Python may keep its compiled files.
    variables = clean_env(env) | {"PYTHONDONTWRITEBYTECODE": ""}
    run = partial(subprocess.run, command, env=variables, check=True, stdout=subprocess.DEVNULL)
    return partial(asyncio.to_thread, run)


async def time_all(
    bench: Bench, env: dict[str, str], namespace: str, workflow_id: str
) -> dict[str, float]:
    env = env | {"HISTVAULT_AUDIT_FILE": str(bench.scratch / "audit.jsonl")}
    which, run = (
        ("-n", namespace, "-w", workflow_id),
        {"namespace": namespace, "workflowId": workflow_id},
    )
    commands = ["count", "list --limit 100", "status", "fields"]
    calls: Calls = {name: _process(env, *HISTVAULT, *name.split()) for name in commands}
    for name in ("describe", "explain", "show --last 100", "show -o json"):
        calls[name] = _process(env, *HISTVAULT, *name.split(), *which)
    with bench.service(env, "serve", "--http-port=0", "--grpc-port=0") as server:
        sdk = await Client.connect((await server.listening()).grpc, namespace=namespace)
        async with (
            httpx.AsyncClient(base_url=server.http, timeout=120) as http,
            McpClient(f"{server.http}/mcp") as mcp,
        ):

            async def get(path: str) -> None:
                (
                    await http.get(
                        path, params=run if "/run" in path.removesuffix("/runs") else None
                    )
                ).raise_for_status()

            paths = ("runs", "count", "run", "run/history", "run/explanation")
            calls |= {
                f"GET {path}": partial(get, path)
                for path in (*(f"/api/v1/{p}" for p in paths), "/", "/search", "/run")
            }
            handle = sdk.get_workflow_handle(workflow_id)
            calls["gRPC list"] = lambda: sdk.list_workflows(page_size=100).fetch_next_page()
            calls["gRPC count by status"] = partial(sdk.count_workflows, "GROUP BY ExecutionStatus")
            calls |= {"gRPC describe": handle.describe, "gRPC history": handle.fetch_history}
            calls["MCP search"] = partial(mcp.call_tool, "search", {})
            calls["MCP events"] = partial(
                mcp.call_tool, "events", {"namespace": namespace, "workflow_id": workflow_id}
            )
            return {name: await median_ms([call] * 3) for name, call in calls.items()}


async def run(bench: Bench) -> None:
    bench.note("Each interface, in ms")
    client, existing = await bench.client("awkward")
    if not existing:
        await heavy_run(client, "45 MB")
        await long_run(client, "50,000 events")
    columns: dict[str, dict[str, float]] = {}
    for backend in ("embedded", "cluster"):
        small = bench.fresh(backend)
        await fill_store(bench, small, 100)
        bench.command(small, "rebuild")
        columns[f"{backend} 100"] = await time_all(bench, small, "shop", "order-7")
        large = await large_archive(bench, backend, bench.sizes[1])
        columns[f"{bench.sizes[1]:,} ({backend[0]})"] = await time_all(
            bench, large, "shop", "order-7"
        )
    many = bench.fresh("cluster")
    await fill_store(bench, many, 10_000, namespaces=200)
    bench.command(many, "rebuild")
    columns["200 namespaces (c)"] = await time_all(bench, many, "shop-0", "order-7")
    awkward = bench.fresh("embedded")
    bench.command(awkward, "archive", "-n", "awkward")
    for name in ("45 MB", "50,000 events"):
        columns[name] = await time_all(bench, awkward, "awkward", name)
    rows = [
        [name, *(round(each[name]) for each in columns.values())]
        for name in columns["embedded 100"]
    ]
    bench.table("|" + "|".join(columns), rows)

    sdk_import = await median_ms(
        [_process({}, sys.executable, "-c", "import temporalio.client")] * 9
    )
    for command in ("--help", "count"):
        ours = await median_ms([_process(awkward, *HISTVAULT, command)] * 9)
        bench.judge(
            f"histvault {command} / importing the SDK ({sdk_import:.0f} ms)",
            ours / sdk_import,
            "<=",
            1,
        )
