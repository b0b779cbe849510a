"""Listing one namespace's closed runs in half-open windows of close time."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta

from histvault.model.close_event import CloseEvent
from histvault.model.times import now, rfc3339, whole_second
from histvault.temporal.client import Temporal

# Temporal lists newest first, so this many runs is the step in which "oldest first" holds.
RUNS_PER_WINDOW = 20_000
END_OF_TIME = datetime(2200, 1, 1, tzinfo=UTC)
_SECOND = timedelta(seconds=1)
# Other divisions hold executions that are not workflows and have no history.
_SYSTEM_DIVISIONS = "('TemporalScheduler', 'TemporalBatcher')"
_WITH_SYSTEM_WORKFLOWS = (
    f"TemporalNamespaceDivision IS NULL OR TemporalNamespaceDivision IN {_SYSTEM_DIVISIONS}"
)


class Lister:
    """The lister of one namespace's runs in Temporal."""

    def __init__(
        self, temporal: Temporal, namespace: str, *, system_workflows: bool, query: str = ""
    ) -> None:
        self.temporal, self.namespace = temporal, namespace
        conditions = (query.strip(), _WITH_SYSTEM_WORKFLOWS if system_workflows else "")
        self._system_workflows = system_workflows
        self._conditions = "".join(f" AND ({condition})" for condition in conditions if condition)

    def _closed_in(self, start: datetime, end: datetime) -> str:
        return f"CloseTime >= '{rfc3339(start)}' AND CloseTime < '{rfc3339(end)}'{self._conditions}"

    def running(self, token: bytes) -> AsyncIterator[tuple[list[CloseEvent], bytes]]:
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
