"""The histories that a search inside payloads must look at, by one of two routes.

Reading whole packs takes microseconds a run, and following records many times as long. Both give
only the copy that a run's record points at, in an order that a cursor can continue.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import aclosing
from datetime import date
from typing import NamedTuple

from more_itertools import chunked

from histvault.errors import Damaged, InColdStorage, NotFound
from histvault.filters import fields
from histvault.filters.tree import Compare, Filter, all_of, is_in
from histvault.model.record import Record, State
from histvault.model.times import EPOCH, MICROSECOND, to_micros
from histvault.retrieval.bulk import each_history
from histvault.runtime.tasks import read_ahead
from histvault.storage import layout
from histvault.storage.packs.listing import list_packs, packs_of, with_seals
from histvault.storage.packs.reader import PackRef
from histvault.storage.packs.sifting import Sifted, sift
from histvault.storage.repository import Repository

# The order of a route. By packs: minus the day, the pack, and the run's number in it.
# By records: minus the close time, the run's digest, and 0.
Place = tuple[int, str, int]
_PACKS_AHEAD, BYTES_AHEAD = 3, 32 * 1024 * 1024
_PAST_EVERY_RUN = 2**31
_RUNS_PER_LOOKUP = 200


class Candidate(NamedTuple):
    """A step of a route: a history to look at, or only the news that it has come so far."""

    place: Place
    runs_passed: int = 0
    record: Record | None = None
    history: bytes | Damaged | InColdStorage = b""


async def by_records(
    repo: Repository, where: Filter, start: Place | None
) -> AsyncGenerator[Candidate]:
    def place_of(record: Record) -> Place:
        return -to_micros(record.close_time or EPOCH), record.key.digest, 0

    async def candidates(records: list[Record]) -> AsyncGenerator[Candidate]:
        records = [each for each in records if not start or place_of(each) >= start]
        async for record, history in each_history(repo, sorted(records, key=place_of)):
            yield Candidate(place_of(record), 1, record, history)

    if start:
        where = all_of(where, Compare(fields.CLOSE_TIME, "<=", EPOCH - start[0] * MICROSECOND))
    # Runs of one close time are sorted together, also where a page ends among them.
    tied: list[Record] = []
    async for page in repo.catalog.scan(where):
        records, last = [*tied, *page], page[-1].close_time
        tied = [each for each in records if each.close_time == last]
        async for candidate in candidates(records[: -len(tied)]):
            yield candidate
    async for candidate in candidates(tied):
        yield candidate


class PackRoute:
    """A pass over packs, newest day first, which parses only what passes a quick test."""

    def __init__(
        self, repo: Repository, where: Filter, is_narrowed: bool, test: Callable[[bytes], bool]
    ) -> None:
        """Unless `is_narrowed`, every archived run of the namespaces meets `where`."""
        self._repo, self._where, self._is_narrowed, self._test = repo, where, is_narrowed, test

    async def candidates(
        self, namespaces: Collection[str] | None, first: date, last: date, start: Place | None
    ) -> AsyncGenerator[Candidate]:
        repo = self._repo
        await repo.require_all_stores()
        refs = await with_seals(repo, await packs_of(repo.stores_in_use, namespaces))
        prefixes = None if namespaces is None else set(map(layout.namespace_prefix, namespaces))
        # A pack that should be there and is not must not pass for one without a match.
        expected = [
            *(await repo.ledger.inventory()).packs,
            *await repo.catalog.queued(),
            *(damage.name for damage in await repo.known_damage()),
        ]
        packs: dict[str, PackRef | None] = dict.fromkeys(filter(layout.is_pack, expected))
        days = defaultdict[Place, dict[str, PackRef | None]](dict)
        for name, ref in (packs | {ref.name: ref for ref in refs}).items():
            if first <= layout.date_of(name) <= last and (
                prefixes is None or layout.namespace_prefix_of(name) in prefixes
            ):
                days[_place(layout.day_prefix_of(name), 0)][name] = ref
        for day in sorted(days):
            async with aclosing(self._day(days[day], start)) as candidates:
                async for candidate in candidates:
                    yield candidate

    async def _day(
        self, packs: dict[str, PackRef | None], start: Place | None
    ) -> AsyncGenerator[Candidate]:
        """Upkeep writes a pack's successor, under a later name, before it deletes the pack."""
        given = set[str]()
        names = [name for name in packs if not start or _place(name, _PAST_EVERY_RUN) > start]

        def share_of_memory(name: str) -> float:
            return ref.size / BYTES_AHEAD if (ref := packs[name]) else 0

        while names:
            has_moved = False
            reading = read_ahead(
                sorted(names), lambda name: self._sift(packs[name]), _PACKS_AHEAD, share_of_memory
            )
            async with aclosing(reading):  # type: ignore[type-var]
                async for name, sifted in reading:
                    has_moved |= sifted is None
                    found = self._in_pack(sifted, packs) if sifted else self._recorded_in(name)
                    async for candidate in found:
                        assert candidate.record
                        digest = candidate.record.key.digest
                        if digest not in given and (not start or candidate.place >= start):
                            given.add(digest)
                            yield candidate
                    yield Candidate(_place(name, _PAST_EVERY_RUN), sifted.runs if sifted else 0)
            prefix, names = layout.day_prefix_of(names[0]), []
            if has_moved:
                listed = await list_packs(self._repo.stores_in_use, prefix)
                new = await with_seals(self._repo, (r for r in listed if r.name not in packs))
                names = [ref.name for ref in new]
                packs.update(zip(names, new, strict=True))

    async def _sift(self, ref: PackRef | None) -> Sifted | None:
        """None if the pack cannot be read."""
        try:
            return ref and await asyncio.to_thread(
                sift, ref, await ref.store.get(ref.name), self._test
            )
        except (NotFound, Damaged, InColdStorage):
            return None

    async def _in_pack(self, sifted: Sifted, listed: Collection[str]) -> AsyncGenerator[Candidate]:
        if not (pack := sifted.pack):
            return
        name, envelope = pack.ref.name, pack.envelope
        for some in chunked(sifted.passing, _RUNS_PER_LOOKUP):
            entries = [envelope.runs[number] for number in some]
            digests = [entry.key_in(envelope.namespace).digest for entry in entries]
            records = await self._wanted(digests)
            histories = pack.histories(entries)
            for number, entry, digest, history in zip(
                some, entries, digests, histories, strict=True
            ):
                if not (record := records.get(digest)):
                    continue
                path, place = record.archival.storage_path, _place(name, number)
                # Another copy is the run's own. If that came after the listing, read it now.
                if path != name and path in listed:
                    continue
                if history is not None and record.archival.sha256 == entry.sha256:
                    yield Candidate(place, 0, record, history)
                else:
                    async for _, own in each_history(self._repo, [record]):
                        yield Candidate(place, 0, record, own)

    async def _wanted(self, digests: Sequence[str]) -> dict[str, Record]:
        """A search can lag behind an erasure, and a get cannot."""
        catalog = self._repo.catalog
        records = {
            digest: stored.record
            for digest, stored in (await catalog.get(digests)).items()
            if stored.record.state is State.ARCHIVED
        }
        if not (records and self._is_narrowed):
            return records
        among = is_in(fields.RUN_ID, *{record.run_id for record in records.values()})
        where = all_of(self._where, among)
        matching = {record.key async for page in catalog.scan(where) for record in page}
        return {digest: record for digest, record in records.items() if record.key in matching}

    async def _recorded_in(self, name: str) -> AsyncGenerator[Candidate]:
        """The runs that still depend on a pack that cannot be read, from other copies if any."""
        within = is_in(fields.STORAGE_PATH, name), fields.closed_on(layout.date_of(name))
        records = [
            record
            async for page in self._repo.catalog.scan(all_of(self._where, *within))
            for record in page
        ]
        numbers = {record.key: number for number, record in enumerate(records)}
        async for record, history in each_history(self._repo, records):
            yield Candidate(_place(name, numbers[record.key]), 1, record, history)


def _place(name: str, number: int) -> Place:
    return -layout.date_of(name).toordinal(), name, number
