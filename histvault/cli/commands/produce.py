"""The command `histvault produce`."""

from typing import Any

from histvault.cli import options
from histvault.cli.archiving import SCANNING, kafka_of
from histvault.cli.options import Invocation, command


@command("produce", SCANNING, options.KAFKA, options.SERVICE)
async def produce(call: Invocation) -> int:
    """Find closed runs and publish their close events to Kafka."""
    from histvault.cli.running import Serve, run_service
    from histvault.producers.scope import chosen_namespaces

    async def prepare(temporal: Any) -> Serve:
        kafka = kafka_of(call)
        from histvault.producers import kafka_sink

        namespaces = await chosen_namespaces(temporal, call.settings)
        await kafka.create_topics()
        return lambda repo, health: kafka_sink.produce(repo, temporal, kafka, namespaces, health)

    return await run_service(call, prepare, scans=True)
