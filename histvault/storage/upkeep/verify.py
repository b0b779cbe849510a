"""Checking every checksum, and that the ledger, the stores and the catalog agree."""

import math
import random
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from more_itertools import chunked

from histvault.errors import Damaged, NotFound, Refusal
from histvault.filters.fields import IS_ARCHIVED, IS_ERASED, STORAGE_PATH, STORE_ID
from histvault.filters.tree import all_of, is_in
from histvault.model.rank import quality_of
from histvault.model.record import WAITING_STATES, Record, State
from histvault.model.runs import RunKey
from histvault.model.times import now
from histvault.runtime.tasks import read_ahead
from histvault.storage import layout
from histvault.storage.ledger.chain import BrokenLedger
from histvault.storage.ledger.checking import replay
from histvault.storage.ledger.inventory import Seal
from histvault.storage.ledger.summary import Damage, Fault, Summary
from histvault.storage.marker import read_marker
from histvault.storage.metadata import LastVerification, load_verification, save_verification
from histvault.storage.packs.format import Entry, checksum_of
from histvault.storage.packs.histories import read_recorded
from histvault.storage.packs.listing import list_packs, sealed_ref, with_seals
from histvault.storage.packs.queue import announced
from histvault.storage.packs.reader import Altered, Pack, PackRef, read_packs
from histvault.storage.repository import Repository
from histvault.storage.stores import Store
from histvault.storage.tombstones import decode_tombstone, list_tombstones, read_tombstone
from histvault.storage.upkeep.sealing import commit_seals, seal_as_damaged, seal_new_packs

_PACKS_PER_SEARCH = 200
_TOMBSTONES_AT_ONCE = 8


@dataclass
class Problem:
    """One fault of one stored object, with the runs that it affects."""

    fault: Fault
    store: Store
    name: str
    # Those that can be named, and how many there are if that is more.
    runs: list[RunKey] = field(default_factory=list)
    count: int = 0

    @property
    def damage(self) -> Damage:
        return Damage(self.fault, self.store.id, self.name, max(self.count, len(self.runs)))


