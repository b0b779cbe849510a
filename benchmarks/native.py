"""histvault behind its hook against Temporal's own S3 archiver, in one server binary."""

import asyncio
import secrets
import statistics
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
import temporalio.api.workflowservice.v1 as service
from temporalio.api.enums.v1 import ArchivalState
from temporalio.client import Client

from benchmarks import archiving
from benchmarks.bench import Bench, closed_runs, cpu_seconds, median_ms
from benchmarks.orders import scripted_order
from dev.processes import eventually
from dev.samples import create_namespace
from dev.stack.hooked import HookedTemporal
from dev.stack.server import free_port
from histvault.runtime.tasks import run_all
from histvault.storage.stores import Store, open_store

RUNS, RUNS_PER_TURN = 10_000, 1000
_NATIVE_OBJECTS_PER_RUN = 5
_SECONDS_FOR_THE_LAST_SCAN = 90


class Result(NamedTuple):
    cpu_ms: float
    # Each side's index included: native archival keeps its own among the objects.
    stored_bytes: float
    puts: float
    list_ms: float


@dataclass
class Contender:
    """A Temporal server of its own, with whatever else its archiver needs."""

    name: str
    client: Client
    store: Store
    processes: dict[str, psutil.Process]
    # How many runs it is done with.
    finished: Callable[[], Awaitable[float]]
    catalog_bytes: Callable[[], Awaitable[int]]
    cpu: Counter[str] = field(default_factory=Counter)
    list_ms: list[float] = field(default_factory=list)

    async def take_turn(self, numbers: range) -> None:
        began, unstarted = self._cpu_now(), iter(numbers)

        async def work() -> None:
            for number in unstarted:
                await scripted_order(self.client, number)

        await run_all(work() for _ in range(8))
        # No work may be left for another's turn, where it would not be counted.
        async with asyncio.timeout(600):
            while True:
                await eventually(self._is_settled, 600)
                self.cpu += self._cpu_now() - began
                if await self.finished() >= numbers.stop:
                    return
                began = self._cpu_now()

    @contextmanager
    def counting_between_turns(self) -> Iterator[None]:
        """A producer lists runs a minute after they close, when it is another's turn."""
        began = self._cpu_now()
        yield
        for name, ms in (self._cpu_now() - began).items():
            if name not in ("minio", "opensearch", "kafka"):
                self.cpu[name] = ms

    def _cpu_now(self) -> Counter[str]:
        return Counter(
            {name: round(cpu_seconds(each) * 1000) for name, each in self.processes.items()}
        )

    async def _is_settled(self) -> bool:
        before = self._cpu_now()
        await asyncio.sleep(3)
        return (self._cpu_now() - before).total() < 300

    async def first_page(self) -> None:
        # The one kind of filter that both understand.
        name = "WorkflowTypeName" if self.name == "native" else "WorkflowType"
        request = service.ListArchivedWorkflowExecutionsRequest(
            namespace="shop", page_size=100, query=f"{name} = 'Scripted'"
        )
        page = await self.client.workflow_service.list_archived_workflow_executions(request)
        assert len(page.executions) == 100

    async def result(self, none: "Contender") -> Result:
        sizes = [size async for _, size in self.store.list()]
        cpu_ms = (self.cpu.total() - none.cpu.total()) / RUNS
        stored = sum(sizes) + await self.catalog_bytes()
        return Result(cpu_ms, stored / RUNS, len(sizes) / RUNS, statistics.median(self.list_ms))


async def start(bench: Bench, archiver: str, resources: AsyncExitStack) -> Contender:
    env, http, grpc = bench.fresh("distributed"), free_port(), free_port()
    hook = {"url": f"http://127.0.0.1:{http}", "grpcAddress": f"127.0.0.1:{grpc}"}
    temporal = HookedTemporal(bench.scratch / secrets.token_hex(4), hook, bench.stack.minio.url)
    # Off, as it is by default. For the tests' sake it reads the database for each listed row.
    temporal.dynamic_config["system.forceSearchAttributesCacheRefreshOnRead"] = False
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

    resources.enter_context(temporal.running())
    servers = [temporal, *([bench.stack.minio] if archiver != "none" else [])]
    processes = {}
    if archiver == "histvault":
        servers += [bench.stack.opensearch, bench.stack.kafka]
        (consumer,) = await resources.enter_async_context(archiving.consumers(bench, env))
        server = resources.enter_context(
            bench.service(env, "serve", f"--http-port={http}", f"--grpc-port={grpc}")
        )
        services = {"consumer": consumer, "server": await server.listening()}
        processes = {name: psutil.Process(each.process.pid) for name, each in services.items()}
    processes |= {each.name: each.process for each in servers if each.process}

    client = await create_namespace(temporal.address, "shop", {}, **archival)
    if archiver == "histvault":
        producer = resources.enter_context(bench.service(env, "produce", "-n", "shop"))
        processes["producer"] = psutil.Process((await producer.ready()).process.pid)

    async def finished() -> float:
        if archiver == "native":
            return len([each async for each in store.list()]) / _NATIVE_OBJECTS_PER_RUN
        if archiver == "histvault":
            return consumer.metrics()["archival_workflows_archived_total"]
        return await closed_runs(client)

    async def catalog_bytes() -> int:
        return await bench.catalog_bytes(settings) if archiver == "histvault" else 0

    return Contender(archiver, client, store, processes, finished, catalog_bytes)


async def run(bench: Bench) -> None:
    bench.note(f"Against native archival, on {RUNS:,} runs; per run, less the CPU of no archival")
    # For the JVMs to compile their paths, here and below. Native archival has nothing to warm.
    await archiving.warm_up(bench, archiving.distributed)
    # Its scans of native archival's objects would be charged to whoever has the turn.
    bench.empty_minio(scans=False)
    async with AsyncExitStack() as resources:
        contenders = [
            await start(bench, name, resources) for name in ("native", "none", "histvault")
        ]
        native, none, ours = contenders
        # In turns, because the machine's speed drifts by more than archiving costs.
        with (
            native.counting_between_turns(),
            none.counting_between_turns(),
            ours.counting_between_turns(),
        ):
            for first in range(0, RUNS, RUNS_PER_TURN):
                for each in contenders:
                    await each.take_turn(range(first, first + RUNS_PER_TURN))
            await asyncio.sleep(_SECONDS_FOR_THE_LAST_SCAN)
        for each in contenders:
            assert await closed_runs(each.client) == RUNS
        await median_ms([ours.first_page] * 2000)
        for each in (native, ours) * 10:
            each.list_ms.append(await median_ms([each.first_page] * 15))
        results = {each.name: await each.result(none) for each in (native, ours)}
    bench.empty_minio()
    shares = [
        [each.name, ", ".join(f"{name} {ms / RUNS:.2f}" for name, ms in each.cpu.items())]
        for each in contenders
    ]
    bench.table("|CPU ms of each process", shares)
    rows = [[name, *(f"{figure:.4g}" for figure in each)] for name, each in results.items()]
    bench.table("|CPU ms|bytes, with the index|puts|first page ms", rows)
    for what, theirs, mine, target in zip(
        ("CPU", "Bytes", "Puts", "First page"), *results.values(), (2, 10, 100, 10), strict=True
    ):
        bench.judge(f"{what}, native / histvault", theirs / mine, ">=", target)
