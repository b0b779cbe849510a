"""A consumer's peak memory, on backlogs of two sizes and on a stream of huge histories."""

import uuid
from collections.abc import Sequence

import msgspec
import temporalio.api.workflowservice.v1 as service

from benchmarks.archiving import consumers, group_finishes
from benchmarks.bench import Bench, closed_runs
from dev.processes import eventually, peak_memory_mb
from dev.proxy import Call, temporal_proxy
from dev.scripted import heavy_run
from histvault.kafka import Kafka
from histvault.model.close_event import CloseEvent

HUGE_RUNS, HUGE_STREAM = 4, 40


async def peak_mb(bench: Bench, real: Sequence[CloseEvent], backlog: int) -> float:
    """The backlog is real runs under made-up run ids, which a proxy turns back into real ones."""

    async def as_real_run(call: Call) -> bytes:
        if call.method == "GetWorkflowExecutionHistory":
            request = service.GetWorkflowExecutionHistoryRequest.FromString(call.request)
            request.execution.run_id = real[
                uuid.UUID(request.execution.run_id).int % len(real)
            ].run_id
            call.request = request.SerializeToString()
        return await call.forward()

    env = bench.fresh("distributed")
    kafka = Kafka(bench.settings(env))
    await kafka.create_topics()
    async with kafka.producer() as producer:
        for start in range(0, backlog, 5000):
            await kafka.publish_events(
                producer,
                [
                    msgspec.structs.replace(real[n % len(real)], run_id=str(uuid.UUID(int=n)))
                    for n in range(start, min(backlog, start + 5000))
                ],
            )
    async with (
        temporal_proxy(bench.stack.temporal.address, as_real_run) as address,
        consumers(bench, env | {"TEMPORAL_ADDRESS": address}) as (consumer,),
    ):
        await group_finishes(kafka, backlog)
        assert consumer.metrics()["archival_workflows_archived_total"] == backlog
        peak = peak_memory_mb(consumer.process.pid)
    await bench.drop_index(kafka.settings)
    bench.empty_minio()
    return peak


async def run(bench: Bench) -> None:
    bench.note("A consumer's peak resident memory")
    client, existing = await bench.client("huge")
    for number in range(existing, HUGE_RUNS):
        await heavy_run(client, f"huge-{number}", size=1_670_000)

    async def all_listed() -> bool:
        return await closed_runs(client) >= HUGE_RUNS

    await eventually(all_listed)
    ordinary = await bench.listed(bench.namespace)
    small, large = [await peak_mb(bench, ordinary, size) for size in (bench.runs, 10 * bench.runs)]
    huge = await peak_mb(bench, await bench.listed("huge"), HUGE_STREAM)
    backlogs = (f"{bench.runs:,} runs", f"{10 * bench.runs:,} runs", f"{HUGE_STREAM} of 50 MB")
    bench.table("|".join(backlogs), [[f"{peak:.0f} MB" for peak in (small, large, huge)]])
    bench.judge("Consumer memory, ordinary runs", large, "<=", 400, " MB")
    bench.judge("Consumer memory, ten times the backlog", large / small, "<=", 1.25)
    bench.judge("Consumer memory, 50 MB histories", huge, "<=", 1000, " MB")
