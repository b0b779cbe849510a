"""Reading the archive. Every interface is a thin layer over this class."""

import copy
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from histvault.errors import BadInput, Forbidden, NotFound
from histvault.filters import fields
from histvault.filters.names import Names
from histvault.filters.tree import Exists, all_of, is_in
from histvault.model.record import Record, State
from histvault.model.runs import Json, RunKey, canonical_run_id
from histvault.retrieval.history_cache import HistoryCache
from histvault.retrieval.searching import Search, plan_search, read_cursor, write_cursor
from histvault.retrieval.status import DayFigures, NamespaceStatus, read_recent_days, read_status
from histvault.settings import load_settings
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.metadata import KnownNamespace, known_namespaces, load_namespaces, names_in
from histvault.storage.opening import open_repository
from histvault.storage.repository import Repository

# What parses histories is imported when first needed, so that searching starts quickly.
if TYPE_CHECKING:
    from temporalio.api.history.v1 import HistoryEvent
    from temporalio.client import WorkflowHistory

    from histvault.retrieval.codec import Codec
    from histvault.retrieval.explaining import Explanation
    from histvault.retrieval.history import StoredHistory

MAX_GROUPS = 10_000


class Authorizer:
    """The judge of what a reader may see. This one lets whoever can open the store see all."""

    # What to show a codec server on the reader's behalf, if not the configured credential.
    authorization: str | None = None

    def narrow(
        self,
        action: str,
        namespaces: Collection[str] | None,
        *,
        barred: Collection[str] = (),
        **what: Any,
    ) -> Collection[str] | None:
        """The namespaces to read for a request that names these, or none. Raises Forbidden.

        A permission that names one of the barred namespaces does not count.
        """
        return namespaces


class RunPage(msgspec.Struct, rename="camel"):
    """One page of a search's records."""

    runs: list[Record]
    next_cursor: str | None


class Group(Json):
    """One group of a count, with the values that its runs share."""

    values: dict[str, Any]
    count: int


class Count(Json):
    """The number of runs that match a filter."""

    count: int
    # With GROUP BY, the largest first. A run counts once for each item of a list.
    groups: list[Group] | None = None
    truncated: bool = False