class Verification:
    """One check of the archive. It holds one pack at a time, and one seal per pack."""

    def __init__(self, repo: Repository, progress: Callable[[int], None] = lambda _: None) -> None:
        self._repo, self._progress = repo, progress
        self.packs = self.copies = self.bytes = 0
        self.known: list[Damage] = []
        # Packs that are there, in the right size, and cannot be read until they are restored.
        self.cold: list[PackRef] = []
        # For each pack: how many records rightly point at it, or None if that was not checked.
        self._pointed_at: dict[str, int | None] = {}
        self._reported: set[tuple[str, RunKey]] = set()
        self._announced: Collection[str] = ()
        self._to_seal: list[Seal] = []

    async def problems(self, share: float = 1) -> list[Problem]:
        """Reads a share of the packs and all that are known to be damaged, and checks the rest."""
        repo = self._repo
        await repo.require_complete_catalog()
        await repo.ledger.refresh()
        self.known = await repo.known_damage()
        found = await self._check_ledger(thorough=share >= 1)
        await repo.require_all_stores()
        if repo.is_writable:
            await seal_new_packs(repo)
        async with repo.ledger.noting_removals() as removed:
            found += [problem async for problem in self._check_packs(share)]
            if repo.is_writable:
                await commit_seals(repo, self._to_seal, removed)
        found += [problem async for problem in self._check_catalog()]
        found += [problem async for problem in self._check_erasures()]
        return found + [problem async for problem in self._check_other_objects()]

    async def _check_ledger(self, *, thorough: bool) -> list[Problem]:
        ledger = self._repo.ledger
        if not ledger.exists:
            return []
        mirrors = [store for store in self._joined_stores() if store is not ledger.store]
        inventory, broken = await replay(ledger, mirrors, thorough=thorough)
        if not any(store is ledger.store for store, _ in broken):
            ledger.adopt_inventory(inventory)
        else:
            # What the catalog has kept from before the damage is the better guess.
            try:
                await ledger.inventory()
            except Damaged:
                ledger.adopt_inventory(inventory)
        cuts = [each for each in self.known if each.fault is Fault.LEDGER_CUT]
        return [
            *(Problem(Fault.LEDGER, store, layout.entry_name(number)) for store, number in broken),
            *(Problem(each.fault, ledger.store, each.name) for each in cuts),
        ]

    def _joined_stores(self) -> list[Store]:
        states = self._repo.summary.stores
        return [
            s
            for s in self._repo.stores_in_use
            if self._repo.is_copy or states.get(s.id) == "joined"
        ]

    async def _check_packs(self, share: float) -> AsyncIterator[Problem]:
        repo = self._repo
        expected = dict((await repo.ledger.inventory()).packs)
        refs = await with_seals(repo, await list_packs(repo.stores_in_use))
        self._announced = await announced(repo.catalog)
        listed = {(ref.store, ref.name) for ref in refs}
        absent = [
            ref for seal in expected.values() if (ref := sealed_ref(repo, seal))[:2] not in listed
        ]
        self._pointed_at = dict.fromkeys(ref.name for ref in (*refs, *absent))
        sample = set(random.sample(range(len(refs)), math.ceil(len(refs) * share)))
        known = {each.name for each in self.known}
        chosen = [
            ref
            for number, ref in enumerate(refs)
            if number in sample or ref.name in known or (ref.seal and ref.seal.size != ref.size)
        ]
        async for ref, pack in read_packs([*absent, *chosen], whole=True, cold=self.cold):
            if isinstance(pack, Pack):
                for problem in await self._check_pack(pack):
                    yield problem
            elif isinstance(pack, Damaged) or any(
                each.seal for each in await with_seals(repo, [ref])
            ):
                yield await self._unusable(ref, pack)
            self._progress(1)

    async def _unusable(self, ref: PackRef, error: Exception) -> Problem:
        self.packs += 1
        self.bytes += ref.size
        await self._repo.catalog.refresh()
        runs = [record.key async for record in records_in(self._repo, [ref.name])]
        self._to_seal += [] if ref.seal else [await seal_as_damaged(self._repo, ref)]
        return Problem(fault_of(error), ref.store, ref.name, runs, ref.seal.runs if ref.seal else 0)

    async def _check_pack(self, pack: Pack) -> list[Problem]:
        ref, faults, pointing = pack.ref, dict[Fault, list[RunKey]](), 0
        stored = await self._repo.catalog.get(pack.digests)
        has_ledger = self._repo.ledger.exists
        for key, digest, entry, history in zip(
            pack.keys, pack.digests, pack.envelope.runs, pack.histories(), strict=True
        ):
            record = stored[digest].record if digest in stored else None
            pointing += record is not None and record.archival.storage_path == ref.name
            fault = _fault_of_copy(ref, entry, record, has_ledger, intact=history is not None)
            if fault is Fault.ALTERED_PACK:
                return [await self._unusable(ref, Altered())]
            # An importer makes no record before its pack.
            if fault and not (fault is Fault.UNINDEXED and ref.name in self._announced):
                # An erased run is not named.
                faults.setdefault(fault, []).extend([] if fault is Fault.NOT_ERASED else [key])
                self._reported.add((ref.name, key))
        if not faults and ref.seal and ref.seal.sha256 not in ("", checksum_of(pack.data)):
            faults[Fault.DAMAGED] = []
        if not (ref.seal or Fault.UNINDEXED in faults or ref.name in self._announced):
            self._to_seal.append(pack.seal)
        self.packs, self.copies, self.bytes = (
            self.packs + 1,
            self.copies + len(pack.keys),
            self.bytes + ref.size,
        )
        self._pointed_at[ref.name] = pointing
        return [Problem(fault, ref.store, ref.name, runs) for fault, runs in faults.items()]

    async def _check_catalog(self) -> AsyncIterator[Problem]:
        repo = self._repo
        await repo.catalog.refresh()
        tallies = await repo.catalog.tally(IS_ARCHIVED, [STORE_ID, STORAGE_PATH])
        doubtful = [
            name
            for (_, name), count, _ in tallies
            if self._pointed_at.get(name, 0) not in (None, count)
        ]
        # Archiving and upkeep also make counts differ, so the runs themselves decide.
        for names in chunked(doubtful, _PACKS_PER_SEARCH):
            unreachable: dict[tuple[str, str], list[RunKey]] = {}
            async for record in records_in(repo, names):
                at = record.archival
                if (at.storage_path, record.key) not in self._reported and not await self._reads(
                    record
                ):
                    unreachable.setdefault((at.store_id, at.storage_path), []).append(record.key)
            for (store_id, name), runs in unreachable.items():
                yield Problem(Fault.UNREACHABLE, repo.store_with_id(store_id), name, runs)

    async def _reads(self, record: Record) -> bool:
        try:
            await read_recorded(self._repo, record)
        except (NotFound, Damaged):
            digest = record.key.digest
            latest = (await self._repo.catalog.get([digest])).get(digest)
            return not latest or latest.record.archival.storage_path != record.archival.storage_path
        return True

    async def _check_erasures(self) -> AsyncIterator[Problem]:
        repo = self._repo
        erased, listed = (
            await repo.catalog.count(IS_ERASED),
            await list_tombstones(repo.stores_in_use),
        )
        await repo.ledger.refresh()
        inventory = await repo.ledger.inventory()
        seals, unrecorded_runs = dict(inventory.tombstones), 0
        unfinished = tuple(
            prefix for seal in seals.values() if not seal.finished for prefix in seal.prefixes
        )
        for name, store_id in list(inventory.leftovers.items()):
            if name.startswith(unfinished) and not repo.is_copy:
                yield Problem(Fault.NOT_ERASED, repo.store_with_id(store_id), name)
        due = [
            (store, name)
            for name, seal in seals.items()
            for store in self._joined_stores()
            if seal.finished or store in listed.get(name, ())
        ]
        async for (store, name), data in read_ahead(
            due, lambda each: each[0].get_if_there(each[1]), _TOMBSTONES_AT_ONCE
        ):
            if checksum_of(data or b"") != seals[name].sha256:
                yield Problem(Fault.TOMBSTONE, store, name)
        for name in sorted(listed.keys() - seals.keys()):
            if not (data := await read_tombstone(name, listed[name])):
                yield Problem(Fault.TOMBSTONE, listed[name][0], name)
                continue
            unrecorded_runs += decode_tombstone(name, data).count
            if repo.ledger.exists and not repo.is_copy:
                yield Problem(Fault.UNRECORDED_ERASURE, listed[name][0], name)
        if erased > unrecorded_runs + sum(seal.runs for seal in seals.values()):
            yield Problem(Fault.UNRECORDED_ERASURE, repo.ledger.store, layout.TOMBSTONES)

    async def _check_other_objects(self) -> AsyncIterator[Problem]:
        for store in self._repo.stores_in_use:
            set_aside = [name async for name, _ in store.list(layout.QUARANTINE)]
            for name in sorted(
                set(set_aside).difference((await self._repo.ledger.inventory()).set_aside)
            ):
                yield Problem(Fault.SET_ASIDE, store, name)
        for store in self._joined_stores():
            marker = await read_marker(store)
            if not (marker and marker.has_ledger):
                yield Problem(Fault.MARKER, store, layout.MARKER)
            for seal in list(self._repo.summary.holds.values()):
                name = layout.hold_name(seal.sha256)
                if checksum_of(await store.get_if_there(name) or b"") != seal.sha256:
                    await self._repo.ledger.refresh()
                    if seal in self._repo.summary.holds.values():
                        yield Problem(Fault.HOLD, store, name)

    async def save_result(self, problems: Iterable[Problem]) -> None:
        """So that `status` and the metrics tell of it, and a later sample rechecks it."""
        unread = {ref.name for ref in self.cold}
        damage = [problem.damage for problem in problems]
        damage += [each for each in self.known if each.name in unread]
        unrecorded = await _record_in_ledger(self._repo, damage, self.known)
        with suppress(Refusal):
            await save_verification(
                self._repo.catalog, LastVerification(now(), len(damage), unrecorded)
            )


