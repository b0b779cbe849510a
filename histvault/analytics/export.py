"""Keeping a folder or bucket of Parquet tables in step with the archive.

A day's files are numbered parts. Those after the first that changes are deleted before it is
replaced, so no reader, and no crash, ever sees a run twice.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import IO, Literal

from histvault.analytics.manifest import (
    Folder,
    ManifestStore,
    Part,
    Source,
    file_names,
    folder_of,
    intact_parts,
)
from histvault.analytics.parquet import write_tables
from histvault.analytics.schemas import SCHEMAS
from histvault.filters import fields
from histvault.filters.tree import Compare, Filter, all_of
from histvault.model.times import MILLISECOND, now
from histvault.retrieval.codec import Codec
from histvault.storage import layout
from histvault.storage.layout import Day
from histvault.storage.lease import holding_lease
from histvault.storage.packs.listing import packs_of
from histvault.storage.repository import Repository
from histvault.storage.stores import Store

_SAVE_EVERY_SECONDS = 5
_LEASE = "_histvault.lock"


@dataclass
class Exported:
    """What one export wrote and removed."""

    runs: int = 0
    events: int = 0
    days_written: int = 0
    days_removed: int = 0


class Export:
    """One pass that brings a target's Parquet tables up to date."""

    def __init__(
        self,
        repo: Repository,
        target: Store,
        *,
        payloads: bool = False,
        codec: Codec | None = None,
        progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._repo, self._target, self._progress = repo, target, progress
        self._payloads, self._codec = payloads, codec
        self._manifests = ManifestStore(repo, target, payloads, decoded=bool(codec))
        self._done = Exported()
        self._saved_at = -float("inf")

    async def run_in_turn(
        self, namespaces: Collection[str] | None = None, *, full: bool = False
    ) -> Exported:
        """For a target to which another export may be writing."""
        await self._target.create()
        if not full and (await self._manifests.state(namespaces)).is_current:
            return self._done
        return await holding_lease(self._target, _LEASE, lambda: self.run(namespaces, full=full))

    async def run(
        self, namespaces: Collection[str] | None = None, *, full: bool = False
    ) -> Exported:
        manifests, catalog = self._manifests, self._repo.catalog
        await self._target.create()
        self._manifest, token, is_current = await manifests.state(namespaces)
        if is_current and not full:
            return self._done
        await catalog.refresh()
        self._manifest.fingerprint = ""
        folders = await self._written_folders(namespaces, full)
        listings = await self._listings(namespaces)
        where = all_of(fields.IS_ARCHIVED, fields.in_namespaces(namespaces))
        first_day = await self._first_changed_day(where, folders, listings)
        sources = await self._sources(all_of(where, _closed(">=", first_day)))
        for name in folders.keys() - {day.table_folder for day in sources}:
            if layout.date_of_table_folder(name) >= first_day:
                self._done.days_removed += bool(self._files[name])
                await self._delete(self._files[name])
                self._manifest.folders.pop(name, None)
        for day in sorted(sources):
            folder = self._manifest.folders.setdefault(day.table_folder, Folder())
            while sources.get(day) and not await self._update(day, folder, sources[day]):
                sources[day] = await self._sources_of(day)
            if not sources[day]:
                await self._delete(self._files[day.table_folder])
                folder.parts = []
            folder.listing = listings.get(day.table_folder, "")
        # Of what this pass left, so that any change by another is noticed next time.
        self._manifest.fingerprint = manifests.fingerprint(namespaces, token, self._sizes)
        await manifests.save(self._manifest)
        return self._done

    async def _written_folders(
        self, namespaces: Collection[str] | None, full: bool
    ) -> dict[str, Folder]:
        """Those of these namespaces, as far as their files bear the manifest out."""
        self._sizes = files = await self._manifests.files()
        self._files = defaultdict[str, set[str]](set)
        for file in files:
            if name := folder_of(file):
                self._files[name].add(file)
        prefixes = ("",) if namespaces is None else tuple(map(layout.namespace_prefix, namespaces))
        folders = {}
        for name in {*self._manifest.folders, *self._files}:
            if name.startswith(prefixes):
                folders[name] = folder = self._manifest.folders.setdefault(name, Folder())
                parts = [] if full else intact_parts(name, folder.parts, files)
                if parts != folder.parts or len(self._files[name]) != len(parts) * len(SCHEMAS):
                    folder.parts, folder.listing = parts, ""
        return folders

    async def _listings(self, namespaces: Collection[str] | None) -> dict[str, str]:
        stores = self._repo.stores_in_use
        tombstones = self._manifests.digest(
            [[name async for name in each.list(layout.TOMBSTONES)] for each in stores]
        )
        packs = defaultdict(list)
        for ref in await packs_of(stores, namespaces):
            packs[layout.table_folder_of(ref.name)].append(ref.name)
        return {name: self._manifests.digest((tombstones, names)) for name, names in packs.items()}

    async def _first_changed_day(
        self, where: Filter, folders: dict[str, Folder], listings: dict[str, str]
    ) -> date:
        """Asking the catalog about each pack is slow, so it is not asked about earlier days."""
        changed = (
            layout.date_of_table_folder(name)
            for name in {*folders, *listings}
            if listings.get(name) != folders.get(name, Folder()).listing
        )
        first = min([now().date(), *changed])
        exported = sum(
            part.runs
            for name, folder in folders.items()
            if layout.date_of_table_folder(name) < first
            for part in folder.parts
        )
        # A record can come or go without its day's listing showing it.
        archived = await self._repo.catalog.count(all_of(where, _closed("<", first)))
        return first if archived == exported else date.min

    async def _sources(self, where: Filter) -> dict[Day, list[Source]]:
        sources = defaultdict(list)
        tallies = await self._repo.catalog.tally(where, [fields.NAMESPACE, fields.STORAGE_PATH])
        for (namespace, pack), runs, earliest_close in sorted(tallies):
            assert earliest_close
            sources[Day(namespace, layout.date_of(pack))].append(Source(pack, runs, earliest_close))
        return dict(sources)

    async def _sources_of(self, day: Day) -> list[Source]:
        await self._repo.catalog.refresh()
        return (await self._sources(_archived_on(day))).get(day, [])

    async def _update(self, day: Day, folder: Folder, sources: list[Source]) -> bool:
        """False, with nothing written, if upkeep moved or erased a run meanwhile."""
        name = day.table_folder
        kept, groups = self._manifests.plan(folder.parts, sources)
        staying = {file for number in range(len(kept)) for file in file_names(name, number)}
        if not groups and self._files[name] == staying:
            return True
        # Files without a name, so that no way of ending the process leaves payloads behind.
        with ExitStack() as scratch:
            made, events = [], 0
            for group in groups:
                made.append([scratch.enter_context(tempfile.TemporaryFile()) for _ in SCHEMAS])
                events += await self._write(day, group, made[-1])
            runs_now = {source.pack: source.runs for source in await self._sources_of(day)}
            if any(runs_now.get(source.pack, 0) < source.runs for source in sources):
                return False
            # Forgotten first, or a crash could leave new files under an old digest.
            is_losing_parts, folder.parts, folder.listing = kept != folder.parts, kept, ""
            if is_losing_parts or time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
                await self._manifests.save(self._manifest)
                self._saved_at = time.monotonic()
            replaced = file_names(name, len(kept)) if groups else []
            await self._delete(self._files[name] - staying - set(replaced))
            for group, scratch_files in zip(groups, made, strict=True):
                await self._put(name, folder, group, scratch_files)
        self._done.runs += sum(source.runs for group in groups for source in group)
        self._done.events += events
        self._done.days_written += 1
        return True

    async def _write(
        self, day: Day, group: Sequence[Source], scratch_files: Sequence[IO[bytes]]
    ) -> int:
        earliest = min(source.earliest_close for source in group)
        where = all_of(
            _archived_on(day),
            # Only to narrow the search. OpenSearch tallies times in milliseconds.
            Compare(fields.CLOSE_TIME, ">=", earliest - MILLISECOND),
            Compare(fields.STORAGE_PATH, ">=", group[0].pack),
            Compare(fields.STORAGE_PATH, "<=", group[-1].pack),
        )
        return await write_tables(
            self._repo, where, scratch_files, self._payloads, self._codec, self._progress
        )

    async def _put(
        self, name: str, folder: Folder, group: Sequence[Source], scratch_files: Sequence[IO[bytes]]
    ) -> None:
        sizes = []
        for file, made in zip(file_names(name, len(folder.parts)), scratch_files, strict=True):
            made.seek(0)
            await self._target.put(file, data := made.read())
            self._sizes[file] = len(data)
            sizes.append(len(data))
        runs = sum(source.runs for source in group)
        folder.parts.append(Part(group[-1].pack, runs, self._manifests.digest(group), sizes))

    async def _delete(self, files: Iterable[str]) -> None:
        """The last part first, so that what is left is always an earlier export."""
        for file in sorted(files, key=lambda file: file.rpartition("/")[2], reverse=True):
            await self._target.delete(file)
            self._sizes.pop(file, None)


def _archived_on(day: Day) -> Filter:
    return all_of(fields.IS_ARCHIVED, fields.select([day.namespace]), fields.closed_on(day.date))


def _closed(operator: Literal["<", ">="], day: date) -> Filter:
    return Compare(fields.CLOSE_TIME, operator, datetime.combine(day, datetime.min.time(), UTC))
