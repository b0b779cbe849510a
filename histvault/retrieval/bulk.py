"""Reading many runs: those that a list names, and their histories in a given order."""

from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import suppress

from more_itertools import chunked, constrained_batches

from histvault.errors import Damaged, InColdStorage, NotFound
from histvault.model.record import Record, State
from histvault.model.runs import RunKey
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.packs.histories import read_history, with_recorded
from histvault.storage.repository import Repository

_BATCH_BYTES = 16 * 1024 * 1024


async def records_of(repo: Repository, keys: Collection[RunKey]) -> dict[RunKey, Record]:
    """In any state. A run without a record is left out."""
    records = {}
    for some in chunked(keys, PAGE_SIZE):
        by_digest = {key.digest: key for key in some}
        for digest, stored in (await repo.catalog.get(by_digest)).items():
            records[by_digest[digest]] = stored.record
    return records


async def each_history(
    repo: Repository, records: Iterable[Record]
) -> AsyncIterator[tuple[Record, bytes | Damaged | InColdStorage]]:
    """In the records' order, each with its history or why that cannot be read.

    A run that has been erased or has expired meanwhile is left out.
    """

    def size_of(record: Record) -> int:
        return record.archival.position.length if record.archival.position else 0

    for batch in constrained_batches(records, _BATCH_BYTES, PAGE_SIZE, size_of, strict=False):
        current = await records_of(repo, [record.key for record in batch])
        archived = {key: each for key, each in current.items() if each.state is State.ARCHIVED}
        histories = {}
        with suppress(InColdStorage):
            async for record, history in with_recorded(repo, archived.values()):
                histories[record.key] = history
        for record in filter(None, (archived.get(each.key) for each in batch)):
            try:
                yield record, histories.get(record.key) or await read_history(repo, record)
            except (Damaged, InColdStorage) as error:
                yield record, error
            except NotFound:
                continue
