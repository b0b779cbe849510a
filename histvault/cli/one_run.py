"""Commands that read one archived run."""

from typing import Any

import click

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import (
    JsonItems,
    Table,
    out,
    print_json,
    printable,
    write,
)
from histvault.cli.searching import duration_text, opened_archive

ONE_RUN = [*options.run_options(required=True), *options.NAMESPACES]
DECODING = [
    click.option("--decode", is_flag=True, help="Decode through the codec server."),
    *options.CODEC,
]


@command("describe", ONE_RUN, options.OUTPUT)
async def describe(call: Invocation, workflow_id: str, run_id: str | None) -> None:
    """Print a run's record; without a run id, the latest run's."""
    import msgspec

    async with opened_archive(call) as archive:
        record = await archive.describe(call.namespace, workflow_id, run_id)
    if call.output != "text":
        return print_json(record, call.output)
    fields = msgspec.to_builtins(record)
    lists = {name: fields.pop(name) for name in ("activities", "children") if name in fields}
    fields.pop("searchAttributeTypes", None)
    Table("", "").add(_flattened(fields))
    for rows in lists.values():
        headings = list({name: None for row in rows for name in row})
        out()
        Table(*headings).add([row.get(name) for name in headings] for row in rows)
    return None


def _flattened(fields: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    rows = []
    for name, value in fields.items():
        if isinstance(value, dict):
            rows += _flattened(value, f"{prefix}{name}.")
        else:
            rows.append(
                (prefix + name, ", ".join(map(str, value)) if isinstance(value, list) else value)
            )
    return rows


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


@command("explain", ONE_RUN, DECODING, options.OUTPUT)
async def explain(call: Invocation, workflow_id: str, run_id: str | None, decode: bool) -> None:
    """Tell why a run failed, and where its time went."""
    from histvault.enrich.spans import kind_in_words

    async with opened_archive(call) as archive:
        explanation = await archive.explain(call.namespace, workflow_id, run_id, decode=decode)
    if call.output != "text":
        print_json(explanation, call.output)
        return
    for text in (explanation.summary, *explanation.notes):
        out(printable(text))
    for run in explanation.runs:
        out(
            printable(
                f"\n{run.key}, {duration_text((run.duration_ms or 0) / 1000)}", keep_lines=True
            )
        )
        rows = [
            ("  cause", each.type, "(encoded)" if each.encoded else each.message[:300])
            for each in run.causes
        ]
        rows += [
            ("  time", kind_in_words(kind), duration_text(ms / 1000) or "")
            for kind, ms in run.time_ms.items()
        ]
        rows += [
            (
                "  longest",
                f"{kind_in_words(s.kind)} {s.name}",
                f"{duration_text(s.duration_ms / 1000)} from event {s.first_event_id}",
            )
            for s in run.longest[:3]
        ]
        Table("", "", "").add(rows)
    if (root := explanation.root_cause) and root.stack_trace:
        out(printable(f"\n{root.stack_trace.rstrip()}", keep_lines=True))
    if explanation.attempts:
        out()
        Table("Attempt", "RunId", "Status", "Reason").add(
            (each.attempt, each.run_id, each.status, each.failure_reason)
            for each in explanation.attempts
        )
