"""Asking Temporal about the runs of an erasure that the archive cannot judge by itself."""

from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime

from histvault.model.close_event import CloseEvent, hints_of
from histvault.model.record import Archival, Record, State
from histvault.model.runs import RunKey
from histvault.producers.listing import Lister
from histvault.retrieval.erasure_plan import Selection
from histvault.runtime.tasks import read_ahead
from histvault.storage.metadata import load_checkpoints
from histvault.storage.namespaces import admit_by_name
from histvault.storage.repository import Repository
from histvault.temporal.client import Temporal
from histvault.temporal.rpc import Refused, RunGone

_DESCRIBES_AT_ONCE = 16


class ErasureCheck:
    """The questions to Temporal for one erasure. Each may raise NamespaceError."""

    def __init__(self, repo: Repository, temporal: Temporal, selection: Selection) -> None:
        self._repo, self._temporal, self._selection = repo, temporal, selection

    async def _describe(self, key: RunKey) -> CloseEvent | None:
        await admit_by_name(self._repo, self._temporal, key.namespace)
        with suppress(RunGone):
            return await self._temporal.describe(key)
        return None

    async def still_there(self, keys: Collection[RunKey]) -> RunKey | None:
        """The first of these runs that Temporal has."""
        async for key, found in read_ahead(keys, self._describe, _DESCRIBES_AT_ONCE):
            if found:
                return key
        return None

    async def is_open(self, namespace: str, workflow_id: str) -> bool:
        latest = await self._describe(RunKey(namespace, workflow_id, ""))
        return latest is not None and latest.status is None

    async def judge(
        self,
        namespace: str,
        query: str,
        start: datetime,
        end: datetime,
        wanted: Callable[[RunKey], bool],
    ) -> None:
        """Add the closed runs that Temporal finds for the filter, and that are not archived yet."""
        repo, selection = self._repo, self._selection
        await admit_by_name(repo, self._temporal, namespace)
        try:
            found = await self._unarchived(namespace, query, start, end, wanted)
        except Refused:
            # The filter has names that only histvault knows, so whatever is unscanned may match.
            checkpoint = (await load_checkpoints(repo.catalog, [namespace]))[namespace]
            since = start if checkpoint.is_in_the_future else max(start, checkpoint.settled_until)
            unscanned = await self._unarchived(namespace, "", since, end, wanted)
            selection.unjudged.update(run.key for run, is_recorded in unscanned if not is_recorded)
            return
        stored = await repo.catalog.get(
            [key.digest for key in selection.unjudged if key.namespace == namespace]
        )
        selection.unjudged -= {
            each.record.key for each in stored.values() if each.record.state is not State.ARCHIVED
        }
        for run, _ in found:
            if run.key not in selection.plan.runs:
                selection.add(
                    repo,
                    Record(**run.key._asdict(), **hints_of(run), archival=Archival(State.PENDING)),
                )

    async def _unarchived(
        self,
        namespace: str,
        query: str,
        start: datetime,
        end: datetime,
        wanted: Callable[[RunKey], bool],
    ) -> list[tuple[CloseEvent, bool]]:
        """Each with whether it has a record."""
        system_workflows, found = self._repo.settings.system_workflows, []
        async for page, _ in Lister(
            self._temporal, namespace, system_workflows=system_workflows, query=query
        ).walk(start, end):
            stored = await self._repo.catalog.get([run.key.digest for run in page])
            for run in page:
                known = stored.get(run.key.digest)
                if wanted(run.key) and not (
                    known and known.record.state in (State.ARCHIVED, State.ERASED)
                ):
                    found.append((run, known is not None))
        return found
