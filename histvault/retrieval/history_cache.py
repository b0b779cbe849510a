"""So that paging through a long history reads it once. Records are never cached."""

import asyncio
from collections import OrderedDict
from typing import TYPE_CHECKING

from histvault.model.record import Record
from histvault.runtime.requests import reserve_history
from histvault.storage.repository import Repository

if TYPE_CHECKING:
    from histvault.retrieval.history import StoredHistory

_MAX_BYTES, _MAX_RUNS = 128 * 1024 * 1024, 1000


class HistoryCache:
    """A bounded cache of histories, by checksum."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._histories: OrderedDict[str, StoredHistory] = OrderedDict()
        self._reading: dict[str, asyncio.Task[StoredHistory]] = {}
        self._bytes = 0

    async def get(self, record: Record) -> "StoredHistory":
        await reserve_history(record.archival.position.length if record.archival.position else 0)
        checksum = record.archival.checksum
        if checksum in self._histories:
            self._histories.move_to_end(checksum)
            return self._histories[checksum]
        if checksum not in self._reading:
            self._reading[checksum] = asyncio.create_task(self._read(record))
        return await asyncio.shield(self._reading[checksum])

    async def _read(self, record: Record) -> "StoredHistory":
        # Not before now, so that a search starts without Temporal's messages.
        from histvault.retrieval.history import StoredHistory
        from histvault.storage.packs.histories import read_history

        checksum = record.archival.checksum
        try:
            history = StoredHistory(await read_history(self._repo, record))
        finally:
            del self._reading[checksum]
        self._histories[checksum] = history
        self._bytes += len(history.data)
        while self._bytes > _MAX_BYTES or len(self._histories) > _MAX_RUNS:
            self._bytes -= len(self._histories.popitem(last=False)[1].data)
        return history