async def check_again(repo: Repository) -> list[Problem]:
    """After an attempt to mend: what is left of the known damage, which is then saved."""
    again = Verification(repo)
    await again.save_result(left := await again.problems(0))
    return left


async def record_damage(repo: Repository, found: list[Damage]) -> None:
    """Add to what is known. Only a verification takes damage off that list."""
    if unrecorded := await _record_in_ledger(repo, found, []):
        last = await load_verification(repo.catalog) or LastVerification(now(), 0)
        damage = list(dict.fromkeys(last.damage + unrecorded))
        await save_verification(repo.catalog, LastVerification(last.time, len(damage), damage))


async def _record_in_ledger(
    repo: Repository, found: list[Damage], rechecked: list[Damage]
) -> list[Damage]:
    """Returns what it could not record, for want of a ledger or of the right to write to it."""

    def change(summary: Summary) -> Summary:
        objects = {(each.store, each.name) for each in found}
        kept = (
            d
            for d in summary.damage
            if d in found or (d not in rechecked and (d.store, d.name) not in objects)
        )
        return summary.having(damage=tuple(kept)).with_damage(*found)

    if repo.is_writable:
        with suppress(Refusal, BrokenLedger):
            await repo.change_summary("damage found" if found else "damage mended", change)
            return []
    return found


async def records_in(repo: Repository, packs: Iterable[str]) -> AsyncIterator[Record]:
    async for records in repo.catalog.scan(all_of(IS_ARCHIVED, is_in(STORAGE_PATH, *packs))):
        for record in records:
            yield record


def fault_of(error: Exception) -> Fault:
    """Of a pack that could not be read."""
    if isinstance(error, NotFound):
        return Fault.MISSING_PACK
    return Fault.ALTERED_PACK if isinstance(error, Altered) else Fault.UNREADABLE_PACK


def _fault_of_copy(
    ref: PackRef, entry: Entry, record: Record | None, has_ledger: bool, *, intact: bool
) -> Fault | None:
    if record and record.state is State.ERASED:
        return Fault.NOT_ERASED
    if record is None or record.state is not State.ARCHIVED:
        if not intact:
            return Fault.DAMAGED
        # A run that is on its way has a pack before it has its record.
        return None if record and record.state in WAITING_STATES else Fault.UNINDEXED
    at = record.archival
    if at.storage_path == ref.name:
        if (at.position, at.sha256) != (entry.position, entry.sha256):
            # Where the two disagree, the ledger's word counts, or else the catalog's.
            return Fault.UNINDEXED if ref.seal else Fault.ALTERED_PACK
        return None if intact else Fault.DAMAGED
    if not intact:
        return Fault.DAMAGED_SPARE
    rank = entry.rank_in(ref.name)
    if not has_ledger:
        # The release without a ledger broke ties the other way.
        rank = rank._replace(seniority=at.rank.seniority)
    is_stranger = not ref.seal and entry.sha256 != at.sha256 and rank > at.rank
    return Fault.UNINDEXED if is_stranger or quality_of(entry) > quality_of(at) else None
