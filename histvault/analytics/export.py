"""Keeping a folder or bucket of Parquet tables in step with the archive.

Each table has one file per namespace and close day, which is replaced whole. So no reader, and no
crash, ever sees a run twice.
"""

import asyncio
import hashlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pyarrow.parquet as pq

from histvault.analytics.tables import SCHEMA_VERSION, SCHEMAS, Rows
from histvault.errors import BadInput, NotFound
from histvault.filters import fields
from histvault.filters.tree import all_of
from histvault.model import Json
from histvault.storage import layout
from histvault.storage.codec import Codec
from histvault.storage.indexing import Parsed
from histvault.storage.layout import Day
from histvault.storage.reading import with_histories
from histvault.storage.stores import Store
from histvault.storage.vault import Vault

MANIFEST = "_histvault.json"
_ROWS_PER_GROUP, _BYTES_PER_GROUP = 100_000, 64 * 1024 * 1024


class Manifest(Json):
    archive_id: str
    # By each day's folder: a digest of what its files were made from.
    days: dict[str, str] = {}
    # The same for the whole archive, which spares looking at each day when nothing has changed.
    everything: str = ""


@dataclass
class Exported:
    runs: int = 0
    events: int = 0
    days_written: int = 0
    days_removed: int = 0


def _file(table: str, folder: str) -> str:
    return f"{table}/{folder}/part.parquet"


class Export:
    def __init__(
        self,
        vault: Vault,
        target: Store,
        *,
        payloads: bool = False,
        codec: Codec | None = None,
        progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._vault, self._target, self._progress = vault, target, progress
        self._payloads, self._codec = payloads, codec
        self._done = Exported()

    def _digest(self, made_from: object) -> str:
        settings = self._vault.settings
        options = SCHEMA_VERSION, self._payloads, bool(self._codec), settings.index_failure_messages
        return hashlib.sha256(repr((options, made_from)).encode()).hexdigest()[:24]

    async def run(
        self, namespaces: Collection[str] | None = None, *, full: bool = False
    ) -> Exported:
        vault = self._vault
        await vault.require_complete_catalog()
        await vault.catalog.refresh()
        manifest = await self._load_manifest()
        where = all_of(fields.IS_ARCHIVED, fields.in_namespaces(namespaces))
        listings = [await store.list() for store in vault.stores.values() if store.id]
        everything = self._digest((where, await vault.catalog.count(where), listings))
        if manifest.everything == everything and not full:
            return self._done
        manifest.everything = ""
        packs = defaultdict(list)
        for (namespace, pack), runs, _ in await vault.catalog.tally(
            where, [fields.NAMESPACE, fields.STORAGE_PATH]
        ):
            packs[Day(namespace, layout.date_of(pack))].append((pack, runs))
        await self._remove_other_days(manifest, {day.table_folder for day in packs}, namespaces)
        saved_at = 0.0
        for day, made_from in sorted(packs.items()):
            folder, digest = day.table_folder, self._digest(sorted(made_from))
            if full or manifest.days.get(folder) != digest:
                # Forgotten first, or a crash could leave new files under an old digest.
                if manifest.days.pop(folder, None) or time.monotonic() - saved_at > 5:
                    await self._target.put(MANIFEST, msgspec.json.encode(manifest))
                    saved_at = time.monotonic()
                await self._write_day(day)
                manifest.days[folder] = digest
        manifest.everything = everything
        await self._target.put(MANIFEST, msgspec.json.encode(manifest))
        return self._done

    async def _load_manifest(self) -> Manifest:
        identity = await self._vault.catalog.identity()
        assert identity
        await self._target.create()
        try:
            manifest = msgspec.json.decode(await self._target.get(MANIFEST), type=Manifest)
        except NotFound:
            manifest = Manifest(identity.archive_id)
            if any([await self._target.list(f"{table}/") for table in SCHEMAS]):
                raise BadInput(
                    f"{self._target.location} holds tables that histvault did not write."
                ) from None
        except msgspec.DecodeError as error:
            raise BadInput(f"{MANIFEST} in {self._target.location} is damaged: {error}") from None
        if manifest.archive_id != identity.archive_id:
            raise BadInput(f"{self._target.location} holds the tables of another archive.")
        return manifest

    async def _remove_other_days(
        self, manifest: Manifest, folders: set[str], namespaces: Collection[str] | None
    ) -> None:
        prefixes = ("",) if namespaces is None else tuple(map(layout.namespace_prefix, namespaces))
        removed = set()
        for table in SCHEMAS:
            for name, _ in await self._target.list(f"{table}/{layout.PACKS}"):
                folder = name.partition("/")[2].rpartition("/")[0]
                if folder.startswith(prefixes) and (
                    folder not in folders or name.endswith(layout.PARTIAL_SUFFIX)
                ):
                    await self._target.delete(name)
                    removed |= {folder} - folders
        manifest.days = {
            folder: digest for folder, digest in manifest.days.items() if folder not in removed
        }
        self._done.days_removed = len(removed)

    async def _write_day(self, day: Day) -> None:
        where = all_of(
            fields.IS_ARCHIVED, fields.select([day.namespace]), fields.closed_on(day.date)
        )
        rows = Rows(
            with_messages=self._vault.settings.index_failure_messages, with_payloads=self._payloads
        )
        with tempfile.TemporaryDirectory() as scratch:
            with ExitStack() as files:
                writers = {
                    table: files.enter_context(
                        pq.ParquetWriter(Path(scratch, table), schema, compression="zstd")
                    )
                    for table, schema in SCHEMAS.items()
                }

                def write_rows() -> None:
                    self._done.events += len(rows.rows["events"])
                    for table, writer in writers.items():
                        writer.write_table(rows.take(table))

                held_bytes = 0
                async for records in self._vault.catalog.scan(where):
                    async for record, history in with_histories(self._vault, records):
                        events = Parsed(history, outline_only=bool(record.archival.minimal)).events
                        if events and self._codec:
                            await self._codec.decode(day.namespace, events.all)
                        rows.add(record, events)
                        held_bytes += len(history) if self._payloads else 0
                        if (
                            len(rows.rows["events"]) >= _ROWS_PER_GROUP
                            or held_bytes >= _BYTES_PER_GROUP
                        ):
                            await asyncio.to_thread(write_rows)
                            held_bytes = 0
                    self._done.runs += len(records)
                    self._progress(len(records))
                await asyncio.to_thread(write_rows)
            for table in SCHEMAS:
                await self._target.put(
                    _file(table, day.table_folder), Path(scratch, table).read_bytes()
                )
        self._done.days_written += 1
