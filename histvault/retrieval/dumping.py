"""Writing histories as the JSON files that every SDK's replayer reads."""

import hashlib
import os
import re
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import IO

import msgspec

from histvault.enrich.events import Events
from histvault.enrich.paths import path_of
from histvault.enrich.payloads import has_encoded_payloads
from histvault.enrich.rendering import event_json
from histvault.errors import BadInput, HistvaultError, NotFound
from histvault.model.record import Record
from histvault.model.runs import Json, RunKey, Status
from histvault.model.times import EPOCH
from histvault.retrieval.bulk import each_history
from histvault.retrieval.choosing import relatives_of
from histvault.retrieval.codec import Codec
from histvault.retrieval.history import StoredHistory, Unparsable
from histvault.retrieval.receipt import some_of
from histvault.storage.repository import Repository

# Neither ends in .json, so that `*.json` is the histories.
MANIFEST, CHECKSUMS = "manifest.jsonl", "SHA256SUMS"
_UNFINISHED = ".partial"


class DumpedRun(Json, kw_only=True):
    """One line of a dump's manifest."""

    file: str
    sha256: str
    namespace: str
    workflow_id: str
    run_id: str
    workflow_type: str | None
    status: Status | None
    close_time: datetime | None
    incomplete: bool = False
    # In a sample: the commands of the run's code path, and how many runs took it.
    path: list[str] | None = None
    runs_on_path: int | None = None


class Dumped(msgspec.Struct, rename="camel"):
    """What a dump read and wrote."""

    runs: int = 0
    files: int = 0
    notes: list[str] = []
    # Runs that should be in the dump, or might, and are not.
    problems: list[str] = []


@dataclass
class _CodePath:
    commands: list[str]
    newest: Record
    runs: int = 0


@dataclass
class Dump:
    """The writer of one folder of histories."""

    repo: Repository
    folder: Path
    codec: Codec | None = None
    advance: Callable[[int], None] = lambda _: None
    done: Dumped = field(default_factory=Dumped)
    _incomplete: int = 0
    _encoded: int = 0

    async def whole_cases(
        self, pages: AsyncIterator[list[Record]], namespaces: Collection[str] | None
    ) -> list[RunKey]:
        """These runs with all of their relatives that are archived in these namespaces."""
        keys = [record.key async for page in pages for record in page]
        archived, missing = await relatives_of(self.repo, keys)
        missing += [key for key in archived if namespaces and key.namespace not in namespaces]
        if missing:
            self.done.notes.append(f"Related runs are not in this archive: {some_of(missing)}.")
        return sorted(set(archived).difference(missing))

    async def write(self, pages: AsyncIterator[list[Record]], *, one_per_path: bool) -> Dumped:
        """The manifest comes last, so a folder that has one is whole."""
        try:
            if self.folder.exists() and any(self.folder.iterdir()):
                raise BadInput(
                    f"The folder {str(self.folder)!r} is not empty, and its old histories would "
                    "pass for new ones. Empty it, or name another."
                )
            if not (first := await anext(pages, None)):
                raise NotFound("No archived run matches, so nothing was written.")
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            names = [name + _UNFINISHED for name in (CHECKSUMS, MANIFEST)]
            with self._create(names[0]) as checksums, self._create(names[1]) as manifest:
                async for run in self._files(_rejoined(first, pages), one_per_path):
                    checksums.write(f"{run.sha256}  {run.file}\n".encode())
                    manifest.write(msgspec.json.encode(run) + b"\n")
                    self.done.files += 1
            for name in () if self.done.problems else names:
                (self.folder / name).rename(self.folder / name.removesuffix(_UNFINISHED))
        except OSError as error:
            raise HistvaultError(f"The dump cannot be written: {error}") from None
        if count := self._incomplete:
            fate = "left out of the sample" if one_per_path else "marked in the manifest"
            self.done.notes.append(f"Incomplete histories, which are {fate}: {count:,}.")
        if count := self._encoded:
            self.done.notes.append(
                f"Histories with encoded payloads: {count:,}. Give the replayer your codec, or "
                "dump them decoded."
            )
        return self.done

    async def _files(
        self, pages: AsyncIterator[list[Record]], one_per_path: bool
    ) -> AsyncIterator[DumpedRun]:
        paths: dict[tuple[str | None, ...], _CodePath] = {}
        async for page in pages:
            async for record, events in self._parsed(page):
                self.done.runs += 1
                self._incomplete += record.archival.incomplete
                if not one_per_path:
                    yield self._write_history(record, events)
                elif not record.archival.incomplete:
                    commands = path_of(events)
                    key = record.namespace, record.workflow_type, *commands
                    path = paths.setdefault(key, _CodePath(commands, record))
                    path.runs += 1
                    path.newest = max(path.newest, record, key=lambda run: run.close_time or EPOCH)
                self.advance(1)
        by_run = {path.newest.key: path for path in paths.values()}
        async for record, events in self._parsed([path.newest for path in paths.values()]):
            run, path = self._write_history(record, events), by_run.pop(record.key)
            run.path, run.runs_on_path = path.commands, path.runs
            yield run
        self.done.problems += [f"The {key} went while it was being dumped." for key in by_run]

    async def _parsed(self, records: list[Record]) -> AsyncIterator[tuple[Record, Events]]:
        async for record, data in each_history(self.repo, records):
            if isinstance(data, HistvaultError):
                self.done.problems.append(str(data))
                continue
            try:
                events = StoredHistory(data).parsed()
            except Unparsable as error:
                self.done.problems.append(f"Cannot dump the {record.key}. {error}")
                continue
            if self.codec and has_encoded_payloads(data):
                await self.codec.decode(record.namespace, events.all)
            yield record, events

    def _write_history(self, record: Record, events: Events) -> DumpedRun:
        self._encoded += record.payloads_encoded and not self.codec
        history = msgspec.json.encode({"events": list(map(event_json, events.all))})
        data = msgspec.json.format(history) + b"\n"
        label = re.sub(r"[^A-Za-z0-9]+", "-", record.workflow_id)[:80].strip("-")
        name = f"{label}_{record.run_id}.json"
        # An import can give runs of two namespaces the same ids.
        if (self.folder / name).exists():
            name = f"{label}_{record.run_id}_{record.key.digest[:12]}.json"
        with self._create(name) as file:
            file.write(data)
        return DumpedRun(
            file=name,
            sha256=hashlib.sha256(data).hexdigest(),
            namespace=record.namespace,
            workflow_id=record.workflow_id,
            run_id=record.run_id,
            workflow_type=record.workflow_type,
            status=record.status,
            close_time=record.close_time,
            incomplete=record.archival.incomplete,
        )

    def _create(self, name: str) -> IO[bytes]:
        return open(self.folder / name, "xb", opener=lambda p, flags: os.open(p, flags, 0o600))


async def _rejoined(
    first: list[Record], rest: AsyncIterator[list[Record]]
) -> AsyncIterator[list[Record]]:
    yield first
    async for page in rest:
        yield page
