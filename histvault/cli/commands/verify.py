"""The command `histvault verify`."""

from typing import TYPE_CHECKING

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import err, out, plural, print_json, printable, progress
from histvault.errors import BadInput, HistvaultError

if TYPE_CHECKING:
    from histvault.model.record import Record
    from histvault.storage.repository import Repository
    from histvault.storage.upkeep.verify import Problem


def _share(text: str) -> float:
    number = text.strip().replace(",", ".")
    try:
        share = float(number[:-1]) / 100 if number.endswith("%") else float(number)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise BadInput(f"--sample is a share such as 5% or 0.05, not {text!r}.")
    return share


@command(
    "verify",
    [
        click.option("--sample", default="1", metavar="SHARE", help="Check this share, as 5%."),
        click.option("--repair", is_flag=True, help="Mend from another copy, or from Temporal."),
    ],
    options.PROFILE,
    options.TEMPORAL,
    options.OUTPUT,
)
async def verify(call: Invocation, sample: str, repair: bool) -> int:
    """Check every checksum, and that store and catalog agree."""
    from histvault.storage.opening import open_repository
    from histvault.storage.upkeep import repair as repairs
    from histvault.storage.upkeep.verify import Verification

    call.prepare_for_work()
    share, repaired = _share(sample), 0
    async with open_repository(call.settings) as repo:
        with progress("packs") as advance:
            checked = Verification(repo, advance)
            problems = [problem async for problem in checked.problems(share)]
        if repair and problems:
            for problem in problems:
                await repairs.repair(repo, problem, lambda runs: _refetch(call, repo, runs))
            before = {(problem.store.id, problem.pack) for problem in problems}
            again = Verification(repo).problems(only=before)
            problems = [problem async for problem in again]
            repaired = len(before - {(problem.store.id, problem.pack) for problem in problems})
        await checked.save_result(problems)
    if call.output == "text":
        for problem in problems:
            _print_problem(problem)
        mended = f", {plural(repaired, 'pack')} repaired" if repair else ""
        out(
            f"{plural(checked.packs, 'pack')} with {plural(checked.copies, 'run')} checked"
            f"{mended}, {plural(len(problems), 'problem')}"
        )
    else:
        listed = [
            {
                "fault": each.fault,
                "store": each.store.id,
                "pack": each.pack,
                "runs": [
                    dict(zip(("namespace", "workflowId", "runId"), key, strict=True))
                    for key in each.runs
                ],
            }
            for each in problems
        ]
        figures = {"packs": checked.packs, "runs": checked.copies, "bytes": checked.bytes}
        print_json({**figures, "repaired": repaired, "problems": listed}, call.output)
    return EXIT_FAILED if problems else 0


def _print_problem(problem: "Problem") -> None:
    from histvault.storage.upkeep.verify import EXPLANATION

    out(printable(f"{problem.pack} in {problem.store.location}: {EXPLANATION[problem.fault]}"))
    for key in problem.runs:
        out(printable(f"  {key}"))


async def _refetch(call: Invocation, repo: "Repository", records: "list[Record]") -> None:
    from histvault.cli.running import archiving_job
    from histvault.consumers.sink import deliver
    from histvault.model.close_event import CloseEvent
    from histvault.model.times import now
    from histvault.temporal.client import Temporal

    try:
        async with (
            Temporal(call.connection, call.settings) as temporal,
            archiving_job(repo, temporal, redo_before=now()) as job,
        ):
            await deliver(job.sink, [CloseEvent.due_for(record) for record in records])
    except HistvaultError as error:
        err(f"Cannot repair from Temporal. {error}")
