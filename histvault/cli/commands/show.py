"""The command `histvault show`."""

from typing import Any

import click

from histvault.cli import options
from histvault.cli.one_run import DECODING, ONE_RUN
from histvault.cli.options import Invocation, command
from histvault.cli.output import JsonItems, Table, write
from histvault.cli.reading import opened_archive


@command(
    "show",
    ONE_RUN,
    DECODING,
    [
        click.option(
            "--from-event", "first_id", type=click.IntRange(1), help="From this event id."
        ),
        click.option("--to-event", "last_id", type=click.IntRange(1), help="Up to this event id."),
        click.option("--last", type=click.IntRange(1), help="Only the last so many events."),
        click.option(
            "--failures", "failures_only", is_flag=True, help="Only failures and timeouts."
        ),
        options.output_option("text", "json", "jsonl", "proto"),
    ],
)
async def show(
    call: Invocation, workflow_id: str, run_id: str | None, decode: bool, **which: Any
) -> None:
    """Print a run's history; without a run id, the latest run's.

    The format proto is the exact bytes that Temporal sent.
    """
    from temporalio.api.history.v1 import History

    from histvault.enrich.rendering import event_json, event_row

    table, items = Table("ID", "Time", "Type", "Details"), JsonItems(call.output, key="events")
    async with opened_archive(call) as archive:
        record, history = await archive.open_history(call.namespace, workflow_id, run_id)
        if call.output == "proto" and not decode:
            write(history.encoded(history.select(**which)) if any(which.values()) else history.data)
            return
        async for events in archive.events(record, history, history.select(**which), decode=decode):
            if call.output == "text":
                table.add(map(event_row, events))
            elif call.output == "proto":
                write(History(events=events).SerializeToString())
            else:
                items.add(map(event_json, events))
    items.end()
