"""The command `histvault status`."""

from typing import TYPE_CHECKING

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import Table, err, out, print_items
from histvault.cli.plans import tell_scope
from histvault.cli.reading import duration_text, opened_archive

if TYPE_CHECKING:
    from histvault.model.record import Record
    from histvault.retrieval.status import NamespaceStatus

_UNFINISHED_SHOWN = 20


@command("status", options.NAMESPACES, options.OUTPUT)
async def status(call: Invocation) -> int:
    """Count runs by state, and tell the time left before retention."""
    from histvault.model.record import RECORD_VERSION
    from histvault.retrieval.searching import unfilled_fields
    from histvault.retrieval.status import general_problems

    async with opened_archive(call) as archive:
        statuses = await archive.status(call.namespaces)
        troubled = await archive.troubled_runs(call.namespaces, _UNFINISHED_SHOWN)
        if archive.repo.identity.record_version < RECORD_VERSION:
            err(
                "An earlier histvault made records here, whose root causes, failures and counts "
                "of activities can be wrong. `histvault rebuild` makes them again."
            )
        if lacking := unfilled_fields(archive.repo):
            err(lacking)
        await tell_scope(archive.repo, call.namespaces)
        problems = dict.fromkeys(
            each for status in statuses for each in status.problems
        ) or await general_problems(archive.repo)
    if call.output == "text":
        _print_tables(statuses, troubled)
    else:
        print_items(statuses, call.output)
    for each in statuses:
        if each.not_self_contained:
            err(
                f"Runs of {each.namespace!r} that are not self-contained: "
                f"{each.not_self_contained:,}. They refer to payloads in external storage, which "
                "you must keep too. The filter PayloadsExternal = true finds them."
            )
    for problem in problems:
        err(problem)
    return EXIT_FAILED if problems else 0


def _print_tables(statuses: "list[NamespaceStatus]", troubled: "list[Record]") -> None:
    from histvault.model.record import State

    states = [State.ARCHIVED, *(state for state in State if state is not State.ARCHIVED)]
    headings = [state.title().replace("_", "") for state in states]
    Table("Namespace", *headings, "Lost", "ScannedUntil", "Retention", "TimeLeft").add(
        (
            each.namespace,
            *(each.runs[state] for state in states),
            each.lost,
            "retired" if each.retired else each.scanned_until or "never",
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
