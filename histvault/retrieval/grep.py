"""Searching inside payloads and failures."""

import asyncio
import base64
import hashlib
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from datetime import date, datetime
from typing import Annotated, NamedTuple

import msgspec

from histvault.enrich.events import type_name
from histvault.enrich.matching import Pattern
from histvault.enrich.payloads import has_encoded_payloads
from histvault.errors import BadInput, HistvaultError
from histvault.filters import fields
from histvault.filters.tree import And, Or, all_of, is_in
from histvault.model.record import Record
from histvault.model.runs import Json
from histvault.model.times import parse_time_or_age
from histvault.retrieval.candidates import BYTES_AHEAD, Candidate, PackRoute, Place, by_records
from histvault.retrieval.codec import Codec
from histvault.retrieval.history import StoredHistory, Unparsable
from histvault.retrieval.searching import Search, caveats, plan_search
from histvault.runtime.requests import reserve_history, served_query
from histvault.runtime.tasks import cancel_all
from histvault.storage.repository import Repository

MAX_HITS_PER_PAGE = 1000
PAGE_SECONDS = 10.0
# Following a record costs about as much as passing this many runs in their packs.
_COST_OF_A_RECORD = 25
_EVENTS_AT_ONCE, _BYTES_AT_ONCE = 200, 2 * 1024 * 1024
_PROBLEMS_TOLD = 10
_PAST_EVERY_EVENT = 2**62
_ENCODED, _EXTERNAL = fields.FIELDS["payloadsEncoded"], fields.FIELDS["payloadsExternal"]


class Hit(Json):
    """An event that holds the text, with the first place where it does."""

    namespace: str
    workflow_id: str
    run_id: str
    event_id: int
    event_type: str
    workflow_type: str | None
    close_time: datetime | None
    field: str
    match: str
    # The match with the text around it. It begins `offset` characters in.
    context: str
    offset: int


class HitPage(msgspec.Struct, rename="camel"):
    """One page of hits. With a cursor the search is not over, even if the page is empty."""

    hits: list[Hit]
    next_cursor: str | None
    # For this page.
    searched_runs: int
    # Of the whole search: runs whose encoded payloads are not searched.
    encoded_runs: int
    # For this page: runs whose history is damaged or out of reach.
    unreadable_runs: int
    notes: list[str]


class _Cursor(NamedTuple):
    fingerprint: str
    is_by_packs: bool
    place: tuple[Annotated[int, msgspec.Meta(ge=-(253 * 10**15), le=62 * 10**15)], str, int]
    event_id: int


