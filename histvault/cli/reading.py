"""Commands that read the archive."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import JsonItems, Table, print_items, print_json, say, write

if TYPE_CHECKING:
    from histvault.storage.archive import Archive

ONE_RUN = [*options.run_options(required=True), *options.NAMESPACES]
_UNFINISHED_SHOWN = 20


@asynccontextmanager
async def _archive(call: Invocation) -> "AsyncIterator[Archive]":
    from histvault.storage.archive import Archive
    from histvault.storage.vault import open_vault

    async with open_vault(call.settings) as vault:
        yield Archive(vault)


def _duration(seconds: float | None) -> str | None:
    from histvault.times import show_duration

    return None if seconds is None else show_duration(timedelta(seconds=seconds))


@command(
    "list",
    [click.option("--limit", type=click.IntRange(0), default=0, help="At most this many runs.")],
    options.run_options(required=False),
    options.NAMESPACES,
    options.OUTPUT,
)
async def list_runs(
    call: Invocation, limit: int, workflow_id: str | None, run_id: str | None
) -> None:
    """List archived runs, newest first."""
    from histvault.filters.fields import IS_ARCHIVED, select
    from histvault.filters.tree import all_of

    where = all_of(IS_ARCHIVED, select(call.namespaces, workflow_id, run_id))
    table = Table("Status", "Namespace", "WorkflowId", "RunId", "Type", "CloseTime", "Duration")
    items = JsonItems(call.output)
    async with _archive(call) as archive:
        async for records in archive.records(where, limit or None):
            if call.output != "text":
                items.add(records)
                continue
            table.add(
                (
                    run.status and run.status.temporal_name,
                    *run.key,
                    run.workflow_type,
                    run.close_time,
                    _duration(run.duration_ms and run.duration_ms / 1000),
                )
                for run in records
            )
    items.end()


@command("count", options.NAMESPACES, options.OUTPUT)
async def count(call: Invocation) -> None:
    """Count archived runs."""
    from histvault.filters.fields import IS_ARCHIVED, select
    from histvault.filters.tree import all_of

    async with _archive(call) as archive:
        total = await archive.count(all_of(IS_ARCHIVED, select(call.namespaces)))
    if call.output == "text":
        say(f"Total: {total}")
    else:
        print_json({"count": total}, call.output)


@command("describe", ONE_RUN, options.OUTPUT)
async def describe(call: Invocation, workflow_id: str, run_id: str | None) -> None:
    """Print a run's record; without a run id, the latest run's."""
    import msgspec

    async with _archive(call) as archive:
        record = await archive.describe(call.namespace, workflow_id, run_id)
    if call.output != "text":
        return print_json(record, call.output)
    fields = msgspec.to_builtins(record)
    lists = {name: fields.pop(name) for name in ("activities", "children") if name in fields}
    fields.pop("searchAttributeTypes", None)
    Table("", "").add(_flattened(fields))
    for rows in lists.values():
        headings = list({name: None for row in rows for name in row})
        say()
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
    [
        click.option(
            "-o",
            "--output",
            type=click.Choice(["text", "json", "jsonl", "proto"], case_sensitive=False),
            default="text",
            help="Output format; proto is the exact bytes that Temporal sent.",
        )
    ],
)
async def show(call: Invocation, workflow_id: str, run_id: str | None) -> None:
    """Print a run's history; without a run id, the latest run's."""
    from histvault.enrich.rendering import each_event, event_json, event_row

    async with _archive(call) as archive:
        history = await archive.history_bytes(
            await archive.describe(call.namespace, workflow_id, run_id)
        )
    events = each_event(history)
    if call.output == "proto":
        write(history)
    elif call.output == "text":
        Table("ID", "Time", "Type", "Details").add(map(event_row, events))
    else:
        items = JsonItems(call.output, indent=b"  ")
        write(b'{\n  "events": ' if call.output == "json" else b"")
        items.add(map(event_json, events))
        items.end()
        write(b"}\n" if call.output == "json" else b"")


@command("status", options.NAMESPACES, options.OUTPUT)
async def status(call: Invocation) -> None:
    """Count runs by state, and tell the time left before retention."""
    from histvault.record import State

    async with _archive(call) as archive:
        statuses = await archive.status(call.namespaces)
        troubled = await archive.troubled_runs(call.namespaces, _UNFINISHED_SHOWN)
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
            _duration(each.retention_seconds),
            _duration(each.seconds_left),
        )
        for each in statuses
    )
    if troubled:
        say()
        Table("State", "Namespace", "WorkflowId", "RunId", "Error").add(
            ("LOST" if run.archival.lost else run.state, *run.key, run.archival.error)
            for run in troubled
        )
    return None
