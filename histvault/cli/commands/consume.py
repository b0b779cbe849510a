"""The command `histvault consume`."""

from typing import Any

import click

from histvault.cli import options
from histvault.cli.archiving import kafka_of
from histvault.cli.options import Invocation, command


@command(
    "consume",
    options.PROFILE,
    options.TEMPORAL,
    [*options.KAFKA, click.option("--kafka-group", help="The consumer group.")],
    options.SERVICE,
)
async def consume(call: Invocation) -> int:
    """Archive the runs whose close events arrive through Kafka."""
    from histvault.cli.running import Serve, run_service

    async def prepare(temporal: Any) -> Serve:
        kafka = kafka_of(call)
        from histvault.consumers import group

        await kafka.create_topics()
        return lambda repo, health: group.consume(repo, temporal, kafka, health)

    return await run_service(call, prepare, scans=False)
