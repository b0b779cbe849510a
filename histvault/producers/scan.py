"""Scanning one namespace. The tail is quick; the backfill is thorough and owns the checkpoint."""

import asyncio
import time
from collections.abc import Awaitable
from datetime import datetime, timedelta

from histvault.consumers.sink import Sink
from histvault.model.close_event import CloseEvent
from histvault.model.times import now, whole_second
from histvault.producers.listing import Lister
from histvault.runtime import metrics
from histvault.storage.metadata import Checkpoint, save_checkpoint
from histvault.storage.repository import Repository
from histvault.temporal.client import PAGE_SIZE

# Rows reach Temporal's index late, so the checkpoint stays this far behind the clock.
SETTLING_TIME = timedelta(seconds=60)
_USUAL_INDEX_DELAY_SECONDS = 2
_TAIL_OVERLAP = timedelta(seconds=10)
_BACKFILL_INTERVAL_SECONDS = 15


class Scan:
    """The scan of one namespace for closed runs, from its checkpoint on."""

    def __init__(
        self, lister: Lister, sink: Sink, repo: Repository | None, checkpoint: Checkpoint
    ) -> None:
        """Without a repository no checkpoint is saved, which suits a scan with a query."""
        self.lister, self.sink, self.checkpoint = lister, sink, checkpoint
        self._repo = repo
        # Recent runs that are safe in the sink, so that overlapping windows send them once.
        self._sent: dict[str, datetime] = {}

    async def save(self) -> None:
        if self._repo:
            namespace = await self.lister.temporal.namespace(self.lister.namespace)
            await self._repo.namespace_recorder.record(namespace)
            await save_checkpoint(self._repo.catalog, namespace.name, self.checkpoint)

    def _unsent(self, page: list[CloseEvent]) -> list[CloseEvent]:
        unsent = [run for run in page if self._sent.get(run.run_id, 0) != run.close_time]
        metrics.DISCOVERED.labels(self.lister.namespace).inc(len(unsent))
        return unsent

    async def backfill(self, until: datetime) -> None:
        receipts: list[Awaitable[None]] = []
        async for page, listed_until in self.lister.walk(self.checkpoint.scanned_until, until):
            receipts += await self.sink.send(self._unsent(page))
            if listed_until:
                while receipts:
                    await receipts.pop()
                self.checkpoint.scanned_until = listed_until
                await self.save()

    async def settle(self) -> None:
        scanned_until = self.checkpoint.scanned_until
        await self.sink.caught_up()
        self.checkpoint.settled_until = scanned_until
        await self.save()

    async def _send_recent(self, start: datetime, end: datetime) -> int:
        listed, sent, receipts = 0, [], []
        async for page in self.lister.window(start, end):
            listed += len(page)
            sent += (unsent := self._unsent(page))
            receipts += await self.sink.send(unsent)
        for receipt in receipts:
            await receipt
        self._sent |= {run.run_id: run.close_time for run in sent if run.close_time}
        return listed

    async def once(self) -> None:
        """Hand on every run that had closed when this was called."""
        began, began_at = time.monotonic(), whole_second(now())
        recent = began_at - SETTLING_TIME, began_at + SETTLING_TIME
        await self.backfill(until=recent[0])
        await self.settle()
        if time.monotonic() - began < _USUAL_INDEX_DELAY_SECONDS:
            await self._send_recent(*recent)
            await asyncio.sleep(_USUAL_INDEX_DELAY_SECONDS - (time.monotonic() - began))
        await self._send_recent(*recent)

    async def keep_tailing(self) -> None:
        start = whole_second(now()) - SETTLING_TIME
        while True:
            began, began_at = time.monotonic(), whole_second(now())
            # After a long wait the backfill catches up, oldest first and in bounded memory.
            start = max(start, began_at - SETTLING_TIME)
            listed = await self._send_recent(start, began_at + SETTLING_TIME)
            # Looking back catches late rows, and is free as long as they fit in the one page.
            overlap = _TAIL_OVERLAP if listed < PAGE_SIZE // 2 else timedelta(seconds=1)
            start = max(start, began_at - overlap)
            await asyncio.sleep(1 - (time.monotonic() - began))

    async def keep_backfilling(self) -> None:
        while True:
            await self.backfill(until=whole_second(now()) - SETTLING_TIME)
            await asyncio.sleep(_BACKFILL_INTERVAL_SECONDS)

    async def keep_settling(self) -> None:
        while True:
            if self.checkpoint.settled_until != self.checkpoint.scanned_until:
                await self.settle()
            await asyncio.sleep(1)

    async def keep_forgetting(self) -> None:
        while True:
            await asyncio.sleep(_BACKFILL_INTERVAL_SECONDS)
            horizon = max(self.checkpoint.scanned_until, now() - 2 * SETTLING_TIME)
            self._sent = {run: closed for run, closed in self._sent.items() if closed >= horizon}
