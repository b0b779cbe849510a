"""The command `histvault rerun`."""

import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import Table, err, out, plural, print_items, printable
from histvault.cli.plans import DESTRUCTIVE, agreed
from histvault.cli.reading import opened_archive, search_of, tell_caveats
from histvault.cli.run_lists import NO_WAY_TO_ASK, RUN_LIST, read_run_list
from histvault.errors import BadInput

if TYPE_CHECKING:
    from histvault.producers.rerun import PlannedRun

_RUNS_SHOWN = 20


@command(
    "rerun",
    options.FILTER,
    options.run_options(required=False),
    [
        RUN_LIST,
        click.option("--from-failure", is_flag=True, help="Resume at the step that failed."),
        click.option(
            "--from-event",
            type=click.IntRange(1),
            help="Resume at the workflow task that ends with this event.",
        ),
        click.option(
            "--again", is_flag=True, help="Also ids that have run since, without succeeding."
        ),
        click.option(
            "--succeeded", is_flag=True, help="Also runs that had completed; -w implies it."
        ),
        click.option(
            "--rate",
            type=click.FloatRange(0, 1000, min_open=True),
            default=5.0,
            show_default=True,
            help="Starts a second.",
        ),
    ],
    DESTRUCTIVE,
    options.TEMPORAL,
)
async def rerun(
    call: Invocation,
    run_list: str | None,
    from_failure: bool,
    from_event: int | None,
    again: bool,
    succeeded: bool,
    rate: float,
    yes: bool,
    dry_run: bool,
    **which: Any,
) -> int:
    """Start archived runs anew in Temporal, or resume them where they failed."""
    from histvault.producers.rerun import Rerun

    keys = read_run_list(call, run_list, which)
    if not (keys or which["workflow_id"] or which["query"].strip()):
        raise BadInput("Say what to run again, with --workflow-id, --query or --runs.")
    if run_list == "-" and not (yes or dry_run):
        raise BadInput(NO_WAY_TO_ASK)
    call.prepare_for_work()
    search = search_of(call, **which)
    async with opened_archive(call) as archive, Rerun.open(archive, call.connection) as job:
        if not keys:
            search = search._replace(namespaces=call.deliberate_namespaces)
            err(f"Namespaces: {', '.join(search.namespaces or ['all'])}.")
            await tell_caveats(archive, search)
        if which["workflow_id"] and not (which["run_id"] or which["query"].strip()):
            # As with `show`, a workflow id stands for its latest run.
            keys = [run.key async for run in archive.runs(search, 1)]
        runs = await job.plan(
            keys or search,
            from_failure=from_failure,
            from_event=from_event,
            again=again,
            succeeded=succeeded or bool(which["workflow_id"]),
        )
        planned = [run for run in runs if run.outcome == "planned"]
        if call.output == "text":
            _print_plan(runs)
        for warning in _warnings(planned):
            err(warning)
        try:
            if planned and not dry_run:
                question = f"Start {plural(len(planned), 'run')} at {call.connection.address}?"
                if not agreed(question, yes):
                    return EXIT_FAILED
                async for run in job.execute(rate):
                    if call.output == "text":
                        said = run.reason or f"as run {run.new_run_id}"
                        out(printable(f"{run.workflow_id}: {run.outcome}: {said}"))
                        sys.stdout.flush()
        finally:
            # Also after an outage, since some runs may have been started.
            if call.output != "text":
                print_items(runs, call.output)
    counts = Counter(run.outcome for run in runs)
    if call.output == "text":
        done = counts["planned" if dry_run else "started"]
        out(
            f"{plural(done, 'run')}{' would be' * dry_run} started, "
            f"{counts['passed over']:,} passed over, {counts['refused']:,} refused"
        )
    for run in [run for run in runs if run.outcome == "refused"][:_RUNS_SHOWN]:
        err(f"Error: the {run.key} was refused. {run.reason}")
    return EXIT_FAILED if counts["refused"] else 0


def _print_plan(runs: "list[PlannedRun]") -> None:
    def plan_of(run: "PlannedRun") -> str:
        if run.outcome != "planned":
            return "refuse" if run.outcome == "refused" else f"pass over: {run.reason}"
        action = f"resume at event {run.from_event}" if run.from_event else "start anew"
        return action + f", repeating {', '.join(run.repeats)}" * bool(run.repeats)

    Table("Namespace", "WorkflowId", "RunId", "Plan").add(
        (*run.key, plan_of(run)) for run in runs[:_RUNS_SHOWN]
    )
    if len(runs) > _RUNS_SHOWN:
        out(f"... and {len(runs) - _RUNS_SHOWN:,} more, which `--dry-run -o jsonl` lists.")


def _warnings(runs: "list[PlannedRun]") -> list[str]:
    repeats, may_repeat, notes = Counter[str](), Counter[str](), Counter[str]()
    for run in runs:
        repeats.update(run.repeats)
        may_repeat.update(run.may_repeat)
        notes.update(run.notes)
    lists = {
        "These steps had succeeded, and would happen again": repeats,
        "These steps were cut short, may have had their effect, and would happen again": may_repeat,
    }
    return [
        *(
            f"{text}: {', '.join(map(_times, steps.items()))}."
            for text, steps in lists.items()
            if steps
        ),
        *(f"{plural(count, 'run')}: {note}" for note, count in notes.items()),
    ]


def _times(step: tuple[str, int]) -> str:
    return f"{step[0]} ({plural(step[1], 'time')})"
