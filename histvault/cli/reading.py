"""What the commands that read the archive share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from histvault.cli import options
from histvault.cli.options import Invocation

if TYPE_CHECKING:
    from histvault.retrieval.archive import Archive
    from histvault.retrieval.searching import Search

MANY_RUNS = [*options.FILTER, *options.run_options(required=False), *options.NAMESPACES]


@asynccontextmanager
async def opened_archive(call: Invocation) -> "AsyncIterator[Archive]":
    from histvault.retrieval.archive import Archive
    from histvault.storage.opening import open_repository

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
