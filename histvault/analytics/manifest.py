"""What an export has written and from which packs, so that the next one writes little."""

import hashlib
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import msgspec
from more_itertools import constrained_batches

from histvault.analytics.schemas import SCHEMA_VERSION, SCHEMAS
from histvault.errors import BadInput, NotFound
from histvault.model.runs import Json
from histvault.storage import layout
from histvault.storage.metadata import REBUILD
from histvault.storage.repository import Repository
from histvault.storage.stores import Store

MANIFEST = "_histvault.json"
# A file is held in memory while it is uploaded.
MAX_RUNS_PER_PART = 100_000


class Source(NamedTuple):
    """A pack, and the records that point at it."""

    pack: str
    runs: int
    earliest_close: datetime


class Part(Json):
    """One file in each table, with the runs of the packs since the part before."""

    last_pack: str
    runs: int
    made_from: str
    # Of its files, in the order of the tables.
    sizes: list[int]


class Folder(Json):
    """One namespace's close day."""

    # A digest of what the stores listed for it, which is cheaper to compare than its records.
    listing: str = ""
    parts: list[Part] = []


class Manifest(Json):
    """The list of an export's files, with what each was made from."""

    archive_id: str
    folders: dict[str, Folder] = {}
    # While `ManifestStore.fingerprint` gives this, there is nothing to do.
    fingerprint: str = ""


class ExportState(NamedTuple):
    """A target's manifest, and whether its tables are up to date."""

    manifest: Manifest
    # The catalog's, from before the manifest was read.
    change_token: str
    is_current: bool


class ManifestStore:
    """The place of an export's manifest, which also tells what the next export must write."""

    def __init__(
        self, repo: Repository, target: Store, payloads: bool = False, decoded: bool = False
    ) -> None:
        self._repo, self._target = repo, target
        self._own_options = SCHEMA_VERSION, payloads, decoded, repo.settings.index_failure_messages
        self._options: tuple[object, ...] = self._own_options

    def digest(self, facts: object) -> str:
        return hashlib.sha256(msgspec.json.encode((self._options, facts))).hexdigest()[:24]

    async def files(self) -> dict[str, int]:
        return {
            name: size for table in SCHEMAS async for name, size in self._target.list(f"{table}/")
        }

    def fingerprint(
        self, namespaces: Collection[str] | None, change_token: str, files: Mapping[str, int]
    ) -> str:
        return self.digest((namespaces and sorted(namespaces), change_token, sorted(files.items())))

    async def state(self, namespaces: Collection[str] | None) -> ExportState:
        await self._repo.require_complete_catalog()
        # A rebuild may change records without moving their runs.
        rebuild = await self._repo.catalog.metadata(REBUILD)
        self._options = (*self._own_options, *([rebuild] if rebuild else ()))
        token, manifest = await self._repo.catalog.change_token(), await self._load()
        is_current = manifest.fingerprint == self.fingerprint(namespaces, token, await self.files())
        return ExportState(manifest, token, is_current)

    async def _load(self) -> Manifest:
        """Refuses a target whose files are not this archive's to replace."""
        archive_id, location = self._repo.archive_id, self._target.location
        try:
            manifest = msgspec.json.decode(await self._target.get(MANIFEST), type=Manifest)
        except NotFound:
            if await self.files():
                raise BadInput(f"{location} holds tables that histvault did not write.") from None
            return Manifest(archive_id)
        except msgspec.DecodeError as error:
            raise BadInput(f"{MANIFEST} in {location} is damaged: {error}") from None
        if manifest.archive_id != archive_id:
            raise BadInput(f"{location} holds the tables of another archive.")
        return manifest

    async def save(self, manifest: Manifest) -> None:
        await self._target.put(MANIFEST, msgspec.json.encode(manifest))

    def plan(
        self, written: Sequence[Part], sources: Sequence[Source]
    ) -> tuple[list[Part], list[Sequence[Source]]]:
        """The first parts that can stay, and the packs of each part to write after them."""
        ends = [0]
        for part in written:
            end = bisect_right(sources, part.last_pack, key=lambda source: source.pack)
            if self.digest(sources[ends[-1] : end]) != part.made_from:
                break
            ends.append(end)
        kept = list(written[: len(ends) - 1])
        new_runs = sum(source.runs for source in sources[ends[-1] :])
        # Parts shrink by half at least, so a day has few, and a run is rewritten only a few times.
        while kept and kept[-1].runs <= min(2 * new_runs, MAX_RUNS_PER_PART - new_runs):
            new_runs += kept.pop().runs
        groups = constrained_batches(
            sources[ends[len(kept)] :],
            MAX_RUNS_PER_PART,
            get_len=lambda source: source.runs,
            strict=False,
        )
        return kept, list(groups)


def file_names(folder: str, number: int) -> list[str]:
    """Of one part, in the order of the tables."""
    return [f"{table}/{folder}/part-{number:05}.parquet" for table in SCHEMAS]


def folder_of(file: str) -> str | None:
    """None for a file that is no part of a table."""
    folder = file.partition("/")[2].rpartition("/")[0]
    return folder if layout.is_table_folder(folder) else None


def intact_parts(folder: str, parts: Sequence[Part], files: Mapping[str, int]) -> list[Part]:
    """The first parts, up to one whose files are not as they were written."""
    for number, part in enumerate(parts):
        if [files.get(name) for name in file_names(folder, number)] != part.sizes:
            return list(parts[:number])
    return list(parts)