class Archive:
    """The runs in an archive. docs/commands.md shows its use."""

    def __init__(self, repo: Repository, *, confined: bool = False) -> None:
        """A confined one reads only the namespaces that its settings name, if they name any."""
        self.repo, self.authorizer, settings = repo, Authorizer(), repo.settings
        named = settings.namespaces if confined and not settings.all_namespaces else ()
        self._within = set(map(settings.archive_name, named))
        self._histories = HistoryCache(repo)

    @classmethod
    @asynccontextmanager
    async def open(cls, config: str | Path | None = None, **settings: Any) -> AsyncIterator[Self]:
        """With the settings of the command line; keywords take the place of flags."""
        as_text = {k: str(v) if isinstance(v, Path) else v for k, v in settings.items()}
        async with open_repository(load_settings(config, **as_text)) as repo:
            yield cls(repo, confined=True)

    def seen_by(self, authorizer: Authorizer) -> Self:
        view = copy.copy(self)
        view.authorizer = authorizer
        return view

    def narrow(
        self, action: str, namespaces: Collection[str] | None, **what: Any
    ) -> Collection[str] | None:
        # Where another namespace has taken a name, permissions for that name are its tenant's.
        barred = [
            name for name, state in self.repo.summary.namespaces.items() if state.successor_id
        ]
        allowed = self.authorizer.narrow(action, namespaces, barred=barred, **what)
        if not self._within:
            return allowed
        for name in (name for name in namespaces or () if name not in self._within):
            raise Forbidden(f"The setting `namespaces` leaves out {name!r}.")
        return sorted(self._within if allowed is None else self._within.intersection(allowed))

    def linked_namespace(self, own: str, named: str) -> str:
        return self.repo.summary.linked_namespace(own, named)

    async def _allowed(self, action: str, search: Search | str) -> Search:
        search = Search(search) if isinstance(search, str) else search
        namespaces = self.narrow(action, search.namespaces, query=search.query)
        await self.repo.require_complete_catalog()
        return search._replace(namespaces=namespaces)

    async def search(
        self, search: Search | str = "", limit: int = 100, cursor: str | None = None
    ) -> RunPage:
        """One page of records, newest first unless the filter has ORDER BY."""
        if not 1 <= limit <= PAGE_SIZE:
            raise BadInput(f"A page holds 1 to {PAGE_SIZE} runs.")
        plan = await plan_search(self.repo, await self._allowed("search", search))
        if plan.group_by:
            raise BadInput("GROUP BY is for counting.")
        after = read_cursor(plan, cursor) if cursor else None
        records, after = await self.repo.catalog.search(plan.where, plan.order, limit, after)
        return RunPage(records, write_cursor(plan, after) if after else None)

    async def pages(
        self, search: Search | str = "", limit: int | None = None
    ) -> AsyncIterator[list[Record]]:
        cursor = None
        while limit is None or limit > 0:
            page = await self.search(search, min(limit or PAGE_SIZE, PAGE_SIZE), cursor)
            yield page.runs
            limit = limit and limit - len(page.runs)
            if not (cursor := page.next_cursor):
                return

    async def runs(
        self, search: Search | str = "", limit: int | None = None
    ) -> AsyncIterator[Record]:
        async for page in self.pages(search, limit):
            for record in page:
                yield record

    async def count(self, search: Search | str = "") -> Count:
        catalog = self.repo.catalog
        plan = await plan_search(self.repo, await self._allowed("count", search))
        total = await catalog.count(plan.where)
        if not plan.group_by:
            return Count(total)
        tallies = await catalog.tally(plan.where, list(plan.group_by.values()))
        # A record leaves out its own flags when they are false.
        unset = [
            False if f.type == "Bool" and not f.is_attribute else None
            for f in plan.group_by.values()
        ]
        counts = Counter[tuple[Any, ...]]()
        for group, runs, _ in tallies:
            counts[
                tuple(u if value is None else value for value, u in zip(group, unset, strict=True))
            ] += runs
        largest = sorted(counts.items(), key=lambda each: (-each[1], repr(each[0])))[:MAX_GROUPS]
        groups = [
            Group(dict(zip(plan.group_by, group, strict=True)), runs) for group, runs in largest
        ]
        return Count(total, groups, truncated=len(counts) > MAX_GROUPS)

    async def describe(self, namespace: str, workflow_id: str, run_id: str | None = None) -> Record:
        """A run's record in any state but ERASED. No run id means the latest archived run."""
        self.narrow("describe", [namespace], workflowId=workflow_id, runId=run_id)
        return await self._find(namespace, workflow_id, run_id)

    async def holds_on(self, record: Record) -> list[str]:
        """The names of the legal holds that keep a run, which `describe` has given."""
        holds = self.repo.summary.holds
        if not (
            names := [name for name, seal in holds.items() if seal.applies_to(record.namespace)]
        ):
            return []
        from histvault.storage.holds import HoldCheck, UnreadableHold

        try:
            return list((await HoldCheck(self.repo).holds_on([record.key])).get(record.key, ()))
        except UnreadableHold:
            return names

    async def _find(self, namespace: str, workflow_id: str, run_id: str | None) -> Record:
        catalog = self.repo.catalog
        if run_id:
            key = RunKey(namespace, workflow_id, canonical_run_id(run_id))
            stored = next(iter((await catalog.get([key.digest])).values()), None)
            if stored and stored.record.state is State.ERASED:
                raise NotFound(f"The {key} was erased.")
            if stored:
                return stored.record
            await self.repo.require_complete_catalog()
            raise NotFound(f"The archive has no {key}.")
        await self.repo.require_complete_catalog()
        of_workflow = all_of(
            is_in(fields.NAMESPACE, namespace), is_in(fields.WORKFLOW_ID, workflow_id)
        )
        for where in (
            all_of(fields.IS_ARCHIVED, of_workflow),
            all_of(fields.IS_NOT_ERASED, of_workflow),
        ):
            if records := (await catalog.search(where, fields.NEWEST_FIRST, 1)).records:
                return records[0]
        raise NotFound(f"The archive has no run of {workflow_id!r} in namespace {namespace!r}.")

    async def open_history(
        self, namespace: str, workflow_id: str, run_id: str | None = None, *, decoded: bool = False
    ) -> "tuple[Record, StoredHistory]":
        """The record and the exact bytes that Temporal sent, with their checksum checked."""
        action = "decoded history" if decoded else "history"
        self.narrow(action, [namespace], workflowId=workflow_id, runId=run_id)
        record = await self._find(namespace, workflow_id, run_id)
        return record, await self.stored_history(record)

    async def stored_history(self, record: Record) -> "StoredHistory":
        if record.state is not State.ARCHIVED:
            cause = f" {record.archival.error}" if record.archival.error else ""
            raise NotFound(f"The {record.key} is {record.state}, not archived.{cause}")
        return await self._histories.get(record)

    def codec(self) -> "Codec":
        from histvault.retrieval.codec import Codec

        settings, own = self.repo.settings, self.authorizer.authorization
        return Codec(settings.codec_endpoint, settings.codec_auth if own is None else own)

    async def events(
        self,
        record: Record,
        history: "StoredHistory",
        positions: Sequence[int],
        *,
        decode: bool = False,
    ) -> "AsyncIterator[list[HistoryEvent]]":
        """In chunks that are small enough to handle between other requests."""
        codec = self.codec() if decode else None
        for chunk in history.chunks(positions, events=200, size=2 * 1024 * 1024):
            events = list(history.events(chunk))
            if codec:
                await codec.decode(record.namespace, events)
            yield events

    async def history(
        self, namespace: str, workflow_id: str, run_id: str | None = None, *, decode: bool = False
    ) -> "WorkflowHistory":
        """Ready for the SDK's Replayer."""
        from temporalio.client import WorkflowHistory

        record, stored = await self.open_history(namespace, workflow_id, run_id, decoded=decode)
        events = stored.parsed().all
        if decode:
            await self.codec().decode(namespace, events)
        return WorkflowHistory(record.workflow_id, events)

    async def explain(
        self, namespace: str, workflow_id: str, run_id: str | None = None, *, decode: bool = False
    ) -> "Explanation":
        from histvault.retrieval.explaining import Explainer

        self.narrow("explain", [namespace], workflowId=workflow_id, runId=run_id, decode=decode)
        record = await self._find(namespace, workflow_id, run_id)
        return await Explainer(self, self.codec() if decode else None).explain(record)

    async def names(self, namespaces: Collection[str] | None = None) -> Names:
        """What filters can name."""
        return await names_in(self.repo.catalog, self.narrow("fields", namespaces))

    async def namespaces(self, names: Collection[str] | None = None) -> dict[str, KnownNamespace]:
        """Those that were scanned or have runs, with what is known of each."""
        catalog, allowed = self.repo.catalog, self.narrow("namespaces", names)
        found = set(await known_namespaces(catalog))
        if allowed is None or not found.issuperset(allowed):
            within = all_of(fields.IS_ARCHIVED, fields.in_namespaces(allowed))
            found |= {tally.group[0] for tally in await catalog.tally(within, [fields.NAMESPACE])}
        chosen = sorted(found if allowed is None else found.intersection(allowed))
        return await load_namespaces(catalog, chosen)

    async def status(self, namespaces: Collection[str] | None = None) -> list[NamespaceStatus]:
        allowed = await self._allowed("status", Search(namespaces=namespaces))
        return await read_status(self.repo, allowed.namespaces)

    async def recent_days(self, count: int) -> list[DayFigures]:
        return await read_recent_days(
            self.repo, (await self._allowed("status", "")).namespaces, count
        )

    async def troubled_runs(self, namespaces: Collection[str] | None, limit: int) -> list[Record]:
        """The latest runs whose archiving met an error."""
        unfinished = is_in(fields.STATE, State.PENDING, State.FAILED, State.RETRY_EXHAUSTED)
        allowed = await self._allowed("status", Search(namespaces=namespaces))
        where = all_of(unfinished, Exists(fields.ERROR), fields.in_namespaces(allowed.namespaces))
        return (await self.repo.catalog.search(where, fields.NEWEST_FIRST, limit)).records
