"""Importing files through the same packer, records and policy as runs from Temporal."""

import asyncio
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from temporalio.api.history.v1 import History

from histvault.errors import BadInput, NotFound
from histvault.importing.files import Found, histories_in
from histvault.importing.naming import Naming
from histvault.importing.payloads import Form
from histvault.importing.sources import File, list_files
from histvault.model.close_event import CloseEvent
from histvault.model.rank import quality_of
from histvault.model.record import Record, State
from histvault.model.runs import Namespace
from histvault.model.times import EPOCH, now
from histvault.storage.catalogs.base import Stored
from histvault.storage.packs.copies import Copy, fresh_copy, next_copy
from histvault.storage.packs.format import checksum_of
from histvault.storage.packs.histories import read_history
from histvault.storage.packs.indexing import Parsed
from histvault.storage.packs.packer import Packer
from histvault.storage.repository import Repository
from histvault.storage.upkeep.sealing import seal_new_packs
from histvault.temporal.wire import parse

_RUNS_AT_ONCE, _BYTES_AT_ONCE = 2000, 64 * 1024 * 1024
# Temporal itself counts time in 64 bits of nanoseconds.
_LATEST_CLOSE = datetime(2262, 1, 1, tzinfo=UTC)


class _Arrival(NamedTuple):
    path: str
    copy: Copy


