"""Reading packs from stores."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from histvault.errors import Damaged, NotFound
from histvault.model.record import Position, Record, State
from histvault.model.runs import Namespace, RunKey
from histvault.runtime.tasks import cancel_all, off_the_loop
from histvault.storage import layout
from histvault.storage.packs import format as pack
from histvault.storage.packs.format import Entry, Envelope
from histvault.storage.repository import Repository
from histvault.storage.stores import Store

_USUAL_ENVELOPE_BYTES = 64 * 1024
_PACKS_AHEAD, _BYTES_AHEAD = 4, 32 * 1024 * 1024
_STRETCH_BYTES = 2 * 1024 * 1024


class PackRef(NamedTuple):
    store: Store
    name: str
    size: int


class Found(NamedTuple):
    """One copy of a run."""

    pack: PackRef
    origin: Namespace
    entry: Entry


class _Frame(NamedTuple):
    store_id: str
    pack: str
    start: int
    end: int


async def list_packs(stores: Collection[Store], prefix: str = layout.PACKS) -> list[PackRef]:
    return [
        PackRef(store, name, size)
        for store in stores
        if store.id
        for name, size in await store.list(prefix)
        if layout.is_pack(name)
    ]


async def packs_of(stores: Collection[Store], namespaces: Collection[str] | None) -> list[PackRef]:
    prefixes = [layout.PACKS] if namespaces is None else map(layout.namespace_prefix, namespaces)
    return [ref for prefix in prefixes for ref in await list_packs(stores, prefix)]


async def fetch_envelope(ref: PackRef) -> Envelope:
    tail = await ref.store.get(ref.name, max(0, ref.size - _USUAL_ENVELOPE_BYTES))
    if (span := pack.envelope_span(ref.name, tail)) > len(tail):
        tail = await ref.store.get(ref.name, max(0, ref.size - span))
    return pack.read_envelope(ref.name, tail)


async def fetch_history(store: Store, name: str, position: Position, sha256: str) -> bytes:
    """One range read. Raises NotFound if the pack is gone, and Damaged."""
    frame = await store.get(name, position.frame_offset, position.frame_length)
    history = await off_the_loop(
        lambda: pack.cut_history(pack.open_frame(frame), position, sha256), position.length
    )
    if history is None:
        raise Damaged(f"Its checksum does not match in the pack {name} of {store.location}.")
    return history


async def fetch_recorded(repo: Repository, record: Record) -> bytes:
    """The copy that an ARCHIVED record points at, and no other."""
    at = record.archival
    assert at.position
    store = repo.store_with_id(at.store_id)
    return await fetch_history(store, at.storage_path, at.position, at.sha256)


def day_prefixes(record: Record) -> list[str]:
    days = [*([record.close_time.date()] if record.close_time else []), *record.archival.other_days]
    return [layout.Day(record.namespace, day).prefix for day in days]


class PackFinder:
    """Finds runs without the catalog's help, reading each day's envelopes once."""

    def __init__(self, repo: Repository, wanted: Collection[RunKey]) -> None:
        self._repo, self._wanted = repo, wanted
        self._days: dict[str, dict[RunKey, list[Found]]] = {}
        self._reading = asyncio.Lock()

    async def copies_of(self, record: Record) -> list[Found]:
        """Every copy under the run's close days, highest rank first."""
        copies = []
        async with self._reading:
            for prefix in day_prefixes(record):
                if (day := self._days.get(prefix)) is None:
                    day = self._days[prefix] = await self._read_day(prefix)
                copies += day.get(record.key, [])
        return sorted(copies, key=lambda copy: copy.entry.rank_in(copy.pack.name), reverse=True)

    def forget(self) -> None:
        """Read the envelopes again, because a copy has moved."""
        self._days = {}

    async def _read_day(self, prefix: str) -> dict[RunKey, list[Found]]:
        found: dict[RunKey, list[Found]] = {}
        read: set[PackRef] = set()
        # A pack that upkeep deletes meanwhile has a successor, which the next listing shows.
        moved = True
        while moved:
            moved = False
            for ref in set(await list_packs(self._repo.stores.values(), prefix)) - read:
                read.add(ref)
                try:
                    envelope = await fetch_envelope(ref)
                except (NotFound, Damaged) as error:
                    moved |= isinstance(error, NotFound)
                    continue
                for entry in envelope.runs:
                    if (key := entry.key_in(envelope.namespace)) in self._wanted:
                        found.setdefault(key, []).append(Found(ref, envelope.origin, entry))
        return found


