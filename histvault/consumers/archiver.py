"""The archiver: a lane of overlapping batches for each namespace, which waits for no other."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

import msgspec
from more_itertools import map_reduce

from histvault.consumers.batch import Batch, BatchContext
from histvault.consumers.outcomes import Outcome
from histvault.model.close_event import CloseEvent
from histvault.runtime.limits import WeightedSemaphore
from histvault.runtime.tasks import run_all
from histvault.storage.repository import Repository
from histvault.temporal.client import Temporal

# In each namespace. They overlap, so that fetching never waits for a put.
BATCHES_AT_ONCE = 3
# Within the 30 seconds that Kubernetes allows after SIGTERM.
DRAIN_SECONDS = 15
_HISTORY_BYTES_AT_ONCE = 112 * 1024 * 1024
_BATCHES_IN_ALL = 64


class _Lane(NamedTuple):
    batches: asyncio.Semaphore
    runs: asyncio.Semaphore


class Archiver:
    """The consumer of close events, which archives their runs in overlapping batches."""

    def __init__(
        self,
        repo: Repository,
        temporal: Temporal,
        redo_before: datetime | None = None,
        progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`progress` is given the runs of each finished batch, and 0 for each step on the way."""
        self._progress = progress
        self._context = BatchContext(
            repo,
            temporal,
            WeightedSemaphore(_HISTORY_BYTES_AT_ONCE),
            redo_before,
            partial(progress, 0),
        )
        self._slots = WeightedSemaphore(_BATCHES_IN_ALL)
        self._lanes = defaultdict[str, _Lane](
            lambda: _Lane(
                asyncio.Semaphore(BATCHES_AT_ONCE), asyncio.Semaphore(repo.settings.concurrency)
            )
        )
        self._busy: dict[str, asyncio.Future[None]] = {}
        self.batch_size = repo.settings.batch_size
        self.outcomes = Counter[Outcome]()

    async def archive(self, events: Sequence[CloseEvent]) -> None:
        """Idempotent. On return each run's record is final or has a `dueAt`, so whatever
        delivered these events may forget them.
        """
        by_namespace = map_reduce(events, lambda event: event.namespace)
        await run_all(
            self._archive_in(self._lanes[name], some) for name, some in by_namespace.items()
        )

    async def _archive_in(self, lane: _Lane, events: Sequence[CloseEvent]) -> None:
        by_digest = _without_duplicates(events)
        # Taking a run over from our own batch would count against it as a crash.
        while others := {self._busy[digest] for digest in by_digest.keys() & self._busy.keys()}:
            await asyncio.wait(others)
        done = asyncio.get_running_loop().create_future()
        self._busy |= dict.fromkeys(by_digest, done)
        try:
            batch = await self._run(lane, by_digest, alone=False)
            for digest, event in batch.suspects.items():
                await self._run(lane, {digest: event}, alone=True)
        finally:
            for digest in by_digest:
                del self._busy[digest]
            done.set_result(None)

    async def _run(self, lane: _Lane, events: dict[str, CloseEvent], *, alone: bool) -> Batch:
        async with lane.batches, self._slots.hold(_BATCHES_IN_ALL if alone else 1):
            batch = Batch(self._context, events, lane.runs, alone=alone)
            outcomes = await batch.run()
        self.outcomes.update(outcomes)
        self._progress(outcomes.total())
        return batch


def _without_duplicates(events: Sequence[CloseEvent]) -> dict[str, CloseEvent]:
    by_digest: dict[str, CloseEvent] = {}
    for event in events:
        digest = event.key.digest
        if earlier := by_digest.get(digest):
            event = msgspec.structs.replace(
                event if event.close_time else earlier,
                due=event.due or earlier.due,
                immediate=event.immediate or earlier.immediate,
            )
        by_digest[digest] = event
    return by_digest
