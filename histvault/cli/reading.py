"""What the commands that read the archive share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from histvault.cli import options
from histvault.cli.options import Invocation
from histvault.cli.output import err, out, printable

if TYPE_CHECKING:
    from histvault.enrich.rendering import RunPayloads
    from histvault.model.record import Record
    from histvault.retrieval.archive import Archive
    from histvault.retrieval.searching import Search

MANY_RUNS = [*options.FILTER, *options.run_options(required=False), *options.NAMESPACES]


@asynccontextmanager
async def opened_archive(call: Invocation) -> "AsyncIterator[Archive]":
    from histvault.retrieval.archive import Archive
    from histvault.storage.opening import open_repository

    async with open_repository(call.settings) as repo:
        yield Archive(repo)


async def tell_caveats(archive: "Archive", search: "Search") -> None:
    for note in await archive.caveats(search):
        err(note)


async def tell_about_run(archive: "Archive", record: "Record") -> None:
    for note in await archive.caveats_on(record):
        err(note)


def print_payloads(payloads: "RunPayloads") -> None:
    from histvault.enrich.rendering import json_text, labelled

    for label, value in labelled(payloads).items():
        out(printable(f"\n{label}: {json_text(value, indented=True)}", keep_lines=True))


def duration_text(seconds: float | None) -> str | None:
    from histvault.model.times import show_duration

    return None if seconds is None else show_duration(timedelta(seconds=seconds))


def search_of(
    call: Invocation, workflow_id: str | None, run_id: str | None, **filters: Any
) -> "Search":
    from histvault.filters.fields import select
    from histvault.retrieval.searching import Search

    return Search(namespaces=call.namespaces, also=select(None, workflow_id, run_id), **filters)