class Grep:
    """One search inside payloads. Its figures are complete once its hits have been read."""

    def __init__(
        self, repo: Repository, pattern: Pattern, search: Search, codec: Codec | None
    ) -> None:
        self._repo, self._pattern, self._search, self._codec = repo, pattern, search, codec
        self.searched_runs = self.encoded_runs = self.unreadable_runs = self._external_runs = 0
        self._problems: list[str] = []
        asked = pattern.compiled.pattern, pattern.compiled.flags, search.query, bool(codec)
        self._fingerprint = hashlib.sha256(repr(asked).encode()).hexdigest()[:8]

    @property
    def notes(self) -> list[str]:
        """In words, what the search could not look at."""
        notes = []
        if count := self.encoded_runs:
            notes.append(
                f"{count:,} {'run has' if count == 1 else 'runs have'} encoded payloads, which "
                "could not be searched. Decoding needs the codec server."
            )
        if count := self._external_runs:
            notes.append(
                f"{count:,} {'run has' if count == 1 else 'runs have'} payloads in external "
                "storage, which could not be searched."
            )
        if count := self.unreadable_runs:
            notes.append(f"{count:,} run{'s' * (count != 1)} could not be read, so may match too.")
        return notes + self._problems

    async def hits(self, advance: Callable[[int], None] = lambda _: None) -> AsyncGenerator[Hit]:
        """All of them, the newest day first. `advance` is told of the runs that are passed."""
        told = 0
        async with aclosing(self._steps(None)) as steps:
            async for hit, _ in steps:
                if hit:
                    yield hit
                elif self.searched_runs > told:
                    advance(self.searched_runs - told)
                    told = self.searched_runs

    async def page(
        self, limit: int = 100, cursor: str | None = None, seconds: float = PAGE_SECONDS
    ) -> HitPage:
        """Up to `limit` hits, or those that are found in about so many seconds."""
        if not 1 <= limit <= MAX_HITS_PER_PAGE:
            raise BadInput(f"A page holds 1 to {MAX_HITS_PER_PAGE} hits.")
        start = reached = self._read_cursor(cursor) if cursor else None
        await reserve_history(BYTES_AHEAD)
        hits: list[Hit] = []
        deadline = time.monotonic() + seconds
        async with aclosing(self._steps(start)) as steps:
            async for hit, position in steps:
                if hit and len(hits) == limit:
                    break
                hits += [hit] if hit else []
                reached = position
                if time.monotonic() > deadline and reached != start:
                    break
            else:
                reached = None
        async with served_query():
            notes = self.notes + await caveats(self._repo, self._search)
        encoded = reached and base64.urlsafe_b64encode(msgspec.json.encode(reached))
        return HitPage(
            hits,
            encoded.decode().rstrip("=") if encoded else None,
            self.searched_runs,
            self.encoded_runs,
            self.unreadable_runs,
            notes,
        )

    def _read_cursor(self, text: str) -> _Cursor:
        try:
            cursor = msgspec.json.decode(base64.urlsafe_b64decode(text + "=="), type=_Cursor)
        except (ValueError, msgspec.DecodeError):
            cursor = None
        if not cursor or cursor.fingerprint != self._fingerprint:
            raise BadInput("The cursor does not belong to this search. Start again without it.")
        return cursor

    async def _steps(self, start: _Cursor | None) -> AsyncGenerator[tuple[Hit | None, _Cursor]]:
        """Each hit, and between them None, with the cursor that continues after it."""
        repo, search = self._repo, self._search
        plan = await plan_search(repo, search)
        if plan.group_by or plan.order != fields.NEWEST_FIRST:
            raise BadInput("A search inside payloads takes no ORDER BY or GROUP BY.")
        where = all_of(fields.IS_ARCHIVED, plan.where)
        is_by_packs = start.is_by_packs if start else await self._are_packs_quicker(where)
        candidates = self._route(where, is_by_packs, start.place if start else None)
        counting = asyncio.ensure_future(self._count_unsearchable(where))
        try:
            async for place, passed, record, history in candidates:
                at = _Cursor(self._fingerprint, is_by_packs, place, _PAST_EVERY_EVENT)
                self.searched_runs += passed
                after = start.event_id if start and place == start.place else 0
                if record and after != _PAST_EVERY_EVENT:
                    async for hit in self._hits_in(record, history, after):
                        await counting
                        yield hit, at._replace(event_id=hit.event_id)
                if counting.done():
                    counting.result()
                    yield None, at
            await counting
        finally:
            await candidates.aclose()
            await cancel_all([counting])

    async def _count_unsearchable(self, where: And) -> None:
        """In one pass over the catalog, since most archives have neither kind."""
        kinds = [_EXTERNAL] if self._codec else [_EXTERNAL, _ENCODED]
        either = Or(tuple(is_in(kind, True) for kind in kinds))
        async with served_query():
            tallies = await self._repo.catalog.tally(all_of(where, either), kinds)
        self._external_runs = sum(runs for group, runs, _ in tallies if group[0])
        self.encoded_runs = sum(runs for group, runs, _ in tallies if any(group[1:]))

    @property
    def _has_conditions(self) -> bool:
        return bool(self._search.query.strip()) or self._search.also not in (None, And(()))

    async def _are_packs_quicker(self, where: And) -> bool:
        if self._codec or not self._has_conditions:
            return not self._codec
        around = await plan_search(self._repo, self._search._replace(query="", also=None))
        count = self._repo.catalog.count
        async with served_query():
            return await count(where) * _COST_OF_A_RECORD > await count(around.where)

    def _route(
        self, where: And, is_by_packs: bool, start: Place | None
    ) -> AsyncGenerator[Candidate]:
        if self._codec or not is_by_packs:
            return by_records(self._repo, where, start)
        since, until = self._search.since, self._search.until
        is_narrowed = bool(self._has_conditions or since or until)
        return PackRoute(self._repo, where, is_narrowed, self._pattern.may_be_in).candidates(
            self._search.namespaces,
            parse_time_or_age(since).date() if since else date.min,
            parse_time_or_age(until).date() if until else date.max,
            start,
        )

    async def _hits_in(
        self, record: Record, data: bytes | HistvaultError, after: int
    ) -> AsyncGenerator[Hit]:
        if isinstance(data, HistvaultError):
            self._note_unreadable(str(data))
            return
        pattern, history = self._pattern, StoredHistory(data)
        codec = self._codec if self._codec and has_encoded_payloads(data) else None
        if not (codec or pattern.may_be_in(data)):
            return
        try:
            positions = history.select(after and after + 1)
            for chunk in history.chunks(positions, _EVENTS_AT_ONCE, _BYTES_AT_ONCE):
                chosen = [at for at in chunk if codec or pattern.may_be_in(history.encoded([at]))]
                events = list(history.events(chosen))
                if codec:
                    await codec.decode(record.namespace, events)
                for event in events:
                    if found := pattern.first_in(event):
                        yield Hit(
                            *record.key,
                            event.event_id,
                            type_name(event.event_type),
                            record.workflow_type,
                            record.close_time,
                            found.field,
                            found.text,
                            found.before + found.text + found.after,
                            len(found.before),
                        )
                await asyncio.sleep(0)
        except Unparsable as error:
            self._note_unreadable(f"Cannot search the {record.key}. {error}")

    def _note_unreadable(self, problem: str) -> None:
        self.unreadable_runs += 1
        if len(self._problems) < _PROBLEMS_TOLD:
            self._problems.append(problem)
