"""Commands that put runs into the archive."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import Table, err, out, print_items, print_json
from histvault.errors import BadInput, NotFound, Outage, needs_extra

if TYPE_CHECKING:
    from histvault.consumers.outcomes import Outcome
    from histvault.kafka import Kafka

SCANNING = [*options.NAMESPACES, *options.TEMPORAL]


def _kafka(call: Invocation) -> "Kafka":
    with needs_extra("kafka"):
        from histvault.kafka import Kafka
    return Kafka(call.settings)


def summarise(call: Invocation, outcomes: "Mapping[Outcome, int]") -> int:
    from histvault.consumers.outcomes import Outcome

    counts = {outcome: outcomes.get(outcome, 0) for outcome in Outcome}
    if call.output == "text":
        shown = {each: count for each, count in counts.items() if count or each is Outcome.ARCHIVED}
        out(", ".join(f"{n:,} {each.name.lower().replace('_', ' ')}" for each, n in shown.items()))
    else:
        print_json(counts, call.output)
    if counts[Outcome.FAILED] or counts[Outcome.LOST]:
        err("Not every run is archived. `histvault status` tells which, and why.")
        return EXIT_FAILED
    return 0


@command(
    "archive",
    [
        click.option("-f", "--follow", is_flag=True, help="Keep archiving as runs close."),
        click.option("-q", "--query", default="", help="Only runs that match this List Filter."),
    ],
    options.run_options(required=False),
    SCANNING,
    options.SERVICE,
    options.OUTPUT,
)
async def archive(
    call: Invocation, follow: bool, query: str, workflow_id: str | None, run_id: str | None
) -> int:
    """Archive every run that has closed, resuming from the checkpoint."""
    from histvault.cli.running import archiving_job, run_logs, run_service
    from histvault.producers import producer
    from histvault.storage.repository import open_repository
    from histvault.temporal.client import Temporal

    if sum(map(bool, (follow, query.strip(), workflow_id))) > 1:
        raise BadInput("Give only one of --follow, --query and --workflow-id.")
    if follow:
        return await run_service(
            call, lambda temporal: producer.embedded(temporal, call.settings), scans=True
        )
    call.prepare_for_work()
    errors = []
    async with Temporal(call.connection, call.settings) as temporal:
        namespaces = await producer.chosen_namespaces(temporal, call.settings)
        async with (
            open_repository(call.settings, "write") as repo,
            archiving_job(repo, temporal) as job,
        ):
            finder = producer.Producer(repo, temporal, job.sink, namespaces)
            if workflow_id:
                await finder.one_run(call.namespace, workflow_id, run_id)
            else:
                errors = await finder.once(query)
            for run_log in run_logs(repo):
                try:
                    await run_log.write_end_rows()
                except Outage as outage:
                    err(f"The run log will catch up next time. {outage}")
    for error in errors:
        err(f"Error: {error}")
    return summarise(call, job.archiver.outcomes) or (EXIT_FAILED if errors else 0)


@command("produce", SCANNING, options.KAFKA, options.SERVICE)
async def produce(call: Invocation) -> int:
    """Find closed runs and publish their close events to Kafka."""
    from histvault.cli.running import Serve, run_service
    from histvault.producers.producer import chosen_namespaces

    async def prepare(temporal: Any) -> Serve:
        kafka = _kafka(call)
        from histvault.producers import kafka_sink

        namespaces = await chosen_namespaces(temporal, call.settings)
        await kafka.create_topics()
        return lambda repo, health: kafka_sink.produce(repo, temporal, kafka, namespaces, health)

    return await run_service(call, prepare, scans=True)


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
        kafka = _kafka(call)
        from histvault.consumers import group

        await kafka.create_topics()
        return lambda repo, health: group.consume(repo, temporal, kafka, health)

    return await run_service(call, prepare, scans=False)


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
    from histvault.storage.repository import open_repository
    from histvault.temporal.client import Temporal

    call.prepare_for_work()
    start, kafka = None if since is None else parse_time_or_age(since), _kafka(call)
    from histvault.consumers.replay import replay_topic

    async with (
        Temporal(call.connection, call.settings) as temporal,
        open_repository(call.settings, "write") as repo,
        archiving_job(repo, temporal, redo_before=now()) as job,
    ):
        await replay_topic(kafka, job.sink, start, call.namespaces)
    return summarise(call, job.archiver.outcomes)


@command("retry", options.run_options(required=False), SCANNING, options.OUTPUT)
async def retry(call: Invocation, workflow_id: str | None, run_id: str | None) -> int:
    """Try again the runs that failed or ran out of attempts."""
    from histvault.cli.running import archiving_job
    from histvault.consumers.outcomes import Outcome
    from histvault.filters.fields import select
    from histvault.producers import sweep
    from histvault.storage.repository import open_repository
    from histvault.temporal.client import Temporal

    call.prepare_for_work()
    async with (
        Temporal(call.connection, call.settings) as temporal,
        open_repository(call.settings) as repo,
        archiving_job(repo, temporal) as job,
    ):
        await sweep.retry(repo.catalog, job.sink, select(call.namespaces, workflow_id, run_id))
    outcomes = job.archiver.outcomes
    if workflow_id and not outcomes:
        raise NotFound(f"No run of {workflow_id!r} has failed or run out of attempts.")
    return summarise(call, outcomes) or (EXIT_FAILED if outcomes[Outcome.ALREADY_LOST] else 0)


@command(
    "reconcile",
    [click.option("--dry-run", is_flag=True, help="Only report; archive nothing.")],
    SCANNING,
    options.OUTPUT,
)
async def reconcile(call: Invocation, dry_run: bool) -> int:
    """Compare Temporal with the archive, and archive what is missing."""
    from histvault.cli.running import archiving_job
    from histvault.consumers.outcomes import Outcome
    from histvault.producers.producer import Producer, chosen_namespaces
    from histvault.storage.repository import open_repository
    from histvault.temporal.client import Temporal

    call.prepare_for_work()
    async with Temporal(call.connection, call.settings) as temporal:
        namespaces = await chosen_namespaces(temporal, call.settings)
        async with open_repository(call.settings) as repo, archiving_job(repo, temporal) as job:
            findings = await Producer(repo, temporal, job.sink, namespaces).reconcile(
                mend=not dry_run
            )
    if call.output == "text":
        table = Table("Namespace", "Archived", "Pending", "Skipped", "Erased", "Missing", "Lost")
        table.add(
            (f.namespace, f.archived, f.pending, f.skipped, f.erased, f.missing, f.lost)
            for f in findings
        )
    else:
        print_items(findings, call.output)
    if archived := job.archiver.outcomes[Outcome.ARCHIVED]:
        err(f"{archived:,} of these runs have now been archived.")
    return EXIT_FAILED if any(each.missing or each.lost for each in findings) else 0
