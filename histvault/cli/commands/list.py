"""The command `histvault list`."""

from typing import Any

import click

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import JsonItems, Table
from histvault.cli.reading import MANY_RUNS, duration_text, opened_archive, search_of, tell_caveats


@command(
    "list",
    [click.option("--limit", type=click.IntRange(0), default=0, help="At most this many runs.")],
    MANY_RUNS,
    options.OUTPUT,
)
async def list_runs(call: Invocation, limit: int, **which: Any) -> None:
    """List archived runs, newest first."""
    table = Table("Status", "Namespace", "WorkflowId", "RunId", "Type", "CloseTime", "Duration")
    items = JsonItems(call.output)
    async with opened_archive(call) as archive:
        async for records in archive.pages(search := search_of(call, **which), limit or None):
            if call.output != "text":
                items.add(records)
                continue
            table.add(
                (
                    run.status and run.status.temporal_name,
                    *run.key,
                    run.workflow_type,
                    run.close_time,
                    duration_text(run.duration_ms and run.duration_ms / 1000),
                )
                for run in records
            )
        items.end()
        await tell_caveats(archive, search)
