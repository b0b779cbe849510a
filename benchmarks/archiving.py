"""Throughput, CPU, bytes and puts: Temporal's limit, a per-run pipeline, and histvault."""

import asyncio
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NamedTuple

from benchmarks.baseline import AT_ONCE, per_run_pipeline
from benchmarks.bench import Bench, Usage
from dev.processes import Service, eventually
from histvault.consumers.archiver import Archiver
from histvault.consumers.sink import DirectSink
from histvault.filters.fields import IS_ARCHIVED
from histvault.kafka import Kafka
from histvault.model.close_event import CloseEvent
from histvault.producers.kafka_sink import produce
from histvault.producers.producer import Producer
from histvault.runtime.health import Health
from histvault.runtime.tasks import run_all, run_until_first_ends, tune_for_bulk_work
from histvault.settings import Settings
from histvault.storage.layout import MARKER
from histvault.storage.opening import open_repository
from histvault.storage.stores import open_store
from histvault.storage.upkeep.sealing import seal_new_packs
from histvault.temporal.client import Temporal

# For the JVMs to compile the paths that each contender takes. Few, large requests take longer.
WARM_UP_ROUNDS = {"limit": 1, "baseline": 2, "embedded": 1, "distributed": 8}


class Round(NamedTuple):
    usage: Usage
    stored_bytes: int = 0
    puts: int = 0
    catalog_bytes: int = 0

    @property
    def all_bytes(self) -> int:
        return self.stored_bytes + self.catalog_bytes


Figure = Callable[[Round], float]


async def each_run(
    temporal: Temporal, namespace: str, handle: Callable[[CloseEvent], Awaitable[object]]
) -> None:
    """32 at a time, while the next page is listed."""
    queue: asyncio.Queue[CloseEvent | None] = asyncio.Queue(2000)

    async def list_runs() -> None:
        async for page, _ in temporal.list_runs(namespace, "CloseTime IS NOT NULL"):
            for run in page:
                await queue.put(run)
        for _ in range(AT_ONCE):
            await queue.put(None)

    async def work() -> None:
        while run := await queue.get():
            await handle(run)

    await run_all([list_runs(), *(work() for _ in range(AT_ONCE))])


async def _measured(bench: Bench, settings: Settings, usage: Usage) -> Round:
    objects = open_store(settings.store_locations["default"], settings).list()
    sizes = [size async for name, size in objects if name != MARKER]
    if settings.catalog and bench.merges_indexes:
        await bench.merge_index(settings)
    catalog_bytes = await bench.catalog_bytes(settings)
    if settings.catalog:
        await bench.drop_index(settings)
        # Or MinIO's background scan of one round's objects would be charged to the next.
        bench.empty_minio()
    return Round(usage, sum(sizes), len(sizes), catalog_bytes)


async def limit(bench: Bench) -> Round:
    async with bench.temporal(bench.settings(bench.fresh("embedded"))) as temporal:
        with bench.usage(without="opensearch kafka minio") as usage:
            await each_run(temporal, bench.namespace, lambda run: temporal.history(run.key))
    return Round(usage)


async def baseline(bench: Bench) -> Round:
    settings = bench.settings(bench.fresh("distributed"))
    async with (
        bench.temporal(settings) as temporal,
        per_run_pipeline(settings, temporal) as archive,
    ):
        with bench.usage(without="kafka") as usage:
            await each_run(temporal, bench.namespace, archive)
            async with bench.opensearch() as catalog:
                await catalog.request("POST", f"/{settings.index}/_refresh")
    return await _measured(bench, settings, usage)


async def embedded(bench: Bench) -> Round:
    settings = bench.settings(bench.fresh("embedded"))
    async with bench.temporal(settings) as temporal, open_repository(settings, "write") as repo:
        with bench.usage(without="opensearch kafka minio") as usage:
            async with DirectSink(Archiver(repo, temporal)) as sink:
                await Producer(repo, temporal, sink, [bench.namespace]).once()
            await seal_new_packs(repo)
        assert await repo.catalog.count(IS_ARCHIVED) == bench.runs
    return await _measured(bench, settings, usage)


