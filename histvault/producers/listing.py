"""Listing one namespace's closed runs in half-open windows of close time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from histvault.errors import NamespaceError, Outage
from histvault.model.close_event import CloseEvent
from histvault.model.times import EPOCH, MILLISECOND, now, rfc3339, whole_second
from histvault.runtime.retries import retry_outages
from histvault.storage.ledger.summary import Gap
from histvault.temporal.client import Temporal
from histvault.temporal.rpc import ListFailed

# Temporal lists newest first, so this many runs is the step in which "oldest first" holds.
RUNS_PER_WINDOW = 20_000
# Beyond this the fault is not one of a few rows, and the namespace waits until it is mended.
MAX_UNLISTED = 20
END_OF_TIME = datetime(2200, 1, 1, tzinfo=UTC)
_SECOND = timedelta(seconds=1)
# Other divisions hold executions that are not workflows and have no history.
_SYSTEM_DIVISIONS = "('TemporalScheduler', 'TemporalBatcher')"
_WITH_SYSTEM_WORKFLOWS = (
    f"TemporalNamespaceDivision IS NULL OR TemporalNamespaceDivision IN {_SYSTEM_DIVISIONS}"
)

_Page = tuple[list[CloseEvent], bytes]


class Lister:
    """The lister of one namespace's runs in Temporal."""

    def __init__(
        self, temporal: Temporal, namespace: str, *, system_workflows: bool, query: str = ""
    ) -> None:
        self.temporal, self.namespace = temporal, namespace
        conditions = (query.strip(), _WITH_SYSTEM_WORKFLOWS if system_workflows else "")
        self._system_workflows = system_workflows
        self._conditions = "".join(f" AND ({condition})" for condition in conditions if condition)
        # Close times that queries leave out, because a row there makes Temporal fail.
        self.unlisted: list[Gap] = []
        self._record: Callable[[Gap], Awaitable[None]] | None = None
        self._isolating = asyncio.Lock()

    def step_around(self, known: list[Gap], record: Callable[[Gap], Awaitable[None]]) -> None:
        """Lets listings go on past rows that Temporal fails on. Each is recorded first."""
        self.unlisted, self._record = known, record

    def _closed_in(self, start: datetime, end: datetime, *, whole: bool = False) -> str:
        left_out = "".join(
            f" AND (CloseTime < '{rfc3339(gap.start)}' OR CloseTime >= '{rfc3339(gap.end)}')"
            for gap in self.unlisted
            if not whole and start < gap.end and gap.start < end
        )
        window = f"CloseTime >= '{rfc3339(start)}' AND CloseTime < '{rfc3339(end)}'"
        return f"{window}{left_out}{self._conditions}"

    async def _pages(self, start: datetime, end: datetime) -> AsyncIterator[_Page]:
        token = b""

        async def next_page() -> _Page:
            # A token names the last row, so it holds when the query comes to leave more out.
            query = self._closed_in(start, end)
            return await anext(self.temporal.list_runs(self.namespace, query, token))

        async def after_failure() -> _Page:
            while True:
                known = len(self.unlisted)
                try:
                    return await next_page()
                except ListFailed as error:
                    async with self._isolating:
                        if len(self.unlisted) == known and not await self._isolate(start, end):
                            raise Outage(f"Listing namespace {self.namespace!r}", error) from None

        while True:
            try:
                page, token = await next_page()
            except ListFailed:
                page, token = await retry_outages(after_failure)
            yield page, token
            if not token:
                return

    async def _fails(self, start: datetime, end: datetime) -> bool:
        with suppress(ListFailed):
            async for _ in self.temporal.list_runs(self.namespace, self._closed_in(start, end)):
                pass
            return False
        return True

    async def _isolate(self, start: datetime, end: datetime) -> bool:
        """Finds the newest millisecond that fails, and leaves it out. False if none is to blame."""
        if not self._record or await self._fails(EPOCH, EPOCH + _SECOND):
            return False
        if len(self.unlisted) >= MAX_UNLISTED:
            raise NamespaceError(
                f"Temporal fails to list the runs of namespace {self.namespace!r} at more than "
                f"{MAX_UNLISTED} close times. Its own log names the rows that it cannot read."
            )
        low, high = (start - EPOCH) // MILLISECOND, -((EPOCH - end) // MILLISECOND)
        while high - low > 1:
            middle = (low + high) // 2
            if await self._fails(EPOCH + middle * MILLISECOND, EPOCH + high * MILLISECOND):
                low = middle
            else:
                high = middle
        start, end = EPOCH + low * MILLISECOND, EPOCH + high * MILLISECOND
        runs = await self.temporal.count_runs(self.namespace, self._closed_in(start, end))
        if not (runs and await self._fails(start, end)):
            return False
        await self._record(gap := Gap(self.namespace, start, end, "unlisted", now(), runs))
        self.unlisted.append(gap)
        return True

    async def try_again(self, gap: Gap) -> list[CloseEvent] | None:
        """The runs of an unlisted gap, which is then no longer left out, or None as before."""
        with suppress(ListFailed):
            query = self._closed_in(gap.start, gap.end, whole=True)
            pages = self.temporal.list_runs(self.namespace, query)
            runs = [run async for page, _ in pages for run in page]
            self.unlisted.remove(gap)
            return runs
        return None

    def running(self, token: bytes) -> AsyncIterator[_Page]:
        query = f"ExecutionStatus = 'Running'{self._conditions}"
        return self.temporal.list_runs(self.namespace, query, token)

    async def count_not_covered(self) -> int:
        """Closed executions that no scan lists: standalone activities, and other divisions'."""
        query = "ExecutionStatus != 'Running' AND TemporalNamespaceDivision IS NOT NULL"
        if self._system_workflows:
            query += f" AND TemporalNamespaceDivision NOT IN {_SYSTEM_DIVISIONS}"
        # Activities have a division too, so a server may count them among the first.
        return max(
            await self.temporal.count_runs(self.namespace, query),
            await self.temporal.count_standalone_activities(self.namespace),
        )

    async def window(self, start: datetime, end: datetime) -> AsyncIterator[list[CloseEvent]]:
        async for page, _ in self._pages(start, end):
            yield page

    async def walk(
        self, start: datetime, until: datetime
    ) -> AsyncIterator[tuple[list[CloseEvent], datetime | None]]:
        """Pages from `start` to `until`, oldest window first.

        The last page of each window comes with the time up to which all is now listed.
        """
        end = until
        while start < until:
            is_first = True
            async for page, token in self._pages(start, end):
                if is_first and token and end - start > _SECOND:
                    end_before, end = end, await self._narrowed(start, end)
                    if end < end_before:
                        break
                is_first = False
                yield page, None if token else end
            else:
                start, end = end, until if end >= now() else min(until, end + (end - start) * 2)

    async def _narrowed(self, start: datetime, end: datetime) -> datetime:
        """An end that leaves the window a bearable number of runs."""
        count = await self.temporal.count_runs(self.namespace, self._closed_in(start, end))
        if count <= RUNS_PER_WINDOW:
            return end
        retention = (await self.temporal.namespace(self.namespace)).retention
        # Hardly any run is older than retention, so halving from 1970 would waste calls.
        if retention and start + retention < (horizon := whole_second(now() - retention)) < end:
            return horizon
        if start < (soon := whole_second(now()) + _SECOND) < end - timedelta(days=1):
            return soon
        return max(whole_second(start + (end - start) / 2), start + _SECOND)
