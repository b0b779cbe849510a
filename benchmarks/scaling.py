"""One, two and four consumers, when Temporal's latency is what limits them."""

import asyncio

from benchmarks.archiving import consumers, group_finishes
from benchmarks.bench import Bench
from dev.proxy import Call, temporal_proxy
from histvault.kafka import Kafka

DELAY_SECONDS = 0.25
# Few enough requests at a time that four consumers leave two cores mostly idle.
AT_ONCE, RUNS = 8, 2400


async def delayed(call: Call) -> bytes:
    if call.method == "GetWorkflowExecutionHistory":
        await asyncio.sleep(DELAY_SECONDS)
    return await call.forward()


async def run(bench: Bench) -> None:
    bench.note(f"Consumers, with {DELAY_SECONDS * 1000:.0f} ms added to each history request")
    events, rates = (await bench.listed(bench.namespace))[:RUNS], {}
    async with temporal_proxy(bench.stack.temporal.address, delayed) as address:
        for count in (1, 2, 4):
            env = bench.fresh("distributed") | {"TEMPORAL_ADDRESS": address}
            env["HISTVAULT_CONCURRENCY"] = str(AT_ONCE)
            kafka = Kafka(bench.settings(env))
            async with consumers(bench, env, count), kafka.producer() as producer:
                with bench.usage() as usage:
                    await kafka.publish_events(producer, events)
                    await group_finishes(kafka, len(events))
            rates[count] = len(events) / usage.seconds
            await bench.drop_index(kafka.settings)
    bench.table("Consumers|runs/s", [[count, round(rate)] for count, rate in rates.items()])
    bench.judge("Four consumers / one", rates[4] / rates[1], ">=", 3.5)
