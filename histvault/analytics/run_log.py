"""The run log: rows about runs, in a team's own SQL database.

End rows are made from the store's packs, each of which is ticked off once its rows are written.
So an outage of the database only delays them, and archiving never waits for it.
"""

import asyncio
import itertools
import time
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta

import msgspec

from histvault.analytics.run_log_table import RunLogTable, rows_of
from histvault.errors import BadInput, CatalogLost, Damaged, HistvaultError, NotFound
from histvault.model.close_event import CloseEvent
from histvault.model.record import WAITING_STATES, Record, State
from histvault.model.runs import Json
from histvault.model.times import now, parse_duration, rfc3339
from histvault.runtime.logs import log
from histvault.runtime.tasks import run_all
from histvault.settings import RunLogSettings
from histvault.storage import layout
from histvault.storage.metadata import known_namespaces
from histvault.storage.packs.format import Entry
from histvault.storage.packs.histories import with_histories
from histvault.storage.packs.indexing import Parsed, build_record
from histvault.storage.packs.listing import current_packs, list_packs
from histvault.storage.packs.pending import PendingWork
from histvault.storage.packs.reader import PackRef, read_envelope
from histvault.storage.repository import Repository
from histvault.storage.tombstones import decode_tombstone
from histvault.storage.upkeep.erasure import tombstone_bytes
from histvault.temporal.client import Temporal
from histvault.temporal.rpc import Refused, RunGone

_PAUSE_SECONDS = 2
# Recent days are looked at each time, and all days only this often.
_ROUNDS_PER_FULL_LISTING = 150
_RUNS_AT_ONCE = 200
_INDEX_DELAY = timedelta(seconds=30)


class _Filling(Json):
    """Ticks hold for one filling of the table. An emptied or new table starts the next."""

    number: int = 0
    has_rows: bool = False


