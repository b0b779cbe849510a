"""Listing one namespace's closed runs in half-open windows of close time."""

from collections.abc import AsyncIterator
from datetime import datetime, timedelta

from histvault.model.close_event import CloseEvent
from histvault.model.times import now, rfc3339, whole_second
from histvault.temporal.client import Temporal

# Temporal lists newest first, so this many runs is the step in which "oldest first" holds.
RUNS_PER_WINDOW = 20_000
_SECOND = timedelta(seconds=1)
# Other divisions hold executions that are not workflows and have no history.
_WITH_SYSTEM_WORKFLOWS = (
    "TemporalNamespaceDivision IS NULL "
    "OR TemporalNamespaceDivision IN ('TemporalScheduler', 'TemporalBatcher')"
)


class Lister:
    """The lister of one namespace's runs in Temporal."""

    def __init__(
        self, temporal: Temporal, namespace: str, *, system_workflows: bool, query: str = ""
    ) -> None:
        self.temporal, self.namespace = temporal, namespace
        conditions = (query.strip(), _WITH_SYSTEM_WORKFLOWS if system_workflows else "")
        self._conditions = "".join(f" AND ({condition})" for condition in conditions if condition)

    def _closed_in(self, start: datetime, end: datetime) -> str:
        return f"CloseTime >= '{rfc3339(start)}' AND CloseTime < '{rfc3339(end)}'{self._conditions}"

    def running(self, token: bytes) -> AsyncIterator[tuple[list[CloseEvent], bytes]]:
        query = f"ExecutionStatus = 'Running'{self._conditions}"
        return self.temporal.list_runs(self.namespace, query, token)

    async def window(self, start: datetime, end: datetime) -> AsyncIterator[list[CloseEvent]]:
        async for page, _ in self.temporal.list_runs(self.namespace, self._closed_in(start, end)):
            yield page

    async def walk(
        self, start: datetime, until: datetime
    ) -> AsyncIterator[tuple[list[CloseEvent], datetime | None]]:
        """Pages from `start` to `until`, oldest window first.

        The last page of each window comes with the time up to which all is now listed.
        """
        end = until
        while start < until:
            query = self._closed_in(start, end)
            is_first = True
            async for page, token in self.temporal.list_runs(self.namespace, query):
                if is_first and token and end - start > _SECOND:
                    end_before, end = end, await self._narrowed(start, end)
                    if end < end_before:
                        break
                is_first = False
                yield page, None if token else end
            else:
                start, end = end, min(until, end + (end - start) * 2)

    async def _narrowed(self, start: datetime, end: datetime) -> datetime:
        """An end that leaves the window a bearable number of runs."""
        count = await self.temporal.count_runs(self.namespace, self._closed_in(start, end))
        if count <= RUNS_PER_WINDOW:
            return end
        retention = (await self.temporal.namespace(self.namespace)).retention
        # Hardly any run is older than retention, so halving from 1970 would waste calls.
        if retention and start + retention < (horizon := whole_second(now() - retention)) < end:
            return horizon
        return max(whole_second(start + (end - start) / 2), start + _SECOND)
