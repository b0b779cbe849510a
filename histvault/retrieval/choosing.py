"""The archived runs that a search or a list of keys stands for, with their families if asked."""

from collections.abc import AsyncIterator, Collection
from typing import NamedTuple

from more_itertools import chunked

from histvault.errors import NotFound
from histvault.model.record import Record, State
from histvault.model.runs import RunKey
from histvault.retrieval.bulk import records_of
from histvault.retrieval.receipt import some_of
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.repository import Repository
from histvault.storage.upkeep.family import Family


class Relatives(NamedTuple):
    """The runs of some cases."""

    archived: list[RunKey]
    # Those that a history names, and that are still open, were skipped, or are gone.
    missing: list[RunKey]


async def listed_pages(repo: Repository, keys: Collection[RunKey]) -> AsyncIterator[list[Record]]:
    """Raises NotFound before the first page, unless every run is archived."""
    await repo.require_complete_catalog()
    if missing := (await _sorted_out(repo, keys)).missing:
        raise NotFound(f"{len(missing):,} of the listed runs are not archived: {some_of(missing)}.")
    for some in chunked(keys, PAGE_SIZE):
        records = await records_of(repo, some)
        yield [records[key] for key in some if key in records]


async def relatives_of(repo: Repository, keys: Collection[RunKey]) -> Relatives:
    """These runs' retries, continuations, resets, ancestors and all of their descendants."""
    family, found = Family(repo.catalog), set[RunKey]()
    new = set(keys)
    while new:
        found |= await family.of(new)
        new = {family.parents[key] for key in found if key in family.parents} - found
    return await _sorted_out(repo, sorted(found))


async def _sorted_out(repo: Repository, keys: Collection[RunKey]) -> Relatives:
    runs = Relatives([], [])
    for some in chunked(keys, PAGE_SIZE):
        records = await records_of(repo, some)
        for key in some:
            is_archived = key in records and records[key].state is State.ARCHIVED
            (runs.archived if is_archived else runs.missing).append(key)
    return runs
