"""From a record to its history: the copy that it points at, or else another."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import NamedTuple

from histvault.errors import Damaged, NotFound
from histvault.model.rank import quality_of
from histvault.model.record import Record, State
from histvault.model.runs import RunKey
from histvault.storage import layout
from histvault.storage.packs.format import Entry
from histvault.storage.packs.listing import PackWalk
from histvault.storage.packs.reader import Pack, Place, read_place, read_places
from histvault.storage.repository import Repository
from histvault.storage.stores import Store

_STRETCH_BYTES = 2 * 1024 * 1024


class Found(NamedTuple):
    """One stored copy of a run."""

    pack: Pack
    entry: Entry


class PackFinder:
    """A finder of runs' copies that needs no catalog, and reads each day's envelopes once."""

    def __init__(
        self, repo: Repository, wanted: Collection[RunKey], copies: Sequence[Store] = ()
    ) -> None:
        """It also looks in these copies of the archive."""
        self._repo, self._wanted, self._copies = repo, wanted, copies
        self._days: dict[str, dict[RunKey, list[Found]]] = {}
        self._reading = asyncio.Lock()

    async def best_copy(
        self, record: Record, suits: Callable[[Entry], bool] = lambda _: True
    ) -> tuple[Found, bytes] | None:
        """The intact copy of highest rank under the run's close days, with its history."""
        for found in await self._copies_of(record):
            ref, entry = found.pack.ref, found.entry
            try:
                if suits(entry):
                    place = entry.position, entry.sha256
                    return found, await read_place(ref.store, ref.name, place)
            except Damaged:
                continue
            except NotFound:
                self._days.pop(layout.day_prefix_of(ref.name), None)
                return await self.best_copy(record, suits)
        return None

    async def _copies_of(self, record: Record) -> list[Found]:
        copies = []
        async with self._reading:
            for prefix in (layout.Day(record.namespace, day).prefix for day in record.close_days):
                if (day := self._days.get(prefix)) is None:
                    day = self._days[prefix] = await self._read_day(prefix)
                copies += day.get(record.key, [])
        return sorted(copies, key=lambda copy: copy.entry.rank_in(copy.pack.ref.name), reverse=True)

    async def _read_day(self, prefix: str) -> dict[RunKey, list[Found]]:
        found: dict[RunKey, list[Found]] = {}
        async for pack in PackWalk(self._repo, prefix, whole=False, also=self._copies):
            for key, entry in zip(pack.keys, pack.envelope.runs, strict=True):
                if key in self._wanted:
                    found.setdefault(key, []).append(Found(pack, entry))
        return found


def _place_of(record: Record) -> Place:
    assert record.archival.position
    return record.archival.position, record.archival.sha256


async def read_recorded(repo: Repository, record: Record) -> bytes:
    """The copy that an ARCHIVED record points at, and no other."""
    store = repo.store_with_id(record.archival.store_id)
    return await read_place(store, record.archival.storage_path, _place_of(record))


async def read_history(repo: Repository, record: Record) -> bytes:
    """An archived run's history, even if upkeep has moved it since the record was read."""
    key = record.key
    try:
        while True:
            with suppress(NotFound):
                return await read_recorded(repo, record)
            latest = (await repo.catalog.get([key.digest])).get(key.digest)
            if latest and latest.record.state is State.ERASED:
                raise NotFound(f"The {key} was erased.")
            if not latest:
                raise NotFound(f"The {key} has expired.")
            if latest.record.archival.rank <= record.archival.rank:
                break
            record = latest.record
        least = quality_of(record.archival)
        finder = PackFinder(repo, {key})
        if best := await finder.best_copy(record, lambda entry: quality_of(entry) >= least):
            return best[1]
        raise Damaged(f"Its pack {record.archival.storage_path} is missing.")
    except Damaged as error:
        raise Damaged(f"Cannot read the {key}. {error} Try `histvault verify --repair`.") from None


async def with_recorded(
    repo: Repository, records: Iterable[Record]
) -> AsyncIterator[tuple[Record, bytes | None]]:
    """ARCHIVED records with the very copies they point at, or None for one that is gone or damaged.

    They come in the order of their packs, so that neighbouring frames are read at once.
    """
    for stretch in _stretches(records):
        at = stretch[0].archival
        histories: Iterator[bytes | None] = repeat(None, len(stretch))
        with suppress(NotFound):
            store = repo.store_with_id(at.store_id)
            histories = await read_places(store, at.storage_path, list(map(_place_of, stretch)))
        for pair in zip(stretch, histories, strict=True):
            yield pair


def _stretches(records: Iterable[Record]) -> list[list[Record]]:
    def frame_of(record: Record) -> tuple[str, int]:
        return record.archival.storage_path, _place_of(record)[0].frame_offset

    stretches: list[list[Record]] = []
    pack, start = "", 0
    for record in sorted(records, key=frame_of):
        position = _place_of(record)[0]
        end = position.frame_offset + position.frame_length
        if record.archival.storage_path != pack or end - start > _STRETCH_BYTES:
            pack, start = frame_of(record)
            stretches.append([])
        stretches[-1].append(record)
    return stretches


async def with_histories(
    repo: Repository, records: Iterable[Record]
) -> AsyncIterator[tuple[Record, bytes]]:
    async for record, history in with_recorded(repo, records):
        yield record, history if history is not None else await read_history(repo, record)
