"""The command `histvault replay`."""

import click

from histvault.cli import options
from histvault.cli.archiving import SCANNING, kafka_of, summarise
from histvault.cli.options import Invocation, command


@command(
    "replay",
    [
        click.option(
            "--since", metavar="TIME|AGE", help="Events published since, as 2026-03-01 or 7d."
        )
    ],
    SCANNING,
    options.KAFKA,
    options.OUTPUT,
)
async def replay(call: Invocation, since: str | None) -> int:
    """Archive again every run in the topic, from Temporal or the stored copy."""
    from histvault.cli.running import archiving_job
    from histvault.model.times import now, parse_time_or_age
    from histvault.storage.opening import open_repository
    from histvault.temporal.client import Temporal

    call.prepare_for_work()
    start, kafka = None if since is None else parse_time_or_age(since), kafka_of(call)
    from histvault.consumers.replay import replay_topic

    async with (
        Temporal(call.connection, call.settings) as temporal,
        open_repository(call.settings, "write") as repo,
        archiving_job(repo, temporal, redo_before=now()) as job,
    ):
        await kafka.use_for(repo.archive_id)
        await replay_topic(kafka, job.sink, start, call.namespaces)
    return summarise(call, job.archiver.outcomes)
