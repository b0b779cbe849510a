"""The command `histvault status`."""

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import Table, err, out, print_items
from histvault.cli.reading import duration_text, opened_archive

_UNFINISHED_SHOWN = 20


@command("status", options.NAMESPACES, options.OUTPUT)
async def status(call: Invocation) -> None:
    """Count runs by state, and tell the time left before retention."""
    from histvault.model.record import State
    from histvault.retrieval.searching import unfilled_fields

    async with opened_archive(call) as archive:
        statuses = await archive.status(call.namespaces)
        troubled = await archive.troubled_runs(call.namespaces, _UNFINISHED_SHOWN)
        if lacking := unfilled_fields(archive.repo):
            err(lacking)
    if call.output != "text":
        return print_items(statuses, call.output)
    states = [State.ARCHIVED, *(state for state in State if state is not State.ARCHIVED)]
    headings = [state.title().replace("_", "") for state in states]
    Table("Namespace", *headings, "Lost", "ScannedUntil", "Retention", "TimeLeft").add(
        (
            each.namespace,
            *(each.runs[state] for state in states),
            each.lost,
            each.scanned_until or "never",
            duration_text(each.retention_seconds),
            duration_text(each.seconds_left),
        )
        for each in statuses
    )
    if troubled:
        out()
        Table("State", "Namespace", "WorkflowId", "RunId", "Error").add(
            ("LOST" if run.archival.lost else run.state, *run.key, run.archival.error)
            for run in troubled
        )
    return None
