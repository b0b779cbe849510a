"""Keeping a second, independent archive: packs first, then the ledger, then its marker."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import suppress
from datetime import datetime

import msgspec

from histvault.errors import BadInput, Damaged, HistvaultError, InColdStorage, NotFound, Refusal
from histvault.model.link import START, Link
from histvault.model.times import now
from histvault.runtime.tasks import read_ahead, run_all
from histvault.storage import layout
from histvault.storage.holds import hold_bytes
from histvault.storage.ledger.chain import read_entries, read_entry
from histvault.storage.ledger.entry import Entry, StoredEntry
from histvault.storage.ledger.inventory import Seal
from histvault.storage.ledger.summary import HoldSeal
from histvault.storage.marker import (
    CopyState,
    Marker,
    create_marker,
    new_id_of_copy,
    read_marker,
    write_marker,
)
from histvault.storage.packs.listing import sealed_ref
from histvault.storage.packs.queue import announced
from histvault.storage.packs.reader import read_sealed
from histvault.storage.repository import Repository
from histvault.storage.stores import Store
from histvault.storage.upkeep.erasure import tombstone_bytes
from histvault.storage.versions import delete_old_versions

_OBJECTS_AT_ONCE, _BYTES_AT_ONCE = 8, 64 * 1024 * 1024


class Copied(msgspec.Struct, rename="camel"):
    """What one pass did."""

    packs: int = 0
    bytes: int = 0
    deleted: int = 0
    # The copy holds every run that had been archived by then.
    complete_as_of: datetime | None = None
    unsealed_packs: int = 0
    # Objects that the archive has removed and the copy still holds, with the cause.
    undeleted: dict[str, str] = {}
    # Packs that the archive has lost or never had, which are left alone.
    extra: list[str] = []
    problems: list[str] = []


async def open_copy(archive_id: str, store: Store) -> Marker | None:
    """Its marker, or None if it has none. Raises BadInput if it is something else than a copy."""
    if (marker := await read_marker(store)) is None:
        return None
    if marker.archive_id != archive_id:
        raise BadInput(f"{store.location} belongs to another archive.")
    if not marker.copy:
        raise BadInput(
            f"{store.location} is not a copy: it is one of the archive's stores, or a copy that "
            "has been written to and has become an archive of its own."
        )
    store.id = marker.store_id
    return marker


class Copier:
    """The keeper of one copy. After any pass, and at any crash, the copy is a whole archive."""

    def __init__(
        self, repo: Repository, target: Store, progress: Callable[[int], None] = lambda _: None
    ) -> None:
        self._repo, self._target, self._progress = repo, target, progress
        # The sizes of the copy's packs and tombstones, listed once.
        self._held: dict[str, int] = {}

    async def start(self, *, may_create: bool) -> CopyState:
        target = self._target
        if not (marker := await open_copy(self._repo.archive_id, target)):
            if not may_create:
                raise HistvaultError(
                    f"The copy that was in {target.location} is not there now. Check that its disk "
                    "is mounted. To make it anew, add --new."
                )
            with suppress(NotFound):
                async for name, _ in target.list():
                    if name.startswith((layout.PACKS, layout.LEDGER, layout.TOMBSTONES)):
                        raise BadInput(
                            f"{target.location} holds {name}, and is not a copy of this archive."
                        )
            await create_marker(
                target, Marker(self._repo.archive_id, new_id_of_copy(), True, CopyState())
            )
            return await self.start(may_create=False)
        for prefix in (layout.PACKS, layout.TOMBSTONES, layout.HOLDS):
            self._held |= {name: size async for name, size in target.list(prefix)}
        assert marker.copy
        return marker.copy

    async def state(self) -> CopyState:
        marker = await open_copy(self._repo.archive_id, self._target)
        if not (marker and marker.copy):
            raise Refusal(f"The copy {self._target.location}", "its marker is gone")
        return marker.copy

    async def _save(self, state: CopyState) -> None:
        # Another copier may have got further.
        if (await self.state()).until.number <= state.until.number:
            await write_marker(
                self._target, Marker(self._repo.archive_id, self._target.id, True, state)
            )

    async def run(self) -> Copied:
        """One pass. Of a damaged archive it copies the intact packs, and deletes nothing."""
        repo, done, state = self._repo, Copied(), await self.state()
        await repo.require_all_stores()
        began, waiting = now(), await announced(repo.catalog)
        if repo.is_copy and (source := await read_marker(repo.stores["default"])) and source.copy:
            began = source.copy.completed_at or began
        await repo.ledger.refresh()
        await self._require_same_ledger(state.until)
        head, seals, tombstones, holds = await self._copy_contents(done)
        if done.problems:
            done.complete_as_of = state.completed_at
            return done
        unsealed = [
            each.time
            for name, each in waiting.items()
            if name not in seals and name not in self._held
        ]
        done.complete_as_of, done.unsealed_packs = min([began, *unsealed]), len(unsealed)
        for name in sorted(tombstones - self._held.keys()):
            await self._put(name, await tombstone_bytes(repo, name))
        to_delete, erased_in, is_news = set(state.to_delete), set[str](), False
        async for entry in self._copy_entries(state.until, head):
            # A pack that the archive has lost may be intact here.
            to_delete.update(each.name for each in entry.removed if each.cause != "lost")
            erased_in |= entry.deleted_days()
            is_news |= bool(entry.deleted_days() and not entry.expiry)
        released = {name for name in self._held if name.startswith(layout.HOLDS)} - holds
        to_delete, erased_in = to_delete | released, erased_in | released
        to_delete = (to_delete & self._held.keys()) - seals.keys()
        newly = CopyState(
            head, done.complete_as_of, sorted(to_delete), sorted({*state.to_scrub, *erased_in})
        )
        if head != state.until:
            await self._save(newly)
        left = await self._delete(newly, seals, done, is_news=is_news)
        if left != newly:
            await self._save(left)
        return done

    async def _require_same_ledger(self, until: Link) -> None:
        ledger = self._repo.ledger
        if until not in (START, ledger.head) and until.number >= ledger.summary.restated_at:
            stored = await read_entry(ledger.store, until.number)
            if not stored or stored.link != until:
                raise Damaged(
                    f"The copy {self._target.location} has entry {until.number} of the ledger, "
                    "which the archive lacks or has otherwise. The copy was left as it is: the "
                    "archive may have been put back to an older state. Mend it with `histvault "
                    "verify --repair --from`, or copy to a new place."
                )

    async def _copy_contents(
        self, done: Copied
    ) -> tuple[Link, dict[str, Seal], set[str], set[str]]:
        """Until the copy has every pack and hold of one entry, while upkeep moves on."""
        ledger = self._repo.ledger
        while True:
            inventory = await ledger.inventory()
            head, seals, tombstones = inventory.at, dict(inventory.packs), set(inventory.tombstones)
            lacking = [seal for name, seal in seals.items() if self._held.get(name) != seal.size]
            failures, holds = {}, self._holds()
            for name in holds.keys() - self._held.keys():
                try:
                    await self._put(name, await hold_bytes(holds[name], self._repo.stores_in_use))
                except Damaged as damage:
                    failures[name] = f"A hold cannot be copied. {damage}"
            async for seal, error in read_ahead(
                lacking, self._copy_pack, _OBJECTS_AT_ONCE, lambda seal: seal.size / _BYTES_AT_ONCE
            ):
                if error:
                    failures[seal.name] = str(error)
                else:
                    done.packs, done.bytes = done.packs + 1, done.bytes + seal.size
                    self._progress(1)
            if failures:
                await ledger.refresh()
            if failures.keys() <= {*(await ledger.inventory()).packs, *self._holds()}:
                done.problems += failures.values()
                return head, seals, tombstones, set(holds)

    def _holds(self) -> dict[str, HoldSeal]:
        return {layout.hold_name(seal.sha256): seal for seal in self._repo.summary.holds.values()}

    async def _copy_pack(self, seal: Seal) -> HistvaultError | None:
        try:
            data = await read_sealed(sealed_ref(self._repo, seal))
        except (NotFound, Damaged, InColdStorage) as error:
            return error
        await self._put(seal.name, data)
        return None

    async def _put(self, name: str, data: bytes) -> None:
        await self._target.put(name, data)
        if await self._target.get(name) != data:
            await self._target.delete(name)
            raise Damaged(
                f"{name} does not read back from {self._target.location} as it was written."
            )
        if not name.startswith(layout.LEDGER):
            self._held[name] = len(data)

    async def _copy_entries(self, after: Link, head: Link) -> AsyncIterator[Entry]:
        async for some in _in_groups(self._entries(after, head), _OBJECTS_AT_ONCE):
            await run_all(
                self._put(layout.entry_name(each.link.number), each.data) for each in some
            )
            for each in some:
                yield each.entry

    async def _entries(self, after: Link, head: Link) -> AsyncIterator[StoredEntry]:
        ledger = self._repo.ledger
        # Damage before an entry that restates the inventory has been acknowledged.
        restated = ledger.summary.restated_at if ledger.summary.restated_at <= head.number else 0
        async for _, stored in read_entries(ledger.store, range(after.number + 1, restated + 1)):
            if stored:
                yield stored
                after = stored.link
        async for stored in ledger.entries(after, head):
            yield stored

    async def _delete(
        self, state: CopyState, seals: Collection[str], done: Copied, *, is_news: bool
    ) -> CopyState:
        """Returns the state with what is still to do."""
        refusal: Refusal | None = None
        for name in state.to_delete:
            try:
                if not refusal:
                    await self._target.delete(name)
                    del self._held[name]
                    done.deleted += 1
            except Refusal as error:
                refusal = error
            done.undeleted |= {name: str(refusal)} if refusal else {}
        staying = list(done.undeleted)
        done.extra = [
            name
            for name in self._held
            if layout.is_pack(name) and name not in seals and name not in done.undeleted
        ]
        unscrubbed = []
        for prefix in state.to_scrub:
            done.undeleted |= await delete_old_versions(self._target, prefix)
            if holding := [
                name for name in (*done.undeleted, *done.extra) if name.startswith(prefix)
            ]:
                unscrubbed.append(prefix)
                if is_news:
                    done.problems += [
                        f"{name} in the copy may hold an erased run. "
                        f"{done.undeleted.get(name, 'Delete it.')}"
                        for name in holding
                    ]
        return msgspec.structs.replace(state, to_delete=staying, to_scrub=unscrubbed)


async def _in_groups(
    items: AsyncIterator[StoredEntry], size: int
) -> AsyncIterator[list[StoredEntry]]:
    group = []
    async for item in items:
        group.append(item)
        if len(group) == size:
            yield group
            group = []
    yield group
