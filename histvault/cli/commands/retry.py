"""The command `histvault retry`."""

from histvault.cli import options
from histvault.cli.archiving import SCANNING, summarise
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.errors import NotFound


@command("retry", options.run_options(required=False), SCANNING, options.OUTPUT)
async def retry(call: Invocation, workflow_id: str | None, run_id: str | None) -> int:
    """Try again the runs that failed or ran out of attempts."""
    from histvault.cli.running import archiving_job
    from histvault.consumers.outcomes import Outcome
    from histvault.filters.fields import select
    from histvault.producers import sweep
    from histvault.storage.opening import open_repository
    from histvault.temporal.client import Temporal

    call.prepare_for_work()
    async with (
        Temporal(call.connection, call.settings) as temporal,
        open_repository(call.settings, "update") as repo,
        archiving_job(repo, temporal) as job,
    ):
        await sweep.retry(repo.catalog, job.sink, select(call.namespaces, workflow_id, run_id))
    outcomes = job.archiver.outcomes
    if workflow_id and not outcomes:
        raise NotFound(f"No run of {workflow_id!r} has failed or run out of attempts.")
    return summarise(call, outcomes) or (EXIT_FAILED if outcomes[Outcome.ALREADY_LOST] else 0)