async def fetch_copy(copy: Found) -> bytes:
    entry = copy.entry
    return await fetch_history(copy.pack.store, copy.pack.name, entry.position, entry.sha256)


async def read_history(repo: Repository, record: Record) -> bytes:
    """An archived run's history, even if upkeep has moved it since the record was read."""
    key = record.key
    try:
        while True:
            with suppress(NotFound):
                return await fetch_recorded(repo, record)
            latest = (await repo.catalog.get([key.digest])).get(key.digest)
            if latest and latest.record.state is State.ERASED:
                raise NotFound(f"The {key} was erased.")
            if not latest or latest.record.archival.rank <= record.archival.rank:
                break
            record = latest.record
        for copy in await PackFinder(repo, {key}).copies_of(record):
            if copy.entry.rank_in(copy.pack.name)[:3] >= record.archival.rank[:3]:
                with suppress(NotFound):
                    return await fetch_copy(copy)
        raise Damaged(f"Its pack {record.archival.storage_path} is missing.")
    except Damaged as error:
        raise Damaged(f"Cannot read the {key}. {error} Try `histvault verify --repair`.") from None


async def with_contents(refs: Sequence[PackRef]) -> AsyncIterator[tuple[PackRef, bytes | None]]:
    """Each pack with all its bytes, or None if it is gone. The next ones are read meanwhile."""

    async def read(ref: PackRef) -> bytes | None:
        with suppress(NotFound):
            return await ref.store.get(ref.name)
        return None

    ahead: deque[tuple[PackRef, asyncio.Task[bytes | None]]] = deque()
    try:
        for number, ref in enumerate(refs, 1):
            ahead.append((ref, asyncio.create_task(read(ref))))
            while ahead and (
                number == len(refs)
                or len(ahead) > _PACKS_AHEAD
                or sum(each.size for each, _ in ahead) > _BYTES_AHEAD
            ):
                oldest, reading = ahead.popleft()
                yield oldest, await reading
    finally:
        await cancel_all(reading for _, reading in ahead)


async def with_recorded(
    repo: Repository, records: Iterable[Record]
) -> AsyncIterator[tuple[Record, bytes | None]]:
    """ARCHIVED records with the very copies they point at, or None for one that is gone or damaged.

    They come in the order of their packs, so that neighbouring frames are read at once.
    """
    frames = defaultdict[_Frame, list[Record]](list)
    for record in records:
        at = record.archival
        assert at.position
        start = at.position.frame_offset
        end = start + at.position.frame_length
        frames[_Frame(at.store_id, at.storage_path, start, end)].append(record)
    for stretch in _stretches(sorted(frames)):
        store_id, name, start, _ = stretch[0]
        data = b""
        with suppress(NotFound):
            data = await repo.store_with_id(store_id).get(name, start, stretch[-1].end - start)
        for frame in stretch:
            content = pack.open_frame(memoryview(data)[frame.start - start : frame.end - start])
            for record in frames[frame]:
                at = record.archival
                assert at.position
                yield record, pack.cut_history(content, at.position, at.sha256)


def _stretches(frames: Iterable[_Frame]) -> list[list[_Frame]]:
    stretches: list[list[_Frame]] = []
    for frame in frames:
        first = stretches[-1][0] if stretches else None
        if not (first and first[:2] == frame[:2] and frame.end - first.start <= _STRETCH_BYTES):
            stretches.append([])
        stretches[-1].append(frame)
    return stretches


async def with_histories(
    repo: Repository, records: Iterable[Record]
) -> AsyncIterator[tuple[Record, bytes]]:
    async for record, history in with_recorded(repo, records):
        yield record, history if history is not None else await read_history(repo, record)
