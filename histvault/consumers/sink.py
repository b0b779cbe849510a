"""Where a scan's close events go."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Generator, Sequence
from functools import partial
from typing import Any, Protocol, Self

from more_itertools import chunked, map_reduce

from histvault.consumers.archiver import BATCHES_AT_ONCE, DRAIN_SECONDS, Archiver
from histvault.model.close_event import CloseEvent
from histvault.runtime.tasks import cancel_all


class Sink(Protocol):
    """A destination for close events."""

    # Whether an event that was safe can vanish before it has reached its record.
    may_drop_events: bool

    async def send(self, events: Sequence[CloseEvent]) -> list[Awaitable[None]]:
        """Waits while the sink is full. The events are safe once the results have been awaited."""

    async def caught_up(self) -> None:
        """Returns once every event that was safe at the call has been handled."""


class DirectSink:
    """A sink that hands events straight to an archiver in this process."""

    may_drop_events = False

    def __init__(self, archiver: Archiver) -> None:
        self._archiver = archiver
        self._room = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(BATCHES_AT_ONCE + 1)
        )
        self._batches: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None

    async def send(self, events: Sequence[CloseEvent]) -> list[Awaitable[None]]:
        receipts: list[Awaitable[None]] = []
        for namespace, alike in map_reduce(events, lambda event: event.namespace).items():
            for some in chunked(alike, self._archiver.batch_size):
                await (room := self._room[namespace]).acquire()
                if self._failure:
                    room.release()
                    raise self._failure
                batch = asyncio.create_task(self._archiver.archive(some))
                self._batches.add(batch)
                batch.add_done_callback(partial(self._finished, room))
                receipts.append(_Receipt(batch))
        return receipts

    def _finished(self, room: asyncio.Semaphore, batch: asyncio.Task[None]) -> None:
        self._batches.remove(batch)
        room.release()
        if not batch.cancelled():
            self._failure = self._failure or batch.exception()

    async def caught_up(self) -> None:
        """Here an event is safe only once it has reached its record."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Lets the batches under way finish, if they can do so soon."""
        try:
            if self._batches and not self._failure:
                await asyncio.wait(self._batches, timeout=DRAIN_SECONDS)
        finally:
            await cancel_all(self._batches)


class _Receipt:
    """Cancelling whoever awaits it leaves the batch running."""

    def __init__(self, batch: asyncio.Task[None]) -> None:
        self._batch = batch

    def __await__(self) -> Generator[Any, None, None]:
        return asyncio.shield(self._batch).__await__()


async def deliver(sink: Sink, events: Sequence[CloseEvent]) -> None:
    for receipt in await sink.send(events):
        await receipt
