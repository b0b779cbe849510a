"""Reading the archive. Every interface is a thin layer over this class."""

import asyncio
import copy
import hashlib
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from histvault.errors import BadInput, Forbidden, NotFound
from histvault.filters import fields
from histvault.filters.names import Names
from histvault.filters.tree import all_of
from histvault.model.record import Record, State
from histvault.model.runs import RunKey
from histvault.retrieval.history_cache import HistoryCache
from histvault.retrieval.lookup import find_run, troubled_runs
from histvault.retrieval.results import Count, RunPage, grouped
from histvault.retrieval.searching import (
    Search,
    caveats,
    names_of,
    plan_search,
    read_cursor,
    write_cursor,
)
from histvault.retrieval.status import DayFigures, NamespaceStatus, read_recent_days, read_status
from histvault.runtime.requests import served_query
from histvault.settings import load_settings
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.metadata import KnownNamespace, known_namespaces, load_namespaces
from histvault.storage.opening import open_repository
from histvault.storage.repository import Repository

# What parses histories is imported when first needed, so that searching starts quickly.
if TYPE_CHECKING:
    from temporalio.api.history.v1 import HistoryEvent
    from temporalio.client import WorkflowHistory

    from histvault.enrich.events import Events
    from histvault.enrich.proto_json import ShowPayload
    from histvault.enrich.rendering import RunPayloads
    from histvault.enrich.steps import Step
    from histvault.retrieval.codec import Codec
    from histvault.retrieval.dumping import Dumped
    from histvault.retrieval.explaining import Explanation
    from histvault.retrieval.grep import Grep
    from histvault.retrieval.history import StoredHistory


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


