"""Histories through the gateway against live Temporal, and first pages at two sizes."""

import statistics
from functools import partial

from benchmarks.bench import Bench, median_ms
from benchmarks.upkeep import large_archive
from histvault import Archive, Search
from histvault.model.runs import RunKey
from histvault.storage.opening import open_repository
from histvault.temporal.client import Temporal
from histvault.temporal.connection import Connection

SAMPLE = 500
SEARCHES = {
    "everything": Search(),
    "time": Search(since="3d", until="36h"),
    "status": Search("ExecutionStatus = 'Failed'"),
    "type": Search("WorkflowType = 'Checkout'"),
    "attribute": Search("merchantId = 'M7'"),
    "attribute range": Search("amount > 600"),
    "one namespace": Search("ExecutionStatus = 'Failed' AND merchantId = 'M7'", ["shop"]),
}


async def gateway(bench: Bench, backend: str, keys: list[RunKey]) -> list[float]:
    env = bench.fresh(backend)
    bench.command(env, "archive", "-n", bench.namespace)
    settings = bench.settings(env)
    with bench.service(env, "serve", "--http-port=0", "--grpc-port=0") as server:
        async with (
            bench.temporal(settings) as live,
            Temporal(Connection((await server.listening()).grpc), settings) as ours,
        ):
            # Other runs warm the servers up, so no measured history is in the gateway's cache.
            for each in (live, ours):
                await median_ms(partial(each.history, key) for key in keys[SAMPLE:])
            # In turns, so that both meet the machine in the same state.
            turns = [
                [await median_ms(partial(each.history, k) for k in some) for each in (live, ours)]
                for some in (keys[start : start + 50] for start in range(0, SAMPLE, 50))
            ]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


async def run(bench: Bench) -> None:
    await histories(bench)
    await first_pages(bench)


async def histories(bench: Bench) -> None:
    bench.note("One history, in ms")
    keys, rows = [event.key for event in await bench.listed(bench.namespace)], []
    for backend, target in (("embedded", 0.5), ("distributed", 1.5)):
        live, ours = await gateway(bench, backend, keys)
        rows.append([backend, f"{live:.2f}", f"{ours:.2f}"])
        bench.judge(f"Gateway / live Temporal, {backend}", ours / live, "<=", target)
    bench.table("|live|gateway", rows)


async def first_pages(bench: Bench) -> None:
    rows = []
    for backend in ("embedded", "distributed"):
        times: dict[str, list[float]] = {name: [] for name in SEARCHES}
        for env in [await large_archive(bench, backend, runs) for runs in bench.sizes]:
            async with open_repository(bench.settings(env)) as repo:
                for name, search in SEARCHES.items():
                    first_page = partial(Archive(repo).search, search, 100)
                    await median_ms([first_page] * 100)
                    times[name].append(await median_ms([first_page] * 30))
        rows += [[backend, name, *(f"{ms:.1f}" for ms in pair)] for name, pair in times.items()]
        worst = max(large / small for small, large in times.values())
        bench.judge(f"First page at ten times the records, worst filter, {backend}", worst, "<=", 2)
    bench.note("A first page of 100, in ms")
    bench.table("||{:,}|{:,}".format(*bench.sizes), rows)
