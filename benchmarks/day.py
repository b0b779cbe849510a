"""An ordinary day on the cluster, with default settings: a few closes a second, or none."""

import asyncio
import secrets
from collections import Counter

import minio
from minio.versioningconfig import VersioningConfig
from temporalio.client import Client

from benchmarks.archiving import consumers
from benchmarks.bench import Bench
from dev.processes import eventually
from dev.proxy import Call, temporal_proxy
from dev.samples import create_namespace
from dev.scripted import complete, scripted_run
from dev.stack.servers import PASSWORD, USER
from histvault.runtime.tasks import run_all

RATE, SECONDS = 5, 600
IDLE_NAMESPACES, IDLE_SECONDS = 200, 300


async def _created(bench: Bench, names: list[str]) -> list[Client]:
    async def create(number: int, name: str) -> Client:
        # Temporal limits how fast namespaces are made.
        await asyncio.sleep(number / 3)
        return await create_namespace(bench.stack.temporal.address, name, {})

    return await run_all(create(*each) for each in enumerate(names))


async def puts_per_run(bench: Bench, namespaces: int) -> float:
    name, total = f"day-{secrets.token_hex(4)}", RATE * SECONDS
    names = [f"{name}-{number}" for number in range(namespaces)]
    clients = await _created(bench, names)
    # With versioning, the bucket remembers every put, also of what compaction deletes.
    bucket = minio.Minio(bench.stack.minio.address, USER, PASSWORD, secure=False)
    bucket.make_bucket(name)
    bucket.set_bucket_versioning(name, VersioningConfig("Enabled"))

    def puts() -> int:
        versions = bucket.list_objects(name, recursive=True, include_version=True)
        return sum(not each.is_delete_marker for each in versions)

    async def close_one(number: int) -> None:
        await asyncio.sleep(number / RATE)
        await scripted_run(clients[number % namespaces], f"run-{number}", [[complete()]])

    env = bench.stack.env(name) | {"HISTVAULT_NAMESPACES": ",".join(names)}
    async with consumers(bench, env, 2) as services:
        with bench.service(env, "produce") as producer:
            await producer.ready()
            before = puts()
            await run_all(map(close_one, range(total)))
            counter = "archival_workflows_archived_total"
            await eventually(
                lambda: sum(each.metrics().get(counter, 0) for each in services) >= total, pause=1
            )
    return (puts() - before) / total


async def idle_list_calls(bench: Bench) -> float:
    """A second, once the first scans are over."""
    name, calls = f"idle-{secrets.token_hex(4)}", Counter[str]()
    names = [f"{name}-{number}" for number in range(IDLE_NAMESPACES)]
    await _created(bench, names)

    async def count(call: Call) -> bytes:
        calls[call.method] += 1
        return await call.forward()

    async with temporal_proxy(bench.stack.temporal.address, count) as address:
        env = bench.stack.env(name) | {
            "HISTVAULT_NAMESPACES": ",".join(names),
            "TEMPORAL_ADDRESS": address,
        }
        with bench.service(env, "produce") as producer:
            await producer.ready()
            await asyncio.sleep(60)
            calls.clear()
            await asyncio.sleep(IDLE_SECONDS)
    return (calls["ListWorkflowExecutions"] + calls["CountWorkflowExecutions"]) / IDLE_SECONDS


async def run(bench: Bench) -> None:
    bench.note(f"An ordinary day: {RATE} closes/s for {SECONDS} s, a producer and two consumers")
    # These are counts and not times, so they can share the machine.
    one, many, calls = await run_all(
        [puts_per_run(bench, 1), puts_per_run(bench, 30), idle_list_calls(bench)]
    )
    bench.judge("Puts per 1,000 runs, 1 namespace", one * 1000, "<=", 20, "")
    bench.judge("Puts per 1,000 runs, 30 namespaces", many * 1000, "<=", 250, "")
    bench.judge(f"List calls a second, {IDLE_NAMESPACES} idle namespaces", calls, "<=", 10, "")
