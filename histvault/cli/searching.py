"""Commands that look at many runs."""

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
    err,
    out,
    print_items,
    print_json,
)

if TYPE_CHECKING:
    from histvault.retrieval.archive import Archive
    from histvault.retrieval.searching import Search

MANY_RUNS = [*options.FILTER, *options.run_options(required=False), *options.NAMESPACES]
_UNFINISHED_SHOWN = 20


@asynccontextmanager
async def opened_archive(call: Invocation) -> "AsyncIterator[Archive]":
    from histvault.retrieval.archive import Archive
    from histvault.storage.repository import open_repository

    async with open_repository(call.settings) as repo:
        yield Archive(repo)


def duration_text(seconds: float | None) -> str | None:
    from histvault.model.times import show_duration

    return None if seconds is None else show_duration(timedelta(seconds=seconds))


def search_of(
    call: Invocation, workflow_id: str | None, run_id: str | None, **filters: Any
) -> "Search":
    from histvault.filters.fields import select
    from histvault.retrieval.searching import Search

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
    async with opened_archive(call) as archive:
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
                    duration_text(run.duration_ms and run.duration_ms / 1000),
                )
                for run in records
            )
    items.end()


@command("count", MANY_RUNS, options.OUTPUT)
async def count(call: Invocation, **which: Any) -> None:
    """Count archived runs; the filter may end in GROUP BY."""
    async with opened_archive(call) as archive:
        counted = await archive.count(search_of(call, **which))
    if call.output != "text":
        print_json(counted, call.output)
        return
    out(f"Total: {counted.count}")
    if counted.groups:
        table = Table(*counted.groups[0].values, "Count")
        table.add((*group.values.values(), group.count) for group in counted.groups)
    if counted.truncated:
        err(f"Only the {len(counted.groups or ()):,} largest groups are shown.")


@command("fields", options.NAMESPACES, options.OUTPUT)
async def fields(call: Invocation) -> None:
    """List the names that filters can use."""
    async with opened_archive(call) as archive:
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
    from histvault.model.record import State

    async with opened_archive(call) as archive:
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
            duration_text(each.retention_seconds),
            duration_text(each.seconds_left),
        )
        for each in statuses
    )
    if troubled:
        out()
        Table("State", "Namespace", "WorkflowId", "RunId", "Error").add(
            ("LOST" if run.archival.lost else run.state, *run.key, run.archival.error)
            for run in troubled
        )
    return None
