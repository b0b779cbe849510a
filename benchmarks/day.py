"""An ordinary day, distributed and with default settings: a few closes a second, or none."""

import asyncio
import secrets
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import minio
from minio.versioningconfig import VersioningConfig
from temporalio.client import Client

from benchmarks.archiving import WARM_UP_ROUNDS, consumers, distributed, warm_up
from benchmarks.bench import Bench, Usage, measured, pids_of
from benchmarks.orders import scripted_order
from dev.processes import Service, clean_env, eventually
from dev.proxy import Call, temporal_proxy
from dev.samples import create_namespace
from dev.stack import Stack
from dev.stack.servers import PASSWORD, USER
from histvault.runtime.tasks import run_all

RATE, SECONDS = 5, 600
RUNS = RATE * SECONDS
IDLE_NAMESPACES, IDLE_SECONDS = 200, 300
REST_SECONDS = 40


async def _created(temporal: str, names: list[str], **options: Any) -> list[Client]:
    async def create(number: int, name: str) -> Client:
        # Temporal limits how fast namespaces are made.
        await asyncio.sleep(number / 3)
        return await create_namespace(temporal, name, **options)

    return await run_all(create(*each) for each in enumerate(names))


async def _close_runs(clients: list[Client], begin: asyncio.Barrier) -> None:
    async def close_one(number: int) -> None:
        await asyncio.sleep(number / RATE)
        await scripted_order(clients[number % len(clients)], number)

    await begin.wait()
    await run_all(map(close_one, range(RUNS)))


def _env(stack: Stack, temporal: str, names: list[str]) -> dict[str, str]:
    own = {"TEMPORAL_ADDRESS": temporal, "HISTVAULT_NAMESPACES": ",".join(names)}
    return stack.env(f"day-{secrets.token_hex(4)}") | own


@asynccontextmanager
async def _pipeline(bench: Bench, env: dict[str, str]) -> AsyncIterator[list[Service]]:
    async with consumers(bench, env, 2) as services:
        with bench.service(env, "produce") as producer:
            yield [*services, await producer.ready()]


async def _all_archived(services: list[Service]) -> None:
    counter = "archival_workflows_archived_total"
    await eventually(
        lambda: sum(each.metrics().get(counter, 0) for each in services) >= RUNS, 600, pause=2
    )


async def puts_per_run(
    bench: Bench, stack: Stack, names: list[str], begin: asyncio.Barrier
) -> float:
    env = _env(stack, stack.temporal.address, names)
    # With versioning, the bucket remembers every put, also of what compaction deletes.
    bucket = minio.Minio(stack.minio.address, USER, PASSWORD, secure=False)
    bucket.make_bucket(name := env["HISTVAULT_INDEX"])
    bucket.set_bucket_versioning(name, VersioningConfig("Enabled"))

    def puts() -> int:
        versions = bucket.list_objects(name, recursive=True, include_version=True)
        return sum(not each.is_delete_marker for each in versions)

    async with _pipeline(bench, env) as services:
        await begin.wait()
        before = puts()
        await asyncio.sleep(SECONDS)
        await _all_archived(services)
    return (puts() - before) / RUNS


async def our_cpu(bench: Bench, temporal: str, name: str, begin: asyncio.Barrier) -> Usage:
    async with _pipeline(bench, _env(bench.stack, temporal, [name])) as services:
        await begin.wait()
        pids = [("histvault", each.process.pid) for each in services]
        with measured(*pids, *pids_of(bench.stack, without="temporal")) as usage:
            await asyncio.sleep(SECONDS)
            await _all_archived(services)
    return usage


async def baseline_cpu(
    bench: Bench, stack: Stack, temporal: str, name: str, begin: asyncio.Barrier
) -> Usage:
    @asynccontextmanager
    async def following(address: str, namespace: str, runs: int) -> AsyncIterator[int]:
        command = sys.executable, "-m", "benchmarks.baseline", namespace
        env = clean_env(_env(stack, address, []))
        process = await asyncio.create_subprocess_exec(*command, env=env, stdout=subprocess.PIPE)
        try:
            assert process.stdout
            done = int(await process.stdout.readline())
            yield process.pid
            while done < runs:
                done = int(await process.stdout.readline())
            measuring.close()
        finally:
            process.kill()
            await process.wait()

    with ExitStack() as measuring:
        for _ in range(WARM_UP_ROUNDS["baseline"]):
            async with following(bench.stack.temporal.address, bench.namespace, bench.runs):
                pass
        async with following(temporal, name, RUNS) as pid:
            await begin.wait()
            servers = pids_of(stack, without="temporal kafka")
            usage = measuring.enter_context(measured(("histvault", pid), *servers))
    return usage


async def idle_list_calls(bench: Bench, stack: Stack) -> float:
    """A second, once the first scans are over."""
    names, calls = [f"idle-{number}" for number in range(IDLE_NAMESPACES)], Counter[str]()
    await _created(stack.temporal.address, names, attributes={})

    async def count(call: Call) -> bytes:
        calls[call.method] += 1
        return await call.forward()

    async with temporal_proxy(stack.temporal.address, count) as address:
        with bench.service(_env(stack, address, names), "produce") as producer:
            await producer.ready()
            await asyncio.sleep(60)
            calls.clear()
            await asyncio.sleep(IDLE_SECONDS)
    return (calls["ListWorkflowExecutions"] + calls["CountWorkflowExecutions"]) / IDLE_SECONDS


async def run(bench: Bench) -> None:
    bench.note(f"An ordinary day: {RATE} closes/s for {SECONDS} s, a producer and two consumers")
    names, begin = [f"day-{number}" for number in range(31)], asyncio.Barrier(6)
    await warm_up(bench, distributed)
    # Both sides meet the same runs at the same time, each on warmed servers of its own. The
    # counts share a third set. Its Temporal has the runs, since every namespace that is left in
    # the benchmarks' own would cost CPU in all later sections.
    with bench.more_servers("temporal kafka") as theirs, bench.more_servers() as third:
        temporal = third.temporal.address
        clients = await _created(temporal, names)
        work: list[Awaitable[Any]] = [
            our_cpu(bench, temporal, names[0], begin),
            baseline_cpu(bench, theirs, temporal, names[0], begin),
            puts_per_run(bench, third, names[:1], begin),
            puts_per_run(bench, third, names[1:], begin),
            idle_list_calls(bench, third),
            _close_runs(clients[:1], begin),
            _close_runs(clients[1:], begin),
        ]
        ours, baseline, one, many, calls, *_ = await run_all(work)
    with measured(*pids_of(bench.stack, without="temporal")) as idle:
        await asyncio.sleep(REST_SECONDS)
    processes = ("histvault", "opensearch", "minio", "kafka")
    bench.table(
        f"CPU ms a run|own|{'|'.join(processes[1:])}",
        [
            [name, *(f"{usage.cpu.get(each, 0) * 1000 / runs:.2f}" for each in processes)]
            for name, usage, runs in (
                ("baseline", baseline, RUNS),
                ("distributed", ours, RUNS),
                ("servers with no client", idle, RATE * REST_SECONDS),
            )
        ],
    )
    bench.judge(
        "CPU, distributed / baseline", ours.cpu_but_temporal / baseline.cpu_but_temporal, "<=", 0.5
    )
    bench.judge("Puts per 1,000 runs, 1 namespace", one * 1000, "<=", 20, "")
    bench.judge("Puts per 1,000 runs, 30 namespaces", many * 1000, "<=", 250, "")
    bench.judge(f"List calls a second, {IDLE_NAMESPACES} idle namespaces", calls, "<=", 10, "")
