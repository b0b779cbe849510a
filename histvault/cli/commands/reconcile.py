"""The command `histvault reconcile`."""

import click

from histvault.cli import options
from histvault.cli.archiving import SCANNING
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import Table, err, print_items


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
    from histvault.storage.opening import open_repository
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