class Archive:
    """The runs in an archive. docs/python.md shows its use."""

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

    async def _allowed(self, action: str, search: Search | str, **what: Any) -> Search:
        search = Search(search) if isinstance(search, str) else search
        namespaces = self.narrow(action, search.namespaces, query=search.query, **what)
        await self.repo.require_complete_catalog()
        return search._replace(namespaces=namespaces)

    async def search(
        self,
        search: Search | str = "",
        limit: int = 100,
        cursor: str | None = None,
        *,
        any_state: bool = False,
    ) -> RunPage:
        """One page of records, newest first unless the filter has ORDER BY."""
        if not 1 <= limit <= PAGE_SIZE:
            raise BadInput(f"A page holds 1 to {PAGE_SIZE} runs.")
        allowed = await self._allowed("search", search)
        plan = await plan_search(self.repo, allowed, any_state=any_state)
        if plan.group_by:
            raise BadInput("GROUP BY is for counting.")
        after = read_cursor(plan, cursor) if cursor else None
        async with served_query():
            records, after = await self.repo.catalog.search(plan.where, plan.order, limit, after)
            notes = [] if cursor else await caveats(self.repo, allowed)
        return RunPage(records, write_cursor(plan, after) if after else None, notes)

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

    async def count(self, search: Search | str = "", *, any_state: bool = False) -> Count:
        catalog = self.repo.catalog
        allowed = await self._allowed("count", search)
        plan = await plan_search(self.repo, allowed, any_state=any_state)
        async with served_query():
            total, notes = await catalog.count(plan.where), await caveats(self.repo, allowed)
            if not plan.group_by:
                return Count(total, notes=notes)
            tallies = await catalog.tally(plan.where, list(plan.group_by.values()))
        return grouped(total, plan.group_by, tallies, notes)

    async def caveats(self, search: Search | str = "") -> list[str]:
        """Sentences about runs that a filter cannot judge."""
        return await caveats(self.repo, await self._allowed("count", search))

    async def grep(
        self,
        text: str,
        search: Search | str = "",
        *,
        ignore_case: bool = False,
        word: bool = False,
        regex: bool = False,
        decode: bool = False,
    ) -> "Grep":
        """A search inside payloads and failures. Read its `hits()`, or one `page()`."""
        from histvault.enrich.matching import Pattern
        from histvault.retrieval.grep import Grep

        pattern = Pattern(text, ignore_case=ignore_case, word=word, regex=regex)
        # The text is part of a payload, which no log may hold.
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        allowed = await self._allowed("grep", search, textSha256=digest, decode=decode)
        return Grep(self.repo, pattern, allowed, self.codec() if decode else None)

    async def chosen(
        self, runs: Search | str | Collection[RunKey], limit: int | None = None
    ) -> AsyncIterator[list[Record]]:
        """Pages of the archived runs that match a search, or that are listed."""
        from histvault.retrieval.choosing import listed_pages

        if isinstance(runs, Search | str):
            search = Search(runs) if isinstance(runs, str) else runs
            pages = self.pages(search._replace(also=all_of(search.also, fields.IS_ARCHIVED)), limit)
        else:
            self.narrow("search", sorted({key.namespace for key in runs}))
            pages = listed_pages(self.repo, list(runs)[:limit])
        async for page in pages:
            yield page

    async def dump(
        self,
        folder: str | Path,
        runs: Search | str | Collection[RunKey] = "",
        *,
        limit: int | None = None,
        one_per_path: bool = False,
        family: bool = False,
        decode: bool = False,
        advance: Callable[[int], None] = lambda _: None,
    ) -> "Dumped":
        """Write one history JSON for each run, and a manifest, into a new or empty folder."""
        from histvault.retrieval.dumping import Dump

        dump = Dump(self.repo, Path(folder), self.codec() if decode else None, advance)
        pages = self.chosen(runs, limit)
        if family:
            pages = self.chosen(await dump.whole_cases(pages, self.narrow("dump", None)))
        return await dump.write(pages, one_per_path=one_per_path)

    async def describe(self, namespace: str, workflow_id: str, run_id: str | None = None) -> Record:
        """A run's record in any state but ERASED. No run id means the latest archived run."""
        self.narrow("describe", [namespace], workflowId=workflow_id, runId=run_id)
        return await find_run(self.repo, namespace, workflow_id, run_id)

    async def caveats_on(self, record: Record) -> list[str]:
        """What a reader of this run should know: that it is incomplete, or not the latest."""
        from histvault.retrieval.caveats import caveats_on

        return await caveats_on(self.repo, record)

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

    async def open_history(
        self, namespace: str, workflow_id: str, run_id: str | None = None, *, decoded: bool = False
    ) -> "tuple[Record, StoredHistory]":
        """The record and the exact bytes that Temporal sent, with their checksum checked."""
        action = "decoded history" if decoded else "history"
        self.narrow(action, [namespace], workflowId=workflow_id, runId=run_id)
        record = await find_run(self.repo, namespace, workflow_id, run_id)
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

    async def parsed(self, record: Record) -> "Events":
        """Its events, with what Temporal knew of the activities that its end cut short."""
        from histvault.storage.packs.pending import PendingWork

        stored = await self.stored_history(record)
        events = await stored.compute(stored.parsed)
        events.add_pending(await PendingWork(self.repo).of(record))
        return events

    async def payloads(
        self,
        namespace: str,
        workflow_id: str,
        run_id: str | None = None,
        *,
        decode: bool = False,
        show: "ShowPayload | None" = None,
    ) -> "RunPayloads":
        """A run's input, result, memo and summary. By default each is a `msgspec.Raw` of JSON."""
        from histvault.enrich.rendering import events_with_payloads, payload_value, payloads_of

        _, stored = await self.open_history(namespace, workflow_id, run_id, decoded=decode)
        events = await stored.compute(stored.parsed)
        if decode:
            await self.codec().decode(namespace, events_with_payloads(events))
        return payloads_of(events, show or payload_value)

    async def steps(
        self,
        namespace: str,
        workflow_id: str,
        run_id: str | None = None,
        *,
        decode: bool = False,
        show: "ShowPayload | None" = None,
    ) -> "list[Step]":
        """A run's activities, children, timers, signals and updates. `show` adds their payloads."""
        from histvault.enrich.steps import steps_of

        record, _ = await self.open_history(namespace, workflow_id, run_id, decoded=decode)
        events = await self.parsed(record)
        if decode:
            await self.codec().decode(namespace, events.all)
        return await asyncio.to_thread(steps_of, events, show)

    async def explain(
        self, namespace: str, workflow_id: str, run_id: str | None = None, *, decode: bool = False
    ) -> "Explanation":
        from histvault.retrieval.explaining import Explainer

        self.narrow("explain", [namespace], workflowId=workflow_id, runId=run_id, decode=decode)
        record = await find_run(self.repo, namespace, workflow_id, run_id)
        return await Explainer(self, self.codec() if decode else None).explain(record)

    async def names(self, namespaces: Collection[str] | None = None) -> Names:
        """What filters can name."""
        return await names_of(self.repo, self.narrow("fields", namespaces))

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
        """The latest runs whose archiving met an error, the lost ones first."""
        allowed = await self._allowed("status", Search(namespaces=namespaces))
        return await troubled_runs(self.repo, allowed.namespaces, limit)
