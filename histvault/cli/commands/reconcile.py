"""The command `histvault reconcile`."""

import click

from histvault.cli import options
from histvault.cli.archiving import SCANNING, tell_gaps
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import Table, err, print_items
from histvault.cli.plans import scope_text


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
    from histvault.producers import scope
    from histvault.producers.producer import Producer
    from histvault.storage.opening import open_repository
    from histvault.temporal.client import Temporal

    call.prepare_for_work()
    async with Temporal(call.connection, call.settings) as temporal:
        is_named = call.namespaces is not None or call.settings.all_namespaces
        named = await scope.chosen_namespaces(temporal, call.settings) if is_named else []
        async with (
            open_repository(call.settings, "read" if dry_run else "update") as repo,
            archiving_job(repo, temporal) as job,
        ):
            own, elsewhere = await scope.scanned_namespaces(repo, temporal)
            # Only if none is this Temporal's does it ask, and is refused, for those of another.
            namespaces = (
                named
                if call.own_namespaces
                else sorted({*named, *own}) or elsewhere or [temporal.default_namespace]
            )
            left_out = sorted({*own, *elsewhere}.difference(namespaces))
            err(
                scope_text(
                    namespaces,
                    left_out,
                    "Each needs a `histvault reconcile` against its own Temporal.",
                )
            )
            findings, errors = await Producer(repo, temporal, job.sink, namespaces).reconcile(
                mend=not dry_run
            )
    if call.output == "text":
        Table(
            "Namespace",
            "Archived",
            "Pending",
            "Skipped",
            "Erased",
            "Missing",
            "Lost",
            "Gaps",
            "NotCovered",
        ).add(
            (
                f.namespace,
                f.archived,
                f.pending,
                f.skipped,
                f.erased,
                f.missing,
                f.lost,
                len(f.gaps),
                f.not_covered,
            )
            for f in findings
        )
    else:
        print_items(findings, call.output)
    if archived := job.archiver.outcomes[Outcome.ARCHIVED]:
        err(f"{archived:,} of these runs have now been archived.")
    if any(each.not_covered for each in findings):
        err(
            "NotCovered counts standalone activities and workflows of other divisions, which "
            "histvault does not archive."
        )
    tell_gaps([gap for each in findings for gap in each.gaps])
    for error in errors:
        err(f"Error: {error}")
    return (
        EXIT_FAILED
        if errors or any(each.missing or each.lost or each.gaps for each in findings)
        else 0
    )
