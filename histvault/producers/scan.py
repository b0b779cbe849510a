"""Scanning one namespace. The tail is quick; the backfill is thorough and owns the checkpoint."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable
from datetime import datetime, timedelta

from histvault.consumers.sink import Sink
from histvault.model.close_event import CloseEvent
from histvault.model.times import EPOCH, now, whole_second
from histvault.producers.gaps import account_for
from histvault.producers.listing import END_OF_TIME, Lister
from histvault.producers.settling import await_records, await_start_of
from histvault.runtime import metrics
from histvault.storage.metadata import Checkpoint, save_checkpoint
from histvault.storage.namespaces import admit_by_name
from histvault.storage.repository import Repository
from histvault.temporal.client import PAGE_SIZE

# Rows reach Temporal's index late, so the checkpoint stays this far behind the clock.
SETTLING_TIME = timedelta(seconds=60)
_USUAL_INDEX_DELAY_SECONDS = 2
_TAIL_OVERLAP = timedelta(seconds=10)
_BACKFILL_INTERVAL_SECONDS = 15
# How far a backfill may fill the topic, which all namespaces share.
_PAGES_AHEAD = 5


class Scan:
    """The scan of one namespace for closed runs, from its checkpoint on."""

    def __init__(
        self, lister: Lister, sink: Sink, repo: Repository | None, checkpoint: Checkpoint
    ) -> None:
        """Without a repository no checkpoint is saved, which suits a scan with a query."""
        self.lister, self.sink, self.checkpoint = lister, sink, checkpoint
        self._repo, self._namespace = repo, lister.namespace
        # Recent runs that are safe in the sink, so that overlapping windows send them once.
        self._sent: dict[str, datetime] = {}
        # Held by whichever of the tail and the backfill is moving the checkpoint.
        self._advancing = asyncio.Lock()

    async def admit(self) -> None:
        if self._repo:
            await admit_by_name(self._repo, self.lister.temporal, self._namespace)

    async def save(self) -> None:
        if self._repo:
            # What another namespace of this name has listed says nothing of this one.
            await self.admit()
            await save_checkpoint(self._repo.catalog, self._namespace, self.checkpoint)

    async def account_for(self, start: datetime, end: datetime, listed_at: datetime) -> None:
        if self._repo and start <= self.checkpoint.listed_until:
            await account_for(self._repo, self._namespace, self.checkpoint, end, listed_at)

    def _unsent(self, page: list[CloseEvent]) -> list[CloseEvent]:
        closes = (whole_second(run.close_time) for run in page[:1] if run.close_time)
        self.checkpoint.latest_close = max([self.checkpoint.latest_close, *closes])
        unsent = [run for run in page if self._sent.get(run.run_id, 0) != run.close_time]
        metrics.DISCOVERED.labels(self._namespace).inc(len(unsent))
        return unsent

    async def backfill(self, until: datetime) -> None:
        receipts: list[Awaitable[None]] = []
        checkpoint, listed, ahead = self.checkpoint, 0, deque[CloseEvent]()
        async for page, listed_until in self.lister.walk(checkpoint.scanned_until, until):
            listed, listed_at = listed + len(page), now()
            receipts += await self.sink.send(unsent := self._unsent(page))
            ahead.extend(unsent[-1:])
            if self._repo and self.sink.may_drop_events and len(ahead) > _PAGES_AHEAD:
                await await_start_of(self._repo, self.sink, ahead.popleft())
            if listed_until:
                while receipts:
                    await receipts.pop()
                await self._advance(listed_until, listed, listed_at)
                listed = 0

    async def _advance(self, until: datetime, runs: int, listed_at: datetime) -> None:
        checkpoint = self.checkpoint
        await self.admit()
        await self.account_for(checkpoint.scanned_until, until, listed_at)
        checkpoint.scanned_until = until
        checkpoint.unsettled_runs += runs if self.sink.may_drop_events else 0
        if not checkpoint.unsettled_runs:
            checkpoint.settled_until = until
        await self.save()

    async def settle(self) -> None:
        checkpoint = self.checkpoint
        window, runs = (
            (checkpoint.settled_until, checkpoint.scanned_until),
            checkpoint.unsettled_runs,
        )
        if self._repo and runs and self.sink.may_drop_events:
            await await_records(self._repo, self.lister, self.sink, *window, runs)
        checkpoint.settled_until = max(checkpoint.settled_until, window[1])
        checkpoint.unsettled_runs -= runs
        await self.save()

    async def _send_recent(self, start: datetime, end: datetime) -> tuple[list[datetime], datetime]:
        """Returns the close times that were listed, and when."""
        listed, sent, receipts, listed_at = list[datetime](), [], [], now()
        async for page in self.lister.window(start, end):
            listed_at = now()
            listed += [run.close_time for run in page if run.close_time]
            sent += (unsent := self._unsent(page))
            receipts += await self.sink.send(unsent)
        for receipt in receipts:
            await receipt
        self._sent |= {run.run_id: run.close_time for run in sent if run.close_time}
        return listed, listed_at

    async def once(self) -> None:
        """Hand on every run that had closed when this was called, even if our clock is behind."""
        began, began_at = time.monotonic(), whole_second(now())
        start = began_at - SETTLING_TIME
        await self.backfill(until=start)
        await self.settle()
        _, listed_at = await self._send_recent(start, END_OF_TIME)
        if time.monotonic() - began < _USUAL_INDEX_DELAY_SECONDS:
            await asyncio.sleep(_USUAL_INDEX_DELAY_SECONDS - (time.monotonic() - began))
            await self._send_recent(start, END_OF_TIME)
        await self.admit()
        await self.account_for(start, began_at, listed_at)
        await self.save()

    def _behind(self, time: datetime) -> float:
        return (time - SETTLING_TIME - self.checkpoint.scanned_until).total_seconds()

    async def keep_tailing(self, interval: float) -> None:
        """In a quiet namespace one call also does the backfill's work."""
        start, per_second = whole_second(now()) - SETTLING_TIME, 0.0
        # Where the tail's unbroken stretch begins, and when that beginning was listed.
        stretch, tailed_until = (start, now()), EPOCH
        while True:
            began, began_at = time.monotonic(), whole_second(now())
            # After a long wait the backfill catches up, oldest first and in bounded memory.
            start, behind = max(start, began_at - SETTLING_TIME), self._behind(began_at)
            is_due = _BACKFILL_INTERVAL_SECONDS <= behind <= _left_to_the_tail(interval)
            fits_a_page = per_second * (behind + SETTLING_TIME.total_seconds()) < PAGE_SIZE
            if is_due and fits_a_page and not self._advancing.locked():
                async with self._advancing:
                    start, until = self.checkpoint.scanned_until, began_at - SETTLING_TIME
                    listed, listed_at = await self._send_recent(start, began_at + SETTLING_TIME)
                    await self._advance(until, sum(each < until for each in listed), listed_at)
            else:
                listed, listed_at = await self._send_recent(start, began_at + SETTLING_TIME)
            if max(start, self._horizon(listed_at)) > tailed_until:
                stretch = start, listed_at
            await self.account_for(stretch[0], tailed_until := began_at, stretch[1])
            per_second = len(listed) / max(1, (began_at - start).total_seconds())
            # Looking back catches late rows, and is free as long as they fit in the one page.
            overlap = _TAIL_OVERLAP if len(listed) < PAGE_SIZE // 2 else timedelta(seconds=1)
            start = max(start, began_at - overlap)
            await asyncio.sleep(interval - (time.monotonic() - began))

    def _horizon(self, time: datetime) -> datetime:
        return (
            self._repo.summary.namespace(self._namespace).retention.horizon(time)
            if self._repo
            else EPOCH
        )

    async def keep_backfilling(self, interval: float) -> None:
        while True:
            async with self._advancing:
                if self._behind(began_at := whole_second(now())) > _left_to_the_tail(interval):
                    await self.backfill(until=began_at - SETTLING_TIME)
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


def _left_to_the_tail(interval: float) -> float:
    """How many seconds the checkpoint may fall behind before the backfill steps in."""
    return _BACKFILL_INTERVAL_SECONDS + interval + 2