@asynccontextmanager
async def consumers(
    bench: Bench, env: dict[str, str], count: int = 1
) -> AsyncIterator[list[Service]]:
    """Started, and settled on their partitions."""
    services = [bench.service(env, "consume") for _ in range(count)]

    def shares() -> list[int]:
        assignments = [each.logged("assigned partitions") for each in services]
        return [len(each[-1]["partitions"]) if each else 0 for each in assignments]

    try:
        await run_all(each.ready() for each in services)
        await eventually(lambda: shares() == [Settings().kafka_partitions // count] * count)
        yield services
    finally:
        for each in services:
            each.kill()


async def group_finishes(kafka: Kafka, messages: int) -> None:
    async with kafka.admin() as admin:
        partitions = await kafka.partitions(admin)

        finished = 0
        async with asyncio.timeout(900):
            while finished < messages:
                # Asking costs CPU that is measured too, so it is frequent only near the end.
                await asyncio.sleep(0.03 if messages - finished <= 1000 else 0.3)
                offsets = await admin.list_consumer_group_offsets(kafka.group, None, partitions)
                finished = sum(max(0, each.offset) for each in offsets.values())


async def distributed(bench: Bench) -> Round:
    env = bench.fresh("distributed")
    settings = bench.settings(env)
    kafka = Kafka(settings)
    async with (
        consumers(bench, env) as services,
        bench.temporal(settings) as temporal,
        open_repository(settings, "write") as repo,
    ):
        with bench.usage(*services) as usage:
            producing = produce(repo, temporal, kafka, [bench.namespace], Health())
            await run_until_first_ends(producing, group_finishes(kafka, bench.runs))
            await seal_new_packs(repo)
        assert await repo.catalog.count(IS_ARCHIVED) == bench.runs
    return await _measured(bench, settings, usage)


async def warm_up(bench: Bench, contender: Callable[[Bench], Awaitable[Round]]) -> None:
    if (name := contender.__name__) not in bench.warmed_up:
        for _ in range(WARM_UP_ROUNDS[name]):
            await contender(bench)
        bench.warmed_up.add(name)


async def fastest_rate(bench: Bench, contender: Callable[[Bench], Awaitable[Round]]) -> float:
    """In runs per second, for a section whose targets are multiples of it."""
    tune_for_bulk_work()
    return bench.runs / min([(await contender(bench)).usage.seconds for _ in range(3)])


async def run(bench: Bench) -> None:
    # Enough threads for the baseline's 32 puts at a time.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(AT_ONCE))
    tune_for_bulk_work()
    contenders = (limit, baseline, embedded, distributed)
    bench.note(f"Archiving {bench.runs:,} runs: medians of {bench.rounds} interleaved rounds")
    for each in contenders:
        await warm_up(bench, each)
    results: dict[str, list[Round]] = {each.__name__: [] for each in contenders}
    bench.merges_indexes = True
    for each in contenders * bench.rounds:
        results[each.__name__].append(await each(bench))
    bench.merges_indexes = False

    def per_run(name: str, figure: Figure) -> float:
        return statistics.median(map(figure, results[name])) / bench.runs

    def cpu_ms(name: str, process: str) -> float:
        return 1000 * per_run(name, lambda each: each.usage.cpu.get(process, 0))

    rate = {name: 1 / per_run(name, lambda each: each.usage.seconds) for name in results}
    stored = {name: per_run(name, lambda each: each.stored_bytes) for name in results}
    puts = {name: per_run(name, lambda each: each.puts) for name in results}
    processes = ("histvault", "opensearch", "minio", "kafka", "temporal")
    bench.table(
        f"|runs/s|CPU ms: own|{'|'.join(processes[1:])}|store bytes|catalog bytes|puts",
        [
            [
                name,
                round(rate[name]),
                *(f"{cpu_ms(name, process):.2f}" for process in processes),
                round(stored[name]),
                round(per_run(name, lambda each: each.catalog_bytes)),
                f"{puts[name]:.4f}",
            ]
            for name in results
        ],
    )
    bench.archiving_rate = {name: rate[name] for name in ("embedded", "distributed")}

    def judge(what: str, over: str, under: str, figure: Figure, relation: str, goal: float) -> None:
        """By the median of the rounds' own ratios, since the machine drifts between rounds."""
        pairs = zip(results[over], results[under], strict=True)
        ratios = [figure(a) / figure(b) for a, b in pairs]
        spread = f"{what}, {over} / {under} ({min(ratios):.3g} to {max(ratios):.3g})"
        bench.judge(spread, statistics.median(ratios), relation, goal)

    def speed(each: Round) -> float:
        return 1 / each.usage.seconds

    for name, share_of_limit, share_of_bytes in (
        ("embedded", 0.95, 0.6),
        ("distributed", 0.85, 0.55),
    ):
        judge("Throughput", name, "limit", speed, ">=", share_of_limit)
        judge("CPU", "baseline", name, lambda each: each.usage.cpu_but_temporal, ">=", 8)
        judge(
            "Store and catalog", name, "baseline", lambda each: each.all_bytes, "<=", share_of_bytes
        )
    judge("Throughput", "distributed", "baseline", speed, ">=", 3)
    judge("Puts in a burst", "baseline", "distributed", lambda each: each.puts, ">=", 100)
