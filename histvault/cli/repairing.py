"""What the commands that repair share."""

from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from histvault.cli import options
from histvault.cli.options import Invocation
from histvault.cli.output import err, out, printable
from histvault.errors import HistvaultError

if TYPE_CHECKING:
    from histvault.model.close_event import CloseEvent
    from histvault.storage.inspection import Inspection
    from histvault.storage.repository import Repository
    from histvault.storage.upkeep.verify import Problem

REPAIRING = [
    click.option(
        "--from", "locations", multiple=True, metavar="DIR|URL", help="A copy to mend from."
    ),
    *options.TEMPORAL,
]


def repairing(
    call: Invocation, locations: Iterable[str], share: float, progress: Callable[[int], None]
) -> "AbstractAsyncContextManager[Inspection]":
    from histvault.settings import locate
    from histvault.storage.inspection import repaired
    from histvault.storage.stores import open_store

    copies = [open_store(locate(each, Path.cwd()), call.settings) for each in locations]
    return repaired(call.settings, copies, partial(_refetch, call), share, progress)


def print_problems(problems: "Iterable[Problem]") -> None:
    for problem in problems:
        out(printable(str(problem.damage)))
        for key in problem.runs:
            out(printable(f"  {key}"))


async def _refetch(call: Invocation, repo: "Repository", events: "list[CloseEvent]") -> None:
    from histvault.cli.running import archiving_job
    from histvault.consumers.sink import deliver
    from histvault.model.times import now
    from histvault.temporal.client import Temporal

    try:
        async with (
            Temporal(call.connection, call.settings) as temporal,
            archiving_job(repo, temporal, redo_before=now()) as job,
        ):
            await deliver(job.sink, events)
    except HistvaultError as error:
        err(f"Cannot repair from Temporal. {error}")
