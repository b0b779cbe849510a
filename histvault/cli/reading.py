"""Commands that read the archive."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import (
    JsonItems,
    Table,
    print_items,
    print_json,
    printable,
    say,
    tell,
    write,
)

if TYPE_CHECKING:
    from histvault.storage.archive import Archive
    from histvault.storage.searching import Search

ONE_RUN = [*options.run_options(required=True), *options.NAMESPACES]
MANY_RUNS = [*options.FILTER, *options.run_options(required=False), *options.NAMESPACES]
DECODING = [
    click.option("--decode", is_flag=True, help="Decode through the codec server."),
    *options.CODEC,
]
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


def search_of(
    call: Invocation, workflow_id: str | None, run_id: str | None, **filters: Any
) -> "Search":
    from histvault.filters.fields import select
    from histvault.storage.searching import Search

    return Search(namespaces=call.namespaces, also=select(None, workflow_id, run_id), **filters)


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
    async with _archive(call) as archive:
        async for records in archive.pages(search_of(call, **which), limit or None):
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


@command("count", MANY_RUNS, options.OUTPUT)
async def count(call: Invocation, **which: Any) -> None:
    """Count archived runs; the filter may end in GROUP BY."""
    async with _archive(call) as archive:
        counted = await archive.count(search_of(call, **which))
    if call.output != "text":
        print_json(counted, call.output)
        return
    say(f"Total: {counted.count}")
    if counted.groups:
        table = Table(*counted.groups[0].values, "Count")
        table.add((*group.values.values(), group.count) for group in counted.groups)
    if counted.truncated:
        tell(f"Only the {len(counted.groups or ()):,} largest groups are shown.")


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
    async with _archive(call) as archive:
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

    async with _archive(call) as archive:
        explanation = await archive.explain(call.namespace, workflow_id, run_id, decode=decode)
    if call.output != "text":
        print_json(explanation, call.output)
        return
    for text in (explanation.summary, *explanation.notes):
        say(printable(text))
    for run in explanation.runs:
        say(printable(f"\n{run.key}, {_duration((run.duration_ms or 0) / 1000)}", keep_lines=True))
        rows = [
            ("  cause", each.type, "(encoded)" if each.encoded else each.message[:300])
            for each in run.causes
        ]
        rows += [
            ("  time", kind_in_words(kind), _duration(ms / 1000) or "")
            for kind, ms in run.time_ms.items()
        ]
        rows += [
            (
                "  longest",
                f"{kind_in_words(s.kind)} {s.name}",
                f"{_duration(s.duration_ms / 1000)} from event {s.first_event_id}",
            )
            for s in run.longest[:3]
        ]
        Table("", "", "").add(rows)
    if (root := explanation.root_cause) and root.stack_trace:
        say(printable(f"\n{root.stack_trace.rstrip()}", keep_lines=True))
    if explanation.attempts:
        say()
        Table("Attempt", "RunId", "Status", "Reason").add(
            (each.attempt, each.run_id, each.status, each.failure_reason)
            for each in explanation.attempts
        )


@command("fields", options.NAMESPACES, options.OUTPUT)
async def fields(call: Invocation) -> None:
    """List the names that filters can use."""
    async with _archive(call) as archive:
        described = (await archive.names(call.namespaces)).described()
    if call.output != "text":
        print_items(described, call.output)
        return
    Table("Name", "Type", "").add(
        (each.name, " or ".join(each.types), "search attribute" if each.is_search_attribute else "")
        for each in described
    )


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
