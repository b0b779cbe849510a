"""The command `histvault show`."""

from typing import TYPE_CHECKING, Any

import click

from histvault.cli import options
from histvault.cli.one_run import DECODING, ONE_RUN
from histvault.cli.options import Invocation, command
from histvault.cli.output import JsonItems, Table, out, print_items, printable, write
from histvault.cli.reading import opened_archive, print_payloads, tell_about_run
from histvault.errors import BadInput

if TYPE_CHECKING:
    from histvault.enrich.steps import Step
    from histvault.model.record import Record
    from histvault.retrieval.archive import Archive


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
        click.option("--detailed", is_flag=True, help="Each event's fields and payloads."),
        click.option(
            "--steps",
            is_flag=True,
            help="One line for each activity, child, timer, signal and update.",
        ),
        options.output_option("text", "json", "jsonl", "proto"),
    ],
)
async def show(
    call: Invocation,
    workflow_id: str,
    run_id: str | None,
    decode: bool,
    detailed: bool,
    steps: bool,
    **which: Any,
) -> None:
    """Print a run's history; without a run id, the latest run's.

    The format proto is the exact bytes that Temporal sent.
    """
    from histvault.enrich.rendering import payload_value

    if call.output == "proto" and (steps or detailed):
        raise BadInput("The format proto has no --steps or --detailed.")
    if steps and any(which.values()):
        raise BadInput("--steps shows the whole run, so it takes no choice of events.")
    async with opened_archive(call) as archive:
        record = await archive.describe(call.namespace, workflow_id, run_id)
        if steps:
            show = payload_value if detailed else None
            _print_steps(await archive.steps(*record.key, decode=decode, show=show), call.output)
        else:
            await _print_events(archive, record, call.output, decode, detailed, which)
            if call.output == "text" and not (detailed or any(which.values())):
                print_payloads(await archive.payloads(*record.key, decode=decode))
        await tell_about_run(archive, record)


def _print_steps(steps: "list[Step]", output: str) -> None:
    from histvault.enrich.rendering import json_text

    if output != "text":
        print_items(steps, output)
        return
    for step in steps:
        payloads = {"input": step.input, "result": step.result}.items()
        shown = (f"{name}: {', '.join(map(json_text, each))}" for name, each in payloads if each)
        out(printable("  ".join([str(step), *shown])))


async def _print_events(
    archive: "Archive",
    record: "Record",
    output: str,
    decode: bool,
    detailed: bool,
    which: dict[str, Any],
) -> None:
    from temporalio.api.history.v1 import History

    from histvault.enrich.rendering import (
        detailed_lines,
        event_json,
        event_row,
        payload_value,
        readable_event,
    )

    history = await archive.stored_history(record)
    if output == "proto" and not decode:
        write(history.encoded(history.select(**which)) if any(which.values()) else history.data)
        return
    table, items = Table("ID", "Time", "Type", "Details"), JsonItems(output, key="events")
    async for events in archive.events(record, history, history.select(**which), decode=decode):
        if output == "proto":
            write(History(events=events).SerializeToString())
        elif output != "text":
            items.add(
                readable_event(e, payload_value) if detailed else event_json(e) for e in events
            )
        elif not detailed:
            table.add(map(event_row, events))
        else:
            for event in events:
                out("\n".join(map(printable, detailed_lines(event))) + "\n")
    items.end()