class Importer:
    """The reader of history files, which stores their runs in the archive."""

    def __init__(
        self,
        repo: Repository,
        naming: Naming,
        warn: Callable[[str], None],
        progress: Callable[[int], None],
        payload_form: Form | None = None,
    ) -> None:
        self._payload_form = payload_form
        self._repo, self._naming, self._warn, self._progress = repo, naming, warn, progress
        self.counts = Counter(
            dict.fromkeys(("imported", "alreadyArchived", "skipped", "erased", "refused"), 0)
        )
        self._arrivals: dict[str, _Arrival] = {}
        self._bytes = 0
        self._storing: asyncio.Task[None] | None = None
        # Cloud export files that are wholly among the arrivals, or already archived.
        self._files_read: list[File] = []
        self._faulty_paths: set[str] = set()
        self._seen: set[tuple[str, int]] = set()

    async def run(self, locations: list[str], *, following: bool = False) -> None:
        """Can be called again, and then reads only the files that are new."""
        files = []
        for location in locations:
            try:
                listed = await list_files(location, self._repo.settings)
                # A mistyped prefix must not pass for an import that is done.
                if not (listed or following):
                    raise BadInput("it holds no files to import")
                files += listed
            except (BadInput, NotFound) as error:
                self._refuse(location, error)
        for file in sorted(files, key=lambda file: not file.path.endswith(".visibility")):
            if (file.path, file.size) not in self._seen:
                try:
                    await self._import_file(file)
                except (BadInput, NotFound) as error:
                    self._refuse(file.path, error)
                self._seen.add((file.path, file.size))
        await self._flush()
        assert self._storing
        await self._storing
        await self._repo.catalog.refresh()
        await seal_new_packs(self._repo)

    def _refuse(self, path: str, cause: Exception) -> None:
        self.counts["refused"] += 1
        self._faulty_paths.add(path)
        self._warn(f"Refused {path}: {str(cause).rstrip('.')}.")

    def _metadata_name(self, file: File) -> str:
        return f"imported/{self._naming.namespace}/{self._repo.policy.digest}/{file.path}"

    async def _import_file(self, file: File) -> None:
        if file.path.endswith(".visibility"):
            self._naming.read_visibility_file((await file.read())[0])
            return
        # Export files never change, and are large enough to be worth remembering.
        is_export = "temporal-workflow-history/export/" in file.path
        if (
            is_export
            and await self._repo.catalog.metadata(self._metadata_name(file)) == b"%d" % file.size
        ):
            return
        activities = 0
        async for found in histories_in(file, self._payload_form):
            if isinstance(found, Found) and found.is_activity:
                activities += 1
                continue
            try:
                if isinstance(found, BadInput):
                    raise found
                copy = self._copy_of(found, file.path)
            except BadInput as error:
                self._refuse(file.path, error)
                continue
            digest = copy.record.key.digest
            if (
                digest in self._arrivals
                or len(self._arrivals) >= _RUNS_AT_ONCE
                or self._bytes > _BYTES_AT_ONCE
            ):
                await self._flush()
            self._arrivals[digest] = _Arrival(file.path, copy)
            self._bytes += len(copy.history)
            # Lets the storing go on.
            if not len(self._arrivals) % 20:
                await asyncio.sleep(0)
        if activities:
            self._warn(
                f"{file.path}: {activities:,} standalone activities were passed over, since "
                "histvault archives workflows only."
            )
        self._files_read += [file] if is_export else []

    def _copy_of(self, found: Found, path: str) -> Copy:
        parsed = Parsed(found.history)
        key = self._naming.key_of(found, parsed.events, path, self._warn)
        if parsed.outline.status is None:
            raise BadInput(f"the {key} is still open, or its history is cut short")
        if found.converter and not parsed.outline.whole:
            raise BadInput(
                "its event ids do not count up from 1, so events are missing or repeated"
            )
        if not (closed := parsed.outline.last_event_time) or not EPOCH < closed < _LATEST_CLOSE:
            raise BadInput("its last event has no time between 1970 and 2262")
        if converter := found.converter:
            if converter.dropped:
                self._warn(
                    f"{path}: today's schema cannot hold {', '.join(sorted(converter.dropped))}."
                )
            if converter.payloads.re_encoded:
                self._warn(
                    f"{path}: {converter.payloads.re_encoded} decoded payloads were re-encoded."
                )
        origin, hints = Namespace(key.namespace), CloseEvent(*key)
        if found.entry:
            entry = msgspec.structs.replace(
                found.entry,
                workflow_id=key.workflow_id,
                run_id=key.run_id,
                archived_at=now(),
                generation=0,
                sla_limit_ms=None,
                unenriched=False,
            )
            return next_copy(self._repo, origin, entry, parsed, None)
        return fresh_copy(self._repo, origin, hints, parsed, None, converted=bool(converter))

    async def _flush(self) -> None:
        """Storing overlaps reading the next runs, but never the storing before it."""
        if self._storing:
            await self._storing
        self._storing = asyncio.create_task(self._store(self._arrivals, self._files_read))
        self._arrivals, self._bytes, self._files_read = {}, 0, []

    async def _store(self, arrivals: dict[str, _Arrival], files: list[File]) -> None:
        repo = self._repo
        stored: dict[str, Stored | None] = {
            **dict.fromkeys(arrivals),
            **await repo.catalog.get(arrivals),
        }
        async with Packer(repo, stored) as packer:
            for digest, (path, copy) in arrivals.items():
                known = stored[digest]
                try:
                    outcome = await self._outcome(copy, known.record if known else None)
                except BadInput as error:
                    self._refuse(path, error)
                    continue
                self.counts[outcome] += 1
                if outcome == "imported":
                    await packer.add(copy)
        for file in files:
            if file.path not in self._faulty_paths:
                await repo.catalog.set_metadata(self._metadata_name(file), b"%d" % file.size)
        self._progress(len(arrivals))

    async def _outcome(self, copy: Copy, current: Record | None) -> str:
        record = copy.record
        if current and current.state is State.ERASED:
            return "erased"
        if not current or current.state is not State.ARCHIVED:
            rule = self._repo.policy.rule_for(record.namespace, record.workflow_type, record.status)
            return "skipped" if rule.skip or self._repo.has_expired(record) else "imported"
        new, old = quality_of(copy.entry).ending, quality_of(current.archival).ending
        if checksum_of(copy.history) == current.archival.sha256 or new < old:
            return "alreadyArchived"
        # A run that closed again after a failover, or the whole of one that was incomplete.
        if new > old:
            return "imported"
        ours, theirs = (
            parse(History, each) for each in (await read_history(self._repo, current), copy.history)
        )
        ours.DiscardUnknownFields()
        theirs.DiscardUnknownFields()
        if ours != theirs:
            raise BadInput(f"the archive holds a different history of the {record.key}")
        return "alreadyArchived"
