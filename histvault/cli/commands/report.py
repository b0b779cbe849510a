"""The command `histvault report`."""

import re
from typing import Any

import click

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import (
    Table,
    progress,
)
from histvault.cli.tables import TABULAR, print_answer
from histvault.errors import needs_extra


def _whole_number(text: str) -> int:
    if not re.fullmatch(r"\d{1,3}([,_ ]?\d{3})*", text.strip(), re.ASCII):
        raise ValueError(f"{text!r} is not a whole number such as 500000 or 500,000.")
    return int(re.sub(r"\D", "", text))


@command(
    "report",
    [
        click.argument("name", required=False),
        *options.FILTER[1:],
        click.option("--limit", type=int, help="At most this many rows (50)."),
        click.option("--price", type=float, help="Of a million actions (50)."),
        click.option(
            "--threshold",
            type=_whole_number,
            metavar="BYTES",
            help="History bytes, for eviction (500000).",
        ),
        click.option("--min-wait", metavar="DURATION", help="What eviction calls a wait (10s)."),
        click.option("--system", is_flag=True, help="Count Temporal's own workflows too."),
    ],
    options.NAMESPACES,
    TABULAR,
)
async def report(call: Invocation, name: str | None, **given: Any) -> None:
    """Answer a common question; without a name, list the reports."""
    from histvault.analytics import reports
    from histvault.storage.opening import open_repository

    if name is None:
        Table("Report", "").add((each, found.about) for each, found in reports.REPORTS.items())
        return
    with needs_extra("analytics"):
        from histvault.analytics.sql import Tables
    call.prepare_for_work()
    question = reports.ReportRequest(
        name, **{key: value for key, value in given.items() if value is not None}
    )
    async with open_repository(call.settings) as repo:
        with progress("runs") as advance:
            answer = await reports.answer(Tables(repo, advance), question, call.namespaces)
    print_answer(answer, call.output)
