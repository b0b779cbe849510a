"""The command `histvault archive`."""

import click

from histvault.cli import options
from histvault.cli.archiving import SCANNING, summarise, tell_gaps
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import err
from histvault.cli.plans import scope_text
from histvault.errors import BadInput, ServiceError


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
    from histvault.producers import producer, scope
    from histvault.storage.opening import open_repository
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
        namespaces = await scope.chosen_namespaces(temporal, call.settings)
        if not workflow_id:
            others = (
                await scope.other_namespaces(temporal, namespaces)
                if call.own_namespaces is None
                else []
            )
            err(scope_text(namespaces, others, "Name them with -n, or add -A for all."))
        async with (
            open_repository(call.settings, "write") as repo,
            archiving_job(repo, temporal) as job,
        ):
            known_gaps = repo.summary.gaps
            finder = producer.Producer(repo, temporal, job.sink, namespaces)
            if workflow_id:
                await finder.one_run(call.namespace, workflow_id, run_id)
            else:
                errors = await finder.once(query)
            for run_log in run_logs(repo):
                try:
                    await run_log.write_end_rows()
                except ServiceError as outage:
                    err(f"The run log will catch up next time. {outage}")
    for error in errors:
        err(f"Error: {error}")
    gaps = [gap for name in namespaces for gap in repo.summary.open_gaps(name)]
    tell_gaps(gaps)
    has_failed = errors or set(gaps).difference(known_gaps)
    return summarise(call, job.archiver.outcomes) or (EXIT_FAILED if has_failed else 0)