class RunLog:
    """The writer of one run log."""

    def __init__(self, settings: RunLogSettings, repo: Repository) -> None:
        self._settings, self._repo = settings, repo
        self._table = RunLogTable(settings)
        self._every = parse_duration(settings.every) if settings.every else None
        if self._every is not None and self._every < timedelta(seconds=1):
            raise BadInput(f"The run log {settings.name!r} can write every second at most.")
        self._ticked_off: dict[str, set[str]] = {}
        shape = settings.schema, settings.table, settings.children, settings.activities
        self._metadata_name = f"run-log/{settings.name}/{shape}"
        self._erasures_name = f"{self._metadata_name}/erasures"

    def _rows(
        self, record: Record, parsed: Parsed | None, *, is_final: bool
    ) -> list[dict[str, object]]:
        if record.parent_workflow_id and not self._settings.children:
            return []
        events = parsed.events if parsed and self._settings.activities else None
        return rows_of(
            record,
            events,
            is_final=is_final,
            with_messages=self._repo.settings.index_failure_messages,
        )

    async def forget_erased_runs(self) -> int:
        """Delete the rows of newly erased runs. Returns the entry up to which that is final."""
        repo, done = self._repo, int(await self._repo.catalog.metadata(self._erasures_name) or 0)
        inventory = await repo.ledger.inventory()
        new = {name: seal for name, seal in inventory.tombstones.items() if seal.entry > done}
        for name in new:
            tombstone = decode_tombstone(name, await tombstone_bytes(repo, name))
            await asyncio.to_thread(
                self._table.delete, [each for runs in tombstone.runs for each in runs.digests]
            )
        # Until an erasure is finished, its records may still be read and give rows.
        unfinished = (seal.entry - 1 for seal in new.values() if not seal.finished)
        return min(unfinished, default=max((seal.entry for seal in new.values()), default=0))

    async def write_end_rows(self, prefixes: list[str] | None = None) -> None:
        await self._write_end_rows(prefixes)
        # Only the writer moves this on, since it may just have written rows that it read earlier.
        if done := await self.forget_erased_runs():
            await self._repo.catalog.set_metadata(self._erasures_name, b"%d" % done)

    async def _write_end_rows(self, prefixes: list[str] | None) -> None:
        if not self._settings.at_end:
            return
        catalog, by_day, filling = self._repo.catalog, defaultdict(list), await self._filling()
        stores = self._repo.stores_in_use
        for ref in (
            await current_packs(self._repo)
            if prefixes is None
            else [ref for prefix in prefixes for ref in await list_packs(stores, prefix)]
        ):
            by_day[layout.day_prefix_of(ref.name)].append(ref)
        for day, refs in by_day.items():
            name = f"{self._metadata_name}/{filling.number}/{day}"
            if name not in self._ticked_off:
                self._ticked_off[name] = msgspec.json.decode(
                    await catalog.metadata(name) or b"[]", type=set[str]
                )
            before = self._ticked_off[name]
            done = {ref.name for ref in refs if ref.name in before or await self._write_pack(ref)}
            if done != before:
                # Before the first tick, or the table could be emptied unnoticed.
                filling = filling if filling.has_rows else await self._filling()
                await catalog.set_metadata(name, msgspec.json.encode(done))
                self._ticked_off[name] = done

    async def _filling(self) -> _Filling:
        catalog = self._repo.catalog
        saved = msgspec.json.decode(
            await catalog.metadata(self._metadata_name) or b"{}", type=_Filling
        )
        has_rows = await asyncio.to_thread(self._table.has_end_rows)
        filling = _Filling(saved.number + (saved.has_rows and not has_rows), has_rows)
        if filling != saved:
            await catalog.set_metadata(self._metadata_name, msgspec.json.encode(filling))
        return filling

    async def _write_pack(self, ref: PackRef) -> bool:
        """Whether every run in the pack now has its rows, or needs none."""
        try:
            digests, is_done = (await read_envelope(ref)).digests, True
            for start in range(0, len(digests), _RUNS_AT_ONCE):
                wanted = digests[start : start + _RUNS_AT_ONCE]
                stored = [each.record for each in (await self._repo.catalog.get(wanted)).values()]
                is_done &= len(stored) == len(wanted) and not any(
                    r.state in WAITING_STATES for r in stored
                )
                await self._write_archived(
                    [record for record in stored if record.state is State.ARCHIVED]
                )
        except (NotFound, Damaged):
            return False
        return is_done

    async def _write_archived(self, records: list[Record]) -> None:
        rows = []
        if self._settings.activities:
            pending = PendingWork(self._repo)
            async for record, history in with_histories(self._repo, records):
                parsed = Parsed(history, outline_only=bool(record.archival.minimal))
                if parsed.events:
                    parsed.events.add_pending(await pending.of(record))
                rows += self._rows(record, parsed, is_final=True)
        else:
            rows = [row for record in records for row in self._rows(record, None, is_final=True)]
        await asyncio.to_thread(self._table.replace, rows)

    async def write_live_rows(self, temporal: Temporal, query: str, skip: set[str]) -> set[str]:
        """Rows of the runs that Temporal lists for the query. Returns their run ids."""
        query += "" if self._settings.children else " AND ParentWorkflowId IS NULL"
        listed, slots = set(), asyncio.Semaphore(8)

        async def rows_for(run: CloseEvent) -> list[dict[str, object]]:
            async with slots:
                with suppress(RunGone, Refused):
                    parsed = Parsed(await temporal.history(run.key))
                    entry = Entry(
                        workflow_id=run.workflow_id,
                        run_id=run.run_id,
                        close_time=now(),
                        archived_at=now(),
                    )
                    return self._rows(
                        build_record(self._repo, run.namespace, entry, parsed),
                        parsed,
                        is_final=False,
                    )
            return []

        for namespace in await known_namespaces(self._repo.catalog):
            async for page, _ in temporal.list_runs(namespace, query):
                made = await run_all(rows_for(run) for run in page if run.run_id not in skip)
                await asyncio.to_thread(self._table.replace, list(itertools.chain(*made)))
                listed |= {run.run_id for run in page}
        return listed

    async def keep_writing(self, temporal: Temporal) -> None:
        started_since, started = now() - _INDEX_DELAY, set[str]()
        refreshed_at, last_trouble, rounds = -float("inf"), "", 0
        while True:
            began = now()
            try:
                if self._every and time.monotonic() - refreshed_at >= self._every.total_seconds():
                    await self.write_live_rows(temporal, "ExecutionStatus = 'Running'", set())
                    refreshed_at = time.monotonic()
                if self._settings.at_start:
                    started = await self.write_live_rows(
                        temporal, f"StartTime >= '{rfc3339(started_since)}'", started
                    )
                    started_since = began - _INDEX_DELAY
                days = {began.date(), (began - timedelta(hours=1)).date()}
                recent = [
                    layout.Day(name, day).prefix
                    for name in await known_namespaces(self._repo.catalog)
                    for day in days
                ]
                await self.write_end_rows(recent if rounds % _ROUNDS_PER_FULL_LISTING else None)
                rounds, last_trouble = rounds + 1, ""
            except CatalogLost:
                raise
            except HistvaultError as error:
                if last_trouble != (last_trouble := str(error)):
                    log.warning(
                        "the run log is behind", name=self._settings.name, cause=last_trouble
                    )
            await asyncio.sleep(
                min(_PAUSE_SECONDS, self._every.total_seconds() if self._every else _PAUSE_SECONDS)
            )
