"""histvault behind its hook against Temporal's own S3 archiver, in one server binary."""

import asyncio
import secrets
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple

import msgspec
import psutil
import temporalio.api.workflowservice.v1 as service
from temporalio.api.command.v1 import Command
from temporalio.api.enums.v1 import ArchivalState
from temporalio.client import Client

from benchmarks.archiving import consumers
from benchmarks.bench import Bench, closed_runs, cpu_seconds, median_ms
from histvault.storage.stores import open_store
from histvault.tasks import run_all
from ops.processes import eventually
from ops.samples import create_namespace, make_order
from ops.scripted import complete, marker, scripted_run
from ops.stack.hooked import HookedTemporal
from ops.stack.server import free_port

RUNS = 10_000


class Result(NamedTuple):
    cpu_ms: float
    stored_bytes: float = 0
    puts: float = 0
    list_ms: float = 0


def _commands(number: int) -> list[Command]:
    """Thirty events, a third of them with an order as their payload."""
    commands = [marker() for _ in range(25)]
    for command in commands[:10]:
        details = command.record_marker_command_attributes.details["data"]
        details.payloads.add(
            metadata={"encoding": b"json/plain"}, data=msgspec.json.encode(make_order(number))
        )
    return [*commands, complete()]


async def _workload(client: Client) -> None:
    numbers = iter(range(RUNS))

    async def work() -> None:
        for number in numbers:
            await scripted_run(client, f"order-{number}", [_commands(number)])

    await run_all(work() for _ in range(8))


async def measure(bench: Bench, archiver: str) -> Result:
    env, http, grpc = bench.fresh("cluster"), free_port(), free_port()
    hook = {"url": f"http://127.0.0.1:{http}", "grpcAddress": f"127.0.0.1:{grpc}"}
    temporal = HookedTemporal(bench.scratch / secrets.token_hex(4), hook, bench.stack.minio.url)
    env |= {"TEMPORAL_ADDRESS": temporal.address}
    settings = bench.settings(env)
    store = open_store(settings.store, settings)
    await store.create()
    state = ArchivalState.Value(f"ARCHIVAL_STATE_{'DISABLED' if archiver == 'none' else 'ENABLED'}")
    uri = settings.store if archiver == "native" else "histvault://archive"
    archival: dict[str, Any] = {
        f"{kind}_archival_state": state for kind in ("history", "visibility")
    }
    archival |= {f"{kind}_archival_uri": uri for kind in ("history", "visibility")}

    async with AsyncExitStack() as resources:
        resources.enter_context(temporal.running())
        servers = [temporal, *([bench.stack.minio] if archiver != "none" else [])]
        processes = []
        if archiver == "histvault":
            servers += [bench.stack.opensearch, bench.stack.kafka]
            (consumer,) = await resources.enter_async_context(consumers(bench, env))
            server = resources.enter_context(
                bench.service(env, "serve", f"--http-port={http}", f"--grpc-port={grpc}")
            )
            processes = [
                psutil.Process(each.process.pid) for each in (consumer, await server.listening())
            ]
        processes += [each.process for each in servers if each.process]
        client = await create_namespace(temporal.address, "shop", {}, **archival)

        async def is_settled() -> bool:
            before = sum(map(cpu_seconds, processes))
            await asyncio.sleep(3)
            return sum(map(cpu_seconds, processes)) - before < 0.3

        began = sum(map(cpu_seconds, processes))
        await _workload(client)
        await eventually(is_settled, 600)
        cpu_ms = (sum(map(cpu_seconds, processes)) - began) * 1000 / RUNS
        assert await closed_runs(client) == RUNS
        if archiver == "none":
            return Result(cpu_ms)
        sizes = [size for _, size in await store.list()]
        if archiver == "native":
            assert len(sizes) == 5 * RUNS
        else:
            assert consumer.metrics()["archival_workflows_archived_total"] == RUNS
        # The one kind of filter that both understand.
        query = (
            "WorkflowTypeName = 'Scripted'" if archiver == "native" else "WorkflowType = 'Scripted'"
        )
        request = service.ListArchivedWorkflowExecutionsRequest(
            namespace="shop", page_size=100, query=query
        )
        first_page = partial(client.workflow_service.list_archived_workflow_executions, request)
        assert len((await first_page()).executions) == 100
        # For the JVM to compile its search; native archival has nothing to warm.
        await median_ms([first_page] * (2000 if archiver == "histvault" else 5))
        list_ms = await median_ms([first_page] * 100)
    bench.empty_minio()
    return Result(cpu_ms, sum(sizes) / RUNS, len(sizes) / RUNS, list_ms)


async def run(bench: Bench) -> None:
    bench.note(f"Against native archival, on {RUNS:,} runs; per run, less the CPU of no archival")
    none, native, ours = [
        await measure(bench, archiver) for archiver in ("none", "native", "histvault")
    ]
    native, ours = (each._replace(cpu_ms=each.cpu_ms - none.cpu_ms) for each in (native, ours))
    rows = [
        [name, *(f"{figure:.4g}" for figure in each)]
        for name, each in (("native", native), ("histvault", ours))
    ]
    bench.table("|CPU ms|bytes|puts|first page ms", rows)
    for what, theirs, mine, target in zip(
        ("CPU", "Bytes", "Puts", "First page"), native, ours, (2, 10, 100, 10), strict=True
    ):
        bench.judge(f"{what}, native / histvault", theirs / mine, ">=", target)
